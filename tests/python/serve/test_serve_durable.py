"""A write is answered after its commit, writes share commits, and a failed commit is told."""

import select

import numpy as np
import pytest
from served import encode, row, until

import embtier

A, B, OK = row(1, 2), row(3, 4), b"+OK\r\n"


def keys(*values):
    return np.array(values, "<i8").tobytes()


def bulk(value):
    return b"$%d\r\n%s\r\n" % (len(value), value)


def transaction(*requests):
    return encode("MULTI") + b"".join(encode(*words) for words in requests) + encode("EXEC")


def committed(path):
    """What a crash would leave: each table's rows and its keys that wait, and the meta."""
    with embtier.open(path, readonly=True) as store:
        tables = {}
        for name in store:
            found, rows = store[name].export()
            tables[name] = dict(zip(found.tolist(), map(np.ndarray.tobytes, rows), strict=True))
            tables[name, "waiting"] = store[name].info()["waiting_keys"]
        return tables | {"meta": store.meta}


def has_reply(line):
    return bool(select.select([line.socket], [], [], 0)[0])


def test_each_kind_of_write_is_committed_by_its_reply_if_it_changes_anything(serve, path):
    with embtier.open(path) as store:
        store.create_table("w", dim=2, admit_after=3)
        store.commit(b"the trainer's")
    server = serve(path, "--writable")
    line = server.line()
    for changes, *words in [
        (True, "SET", "t:1", A),
        (False, "SET", "t:1", B, "NX"),
        (True, "SET", "t:1", B, "XX"),
        (False, "SET", "t:1", b"short"),
        (True, "SETNX", "t:2", A),
        (False, "SETNX", "t:2", B),
        (True, "MSET", "t:3", A, "u:3", B),
        (True, "DEL", "t:9", "u:3"),
        (False, "DEL", "t:9", "u:3"),
        (True, "EMB.UPSERT", "t", keys(4, 5, 6), A + B + row(0, 0)),
        (False, "EMB.UPSERT", "t", b"", b""),
        (True, "EMB.INSERT", "t", keys(7), A),
        (False, "EMB.INSERT", "t", keys(7), B),
        (True, "EMB.APPLY", "t", keys(1), A),
        (False, "EMB.APPLY", "t", keys(1), row(np.nan, 0)),
        (True, "EMB.APPLY_POOLED", "t", keys(1, 2, 3, 4, 6), keys(0, 5), A),
        (True, "EMB.REMOVE", "t", keys(7)),
        (False, "EMB.REMOVE", "t", keys(7)),
        (True, "EMB.REMOVE_SMALL", "t", 0.5),
        (False, "EMB.REMOVE_SMALL", "t", 0.5),
        (True, "EMB.EXPIRE", "t", 1),
        (False, "EMB.EXPIRE", "t", 1),
        (True, "EMB.RESTRICT", "t", 1, "frequency"),
        (False, "EMB.RESTRICT", "t", 1, "frequency"),
        # These removals reply 0, but clear the count of a key that waits for admission.
        (True, "EMB.APPLY", "w", keys(1, 2, 3), A * 3),
        (True, "DEL", "w:1"),
        (True, "EMB.REMOVE", "w", keys(2)),
        (True, "EMB.APPLY", "w", keys(4), A),
        (True, "EMB.EXPIRE", "w", 0),
        (False, "SAVE"),
    ]:
        before, number = committed(path), server.metric("commit")
        line(*words)
        assert (committed(path) != before) == changes, words
        assert server.metric("commit") == number + changes, words
    assert committed(path)["meta"] == b"the trainer's"


def test_the_writes_that_arrive_during_a_commit_share_the_next(serve, path, disk):
    server, hang = serve(path, "--writable", **disk.environment), disk.fault("hang-syncs")
    first, *others = lines = [server.line() for _ in range(21)]
    hang.touch()
    first.send(encode("SET", "t:0", A))
    until(lambda: hang.stat().st_size > 0)
    for key, line in enumerate(others, 1):
        line.send(encode(*["MSET", f"t:{key}", A, f"u:{key}", A][: 3 + key % 2 * 2]))
    until(lambda: server.metric("requests_total") == 21)
    assert not any(map(has_reply, lines))
    hang.unlink()
    assert [line.reply() for line in lines] == [OK] * 21
    assert server.metric("commit") == server.announced["commit"] + 2
    assert len(committed(path)["t"]) == 21


