"""Stock clients, with a real Redis as the oracle."""

import random
import re
import subprocess

import pytest
import redis
from served import Line, encode, row

KEYS = [f"{t}:{k}" for t in ("t", "u", "a:b") for k in (0, -1, 7, 2**63 - 1, -(2**63), "é", 2**64)]
A, B = row(1, 2), b"\r\n\0$*\xff\r\n"


def comparable(reply):
    """HELLO gives a version and a connection's number."""
    reply = re.sub(rb"version\r\n\$\d+\r\n[\d.]+", b"version", reply)
    return re.sub(rb"id\r\n:\d+", b"id", reply)


def expect_same(ours, theirs, requests):
    for line in ours, theirs:
        line.send(b"".join(x if isinstance(x, bytes) else encode(*x) for x in requests))
    for request in requests:
        assert comparable(ours.reply()) == comparable(theirs.reply()), request


def random_request(rng):
    def keys():
        return rng.choices([*KEYS, "nowhere:1", "bare", ""], k=rng.randint(1, 6))

    key, value = rng.choice(KEYS), rng.randbytes(8)
    return rng.choice(
        [
            ("GET", keys()[0]),
            ("mget", *keys()),
            ("Exists", *keys()),
            ("SET", key, value),
            ("SET", key, value, rng.choice(["nx", "XX"])),
            ("SETNX", key, value),
            ("MSET", *(x for k in rng.choices(KEYS, k=4) for x in (k, rng.randbytes(8)))),
            (rng.choice(["DEL", "UNLINK"]), *keys()),
            (rng.choice(["TYPE", "STRLEN", "TTL", "PTTL"]), keys()[0]),
            ("DBSIZE",),
            ("PING",),
            ("ECHO", value),
            ("GET",),
            ("MSET", key, value, key),
        ]
        * 4
        + [("MULTI",), ("EXEC",), ("EXEC",), ("DISCARD",)]
    )


@pytest.mark.parametrize("protocol", [2, 3])
def test_random_pipelines_get_the_same_bytes(serve, path, real_redis, protocol):
    ours, theirs = serve(path, "--writable").line(), Line(real_redis())
    rng = random.Random(protocol)
    expect_same(ours, theirs, [("HELLO", protocol)])
    for _ in range(150):
        expect_same(ours, theirs, [random_request(rng) for _ in range(rng.choice([1, 3, 60]))])


def test_odd_requests_get_the_same_bytes(serve, path, real_redis):
    requests = """
        NOPE; nope a b; PING a b; ping hi; ECHO; MGET; EXISTS; DEL; DBSIZE 1; SET t:1; SAVE; SAVE 1;
        SET t:1 12345678 NX XX; SET t:1 12345678 NX NX; SET t:1 12345678 SOON; SELECT 0; SELECT 99;
        SELECT x; AUTH; AUTH x; AUTH default x; AUTH bob x; AUTH a b c; HELLO; HELLO 1; HELLO x;
        HELLO 2 AUTH; HELLO 2 WHAT; CLIENT GETNAME; HELLO 3 SETNAME me; CLIENT GETNAME; GET t:2;
        CLIENT SETNAME you; CLIENT GETNAME; CLIENT SETNAME é; CONFIG GET appendonly; CONFIG GET no;
        SCAN 0; SCAN x; SCAN 0 COUNT 0; SCAN 0 COUNT x; SCAN 0 MATCH; SCAN 0 TYPE list; SCAN 0 A b;
        SCAN 0 MATCH u:*; INFO keyspace; INFO nothing; HELLO 2; INFO KEYSPACE; DEL t:1 t:1; SCAN 0;
        TYPE; STRLEN a b; UNLINK; MEMORY USAGE; MEMORY USAGE t:9 SAMPLES 0; MEMORY USAGE t:9 x;
        CLIENT; CLIENT INFO x; CLIENT LIST x; CLIENT LIST TYPE x; CLIENT LIST TYPE pubsub;
        CLIENT LIST ID x; CLIENT LIST ID 99999; COMMAND COUNT 1; COMMAND INFO no; COMMAND DOCS no;
        COMMAND GETKEYS mset a 1 b 2; COMMAND GETKEYS set a 1 NX; COMMAND GETKEYS no a;
        COMMAND GETKEYS echo a; COMMAND GETKEYS get a b; COMMAND GETKEYS get; INFO cluster;
        INFO keyspace; MULTI; EXEC; MULTI; MULTI; NOPE; EXEC; MULTI; SAVE; EXEC; QUIT; PING"""
    requests = [("NOPE", "a\r\n+OK", "x" * 300)] + [tuple(x.split()) for x in requests.split(";")]
    requests[1:1] = [b"\r\n*0\r\n*-1\r\n  ping \t there\n", b"EXISTS t:1\r\n"]
    expect_same(serve(path, "--writable").line(), Line(real_redis()), requests)


