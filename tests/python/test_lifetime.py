"""Closing, threads, forks, exits and signals. What could crash runs in a process of its own."""

import copy
import pickle
import threading

import numpy as np
import pytest

import embtier

TABLE_CALLS = [
    len,
    lambda t: t.step,
    lambda t: t.info(),
    lambda t: t.lookup([1]),
    lambda t: t.lookup(np.array([1])),
    lambda t: t.lookup_pooled([1], [0, 1]),
    lambda t: t.apply([1], [[1]]),
    lambda t: t.upsert([1], [[1]]),
    lambda t: t.remove([1]),
    lambda t: t.contains([1]),
    lambda t: t.prefetch([1]),
    lambda t: t.export(),
    lambda t: t.restrict(0),
    lambda t: t.store.lookup_many([embtier.Feature(t, [1])]),
    lambda t: t.store.create_table("u", source=t),
]
STORE_CALLS = [
    list,
    lambda s: s["t"],
    lambda s: s.__enter__(),
    lambda s: s.create_table("u", 1),
    lambda s: s.lookup_many([]),
    lambda s: s.commit(),
    lambda s: s.meta,
    lambda s: s.compact(),
    lambda s: s.refresh(),
    lambda s: s.stats(),
]


@pytest.fixture
def table(store):
    table = store.create_table("t", 1, embtier.SGD(1), embtier.Constant(0))
    table.upsert([1, 2, 3], np.ones((3, 1)))
    return table


def test_a_closed_store_refuses_every_call(store, table):
    scan, dropped_scan = table.scan(1), table.scan(1)
    next(scan), next(dropped_scan)
    store.close()
    store.close()
    store.abandon()
    for calls, subject in (TABLE_CALLS, table), (STORE_CALLS, store), ([next], scan):
        for call in calls:
            with pytest.raises(embtier.ClosedError, match="is closed"):
                call(subject)
    dropped_scan.close()
    assert "closed" in repr(table)


def test_a_dropped_table_refuses_every_call_even_if_its_name_returns(store, table):
    scan = table.scan(1)
    next(scan)
    store.drop_table("t")
    assert store.create_table("t", 9).lookup([1]).shape == (1, 9)
    for call in [*TABLE_CALLS, lambda _: next(scan)]:
        with pytest.raises(embtier.NotFoundError):
            call(table)


def test_handles_cannot_be_pickled_or_copied(store, table):
    for subject in store, table:
        for duplicate in pickle.dumps, copy.copy, copy.deepcopy:
            with pytest.raises(TypeError, match="cannot be pickled or copied"):
                duplicate(subject)


def test_a_forgotten_store_lives_as_long_as_its_tables_then_warns_and_abandons(tmp_path):
    table = embtier.open(tmp_path).create_table("t", 1)
    table.store.commit()
    table.upsert([1], [[1]])
    with pytest.warns(embtier.AbandonedWarning, match="not closed"):
        del table
    with embtier.open(tmp_path) as store:
        assert len(store["t"]) == 0


def test_threads_lose_no_update(table):
    def work():
        for _ in range(1000):
            table.apply([7], [[1]])

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        table.upsert(np.arange(10, 50_000), np.zeros((49_990, 1), np.float32))
    assert table.lookup(7) == -8000


def test_close_waits_for_other_threads_and_keeps_what_they_did(run_script):
    run_script("""
        from concurrent.futures import ThreadPoolExecutor
        import time

        keys, ones = np.arange(20_000), np.ones((20_000, 8), np.float32)

        def repeat(call):
            for count in range(10**9):
                try:
                    call()
                except embtier.ClosedError:
                    return count

        with ThreadPoolExecutor(6) as pool:
            for round in range(10):
                store = embtier.open(str(round), "1MiB")
                t = store.create_table("t", 8, embtier.SGD(1), embtier.Constant(0))
                calls = lambda: t.apply(keys, ones), lambda: t.lookup(keys), t.export, t.info
                counts = [pool.submit(repeat, call) for call in calls]
                while t.step == 0:
                    time.sleep(0.001)
                for closing in [pool.submit(store.close) for _ in range(2)]:
                    closing.result()
                steps, *_ = [count.result() for count in counts]
                with embtier.open(str(round)) as store:
                    assert (store["t"].lookup(keys) == -steps).all()
    """)