def test_a_pipeline_shares_one_commit_and_keeps_its_order(serve, path):
    server = serve(path, "--writable")
    line, sent, expected = server.line(), b"", b""
    for key in range(50):
        sent += transaction(("SET", f"t:{key}", A), ("DEL", f"u:{key - 1}"), ("GET", f"t:{key}"))
        expected += OK + b"+QUEUED\r\n" * 3 + b"*3\r\n" + OK + b":%d\r\n" % (key > 0) + bulk(A)
        sent += encode("SET", f"u:{key}", B) + encode("EMB.EXPIRE", "t", 9) + encode("GET")
        expected += OK + b":0\r\n-ERR wrong number of arguments for 'get' command\r\n"
    line.send(sent + encode("GET", "u:49") + encode("QUIT"))
    assert line.file.read() == expected + bulk(B) + OK
    assert server.metric("commit") == server.announced["commit"] + 1


def test_a_client_may_leave_while_its_pipeline_waits_for_the_commit(serve, path, disk):
    server, hang = serve(path, "--writable", **disk.environment), disk.fault("hang-syncs")
    line = server.line()
    hang.touch()
    line.send(transaction(("SET", "t:1", A)) * 3 + encode("GET", "t:1"))
    until(lambda: hang.stat().st_size > 0)
    line.close()  # MULTI's reply is unread, so this resets the connection.
    until(lambda: server.metric("clients") == 0)
    hang.unlink()
    assert server.line()("SET", "t:2", B) == OK
    assert committed(path)["t"] == {1: A, 2: B} and server.metric("queued_bytes") == 0


@pytest.mark.parametrize("interval", [None, 0, 0.01])
def test_no_lookup_waits_for_a_commit(serve, path, disk, interval):
    with embtier.open(path) as store:
        store["u"].upsert([1], [[3, 4]])
    flags = [] if interval is None else ["--commit-every", interval]
    server, hang = serve(path, "--writable", *flags, **disk.environment), disk.fault("hang-syncs")
    writer, reader = server.line(), server.line()
    hang.touch()
    writer.send(encode("MSET", "t:1", A, "t:2", A) + (encode("SAVE") if interval == 0 else b""))
    until(lambda: hang.stat().st_size > 0)
    assert reader("GET", "t:1") == bulk(A) and reader("GET", "u:1") == bulk(B)
    assert reader("EXISTS", "t:1", "u:1") == b":2\r\n" and reader("DBSIZE") == b":3\r\n"
    reader.send(transaction(("GET", "t:2"), ("EMB.LOOKUP", "u", keys(1))))
    assert [reader.reply() for _ in range(4)][-1] == b"*2\r\n" + bulk(A) + bulk(B)
    assert b"commit:" in reader("INFO") and server.ready()


def test_a_failed_sync_takes_back_every_acknowledgement_and_no_other_reply(serve, path, disk):
    server = serve(path, "--writable", **disk.environment)
    line = server.line()
    assert line("SET", "t:1", A) == OK
    disk.fault("fail-syncs").touch()
    line.send(
        encode("SET", "t:2", b"\r\n-\r\n*2\n")
        + encode("MGET", "t:2", "t:9")
        + encode("SET", "none:1", A)
        + encode("EMB.INSERT", "t", keys(3), A, "FOUND")
        + transaction(("GET", "t:1"), ("DEL", "t:9"))
        + encode("SAVE")
    )
    unsaved = line.reply()
    assert unsaved.startswith(b"-UNSAVED") and b"restarted" in unsaved
    assert line.reply() == b"*2\r\n" + bulk(b"\r\n-\r\n*2\n") + b"$-1\r\n"
    assert line.reply().startswith(b"-NOTFOUND") and line.reply() == unsaved
    assert [line.reply() for _ in range(4)][-1] == b"*2\r\n" + bulk(A) + unsaved
    assert line.reply().startswith(b"-IOERR")
    assert line("SET", "t:4", A).startswith(b"-IOERR nothing was written")
    assert line("EXISTS", "t:4") == b":0\r\n" and server.unready().startswith("cannot commit")
    assert server.metric("refusing_writes") == 1 and server.metric("ready") == 0
    assert b"\nnot_ready_cause:cannot commit" in line("INFO", "server")
    server.kill()
    assert committed(path)["t"][1] == A


