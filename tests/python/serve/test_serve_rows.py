"""A served table returns what a local table does."""

import multiprocessing
import threading

import numpy as np
import pytest
import redis
from served import encode, row, rows_of

import embtier

SPECIAL = np.array([0, -1, -2, -(2**63), 2**63 - 1])


def train(table, rng, restricts=True):
    """Return all that the table's methods return."""
    seen = []
    for _ in range(6):
        keys = np.concatenate([SPECIAL, rng.integers(0, 3000, 995)])
        offsets = np.sort(np.r_[0, rng.integers(0, 1000, 49), 1000])
        weights, found = rng.random(1000), np.empty(1000, bool)
        bags = keys, offsets, rng.normal(size=(50, 129)), "sqrtn", weights
        table.prefetch(keys)
        seen += [table.lookup(keys.reshape(10, 100)), table.lookup(keys, "zeros", max_norm=0.1)]
        seen += [table.lookup_pooled(keys, offsets, "mean", weights, found=found, padding_key=-1)]
        seen += [found.copy(), table.weight_gradients(*bags, missing="zeros")]
        table.apply(keys, rng.normal(size=(1000, 129)), clip_norm=3, gradient_scale=1 / 3)
        table.apply_pooled(*bags, lr=0.3, clip_value=0.5, padding_key=0, max_norm=0.5)
        table.upsert(keys[5:9].astype(np.int32), rng.normal(size=(4, 129)))
        seen += [table.remove(keys[9:60]), table.contains(keys), len(table), table.step]
        seen += [table.insert(keys, rng.normal(size=(1000, 129)), found=found), found]
    table.apply([], [])
    seen += [*table.topk(rng.normal(size=(3, 129)), k=5), table.max_rows, table.expire_after]
    seen += [table.lookup([]), table.lookup(5), table.lookup_pooled([], [0, 0]), -1 in table]
    seen += [table.expire(9), table.remove_small(1)]
    seen += [table.restrict(1500, "timestamp")] if restricts else []
    return [*seen, *table.export(), table.step]


def test_the_client_trains_to_the_same_bits_as_a_local_table(serve, tmp_path):
    options = {"dim": 129, "optimizer": embtier.Adam(0.1, amsgrad=True), "seed": 2**64 - 1}
    with embtier.open(tmp_path / "s") as store:
        store.create_table("é t", **options)
    server = serve(tmp_path / "s", "--writable", "--dram", "1MiB")
    with embtier.connect(port=server.port) as remote, embtier.open(None) as local:
        ours, theirs = remote["é t"], local.create_table("é t", **options)
        expected = train(theirs, np.random.default_rng(1))
        for got, wanted in zip(train(ours, np.random.default_rng(1)), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
        assert ours.info().items() <= theirs.info().items()
        assert list(remote) == ["é t"] and "x" not in remote
        assert (remote.lookup_many({"é t": [[7]]})["é t"] == theirs.lookup([[7]])).all()
        assert max(len(keys) for keys, _ in ours.scan(100)) == 100
    assert server.metric("ssd_rows_read_total") > 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "int32", "int64", "float64"])
def test_a_value_is_the_row_that_a_lookup_gives(serve, tmp_path, dtype):
    with embtier.open(tmp_path / "s") as store:
        table = store.create_table("t", dim=3, dtype=dtype)
        table.upsert(SPECIAL, np.arange(15).reshape(5, 3) * 37)
        expected = table.lookup(SPECIAL)
    port = serve(tmp_path / "s").port
    values = redis.Redis("127.0.0.1", port).mget([f"t:{key}" for key in SPECIAL])
    assert b"".join(values) == expected.tobytes()
    np.testing.assert_array_equal(
        embtier.connect(port=port)["t"].lookup(SPECIAL), expected, strict=True
    )