@pytest.mark.parametrize(
    "bad", [b"*x\r\n", b"*1\r\nPING\r\n", b"*1\r\n$-1\r\n", b"*1\r\n$\r\n", b"x" * 70000]
)
def test_a_broken_frame_gets_the_same_error_after_the_earlier_replies(serve, path, real_redis, bad):
    ours, theirs = serve(path).line(), Line(real_redis())
    expect_same(ours, theirs, [("GET", "t:1"), bad])
    assert ours.reply() == b""


@pytest.mark.parametrize("key", [b'"t:1"', b't:"1"', b"t:'1'"])
def test_a_quote_in_an_inline_request_is_refused_and_not_taken_for_part_of_a_key(serve, path, key):
    line = serve(path).line()
    line.send(b"GET " + key + b"\r\n")
    assert b"takes no quotes" in line.reply()


def test_passwords_get_the_same_bytes(serve, path, real_redis):
    server, port = serve(path, EMBTIER_PASSWORD="s3"), real_redis("--requirepass", "s3")
    for script in (
        "PING; GET t:1; SET t:1 x; MULTI; HELLO 3; AUTH s; AUTH s33; AUTH bob s3; AUTH s3; GET t:1",
        "HELLO 3 AUTH default no; DBSIZE; HELLO 3 AUTH default s3; GET t:1; AUTH no; GET t:1",
    ):
        expect_same(server.line(), Line(port), [tuple(x.split()) for x in script.split(";")])


def test_requests_may_arrive_a_byte_at_a_time_and_end_with_the_input(serve, path):
    line = serve(path, "--writable").line()
    for byte in encode("SET", "t:1", B) + encode("GET", "t:1"):
        line.send(bytes([byte]))
    line.socket.shutdown(1)
    assert line.file.read() == b"+OK\r\n$8\r\n" + B + b"\r\n"


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_py(serve, path, protocol):
    server = serve(path, "--writable", EMBTIER_PASSWORD="pw")
    client = redis.Redis("127.0.0.1", server.port, password="pw", protocol=protocol)
    values = {f"{table}:{i}".encode(): row(i, 1) for i in range(-150, 150) for table in "tu"}
    assert client.mset(values) and client.save() and client.dbsize() == 600
    assert client.mget([*values, "t:150"]) == [*values.values(), None]
    assert sorted(client.scan_iter()) == sorted(values)
    assert sorted(client.scan_iter("u:-1?", 50)) == [b"u:-1%d" % i for i in range(10)]
    assert client.info()["db0"]["keys"] == 600
    assert client.pipeline().set("t:1", A, nx=True).get("t:1").execute() == [None, row(1, 1)]
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", server.port, protocol=protocol, retry=None).ping()