def test_close_waits_for_the_compiled_lookups_that_are_under_way(store, table):
    gate, keys, stop = store._handle.gate, np.ones(100_000, np.int64), threading.Event()

    def look_up():
        for _ in range(10_000):
            stop.is_set() or table.lookup(keys)

    (reader := threading.Thread(target=look_up)).start()
    while not gate.lookups:
        assert reader.is_alive(), "no lookup was counted"
    stop.set()
    reader.join()
    assert gate.lookups == 0

    gate.lookups = 1  # This stands for a lookup that has passed the gate, but holds no lock yet.
    (closer := threading.Thread(target=store.close)).start()
    closer.join(0.2)
    was_kept, gate.lookups = bool(store._handle.pointer), 0
    closer.join()
    assert was_kept and not store._handle.pointer


def test_calls_release_the_gil(run_script):
    run_script("""
        import sys, threading

        sys.setswitchinterval(1000)  # No thread now runs unless the one before lets it.
        with embtier.open(None) as store:
            table, seen = store.create_table("t", 16), []
            keys, out = np.arange(100_000), np.empty((100_000, 16), np.float32)
            gate = threading.Lock()
            gate.acquire()
            threading.Thread(target=lambda: seen.append(gate.acquire())).start()
            gate.release()
            for _ in range(1000):
                seen or table.lookup(keys, out=out)
            assert seen
    """)


def test_a_forked_child_is_refused_and_leaves_the_parent_whole(run_script):
    result = run_script("""
        import os, sys, threading, warnings

        warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
        store = embtier.open("store", "1MiB")
        table = store.create_table("t", 64)
        keys, rows = np.arange(9000), np.ones((9000, 64), np.float32)
        table.upsert(keys, rows)
        store.commit()
        scan = table.scan(10)
        count = len(next(scan)[0])
        stop = threading.Event()

        def read():
            while not stop.is_set():
                table.lookup(keys)

        reader = threading.Thread(target=read)
        reader.start()
        for closes in False, True:
            if os.fork() == 0:
                for call in lambda: table.lookup(keys), store.commit, store.compact, scan.__next__:
                    try:
                        call()
                        sys.exit("the child's call went through")
                    except embtier.ForkedError:
                        pass
                with embtier.open("store", readonly=True) as own:
                    assert len(own["t"]) == 9000
                if closes:
                    store.close()
                sys.exit(0)
            assert os.wait()[1] == 0
        stop.set()
        reader.join()
        assert count + sum(len(part[0]) for part in scan) == 9000
        assert (table.lookup(keys) == rows).all()
        store.close()
    """)
    assert result.stderr == ""


@pytest.mark.parametrize("busy", [False, True])
def test_exit_with_a_live_store_warns_once_and_keeps_the_last_commit(run_script, tmp_path, busy):
    result = run_script(f"""
        import threading

        table = embtier.open("store", "1MiB").create_table("t", 64)
        table.store.commit()
        keys, rows = np.arange(9000), np.ones((9000, 64), np.float32)
        table.upsert(keys, rows)
        scan = table.scan(1)
        next(scan)

        def write():
            while True:
                table.upsert(keys, rows)

        if {busy}:
            threading.Thread(target=write, daemon=True).start()
    """)
    assert result.stderr.count("was not closed") == 1 and "Traceback" not in result.stderr
    with embtier.open(tmp_path / "store") as store:
        assert len(store["t"]) == 0


