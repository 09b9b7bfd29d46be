"""The frozen hash, and resharding from the shell and from Python."""

import json
import os
import pty
import resource
import signal
import subprocess
import termios
import time

import numpy as np
import pytest
import xxhash

import embtier
from embtier import reshard, shard_keys
from embtier._c import installed_file

SPECIAL = [0, -1, -2, -(2**63), 2**63 - 1]
GOLDEN = [51067, 20753, 30713, 33423, 41523]  # Their shards, of 65,536.
TRAINED = {
    "adam": {"dim": 17, "optimizer": embtier.Adam(lr=0.01, amsgrad=True), "seed": 0},
    "half": {"dim": 3, "optimizer": embtier.RowWiseAdagrad(lr=0.1), "dtype": "float16"},
    "brain": {"dim": 1, "optimizer": embtier.SGD(lr=0.1), "dtype": "bfloat16"},
    "shy": {"dim": 2, "optimizer": embtier.Adagrad(lr=0.1), "admit_after": 3},
    "wide": {"dim": 300, "optimizer": embtier.Ftrl(lr=0.1), "max_batch": 200_000},
}
STORED = ["int8", "int32", "int64", "float64"]
KEYS = np.concatenate([SPECIAL, np.random.default_rng(1).integers(-(2**63), 2**63, 3000)])


def by_the_manual(keys, shards):
    hashes = (xxhash.xxh3_64_intdigest(int(key).to_bytes(8, "little", signed=True)) for key in keys)
    return np.array([each * shards >> 64 for each in hashes], np.int64)


def command(*arguments):
    return [installed_file("bin/embtier"), "reshard", *map(str, arguments)]