@pytest.mark.parametrize("protocol", [2, 3])
def test_large_mgets_of_one_table_frame_each_row_and_nil(serve, tmp_path, protocol):
    """The engine writes such rows straight into the replies, for some sizes of row."""
    shapes = [(64, "float32"), (24, "float32"), (250, "float32"), (33, "float16"), (25, "int8")]
    shapes += [(13, "int64"), (25, "int32"), (124, "float64")]
    rng, nil, values = np.random.default_rng(0), b"_\r\n" if protocol == 3 else b"$-1\r\n", []
    with embtier.open(tmp_path / "s") as store:
        for t, (dim, dtype) in enumerate(shapes):
            table = store.create_table(str(t), dim=dim, dtype=dtype)
            table.upsert(np.arange(100), rng.integers(0, 100, (100, dim)))
            rows = table.lookup(np.arange(100))
            values.append([b"$%d\r\n%s\r\n" % (x.nbytes, x.tobytes()) for x in rows] + [nil] * 100)
    server = serve(tmp_path / "s")
    lines = [server.line() for _ in range(4)]
    for line in lines:
        line("HELLO", protocol)
    # The first round reads the SSD, on a worker.
    for t in [*range(len(shapes))] * 3:
        asked = [
            rng.integers(*span, rng.integers(32, 300))
            for span in ((0, 100), (0, 105), (0, 200), (100, 200))
        ]
        for line, keys in zip(lines, asked, strict=True):
            line.send(encode("MGET", *(f"{t}:{key}" for key in keys)))
        for line, keys in zip(lines, asked, strict=True):
            assert line.reply() == b"*%d\r\n" % len(keys) + b"".join(values[t][k] for k in keys)


def test_an_id_that_is_no_int64_is_hashed_as_text(serve, path):
    words = ["the", "é", "+1", "1.0", " 1", "-", "", str(-(2**63) - 1), str(2**64 + 1)]
    keys = [*embtier.hash_strings(words), 1]
    with embtier.open(path) as store:
        store["a:b"].upsert(keys, rows_of(keys, 2))
    client = redis.Redis("127.0.0.1", serve(path).port)
    values = client.mget([f"a:b:{word}" for word in [*words, "0" * 30 + "1"]])
    assert b"".join(values) == rows_of(keys, 2).tobytes()