def test_an_exit_handler_may_still_save(run_script, tmp_path):
    result = run_script("""
        import atexit

        atexit.register(lambda: (store.snapshot("last"), store.close()))
        store = embtier.open("store")
        store.create_table("t", 1)
    """)
    assert result.stderr == ""
    with embtier.open(tmp_path / "last") as store:
        assert "t" in store


def test_a_signal_handler_may_close_the_store(run_script):
    run_script("""
        import signal

        signal.signal(signal.SIGALRM, lambda *_: store.close())
        keys, ones = np.arange(5000), np.ones((5000, 8), np.float32)
        for round in range(10):
            store = embtier.open(str(round))
            table = store.create_table("t", 8, embtier.SGD(1), embtier.Constant(0))
            signal.setitimer(signal.ITIMER_REAL, 0.001 + round / 1000)
            steps = 0
            try:
                while True:
                    table.apply(keys, ones)
                    steps += 1
                    table.expire(1000)
            except embtier.ClosedError:
                pass
            with embtier.open(str(round)) as store:
                assert (store["t"].lookup(keys) == -steps).all()
    """)


def test_ctrl_c_stops_long_calls_and_they_change_nothing(run_script):
    """The signal is real. It is sent at the engine's first poll, so that no timing decides."""
    run_script("""
        import os, signal, tempfile, time
        from embtier import _c

        store = embtier.open("store", "1MiB", segment_bytes="256KiB", background=False)
        table = store.create_table("t", 16)
        keys, rows = np.arange(20_000), np.ones((20_000, 16), np.float32)
        table.upsert(keys, rows)
        table.step = 5
        store.snapshot("base")
        table.upsert(keys[::4], rows[::4] * 2)
        store.export_delta("delta", "base")
        embtier.restore("base", "copy")
        copy = embtier.open("copy")

        # Within a file system these only make links, and are soon over.
        elsewhere = tempfile.TemporaryDirectory(dir="/dev/shm")
        far = elsewhere.name + "/new"
        copying = "store.snapshot(far)", "embtier.restore('base', far)"

        def state():
            exported = [part.tobytes() for s in (store, copy) for part in s["t"].export()]
            return exported, list(store), sorted(os.listdir()), os.listdir(elsewhere.name)

        callback = _c.ShouldStop

        def signalling(should_stop):
            def poll(context):
                if not polled:
                    polled.append(os.kill(os.getpid(), signal.SIGINT))
                    while not should_stop(context):
                        time.sleep(0.001)
                return should_stop(context)

            return callback(poll)

        _c.ShouldStop, before = signalling, state()
        for call in [
            "embtier.open('base')",
            "embtier.verify('store')",
            *(copying if os.stat(elsewhere.name).st_dev != os.stat(".").st_dev else []),
            "store.export_delta('new', 'base')",
            "copy.apply_delta('delta')",
            "store.compact()",
            "store.create_table('u', source=table)",
            "table.restrict(5)",
            "table.expire(0)",
            "table.remove_small(100)",
        ]:
            polled = []
            try:
                # Python would exit by SIGINT if the last text that it evaluated was interrupted.
                eval(compile(call, "call", "eval"))
                raise AssertionError(f"{call} was not stopped")
            except KeyboardInterrupt:
                assert state() == before, call
        _c.ShouldStop = callback
        embtier.open("base").close()  # The stopped open left no lock.
        assert table.restrict(5) == 19_995
        store.close()
        copy.close()
    """)


def test_ctrl_c_at_any_moment_leaves_a_store_that_closes(run_script):
    run_script("""
        import faulthandler, random, signal

        faulthandler.dump_traceback_later(30, exit=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(1)
        for _ in range(300):
            store = embtier.open(None, "1MiB", threads=1)
            table = store.create_table("t", 4)
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3), 0.05)
                while True:
                    table.upsert([1], [[1, 2, 3, 4]])
                    table.export()
                    table.expire(9)
                    store.create_table("u", 1)
                    store.drop_table("u")
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
            store.close()
    """)