def test_a_full_disk_is_a_pause(serve, path, disk):
    server, full = serve(path, "--writable", **disk.environment), disk.fault("full")
    line, table = server.line(), embtier.connect(port=server.port)["t"]
    assert line("MSET", "t:1", A, "t:2", A) == OK
    full.touch()
    with pytest.raises(embtier.UnsavedError, match="do not send it again.*No space"):
        table.apply([1], [[-1, -2]], lr=1)
    assert line("GET", "t:1") == bulk(row(2, 4))

    # From here on a write that needs space changes nothing, and a removal runs.
    with pytest.raises(embtier.DiskError, match="nothing was written.*No space") as refusal:
        table.apply([1], [[-1, -2]], lr=1)
    assert not isinstance(refusal.value, embtier.UnsavedError)
    line.send(transaction(("DEL", "t:1"), ("SET", "t:3", A)))
    assert [line.reply() for _ in range(4)][-1].count(b"-IOERR nothing was written") == 2
    assert line("DEL", "t:2").startswith(b"-UNSAVED") and line("SAVE").startswith(b"-IOERR")
    assert line("MGET", "t:1", "t:2", "t:3") == b"*3\r\n" + bulk(row(2, 4)) + b"$-1\r\n" * 2
    status, cause = server.get("/ready")
    assert status == 503 and "No space" in cause and committed(path)["t"] == {1: A, 2: A}

    full.unlink()
    until(server.ready)
    assert committed(path)["t"] == {1: row(2, 4)}
    assert line("SET", "t:3", B) == OK and committed(path)["t"][3] == B


def test_the_first_write_after_the_cause_has_passed_succeeds(serve, path, disk):
    line = serve(path, "--writable", **disk.environment).line()
    disk.fault("full").touch()
    assert line("SET", "t:1", A).startswith(b"-UNSAVED")
    disk.fault("full").unlink()
    assert line("SET", "t:2", B) == OK and committed(path)["t"] == {1: A, 2: B}


def test_a_timed_commit_that_fails_is_counted_and_tried_again(serve, path, disk):
    server = serve(path, "--writable", "--commit-every", 0.01, **disk.environment)
    disk.fault("full").touch()
    assert server.line()("SET", "t:1", A) == OK
    until(lambda: "cannot commit" in server.unready())
    assert server.metric("upkeep_errors_total") > 0 and server.metric("ready") == 0
    disk.fault("full").unlink()
    until(server.ready)
    assert committed(path)["t"] == {1: A}


@pytest.mark.parametrize("remedy", [("SET", "t:2", A), ("DEL", "t:2")])
def test_damage_shows_until_its_key_is_written(serve, path, remedy):
    with embtier.open(path) as store:
        store["t"].upsert([1, 2, 3], [[1, 1], [1234.5, 6789.5], [3, 3]])
    segment = next(file for file in path.glob("*.segment") if row(1234.5) in file.read_bytes())
    segment.write_bytes(segment.read_bytes().replace(row(1234.5), row(1234.25)))
    server = serve(path, "--writable")
    line = server.line()
    assert line("GET", "t:2").startswith(b"-CORRUPT") and line("GET", "t:3") == bulk(row(3, 3))
    assert "damage" in server.unready() and server.metric("damaged_rows") == 1
    assert b"\ndamaged_rows:1\r" in line("INFO") and b"\nready:0\r" in line("INFO")
    assert line(*remedy)[:1] != b"-"
    until(server.ready)
    assert server.metric("damaged_rows") == 0 and b"not_ready_cause" not in line("INFO")


def test_an_mset_that_fails_in_its_second_table_changes_neither(serve, path, disk):
    """The row of the first table fits the cache, and those of the second need the disk."""
    with embtier.open(path) as store:
        store.create_table("w", dim=1024)
    flags = "--writable", "--commit-every", 0, "--dram", "1MiB"
    line = serve(path, *flags, **disk.environment).line()
    assert line("SET", "t:0", A) == OK
    disk.fault("full").touch()
    wide = [word for key in range(2000) for word in (f"w:{key}", bytes(4096))]
    reply = line("MSET", "t:1", A, *wide)
    assert reply.startswith(b"-IOERR") and line("EXISTS", "t:1", "w:1") == b":0\r\n"
    disk.fault("full").unlink()
    assert line("MSET", "t:1", A, *wide) == OK and line("DBSIZE") == b":2002\r\n"


def test_a_del_that_fails_in_its_second_table_changes_neither(serve, path, disk):
    """Only a read of the disk shows whether a packed table has a key."""
    keys = np.arange(5000) * 7919
    with embtier.open(path) as store:
        store["u"].upsert(keys, np.ones((5000, 2)))
        store.pack()
        for name in "t", "a:b":
            store[name].upsert([1], [[1, 2]])
    line = serve(path, "--writable", "--commit-every", 0, **disk.environment).line()
    named = "t:1", f"u:{keys[99]}", "a:b:1"
    disk.fault("fail-reads").touch()
    assert line("DEL", *named).startswith(b"-IOERR")
    disk.fault("fail-reads").unlink()
    assert line("DEL", *named) == b":3\r\n"