def run(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBTIER_BUILD", installed_file("bin/embtier").removesuffix("bin/embtier"))
    monkeypatch.chdir(tmp_path)


def make(path, keys=(), meta=b"", step=0, name="t", **options):
    with embtier.open(path) as store:
        table = store.create_table(name, **{"dim": 2} | options)
        table.upsert(keys, np.ones((len(keys), table.dim), np.float32))
        table.step = step
        store.commit(meta)


def train(stores, steps):
    """Each store takes its share of the same batches."""
    for step in steps:
        random = np.random.default_rng(step)
        keys = np.concatenate([SPECIAL, random.choice(KEYS, 1500)])
        shards = by_the_manual(keys, len(stores))
        for name, options in TRAINED.items():
            gradients = random.normal(size=(len(keys), options["dim"])).astype(np.float32)
            for shard, store in enumerate(stores):
                store[name].apply(keys[shards == shard], gradients[shards == shard])


def start(paths):
    stores = [embtier.open(path) for path in paths]
    rows, shards = np.arange(len(KEYS) * 5).reshape(-1, 5) ** 2, by_the_manual(KEYS, len(paths))
    for shard, store in enumerate(stores):
        for name, options in list(TRAINED.items())[:: -1 if shard else 1]:
            store.create_table(name, **options)
        for dtype in STORED:
            own = rows[shards == shard].astype("float32" if dtype == "int8" else dtype)
            store.create_table(dtype, 5, dtype=dtype).upsert(KEYS[shards == shard], own)
        store.create_table("empty", 4).step = 9
    train(stores, range(3))
    return stores


def assert_are_shards_of(stores, whole):
    for name, table in whole.tables.items():
        keys, rows = table.export(state=True, stored=True)
        shards = by_the_manual(keys, len(stores))
        for shard, store in enumerate(stores):
            own_keys, own_rows = store[name].export(state=True, stored=True)
            assert own_keys.tolist() == keys[shards == shard].tolist()
            assert own_rows.tobytes() == rows[shards == shard].tobytes()
            sizes = {"rows": None, "waiting_keys": None}
            assert store[name].info() | sizes == table.info() | sizes
        waiting = sum(store[name].info()["waiting_keys"] for store in stores)
        assert waiting == table.info()["waiting_keys"]


def test_the_hash_is_frozen():
    assert shard_keys(SPECIAL, 65536).tolist() == GOLDEN
    for shards in 1, 2, 3, 16, 65536:
        assert shard_keys(KEYS, shards).tolist() == by_the_manual(KEYS, shards).tolist()
    assert shard_keys(np.int32([[-2], [0]]), 65536).tolist() == [[GOLDEN[2]], [GOLDEN[0]]]
    assert shard_keys([], 3).shape == (0,)
    assert np.bincount(shard_keys(np.arange(16000) * 16, 16)).min() > 900
    for shards in 0, 65537:
        with pytest.raises(ValueError, match="shards"):
            shard_keys([1], shards)


@pytest.mark.parametrize("before, after", [(2, 3), (2, 1), (1, 4)])
def test_new_shards_hold_all_state_and_train_on_to_the_same_bits(before, after):
    (whole,) = start(["whole"])
    assert whole["shy"].info()["waiting_keys"] > 1000 and len(whole["shy"]) > 50
    old, new = [f"old{i}" for i in range(before)], [f"new/{i}" for i in range(after)]
    for number, store in enumerate(start(old)):
        store.commit(b"\0position" if number == before - 1 else b"")
        store.close()
    result = run(*old, "--json", "--into", *new)
    keys = whole.stats()["rows"] + whole["shy"].info()["waiting_keys"]
    assert json.loads(result.stdout) == {"from": old, "into": new, "keys": keys, "missing_share": 0}
    assert sorted(os.listdir("new")) == [str(i) for i in range(after)]

    stores = [embtier.open(path) for path in new]
    assert [store.meta for store in stores] == [b"\0position"] * after
    assert_are_shards_of(stores, whole)
    assert sum(store["adam"].contains(SPECIAL) for store in stores).tolist() == [1] * 5
    train(stores, range(3, 5))
    train([whole], range(3, 5))
    assert_are_shards_of(stores, whole)
    for store in whole, *stores:
        store.abandon()


@pytest.mark.parametrize(
    "other, words",
    [
        ({"dim": 3}, "in 'b', table 't' exists with dim 3, not 2 as in 'a'"),
        ({"seed": 5}, "seed 5"),
        ({"optimizer": embtier.SGD(lr=0.5)}, "optimizer.lr 0.5"),
        ({"admit_after": 2}, "admit_after 2"),
        ({"name": "u"}, "'a' has table 't' and 'b' does not"),
        ({"step": 4}, "at step 0 in 'a', but at step 4 in 'b'"),
        ({"meta": b"two"}, "different meta"),
        ({"keys": [3, 2]}, "key 2 of table 't' is in"),
    ],
)
def test_stores_that_do_not_belong_together_are_refused(other, words):
    make("a", [1, 2], b"one")
    make("b", **other)
    os.mkdir("x")
    result = run("a", "b", "--into", "x", "y", "--json")
    assert result.returncode == 1 and words in json.loads(result.stdout)["error"]
    assert sorted(os.listdir()) == ["a", "b", "x"] and not os.listdir("x")


@pytest.mark.parametrize("applies", [(1, 2), (2, 1), (1, 1)])
def test_a_waiting_key_may_not_be_in_two_sources_either(applies):
    for path, count in zip("ab", applies, strict=True):
        with embtier.open(path) as store:
            table = store.create_table("t", 1, admit_after=2)
            for step in range(2):
                table.apply([7][: step < count], [[1.0]][: step < count])
    with pytest.raises(embtier.MismatchError, match="key 7 of table 't'"):
        reshard(["a", "b"], ["x"])


@pytest.mark.parametrize(
    "arguments, missing",
    [
        ("0 1 2 3 --into x y", 0),
        ("0 1 3 --into x y", 0.25),
        ("1 2 --into x", 0.5),
        ("0 1 --into x -", 0),  # These two hold all of that target's keys.
        ("0 1 --into x y -", 1 / 6),
        ("odd --into x", 0),
        ("few --into x", 0),
    ],
)
def test_a_source_that_was_left_out_is_refused_unless_that_is_meant(arguments, missing):
    for shard in range(4):
        make(str(shard), KEYS[by_the_manual(KEYS, 4) == shard])
    make("odd", KEYS[KEYS % 2 == 1])
    make("few", SPECIAL)
    if missing:
        before, result = os.listdir(), run(*arguments.split())
        assert result.returncode == 1 and "left out" in result.stderr and os.listdir() == before
    result = run(*arguments.split(), "--json", *["--partial"] * (missing > 0))
    assert json.loads(result.stdout)["missing_share"] == pytest.approx(missing, abs=0.005)


@pytest.mark.parametrize("partitioner", [None, lambda keys, shards: keys % shards])
def test_python_refuses_a_missing_source_too(partitioner):
    keys = KEYS[by_the_manual(KEYS, 2) == 0]
    make("half", keys)
    with pytest.raises(embtier.MismatchError, match="left out"):
        reshard(["half"], ["x", "y"], partitioner)
    assert os.listdir() == ["half"]
    reshard(["half"], ["x"], partitioner, partial=True)
    with embtier.open("x") as store:
        assert store["t"].export()[0].tolist() == sorted(keys)


def test_differing_meta_can_be_dropped():
    make("a", [1], b"one")
    make("b", [2], b"two")
    assert run("a", "b", "--into=x", "--drop-meta").returncode == 0
    with embtier.open("x") as store:
        assert store.meta == b"" and len(store["t"]) == 2


@pytest.mark.parametrize(
    "arguments, status, words",
    [
        ("a --into x a", 1, "not an empty directory"),
        ("a --into x file", 1, "not an empty directory"),
        ("a --into x link", 1, "cannot be replaced"),
        ("a --into x ./x/", 1, "named twice"),
        ("a --into x x/y", 1, "holds another"),
        ("a --into x/y x", 1, "not an empty directory"),
        ("a a --into x", 1, "name each store once"),
        ("a nowhere --into x", 1, "nowhere"),
        ("a --into - -", 1, "left out"),
        ("a x", 2, "the new stores are missing"),
        ("--into x", 2, "the sources are missing"),
        ("a --into x --fast", 2, "not a flag"),
    ],
)
def test_a_bad_command_line_changes_nothing(tmp_path, arguments, status, words):
    make("a", [1, 2])
    (tmp_path / "file").touch()
    os.mkdir("empty")
    os.symlink("empty", "link")
    before = {path for path in tmp_path.rglob("*") if path.is_file()}
    result = run(*arguments.split())
    assert result.returncode == status and words in result.stderr
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == before
    assert not list(tmp_path.rglob("*.partial"))


def test_damage_and_a_failed_write_leave_no_target(tmp_path):
    make("a", KEYS, dim=64)

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))

    result = run("a", "--into", "x", "y", preexec_fn=limit_files)
    assert result.returncode == 1 and "too large" in result.stderr and os.listdir() == ["a"]
    with max(tmp_path.glob("a/*.segment"), key=os.path.getsize).open("r+b") as file:
        file.seek(50_000)
        file.write(b"damage")
    result = run("a", "--into", "x", "y")
    assert result.returncode == 1 and "checksum" in result.stderr and os.listdir() == ["a"]


