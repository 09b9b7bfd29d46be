"""Tables that are spread over several servers, against a local table."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from test_serve_rows import train

import embtier
from embtier import Feature, _servers

KEYS = np.arange(200)
ONES = np.ones((200, 2))
COUNTER = {"dim": 2, "optimizer": embtier.SGD(lr=1), "initializer": embtier.Constant(0)}


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(_servers, "RETRY_DELAYS", (0, 0.01))


@pytest.fixture
def start(serve, tmp_path):
    def start(names, *flags):
        flags = "--writable", "--create", "--dram", "8MiB", *(flags or ("--commit-every", 0))
        return [serve(tmp_path / name, *flags) for name in names]

    return start


def connect(*servers, **options):
    return embtier.connect([f"127.0.0.1:{each.port}" for each in servers], **options)


def same(ours, theirs):
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def stop(servers):
    for server in servers:
        server.stop()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_three_servers_train_to_a_local_table_s_bits_and_reshard_joins_them(start, tmp_path, dtype):
    options = {"dim": 129, "optimizer": embtier.Adam(0.1), "dtype": dtype, "admit_after": 2}
    servers = start("abc")
    with connect(*servers) as remote, embtier.open(None) as local:
        ours, theirs = (each.create_table("t", **options) for each in (remote, local))
        # A restrict keeps a share of each server's rows, which are not a local table's.
        same(*(train(each, np.random.default_rng(1), restricts=False) for each in (ours, theirs)))
        for table in ours, theirs:  # Two of the servers get no key, and must still take the step.
            table.apply([7], np.ones((1, 129)))
            table.apply(KEYS, np.ones((200, 129)))
        assert ours.info().items() <= theirs.info().items()
        remote.tag("whole")
        assert ours.restrict(100) == len(theirs) - 100 and len(ours) == 100
        remote.rollback("whole")
        stop(servers)
        embtier.reshard([tmp_path / name for name in "abc"], [tmp_path / "joined"])
        with embtier.open(tmp_path / "joined") as joined:
            same(joined["t"].export(state=True), theirs.export(state=True))


def test_features_that_share_tables_of_every_kind(start):
    def use(store):
        rng, seen = np.random.default_rng(0), []
        texts = store.create_table("é", 5, embtier.Ftrl(0.1), key_type="text", expire_after=99)
        numbers = store.create_table("n", 3, embtier.RMSprop(), embtier.Uniform(-1, 1), seed=2**63)
        plain = store.create_table("p", 3, dtype="int64", max_rows=1000, max_batch=5)
        plain.upsert([3, 4, 3], [[1] * 3, [2**60] * 3, [3] * 3])
        for _ in range(3):
            ids = [f"{each}\0é" for each in rng.integers(0, 30, 40)]
            keys, offsets = rng.integers(0, 9, 40, np.int32), [0, 0, 7, 30, 40]
            features = [
                Feature(texts, ids, offsets, combiner="sqrtn", weights=rng.normal(size=40)),
                Feature(numbers, keys, offsets, combiner="mean", padding_key=3),
                Feature(texts, ids[:9] + ["007"], missing="zeros"),
                Feature(numbers, keys[::-1], padding_key=4),
            ]
            seen += store.lookup_many([*features, Feature(plain, [3, 4, 5, 0], padding_key=4)])
            for feature, rows in zip(features, seen[-5:], strict=False):
                feature.grads = rng.normal(size=rows.shape)
            seen.append(np.float32(store.gradient_norm(features)))
            store.prefetch_many(features)
            store.apply_many(features, 0.5, clip_norm=2)
        with pytest.raises(embtier.InvalidError, match="lr"):
            store.apply_many([Feature(numbers, [1], grads=[[1] * 3], lr=lr) for lr in (1, 2)])
        for table in texts, numbers, plain:
            seen += table.export()
        return [*seen, *texts.topk(np.ones(5), 9)], [each.info() for each in store.tables.values()]

    with connect(*start("ab")) as remote, embtier.open(None) as local:
        (ours, our_infos), (theirs, their_infos) = use(remote), use(local)
    same(ours, theirs)
    assert all(a.items() <= b.items() for a, b in zip(our_infos, their_infos, strict=True))


def test_a_refused_step_changes_no_server(start):
    with connect(*start("ab", "--max-request", "1MiB")) as remote:
        t, u = (remote.create_table(name, **COUNTER) for name in "tu")
        for bad, scale in (np.nan, 1), (1e30, 1e30):
            grads = np.r_[ONES[1:], [[bad, 0]]]
            with pytest.raises(embtier.InvalidError, match="'u'.*key 199 is not finite"):
                remote.apply_many({"t": (KEYS, ONES), "u": (KEYS, grads)}, gradient_scale=scale)
        assert remote.gradient_norm({"u": (KEYS, ONES * np.nan)}) == np.inf
        keys = np.arange(200_000)
        keys = keys[embtier.shard_keys(keys, 2) == 1]
        with pytest.raises(embtier.InvalidError, match="--max-request"):
            t.apply(keys, np.ones((len(keys), 2)))
        assert len(t) == len(u) == t.step == u.step == 0


def test_workers_create_one_table_at_once_and_lose_no_update(start):
    servers = start("ab")

    def work(_):
        with connect(*servers) as remote:
            table = remote.create_table("t", **COUNTER, exist_ok=True)
            for _ in range(20):
                table.apply(KEYS, ONES)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    with connect(*servers) as remote:
        table = remote["t"]
        if (child := os.fork()) == 0:
            try:
                table.apply(KEYS, ONES)
            finally:
                os._exit(0)
        table.apply(KEYS, ONES)
        os.waitpid(child, 0)
        assert (table.lookup(KEYS) == -82).all() and table.step == 82
        for options in COUNTER, {"dim": 3, "exist_ok": True}:
            with pytest.raises(embtier.ExistsError):
                remote.create_table("t", **options)
        remote.drop_table("t")
        assert list(remote) == []


def test_a_wrong_list_is_refused(start, tmp_path):
    a, b, c, d, empty = start("abcde")
    early = connect(b, a)  # No server has a place yet.
    for servers in (a, b), (c, d):
        with connect(*servers) as remote:
            remote.create_table("t", **COUNTER)
    with pytest.raises(embtier.MismatchError, match="another list"):
        early.create_table("u", 2)
    for wrong in (b, a), (a,), (a, d), (a, empty), (a, b, empty), (a, a), (empty, empty):
        with pytest.raises(embtier.MismatchError):
            connect(*wrong)
    with pytest.raises(embtier.MismatchError, match="shard 1 of 2"):
        embtier.connect(port=b.port)
    for text in "127.0.0.1", "127.0.0.1:1,127.0.0.1:2", "redis://127.0.0.1:1", 6380:
        with pytest.raises(ValueError, match="host:port"):
            embtier.connect([text])
    for text in "127.0.0.1:1,127.0.0.1:2", "redis://127.0.0.1:1":
        with pytest.raises(ValueError, match="as a list"):
            embtier.connect(text)


def test_shards_that_no_client_has_written_to_are_known_by_their_keys(serve, start, tmp_path):
    with embtier.open(tmp_path / "whole") as store:
        store.create_table("t", **COUNTER).upsert(KEYS, ONES)
    with embtier.open(tmp_path / "empty") as store:
        store.create_table("t", **COUNTER)
    embtier.reshard([tmp_path / "whole"], [tmp_path / name for name in "abcd"])
    a, b, c, d, whole, empty = (serve(tmp_path / each) for each in [*"abcd", "whole", "empty"])
    for wrong in (b, a, c, d), (a,), (a, c), (a, b, c, whole), (a, b, c, empty), (a, b, c):
        with pytest.raises(embtier.MismatchError):
            connect(*wrong)
    for right in (a, b, c, d), (whole,):
        with connect(*right) as remote:
            assert (remote["t"].lookup(KEYS) == 1).all()


class Proxy:
    """It forwards to a server, and can cut the connection at the next write."""

    def __init__(self, port):
        self.target, self.cuts, self.on_cut = port, [], lambda: None
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self.forward, args=(client,), daemon=True).start()

    def forward(self, client):
        """Requests and replies are small here, so each arrives whole."""
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self.target)) as to:
            while request := client.recv(1 << 16):
                cut = self.cuts.pop() if self.cuts and b"EMB.ONCE" in request else None
                if cut == "request":
                    return to.sendall(request[:-9])
                to.sendall(request)
                reply = to.recv(1 << 16)
                if cut == "reply":
                    return self.on_cut()
                client.sendall(reply)


@pytest.fixture
def proxied(start):
    """Two servers that commit before they reply, a proxy before the second, and their table."""
    servers = start("ab", "--threads", 1)
    proxy = Proxy(servers[1].port)
    with connect(servers[0], proxy) as remote:
        yield servers, proxy, remote.create_table("t", **COUNTER)
    proxy.listener.shutdown(socket.SHUT_RDWR)
    proxy.listener.close()


def test_a_request_that_is_sent_again_is_applied_once(proxied):
    _, proxy, table = proxied
    for steps, cuts in enumerate([["reply"], ["request"], ["reply", "request"], ["reply"] * 2], 1):
        proxy.cuts = cuts
        table.apply(KEYS, ONES)
        assert not cuts and (table.lookup(KEYS) == -steps).all() and table.step == steps
    proxy.cuts = ["reply"]
    assert table.remove(KEYS) == 200  # The second server repeats its first answer.
    proxy.cuts = ["reply"] * 3
    with pytest.raises(ConnectionError, match="may have been applied"):
        table.apply(KEYS, ONES)
    assert (table.lookup(KEYS) == -1).all()


def test_a_request_is_not_sent_again_to_a_server_that_cannot_know_of_it(proxied, start):
    servers, proxy, table = proxied

    def restart():
        servers[1].kill()
        proxy.target = start("b", "--threads", 1)[0].port

    def crowd():
        with socket.create_connection(("127.0.0.1", proxy.target)) as line:
            line.sendall(f"EMB.JOIN 1 2 {table._servers._group}\n".encode() * 16384 + b"QUIT\n")
            while line.recv(1 << 16):
                pass

    for steps, fault in (1, restart), (3, crowd):
        proxy.cuts, proxy.on_cut = ["reply"], fault
        with pytest.raises(ConnectionError, match="restarted.*may have been applied"):
            table.apply(KEYS, ONES)
        assert (table.lookup(KEYS) == -steps).all()
        table.apply(KEYS, ONES)
    crowd()  # A first try needs only a new ticket.
    table.apply(KEYS, ONES)
    assert (table.lookup(KEYS) == -5).all()


def test_a_killed_server_is_named_and_a_rollback_resumes(start, tmp_path):
    def start_b(store="b"):
        return start([store], "--commit-every", 0, "--unixsocket", tmp_path / "b.sock", "--port", 0)

    (a,), (b,) = start("a"), start_b()
    with embtier.connect([f"127.0.0.1:{a.port}", tmp_path / "b.sock"]) as remote:
        table = remote.create_table("t", **COUNTER)
        for _ in range(2):  # The second tag replaces the first.
            table.apply(KEYS, ONES)
            remote.tag("saved")
        assert list(remote.versions) == ["saved"]
        table.apply(KEYS, ONES)
        b.kill()
        (b,) = start_b()
        with pytest.raises(ConnectionError, match="b.sock: it has restarted"):
            table.lookup(KEYS)
        b.kill()
        with pytest.raises(ConnectionError, match="b.sock.*last checkpoint"):
            table.apply(KEYS, ONES)
        (other,) = start_b("other")
        with pytest.raises(embtier.MismatchError, match="another store"):
            table.lookup(KEYS)
        other.stop()
        (b,) = start_b()
        assert set(table.lookup(KEYS).flat) == {-2, -3}
        a.line()("EMB.TAG", "half")
        with pytest.raises(embtier.NotFoundError, match="on all of"):
            remote.rollback("half")
        remote.rollback("saved", [table])
        assert (table.lookup(KEYS) == -2).all() and table.step == 2
        remote.untag("half")
        remote.untag("saved")
        assert a.line()("EMB.VERSIONS") == b"*0\r\n"
        # A worker that dies between two servers leaves their steps unequal.
        b.line()("EMB.APPLY", "t", b"", b"")
    stop([a, b])
    embtier.reshard([tmp_path / "a", tmp_path / "b"], [tmp_path / "joined"])
    with embtier.open(tmp_path / "joined") as joined:
        assert joined["t"].step == 3 and len(joined["t"]) == 200


def test_malformed_commands_are_refused(start):
    line = start("a")[0].line()
    ticket = int(line("EMB.JOIN", 0, 1, "x")[1:])
    for words in [
        ("EMB.APPLY_MANY", 9, "t", "", ""),
        ("EMB.APPLY_MANY", -1, "t", "", ""),
        ("EMB.CREATE", "t", "{"),
        ("EMB.TAG", "a\0b"),
        ("EMB.JOIN", 2, 2, "x"),
        ("EMB.JOIN", 0, 2, '"'),
        ("EMB.SHARD", 0),
        ("EMB.ONCE", ticket, 1, "MSET", "t:1", ""),
        ("EMB.ONCE", ticket, 1, "EMB.APPLY"),
        ("EMB.ONCE", -5, 1, "EMB.DROP", "t"),
    ]:
        assert line(*words).startswith(b"-ERR"), words


@pytest.mark.parametrize("change", [{"key_type": "text"}, {"dtype": "int32"}, {"dim": 3}])
def test_a_table_that_another_layout_has_replaced_raises(start, change):
    servers = start("ab")
    with connect(*servers) as remote, connect(*servers) as other:
        old = remote.create_table("t", 2)
        other.drop_table("t")
        other.create_table("t", 2, dtype="float16").upsert(["7"], [[1, 2]])
        assert old.lookup(["7"]).tolist() == [[1, 2]]
        other.drop_table("t")
        new = other.create_table("t", **{"dim": 2} | change)
        new.upsert(["7"], [[3] * new.dim])
        with pytest.raises(embtier.MismatchError, match="replaced.*int64,float32,2.*again"):
            remote.lookup_many({"t": ["7"]})
        assert (remote.lookup_many({"t": ["7"]})["t"] == 3).all()
        for call in old.lookup, old.contains, old.remove, lambda _: old.export():
            with pytest.raises(embtier.MismatchError, match="replaced"):
                call(["7"])
        for write in old.upsert, old.insert, old.apply:
            with pytest.raises((embtier.MismatchError, embtier.InvalidError)):
                write(["7", "8"], ONES[:2])
        assert new.export()[1].tolist() == [[3] * new.dim]