def test_no_update_is_lost_among_workers(serve, tmp_path):
    with embtier.open(tmp_path / "s") as store:
        store.create_table("t", 1, embtier.SGD(lr=1), embtier.Constant(0))
    table = embtier.connect(port=serve(tmp_path / "s", "--writable").port)["t"]
    workers = [
        threading.Thread(target=lambda: [table.apply([7], [[1]]) for _ in range(100)])
        for _ in range(8)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert table.lookup(7) == -800 and table.step == 800


KEYS = [f"{table}:{i}" for table in "tu" for i in range(300)]


def by_mset(client, value):
    client.mset(dict.fromkeys(KEYS, value))
    client.delete(*KEYS)


def by_transaction(client, value):
    transaction = client.pipeline()
    for key in KEYS:
        transaction.set(key, value)
    transaction.execute()


def by_set(client, value):
    for i in range(30):
        client.set("u:1", value[:4] + row(i))


def by_mget(client):
    return client.mget(KEYS)


def in_a_transaction(client):
    transaction = client.pipeline()
    for _ in range(100):
        transaction.get("u:1").exists("u:1")
    return transaction.execute()[::2]


@pytest.mark.parametrize(
    ("write", "read"), [(by_mset, by_mget), (by_transaction, by_mget), (by_set, in_a_transaction)]
)
def test_no_reader_sees_half_of_a_write(serve, path, write, read):
    client = redis.Redis("127.0.0.1", serve(path, "--writable", "--commit-every", 0.05).port)
    writer = multiprocessing.get_context("fork").Process(
        target=lambda: [write(client, row(i, 0)) for i in range(150)]
    )
    writer.start()
    while writer.is_alive():
        assert len(set(read(client))) == 1
    assert writer.exitcode == 0


def test_a_bad_request_changes_nothing_and_spoils_no_neighbour(serve, path):
    with embtier.open(path) as store:
        store.create_table("half", dim=2, dtype="float16")
    line = serve(path, "--writable").line()
    one, good = np.int64(1).tobytes(), row(1, 2)
    refused = {
        ("SET", "t:1", b"short"): b"has 5 bytes, but a row of table 't' has 8",
        ("SET", "t:1", good, "EX", 5): b"NX or XX",
        ("SET", "bare", good): b"table:id",
        ("MSET", "t:1", good, "none:1", good): b"-NOTFOUND",
        ("MSET", "t:1", good, "half:1", row(1, 1e6)): b"float16 cannot hold",
        ("EMB.LOOKUP", "t", b"1234567"): b"no multiple of 8",
        ("EMB.LOOKUP", "t", one, "\r\n+OK", 1): b"no option",
        ("EMB.LOOKUP", "t", one, "LR", 1): b"no option 'LR'",
        ("EMB.LOOKUP", "t", one, "MISSING"): b"no value",
        ("EMB.LOOKUP_POOLED", "t", one, b""): b"offsets is empty",
        ("EMB.LOOKUP_POOLED", "t", one, one + one): b"must run from 0",
        ("EMB.APPLY", "t", one, good + good): b"has 16 bytes, but must have 8",
        ("EMB.APPLY", "t", one, row(1, np.nan)): b"finite",
        ("EMB.APPLY", "t", one, good, "LR", "0,1"): b"takes a number",
        ("SCAN", 12345): b"start again from 0",
    }
    for i, (request, cause) in enumerate(refused.items()):
        around = encode("SET", "u:1", row(i, 0)), encode("GET", "u:1")
        line.send(
            around[0] + encode(*request) + around[0] + around[1] + encode(*request) + around[1]
        )
        replies = [line.reply() for _ in range(6)]
        assert replies[1][:1] == b"-" and cause in replies[1] and replies[4] == replies[1]
        assert replies[0] == replies[2] == b"+OK\r\n"
        assert replies[3] == replies[5] == b"$8\r\n" + row(i, 0) + b"\r\n"
    assert line("DBSIZE") == b":1\r\n"


def test_a_damaged_row_is_an_error_for_its_own_request(serve, path):
    with embtier.open(path) as store:
        store["t"].upsert([1, 2, 3], [[1, 1], [1234.5, 6789.5], [3, 3]])
    segment = next(file for file in path.glob("*.segment") if row(1234.5) in file.read_bytes())
    segment.write_bytes(segment.read_bytes().replace(row(1234.5), row(1234.25)))
    server = serve(path)
    line = server.line()
    line.send(b"GET t:1\nGET t:2\nGET t:3\n")
    assert [line.reply()[:8] for _ in range(3)] == [
        b"$8\r\n" + row(1),
        b"-CORRUPT",
        b"$8\r\n" + row(3),
    ]
    with pytest.raises(embtier.CorruptError):
        embtier.connect(port=server.port)["t"].lookup([2])


def test_a_cursor_works_once_and_the_oldest_gives_way(serve, path):
    with embtier.open(path) as store:
        store["t"].upsert(np.arange(50), np.ones((50, 2)))
    client = redis.Redis("127.0.0.1", serve(path).port)
    cursors = [client.scan(0, count=1)[0] for _ in range(65)]
    assert len(client.scan(cursors[1], count=100)[1]) == 49
    for spent in cursors[:2]:
        with pytest.raises(redis.ResponseError, match="invalid cursor"):
            client.scan(spent)


def test_the_client_raises_what_a_local_table_would(serve, path):
    server = serve(path, EMBTIER_PASSWORD="pw")
    for wrong in None, "no":
        with pytest.raises(PermissionError):
            embtier.connect(port=server.port, password=wrong)
    remote = embtier.connect(port=server.port, password="pw")
    with pytest.raises(embtier.NotFoundError):
        remote["none"]
    with pytest.raises(embtier.ReadOnlyError, match="--writable"):
        remote["t"].remove([1])
    with pytest.raises(embtier.InvalidError, match="offsets"):
        remote["t"].lookup_pooled([1], [0, 2])
    with pytest.raises(TypeError):
        remote["t"].lookup([1.5])
    server.stop()
    with pytest.raises(ConnectionError):
        remote.commit()