@pytest.mark.parametrize("protocol", [2, 3])
def test_command_describes_each_command_as_redis_does(serve, path, real_redis, protocol):
    ours, theirs = (
        redis.Redis("127.0.0.1", port, protocol=protocol, decode_responses=True)
        for port in (serve(path).port, real_redis())
    )
    described, expected = ours.command(), theirs.command()
    assert len(described) == ours.command_count() and set(ours.command_list()) == set(described)
    shared = [name for name in described if not name.startswith("emb.")]
    for name in shared:
        for field in "arity", "first_key_pos", "last_key_pos", "step_count":
            assert described[name][field] == expected[name][field], name
        known = {"write", "readonly", "denyoom", "fast", "no_auth"}
        assert set(described[name]["flags"]) == known & set(expected[name]["flags"]), name
    lines = Line(ours.get_connection_kwargs()["port"]), Line(theirs.get_connection_kwargs()["port"])
    expect_same(*lines, [("HELLO", protocol), ("COMMAND", "INFO", "strlen", "no", "TYPE")])
    docs = lines[0]("COMMAND", "DOCS")
    assert docs.count(b"\r\nsummary\r\n") == len(described) and lines[0]("PING") == b"+PONG\r\n"


def test_client_list_has_redis_s_fields(serve, path, real_redis):
    def listed(port):
        waiting = Line(port)
        assert waiting("MULTI") + waiting("GET", "t:1") == b"+OK\r\n+QUEUED\r\n"
        client = redis.Redis("127.0.0.1", port, client_name="me", protocol=2)
        own = client.client_info()
        other, same = client.client_list()[-2:]
        assert other["addr"] == "{}:{}".format(*waiting.socket.getsockname())
        assert own["laddr"] == f"127.0.0.1:{port}" and int(same["id"]) == own["id"]
        assert [x["name"] for x in client.client_list(client_id=[own["id"]])] == ["me"]
        return own, other, same

    server = serve(path)
    ours = listed(server.port)
    for got, expected in zip(ours, listed(real_redis()), strict=True):
        assert set(got) <= {*expected, "lib-name", "lib-ver"}
        for field in "name", "flags", "db", "multi", "cmd", "user", "resp":
            assert got[field] == expected[field], field
    # Redis has had CLIENT SETINFO since 7.2, so an older one cannot be the oracle.
    assert ours[0]["lib-name"].startswith("redis-py") and ours[0]["lib-ver"] == redis.__version__
    line = server.line()
    assert line("CLIENT", "SETINFO", "lib-ver", "1\nid=7").startswith(
        b"-ERR lib-ver cannot contain"
    )
    assert line("CLIENT", "SETINFO", "color", "x") == b"-ERR Unrecognized option 'color'\r\n"


def test_redis_cli_and_redis_benchmark(serve, path):
    server = serve(path, "--writable")

    def run(program, *words, given=b""):
        command = [program, "-h", "127.0.0.1", "-p", str(server.port), *words]
        done = subprocess.run(command, input=given, capture_output=True, timeout=100, check=True)
        assert not done.stderr
        return done.stdout

    assert run("redis-cli", "-x", "SET", "t:5", given=A) == b"OK\n"
    assert run("redis-cli", "-3", "GET", "t:5") == A + b"\n"
    assert run("redis-cli", given=b"EXISTS t:5 t:6\nPING\n") == b"1\nPONG\n"
    piped = run("redis-cli", "--pipe", given=encode("SET", "u:1", A) + encode("SET", "u:2", B))
    assert b"errors: 0, replies: 2" in piped
    assert sorted(run("redis-cli", "--scan").split()) == [b"t:5", b"u:1", b"u:2"]
    for tool in "--bigkeys", "--memkeys":
        assert b"3 strings with 24 bytes" in run("redis-cli", tool)

    load = ["redis-benchmark", "-q", "-n", "2000", "-r", "20", "-P", "4"]
    for words in ["-t", "ping,get"], ["SET", "t:__rand_int__", "12345678"], ["MGET", "t:1", "u:1"]:
        assert b"requests per second" in run(*load, *words)
    assert server.line()("EXISTS", *(f"t:{i}" for i in range(21))) == b":20\r\n"
