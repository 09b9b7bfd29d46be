"""Following commits and deltas, and making commits."""

import json
import shutil
import signal
import subprocess
import threading
import time
from argparse import Namespace

import numpy as np
import publishing
import pytest
import redis
from served import PROGRAM, encode, row, rows_of, until

import embtier


def test_only_a_follower_moves(serve, path):
    still, follower = serve(path).line(), serve(path, "--follow").line()
    with embtier.open(path) as store:
        store.create_table("new", dim=1).upsert([1], [[5]])
    until(lambda: follower("GET", "new:1") == b"$4\r\n" + row(5) + b"\r\n")
    assert still("GET", "new:1") == b"$-1\r\n"
    assert still("DEL", "t:1").startswith(b"-READONLY")


@pytest.mark.parametrize("by_deltas", [False, True])
def test_one_request_sees_one_commit_as_tables_come_and_go(serve, path, tmp_path, by_deltas):
    """Commit v has v in every row of t and of a new u, and the key 0 in just one of the two."""
    keys, versions, folder = np.arange(1, 3000), range(1, 12 if by_deltas else 30), tmp_path / "in"
    folder.mkdir()

    def commit(store, version):
        store.drop_table("u")
        store.create_table("u", dim=2)
        for name in "tu":
            store[name].upsert(keys, np.full((len(keys), 2), version))
        store["t"].remove([0])
        store["tu"[version % 2]].upsert([0], [[0, 0]])
        store.commit()

    def train():
        with embtier.open(path) as store:
            for version in versions:
                commit(store, version)
                if by_deltas:
                    store.export_delta(folder / str(version), since=tmp_path / str(version - 1))
                    store.snapshot(tmp_path / str(version))
                until(lambda v=version: failed or len(seen) > 0 and max(seen) == v)

    def read(ask):
        line = server.line()
        while trainer.is_alive():
            if not ask(line):
                failed.append(ask.__name__)

    def version_of(reply):
        values = {reply[at + 4 : at + 12] for at in range(reply.index(b"$8"), len(reply), 14)}
        seen.add(int(np.frombuffer(min(values), "<f4")[0]))
        return len(values) == 1 and b"$-1" not in reply and b"-NOTFOUND" not in reply

    def mget(line):
        line.send(many)
        return version_of(line.reply())

    def exists(line):
        line.send(both)
        return line.reply() == b":20000\r\n"

    def transaction(line):
        line.send(b"MULTI\n" + b"GET t:1\nPING\nGET u:1\nPING\n" * 200 + b"EXEC\n")
        return version_of([line.reply() for _ in range(802)][-1].replace(b"+PONG\r\n", b""))

    many = encode("MGET", *(f"{name}:{key}" for key in keys[::3] for name in "tu"))
    both = encode("EXISTS", *["t:0", "u:0"] * 20000)
    with embtier.open(path) as store:
        commit(store, 0)
        for name in "0", "copy":
            store.snapshot(tmp_path / name)
    words = (tmp_path / "copy", "--deltas", folder) if by_deltas else (path, "--follow")
    server, seen, failed = serve(*words, "--dram", "1MiB"), set(), []
    trainer = threading.Thread(target=train)
    readers = [threading.Thread(target=read, args=[ask]) for ask in (mget, exists, transaction)]
    for thread in trainer, *readers:
        thread.start()
    for thread in trainer, *readers:
        thread.join()
    assert not failed and seen >= set(versions)


def test_a_follower_moves_to_the_store_that_takes_its_path(serve, tmp_path):
    """All are at commit 1, except "later", a copy of "a" whose log file has grown since."""
    keys, link = np.arange(3000), tmp_path / "live"
    for name, dim in ("b", 2), ("c", 1):
        with embtier.open(tmp_path / name) as store:
            store.create_table("t", dim=dim).upsert(keys, rows_of(keys, dim, ord(name)))
    with embtier.open(tmp_path / "later") as store:
        store.create_table("t", dim=1).upsert(keys, rows_of(keys, 1, 1))
        store.commit()
        shutil.copytree(tmp_path / "later", tmp_path / "a")
        store["t"].upsert(keys, rows_of(keys, 1, 2))

    def reply(dim, version):
        rows = (b"$%d\r\n%s\r\n" % (4 * dim, r.tobytes()) for r in rows_of(keys, dim, version))
        return b"*3000\r\n" + b"".join(rows)

    def point_at(name):
        (tmp_path / "next").symlink_to(name)
        (tmp_path / "next").replace(link)

    def moves(old, new):
        while (got := line("MGET", *(f"t:{key}" for key in keys))) != new:
            assert got == old and time.monotonic() < deadline, got[:200]

    point_at("a")
    server, deadline = serve(link, "--follow"), time.monotonic() + 60
    line = server.line()
    point_at("later")
    moves(reply(1, 1), reply(1, 2))
    point_at("b")
    shutil.rmtree(tmp_path / "later")
    moves(reply(1, 2), reply(2, ord("b")))

    shutil.rmtree(tmp_path / "b")
    with embtier.open(tmp_path / "b"):
        until(lambda: "no commit yet" in server.unready())
    shutil.rmtree(tmp_path / "b")
    (tmp_path / "c").rename(tmp_path / "b")
    moves(reply(2, ord("b")), reply(1, ord("c")))
    until(server.ready)
    assert server.metric("reopens_total") == 3


