"""Each way out of a `with` block or a program: what is kept, what is said, and the exit status."""

import signal
import sys
import warnings
from contextlib import ExitStack, closing, contextmanager

import click
import pytest

import embtier

# For run_script. The generator holds the block, and has written a row when it yields.
WRITER = """
        import os, signal, sys

        def writer():
            with embtier.open("store") as store:
                store.create_table("t", 1).upsert([7], [[1]])
                yield store
"""


def write(store):
    store.create_table("t", 1).upsert([7], [[1]])
    return store


def writer(path):
    with embtier.open(path) as store:
        yield write(store)


def is_kept(path):
    with embtier.open(path) as store:
        return "t" in store and store["t"].lookup(7) == 1


@contextmanager
def stacked(path):
    with ExitStack() as stack:
        yield write(stack.enter_context(embtier.open(path)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("block", [contextmanager(writer), stacked])
@pytest.mark.parametrize(
    "cause",
    [SystemExit(), SystemExit(None), SystemExit(0), SystemExit(False), click.exceptions.Exit()],
    ids=repr,
)
def test_a_clean_exit_commits(tmp_path, block, cause):
    with pytest.raises(type(cause)), block(tmp_path):
        raise cause
    assert is_kept(tmp_path)


@pytest.mark.parametrize(
    "cause",
    [
        *map(SystemExit, [1, True, "", 0.0]),
        click.exceptions.Exit(2),
        KeyboardInterrupt(),
        OSError(),
    ],
    ids=repr,
)
def test_a_failure_discards_and_says_so(tmp_path, cause):
    with (
        pytest.warns(embtier.AbandonedWarning, match="discarded"),
        pytest.raises(type(cause)),
        embtier.open(tmp_path) as store,
    ):
        write(store)
        raise cause
    assert not is_kept(tmp_path)


@pytest.mark.parametrize(
    "ending, status, words",
    [
        ("exit(0)", 0, ""),
        ("sys.exit(3)", 3, "sys.exit(3) left"),
        ("1 / 0", 1, "ZeroDivisionError left"),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "KeyboardInterrupt left"),
    ],
)
def test_the_status_of_a_process_tells_whether_it_committed(
    run_script, tmp_path, ending, status, words
):
    script = f"""
        import signal, sys

        with embtier.open("store") as store:
            store.create_table("t", 1).upsert([7], [[1]])
            {ending}
    """
    result = run_script(script, status)
    assert words in result.stderr and result.stderr.count("discarded") == (status != 0)
    assert is_kept(tmp_path / "store") == (status == 0)


def test_a_failure_that_discards_nothing_is_quiet(tmp_path, recwarn):
    for finish in embtier.Store.commit, embtier.Store.close, embtier.Store.abandon:
        with pytest.raises(OSError), embtier.open(tmp_path / finish.__name__) as store:
            finish(write(store))
            raise OSError
    with pytest.raises(KeyError), embtier.open(tmp_path / "commit") as store:
        store["t"].lookup([1, 7])
        store["absent"]
    with pytest.raises(OSError), embtier.open(None) as store:
        write(store)
        raise OSError
    assert not recwarn


def test_the_warning_never_takes_the_place_of_the_failure(tmp_path):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        with pytest.raises(OSError), embtier.open(tmp_path) as store:
            write(store)
            raise OSError
    assert [each.category for each in shown] == [embtier.AbandonedWarning]
    assert store.closed


@pytest.mark.filterwarnings("error")
def test_a_generator_that_is_closed_early_commits(tmp_path):
    for _ in writer(tmp_path / "break"):
        break
    with closing(writer(tmp_path / "close")) as stores:
        next(stores)
    with pytest.raises(SystemExit), closing(writer(tmp_path / "exit")) as stores:
        next(stores)
        sys.exit()
    assert all(is_kept(tmp_path / name) for name in ("break", "close", "exit"))


def test_a_generator_that_is_closed_for_a_failure_discards(tmp_path):
    with (
        pytest.warns(embtier.AbandonedWarning, match="OSError left"),
        pytest.raises(OSError),
        closing(writer(tmp_path)) as stores,
    ):
        next(stores)
        raise OSError
    assert not is_kept(tmp_path)


def test_a_generator_that_outlives_a_crash_discards(run_script, tmp_path):
    result = run_script(WRITER + "        stores = writer(); next(stores); 1 / 0", 1)
    assert result.stderr.count("discarded") == 1 and "ignored" not in result.stderr
    assert not is_kept(tmp_path / "store")


@pytest.mark.parametrize("ending", ["stores.throw(SystemExit(0))", "stores.close()", "del stores"])
def test_a_commit_that_fails_in_a_clean_exit_fails_the_process(run_script, ending):
    script = f"""{WRITER}
        import atexit

        atexit.register(print, "cleaned up")
        stores = writer()
        next(stores)
        os.rename("store", "moved")
        {ending}
    """
    result = run_script(script, 1)
    assert "embtier.DiskError" in result.stderr and result.stdout == "cleaned up\n"


def test_a_program_that_catches_that_failure_decides_its_own_status(run_script):
    run_script(f"""{WRITER}
        stores = writer()
        next(stores)
        os.rename("store", "moved")
        try:
            stores.close()
        except embtier.DiskError:
            sys.exit(0)
        sys.exit("the commit did not fail")
    """)


@pytest.mark.parametrize("option, count", [("ignore::DeprecationWarning", 1), ("ignore", 0)])
def test_only_an_option_that_covers_the_warning_hides_it(run_script, monkeypatch, option, count):
    monkeypatch.setenv("PYTHONWARNINGS", option)
    result = run_script("table = embtier.open('store').create_table('t', 1)")
    assert result.stderr.count("was not closed") == count


def test_a_forked_worker_that_never_closes_its_writer_says_so(run_script):
    result = run_script("""
        import multiprocessing

        def work():
            global table
            table = embtier.open("store").create_table("t", 1)

        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    """)
    assert result.stderr.count("was not closed") == 1
