"""Ids by name: text tables, colons in ids and in tables' names, and ids past int64."""

import random
import shutil

import numpy as np
import pytest
import redis
from served import encode, row, rows_of, until

import embtier

PIECES = [b"0", b"7", b"007", b"-", b":", b"b", b"b:", b" ", b"\t", b"\0", b"\r\n", b"\xff", b"*"]
PIECES += [b"[", b"]", b"\\", b"^", b"urn:li:", b"10:30", "東京".encode(), "é".encode(), b"9" * 19]


def random_ids(rng, count):
    ids = {b"".join(rng.choices(PIECES, k=rng.randint(0, 4))) for _ in range(count)}
    return sorted(ids | {b"", b"007", b"7", b"x" * 65535})


@pytest.fixture
def texts(tmp_path):
    """A store with the empty text tables a and sku, and the int64 table n."""
    with embtier.open(tmp_path / "texts") as store:
        for name in "a", "sku":
            store.create_table(name, dim=2, key_type="text")
        store.create_table("n", dim=2)
    return tmp_path / "texts"


def test_a_text_table_holds_and_matches_keys_as_redis_does(serve, texts, real_redis):
    rng = random.Random(1)
    server = serve(texts, "--writable")
    ours, theirs = clients = [redis.Redis("127.0.0.1", x) for x in (server.port, real_redis())]
    keys = [table + id for id in random_ids(rng, 600) for table in (b"a:", b"sku:")]
    pipelines = [client.pipeline(transaction=False) for client in clients]
    for step in range(1500):
        key, some, value = rng.choice(keys), rng.choices(keys, k=3), row(step, 1)
        requests = [("SET", key, value), ("SETNX", key, value), ("SET", key, value, "XX")]
        requests += [("MSET", *(x for k in some for x in (k, value))), ("MGET", *some)]
        request = rng.choice([*requests, ("DEL", *some), ("STRLEN", key)])
        for pipeline in pipelines:
            pipeline.execute_command(*request)
    assert pipelines[0].execute() == pipelines[1].execute()

    # Redis orders a range's bytes as a C char does, so the ranges here are of ASCII.
    wildcards = [b"*", b"*", b"?", b"[0-7]", b"[^:b]", b"[7-0]", b"\\*", b"[\\]^]", b"[!b]", b"\0"]
    patterns = [b"*", b"a:", b"sku:007", b"sk*", b"a:*[0", b"a:*\\", b"skus:*", b"a:[]*"]
    patterns += [b"a:" + b"".join(rng.choices(wildcards, k=rng.randint(1, 4))) for _ in range(60)]
    for pattern in patterns:
        assert sorted(ours.scan_iter(pattern, 700)) == sorted(theirs.keys(pattern)), pattern

    expected = {key[4:]: theirs.get(key) for key in theirs.keys("sku:*")}
    server.stop()
    with embtier.open(texts, readonly=True) as store:
        ids, rows = store["sku"].export()
    found = zip(ids, rows, strict=True)
    assert {id.encode(errors="surrogateescape"): x.tobytes() for id, x in found} == expected


def test_every_key_of_a_scan_leads_back_to_its_row_when_names_hold_colons(serve, tmp_path):
    rng, values = random.Random(2), set()
    with embtier.open(tmp_path / "s") as store:
        for number, name in enumerate(["a", "a:b", "a:b:7", "a:", ":", "urn:li"]):
            table = store.create_table(name, dim=2, key_type="int64" if number == 2 else "text")
            ids = [7, -7] if number == 2 else [b"b:1", b"b:7:7", b"7:7", *random_ids(rng, 100)]
            rows = [[number, i] for i in range(len(ids))]
            table.upsert(ids, rows)
            values |= {each.tobytes() for each in table.export()[1]}
        store["a"].upsert(embtier.hash_strings(["written by its hash"]), [[9, 9]])
        shadowed, longest = store["a"].lookup([b"b:1"]).tobytes(), store["a:b:7"].lookup([7])
    client = redis.Redis("127.0.0.1", serve(tmp_path / "s").port)
    keys = list(client.scan_iter(count=50))
    assert len(keys) == client.dbsize() and set(client.mget(keys)) == values | {row(9, 9)}
    assert client.mget(keys) == [client.get(key) for key in keys]
    assert client.mget("a:7", "a:b:7:7", "a\tb:1")[1:] == [longest.tobytes(), shadowed]
    assert b"a\tb:1" in keys and b"a:007" in keys and b"urn:li:007" in keys


def test_an_int64_table_reads_ids_as_python_does(serve, texts):
    ids = [str(2**63), str(2**64 - 1), "10:30", "urn:li:1", "007"]
    keys = [-(2**63), -1, *embtier.hash_strings(["10:30", "urn:li:1"]), 7]
    with embtier.open(texts) as store:
        store["n"].upsert(keys, rows_of(range(5), 2))
    client = redis.Redis("127.0.0.1", serve(texts).port)
    assert b"".join(client.mget([f"n:{id}" for id in ids])) == rows_of(range(5), 2).tobytes()