def test_a_server_scans_its_old_store_until_it_moves(serve, tmp_path):
    ids, link = [f"id {i}" for i in range(300)], tmp_path / "live"
    with embtier.open(tmp_path / "old") as store:
        store.create_table("t", dim=1, key_type="text").upsert(ids, np.ones((300, 1)))
    link.symlink_to("old")
    with redis.Redis("127.0.0.1", serve(link).port) as client:
        link.unlink()
        shutil.rmtree(tmp_path / "old")
        assert sorted(client.scan_iter()) == sorted(f"t:{each}".encode() for each in ids)


def test_sighup_moves_a_reader_and_commits_a_writer(serve, path):
    reader, writer = serve(path), serve(path, "--writable", "--commit-every", 0)
    assert writer.line()("SET", "t:1", row(1, 2)) == b"+OK\r\n"
    for server in writer, reader:
        assert reader.line()("GET", "t:1") == b"$-1\r\n"
        server.process.send_signal(signal.SIGHUP)
        until(lambda s=server: "SIGHUP: serving commit 2" in s.log.read_text())
    for server in writer, reader:
        assert server.line()("GET", "t:1") == b"$8\r\n" + row(1, 2) + b"\r\n"


def test_deltas_apply_in_their_own_order_whatever_their_names(serve, path, tmp_path):
    made, folder, states = tmp_path / "made", tmp_path / "incoming", []
    made.mkdir(), folder.mkdir()
    with embtier.open(path) as store:
        store.snapshot(tmp_path / "copy")
        for i, name in enumerate("zbya"):
            store.snapshot(tmp_path / f"base{i}")
            keys = np.arange(i * 100, i * 100 + 500)
            store["t"].upsert(keys, rows_of(keys, 2, i))
            store["t"].remove(keys[::7] - 50)
            store.export_delta(made / name, since=tmp_path / f"base{i}")
            states.append(store["t"].export())

    def reaches(state):
        until(lambda: len(table) == len(state[0]))
        assert all((a == b).all() for a, b in zip(table.export(), state, strict=True))

    shutil.copy(made / "z", folder)
    server = serve(tmp_path / "copy", "--follow", "--deltas", folder)
    table = embtier.connect(port=server.port)["t"]
    reaches(states[0])
    (folder / "b").write_bytes((made / "b").read_bytes()[:-9])
    (folder / "notes.txt").write_text("not a delta")
    shutil.copy(made / "y", folder)
    until(lambda: server.metric("upkeep_errors_total") == 3)
    assert "'y' is not applied" in server.log.read_text()
    reaches(states[0])
    until(lambda: "'b' is not applied" in server.unready())
    (folder / "b").unlink()
    until(lambda: "'y' is not applied" in server.unready())
    shutil.copy(made / "b", folder)
    reaches(states[2])
    until(server.ready)

    # Neither a file of another kind nor an old delta that is copied in again holds the store back.
    for name in "zb":
        shutil.copy(made / name, folder)
    until(lambda: server.metric("upkeep_errors_total") == 5)
    folder.rename(tmp_path / "away")
    until(lambda: "cannot list" in server.unready())
    (tmp_path / "away").rename(folder)
    until(server.ready)

    server.stop()
    shutil.copy(made / "a", folder)
    server = serve(tmp_path / "copy", "--deltas", folder)
    table = embtier.connect(port=server.port)["t"]
    reaches(states[3])
    until(lambda: server.metric("deltas_total") == 1)