def test_progress_shows_and_a_signal_leaves_no_target():
    make("a", KEYS)
    screen, terminal = pty.openpty()
    termios.tcflow(terminal, termios.TCOOFF)  # It cannot finish until it has shown progress.
    with subprocess.Popen(command("a", "--into", "x", "y"), stderr=terminal) as process:
        deadline = time.monotonic() + 20  # One that fails at once waits to print its error.
        while not os.path.exists("y") and time.monotonic() < deadline:
            time.sleep(0.001)
        process.send_signal(signal.SIGTERM)
        time.sleep(0.05)  # The engine asks whether to stop every 20 ms.
        termios.tcflow(terminal, termios.TCOON)
    assert process.returncode == -signal.SIGTERM and os.listdir() == ["a"]
    assert b"Opening" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


def test_a_host_can_make_its_own_shard_beside_a_writer():
    make("a", KEYS)
    with embtier.open("a") as writer:
        writer["t"].remove(KEYS)
        assert "shard 1 of 3: x" in run("a", "--into", "-", "x", "-").stdout
    with embtier.open("x") as store:
        assert store["t"].export()[0].tolist() == sorted(KEYS[by_the_manual(KEYS, 3) == 1])


def test_a_partitioner_places_the_keys_or_its_failure_is_raised():
    make("a", range(-4, 5))
    reshard(["a"], [None, "odd"], lambda keys, shards: keys % shards)
    with embtier.open("odd") as store:
        assert store["t"].export()[0].tolist() == [-3, -1, 1, 3]
    for partitioner, error, words in [
        (lambda keys, _: keys, ValueError, "run from 0 to 1"),
        (lambda keys, _: keys / 2, TypeError, "an integer for each"),
        (lambda keys, _: 1 // 0, ZeroDivisionError, "zero"),
    ]:
        with pytest.raises(error, match=words):
            reshard(["a"], ["x", "y"], partitioner)
    with pytest.raises(TypeError, match="list of paths"):
        reshard("a", ["x"])
    assert sorted(os.listdir()) == ["a", "odd"]


def test_max_rows_is_shared_out_and_costs_no_row():
    halves = by_the_manual(KEYS, 2)
    for shard in 0, 1:
        make(f"old{shard}", KEYS[halves == shard], max_rows=2000, expire_after=9)
    make("full", KEYS, max_rows=len(KEYS), expire_after=9)
    fullest = np.bincount(by_the_manual(KEYS, 4)).max()
    assert fullest > len(KEYS) // 4 + 1
    cases = [(["old0", "old1"], 1, 4000), (["old0", "old1"], 3, 1333), (["full"], 4, fullest)]
    for sources, count, max_rows in cases:
        rows = 0
        for shard in range(count):  # Each is made alone, as on a host of its own.
            path = f"{shard}of{count}"
            reshard(sources, [path if each == shard else None for each in range(count)])
            with embtier.open(path) as store:
                table = store["t"]
                table.apply([], [])
                assert (table.max_rows, table.expire_after) == (max_rows, 9)
                rows += len(table)
        assert rows == len(KEYS)