def test_a_collision_and_a_text_that_is_too_long_are_errors(serve, texts):
    """A key that was stored by its hash reads as 8 bytes that hash alike."""
    with embtier.open(None) as scratch:
        table = scratch.create_table("t", dim=2, key_type="text")
        table.upsert(embtier.hash_strings(["a long word"]), [[0, 0]])
        twin = table.export()[0][0].encode(errors="surrogateescape")
    server = serve(texts, "--writable")
    line, key = server.line(), b"sku:" + twin
    line.send(encode("SET", "sku:a long word", row(1, 1)) + encode("SET", key, row(2, 2)))
    assert line.reply() == b"+OK\r\n" and line.reply().startswith(b"-COLLISION")
    for request in ("SETNX", key), ("MSET", "n:1", row(2, 2), "a:1", row(2, 2), key):
        reply = line(*request, row(2, 2))
        assert reply.startswith(b"-COLLISION") and b"'a long word'" in reply
    assert b"65535" in line("SET", "a:" + "x" * 65536, row(2, 2)).replace(b",", b"")
    with pytest.raises(embtier.ExistsError):
        embtier.connect(port=server.port)["sku"].upsert([twin], [[2, 2]])
    assert line("DBSIZE") == b":1\r\n" and row(1, 1) in line("GET", "sku:a long word")


def test_texts_that_do_not_fit_their_offsets_are_refused(serve, texts):
    line = serve(texts, "--writable").line()
    upsert = "EMB.UPSERT", "a", embtier.hash_strings(["ab"]).tobytes(), row(1, 2)
    for offsets in [], [0, 3], [0, 1], [-1, 2], [0, 9, 2]:
        packed = np.array(offsets, np.int64).tobytes()
        assert line(*upsert, "TEXTS", "ab", "TEXT_OFFSETS", packed).startswith(b"-ERR")
    assert line(*upsert, "TEXTS", "ab").startswith(b"-ERR") and line("DBSIZE") == b":0\r\n"
    assert line("EMB.SCAN", "n", 0, 1, "TEXTS").startswith(b"-ERR")


def test_a_remote_text_table_behaves_as_a_local_one(serve, texts):
    def use(table):
        rng = np.random.default_rng(3)
        ids = [id.decode(errors="surrogateescape") for id in random_ids(random.Random(3), 2000)]
        seen = [*table.export(), table.key_type]
        table.upsert(ids[:400], rng.normal(size=(400, 2)))
        seen += [table.insert(ids[300:600], rng.normal(size=(300, 2)))]
        table.apply(ids[500:800], rng.normal(size=(300, 2)))
        table.apply_pooled([ids[800:], ["pad"], []], rng.normal(size=(3, 2)), padding_key="pad")
        seen += [table.remove(ids[::7]), table.contains(ids), "007" in table, table.lookup(ids)]
        seen += [
            table.lookup_pooled([ids[:5], ids[9:12]]),
            *table.topk(rng.normal(size=(2, 2)), 300),
        ]
        return [*seen, *table.export(), sorted(id for ids, _ in table.scan(300) for id in ids)]

    with embtier.connect(port=serve(texts, "--writable").port) as remote, embtier.open(None) as s:
        local = s.create_table("a", dim=2, key_type="text", seed=remote["a"].seed)
        for got, wanted in zip(use(remote["a"]), use(local), strict=True):
            assert np.array_equal(np.asarray(got, object), np.asarray(wanted, object))
        assert (remote.lookup_many({"a": ["007"]})["a"] == local.lookup(["007"])).all()


def test_deltas_bring_texts_and_tables_whose_names_change_how_a_key_splits(serve, texts, tmp_path):
    (tmp_path / "incoming").mkdir()
    with embtier.open(texts) as store:
        store["a"].upsert(["old", "b:1"], [[1, 1], [2, 2]])
        store.snapshot(tmp_path / "base")
        store["a"].remove(["old"])
        store["a"].upsert(["urn:li:1"], [[3, 3]])
        store.create_table("a:b", dim=2, key_type="text").upsert(["1"], [[4, 4]])
        store.export_delta(tmp_path / "delta", since=tmp_path / "base")
    server = serve(tmp_path / "base", "--deltas", tmp_path / "incoming")
    client = redis.Redis("127.0.0.1", server.port)
    assert client.get("a:b:1") == row(2, 2)
    shutil.copy(tmp_path / "delta", tmp_path / "incoming")
    until(lambda: server.metric("deltas_total") == 1)
    expected = {b"a\tb:1": row(2, 2), b"a:urn:li:1": row(3, 3), b"a:b:1": row(4, 4)}
    assert {key: client.get(key) for key in client.scan_iter()} == expected


@pytest.mark.parametrize("packed", [False, True])
def test_digits_name_their_hash_if_only_that_has_a_row(serve, tmp_path, packed):
    ids = [str(number) for number in range(40)]  # Enough for an MGET that fills its reply in place.
    rows = np.arange(41 * 32, dtype=np.float32).reshape(41, 32)
    with embtier.open(tmp_path / "keras") as store:
        store.create_table("t", 32).upsert([*embtier.hash_strings(ids), 8], rows)
        store.pack() if packed else store.commit()
    client = redis.Redis("127.0.0.1", serve(tmp_path / "keras", "--writable").port)
    expected = [rows[40 if id == "8" else int(id)].tobytes() for id in ids]
    assert client.mget([f"t:{id}" for id in [*ids, "40"]]) == [*expected, None]
    assert client.mget("t:007", "none:7", "t:7") == [None, None, expected[7]]
    assert client.exists("t:7", "t:8", "t:40") == 2
    client.mset({"t:7": expected[0], "t:40": expected[1]})
    assert client.get(f"t:{embtier.hash_strings('7')}") == expected[0]
    assert client.delete("t:7") == 1 and client.get("t:7") is None and client.dbsize() == 41