def test_a_table_is_imported_trained_packed_served_and_exported(serve, tmp_path):
    def command(*words):
        return json.loads(subprocess.check_output([PROGRAM, *map(str, words), "--json"]))

    def assert_served(server, expected):
        assert (embtier.connect(port=server.port)["t"].lookup(keys) == expected).all()

    path, folder = tmp_path / "s", tmp_path / "incoming"
    folder.mkdir()
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, 20_000)
    rows = np.arange(40_000, dtype=np.float32).reshape(-1, 2)
    np.savez(tmp_path / "t.npz", keys=keys, rows=rows)
    command("import", path, "t", tmp_path / "t.npz", "--lr", 1)
    command("snapshot", path, tmp_path / "copy")
    server = serve(tmp_path / "copy", "--deltas", folder)
    assert server.metric("packed_rows") == 20_000
    assert b"packed_rows:20000" in server.line()("INFO")
    assert_served(server, rows)

    with embtier.open(path) as store:
        store["t"].apply(keys[::2], np.ones((10_000, 2), np.float32))
        store.export_delta(folder / "delta", since=tmp_path / "copy")
    rows[::2] -= 1
    until(lambda: server.metric("deltas_total") == 1)
    assert_served(server, rows)

    assert command("info", path)["packed_rows"] == 10_000
    assert command("pack", path)["packed_rows"] == 20_000
    assert_served(serve(path), rows)
    command("export", path, "t", tmp_path / "t.npy")
    exported = np.load(tmp_path / "t.npy")
    assert (exported["rows"][np.argsort(exported["keys"])] == rows[np.argsort(keys)]).all()


def stored(path):
    with embtier.open(path, readonly=True) as store:
        return store["t"].export()[0].tolist(), store.meta


def test_save_commits_and_a_kill_loses_only_what_came_after(serve, path):
    with embtier.open(path) as store:
        store.commit(b"the trainer's")
    server = serve(path, "--writable", "--commit-every", 0)
    client = redis.Redis("127.0.0.1", server.port)
    assert client.set("t:1", row(1, 1)) and client.save() and client.set("t:2", row(2, 2))
    server.kill()
    assert stored(path) == ([1], b"the trainer's")


def test_the_interval_commits_only_what_changed(serve, path):
    server = serve(path, "--writable", "--commit-every", 0.01)
    line = server.line()
    line("SET", "t:1", row(1, 1))
    until(lambda: stored(path)[0] == [1])
    assert line("SAVE") == b"+OK\r\n"
    assert server.metric("commit") == server.announced["commit"] + 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_commits_every_write_that_was_answered(serve, path, number):
    server = serve(path, "--writable", "--commit-every", 60)
    line, answered = server.line(), 0
    try:
        while line("SET", f"t:{answered}", row(1, 1)) == b"+OK\r\n":
            answered += 1
            if answered == 200:
                server.process.send_signal(number)
    except ConnectionError:
        pass
    assert server.process.wait(60) == 0
    assert answered >= 200 and stored(path)[0][:answered] == list(range(answered))


def test_the_metrics_give_the_version_and_its_age(serve, path, tmp_path):
    with embtier.open(tmp_path / "build") as build:
        build.create_table("t", dim=2).upsert([1], [[1, 2]])
    server = serve(path, "--follow")
    until(lambda: server.metric("origin_age_seconds") >= 2)
    with embtier.open(path) as store:
        store.publish(tmp_path / "build")
        until(lambda: server.metric("origin_commit") == 2)
        young = server.metric("origin_age_seconds")
        store.rollback()
    until(lambda: server.metric("commit") == 3)
    assert server.metric("origin_age_seconds") > young
    assert b"\r\norigin_commit:1\r\norigin_age_seconds:" in server.line()("INFO")


def test_publishing_under_load_gives_only_right_replies(tmp_path):
    """At this size the clients' buffers outweigh the table, so its memory is not judged here."""
    options = Namespace(
        program=PROGRAM, rows=20_000, clients=50, rounds=2, dram_mib=1, no_pack=True
    )
    run = publishing.measure("upsert", tmp_path, options)
    assert run["faults"] == {} and run["replies"] >= 4 * options.clients


def test_a_scan_misses_no_key_when_a_publish_replaces_its_table(serve, tmp_path):
    keys = np.arange(500)
    for seed in 1, 2:
        with embtier.open(tmp_path / str(seed)) as store:
            store.create_table("t", dim=1, seed=seed).upsert(keys, rows_of(keys, 1))
    server = serve(tmp_path / "1", "--follow")
    with redis.Redis("127.0.0.1", server.port) as client, embtier.open(tmp_path / "1") as store:
        scan = client.scan_iter(count=10)
        first = next(scan)
        store.publish(tmp_path / "2")
        until(lambda: server.metric("commit") == 2)
        assert {first, *scan} == {b"t:%d" % key for key in keys}
