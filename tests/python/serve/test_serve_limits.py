"""Limits, slow clients, a slow disk, the HTTP routes and the command line."""

import os
import subprocess
import threading

import numpy as np
import pytest
import redis
from prometheus_client.parser import text_string_to_metric_families
from served import PROGRAM, encode, row, rows_of, until

import embtier

SMALL = "--max-request", "1MiB", "--max-queued", "4MiB"


@pytest.fixture
def wide(path):
    """Adds the table w, with rows of 4 KiB under the keys below 100."""
    with embtier.open(path) as store:
        store.create_table("w", dim=1024).upsert(np.arange(100), rows_of(np.arange(100), 1024))
    return path


def wide_reply(key):
    return b"$4096\r\n" + rows_of([key], 1024).tobytes() + b"\r\n"


@pytest.mark.parametrize(
    "start", [b"*2\r\n$3\r\nGET\r\n$1048576\r\n", b"*1\r\n$99999999999999\r\n", b"*9999999\r\n"]
)
def test_a_request_past_the_limit_is_refused_before_it_has_arrived(serve, path, start):
    line = serve(path, *SMALL).line()
    line.send(start)
    assert b"the limit is" in line.reply() and line.reply() == b""


def test_the_refusal_reaches_a_client_that_sends_it_all(serve, path):
    remote = embtier.connect(port=serve(path, *SMALL).port)
    with pytest.raises(embtier.InvalidError, match="--max-request"):
        remote["t"].lookup(np.arange(3_000_000))
    assert len(remote["t"]) == 0


def test_a_reply_past_the_limit_is_an_error_in_its_place(serve, wide):
    line = serve(wide, *SMALL).line()
    assert b"would have 1052672 bytes" in line("MGET", *["w:1"] * 257)
    assert b"would have 1052672 bytes" in line("EMB.LOOKUP", "w", bytes(8 * 257))
    assert line("MGET", *["w:1"] * 256) == b"*256\r\n" + wide_reply(1) * 256
    line.send(b"MULTI\n" + b"GET w:1\n" * 1000 + b"EXEC\n")
    reply = [line.reply() for _ in range(1002)][-1]
    assert b"would have" in reply and len(reply) < 1.2e6


def test_without_the_password_little_is_read(serve, path):
    line = serve(path, EMBTIER_PASSWORD="pw").line()
    line.send(b"*2\r\n$4\r\nAUTH\r\n$70000\r\n")
    assert line.reply().startswith(b"-NOAUTH") and line.reply() == b""


def test_a_browser_cannot_slip_commands_in(serve, path):
    server = serve(path, "--writable")
    line = server.line()
    line.send(b"POST / HTTP/1.1\r\nHost: x\r\n\r\nSET t:1 12345678\r\n")
    assert line.reply() == b"" and server.line()("DBSIZE") == b":0\r\n"


def test_a_client_past_the_limit_is_told_so(serve, path):
    server = serve(path, "--max-clients", 2)
    first, second = server.line(), server.line()
    assert server.line().reply() == b"-ERR max number of clients reached\r\n"
    first.close()
    until(lambda: server.metric("clients") == 1)
    assert second("PING") == server.line()("PING") == b"+PONG\r\n"


def test_a_pipeline_may_send_everything_before_it_reads(serve, wide):
    server = serve(wide, *SMALL)
    line = server.line()
    line.send(b"".join(encode("GET", f"w:{i % 100}") for i in range(20000)))
    assert server.line()("GET", "w:3") == wide_reply(3)
    replies = [wide_reply(key) for key in range(100)]
    assert all(line.reply() == replies[i % 100] for i in range(20000))
    until(lambda: server.metric("queued_bytes") == 0)


def test_a_long_pipeline_of_small_replies_may_do_so_too(serve, path):
    line, echo = serve(path, "--max-request", "1MiB").line(), bytes(1000)
    line.send((encode("GET", "t:1") + encode("ECHO", echo)) * 40000)
    expected = b"$-1\r\n$1000\r\n%s\r\n" % echo * 40000
    assert line.file.read(len(expected)) == expected


def test_a_client_that_never_reads_is_dropped_and_no_other_is(serve, wide):
    server = serve(wide, *SMALL)
    slow, other = server.line(), server.line()
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            slow.send(encode("MGET", *["w:1"] * 100) * 100)
            assert other("GET", "w:2") == wide_reply(2)
    assert other("GET", "w:2") == wide_reply(2)
    assert server.metric("dropped_clients_total") == 1 and "--max-queued" in server.log.read_text()


def test_a_hung_read_holds_up_no_write(serve, wide, disk):
    stall = disk.fault("hang-reads")
    server = serve(wide, "--writable", **disk.environment)
    cold, other = server.line(), server.line()
    stall.touch()
    cold.send(encode("GET", "w:1"))
    until(lambda: stall.stat().st_size > 0)
    assert other("MSET", "t:1", row(1, 2), "u:1", row(1, 2)) == b"+OK\r\n"
    assert other("EXISTS", "t:1", "u:1") == b":2\r\n"
    stall.unlink()
    assert cold.reply() == wide_reply(1)


def test_a_delta_is_tried_again_after_a_failed_read(serve, path, tmp_path, disk):
    failing, incoming = disk.fault("fail-reads"), tmp_path / "incoming"
    incoming.mkdir()
    with embtier.open(path) as store:
        store.snapshot(tmp_path / "copy")
        store["t"].upsert([1], [[1, 2]])
        store.export_delta(tmp_path / "delta", since=tmp_path / "copy")
    server = serve(tmp_path / "copy", "--deltas", incoming, **disk.environment)
    failing.touch()
    (tmp_path / "delta").rename(incoming / "delta")
    until(lambda: "'delta' is not applied" in server.log.read_text())
    until(lambda: "Input/output error" in server.unready())
    failing.unlink()
    until(server.ready)
    line = server.line()
    until(lambda: line("GET", "t:1") == b"$8\r\n" + row(1, 2) + b"\r\n")


def test_a_sender_that_outruns_the_server_is_slowed_and_not_dropped(serve, wide, disk):
    stall = disk.fault("hang-reads")
    server = serve(wide, "--writable", *SMALL, **disk.environment)
    line = server.line()
    stall.touch()
    line.send(encode("GET", "w:1"))
    until(lambda: stall.stat().st_size > 0)
    sender = threading.Thread(target=line.send, args=[encode("SET", "w:1", bytes(4096)) * 5000])
    sender.start()
    until(lambda: server.metric("queued_bytes") >= 2**20)
    sender.join(0.2)
    stall.unlink()
    sender.join()
    assert [line.reply() for _ in range(5001)] == [wide_reply(1)] + [b"+OK\r\n"] * 5000


def test_memory_follows_what_waits(serve, path):
    server = serve(path)
    for _ in range(12):
        line = server.line()
        line.send(encode("GET", bytes(30 << 20)) + b"*")
        assert line.reply() == b"$-1\r\n"
    # A sanitizer keeps what was freed.
    assert "EMBTIER_PROGRAM" in os.environ or server.metric("resident_bytes") < 100 << 20


def test_a_large_reply_with_no_room_is_an_error_until_a_stalled_client_can_go(serve, wide):
    server = serve(wide, "--max-request", "8MiB", "--max-queued", "32MiB")
    senders, other, stop = [server.line() for _ in range(4)], server.line(), threading.Event()
    for line in senders:
        line.send(b"*1\r\n$8380000\r\n" + bytes(8_300_000))

    def trickle():
        while not stop.wait(0.01):
            for line in senders:
                line.send(b".")

    thread = threading.Thread(target=trickle, daemon=True)
    thread.start()
    until(lambda: server.metric("queued_bytes") > 33_200_000)
    assert other("EMB.LOOKUP", "w", bytes(8 * 2000)).startswith(b"-OOM")
    stop.set()
    until(lambda: other("EMB.LOOKUP", "w", bytes(8 * 2000))[:1] == b"$")
    # That one may have gone straight to the kernel. These two have to wait in the server.
    late = server.line()
    late.send(encode("EMB.LOOKUP", "w", bytes(8 * 2000)) * 2)
    until(lambda: server.metric("dropped_clients_total") > 0)
    assert late.reply()[:1] == b"$"


def test_a_stranger_that_never_reads_is_cut_off_early(serve, path):
    line = serve(path, EMBTIER_PASSWORD="pw").line()
    with pytest.raises(ConnectionError):
        line.send(b"PING\n" * 20_000_000)


def test_a_hung_disk_holds_up_only_those_who_need_it(serve, wide, disk):
    stall = disk.fault("hang-reads")
    server = serve(wide, **disk.environment)
    assert server.line()("GET", "w:0") == wide_reply(0)

    stall.touch()
    cold = [server.line() for _ in range(60)]
    for key, line in enumerate(cold, 1):
        before = server.metric("requests_total")
        line.send(encode("GET", f"w:{key}"))
        until(lambda before=before: server.metric("requests_total") > before)
    until(lambda: stall.stat().st_size > 0)
    cold.pop().close()
    other = server.line()
    assert other("PING") == b"+PONG\r\n" and other("GET", "w:0") == wide_reply(0)
    stall.unlink()
    assert all(line.reply() == wide_reply(key) for key, line in enumerate(cold, 1))
    # The two GETs of w:0, one for each worker that hung, and one for all who came meanwhile.
    assert server.metric("batches_total") <= 2 + 4 + 1


def test_a_pipeline_is_one_batch(serve, path):
    server = serve(path)
    line = server.line()
    line.send(b"GET t:1\nMGET u:1 t:2\n" * 100 + encode("EMB.LOOKUP", "t", bytes(8)))
    assert [line.reply()[:2] for _ in range(201)] == [b"$-", b"*2"] * 100 + [b"$8"]
    assert server.metric("batches_total") == 1


def test_metrics_parse_and_count(serve, path):
    name = 'a"b\\c{é}'
    with embtier.open(path) as store:
        store.create_table(name, dim=2).upsert([1, 2], np.ones((2, 2)))
    server = serve(path, EMBTIER_PASSWORD="pw")
    line = server.line()
    assert line("AUTH", "pw") == b"+OK\r\n"
    assert line("MGET", f"{name}:1", f"{name}:3") == b"*2\r\n$8\r\n" + row(1, 1) + b"\r\n$-1\r\n"
    assert server.get("/ready") == (200, "ready\n") and server.get("/")[0] == 404
    assert server.get("/metrics")[0] == server.get("/metrics", Authorization="Bearer p")[0] == 401
    text = server.get("/metrics", Authorization="Bearer pw")[1]
    samples = {
        (sample.name.removeprefix("embtier_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["rows", name] == samples["requests_total",] == 2
    assert samples["found_keys_total",] == samples["absent_keys_total",] == 1
    assert samples["request_seconds_bucket", "+Inf"] == samples["request_seconds_count",] == 2


@pytest.mark.parametrize("saved", [b"p w", b"p w\n", b"\xef\xbb\xbfp w \r\n\r\n", b"\np w"])
def test_a_password_file_may_be_saved_in_any_way(serve, path, tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved)
    server = serve(path, "--password-file", tmp_path / "secret", EMBTIER_PASSWORD="loses")
    assert redis.Redis("127.0.0.1", server.port, password="p w").ping()


def test_what_cannot_be_served_is_refused_with_its_cause(serve, path, tmp_path):
    def refusal(*flags, store=path):
        command = [PROGRAM, "serve", store, *map(str, flags)]
        command += ["--port=0"] * ("--port" not in flags)
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return f"{done.returncode} {done.stderr}"

    for address in "0.0.0.0", "::":
        assert refusal("--bind", address).startswith("2 embtier serve: other machines can reach")
    secret = tmp_path / "secret"
    for saved, cause in (b"\n", "empty"), (b"a\nb", "lines"), ("a".encode("utf-16"), "UTF-8"):
        secret.write_bytes(saved)
        assert cause in refusal("--password-file", secret)
    assert "one writer" in refusal("--writable", "--follow")
    assert "cannot list" in refusal("--deltas", tmp_path / "none")
    assert refusal("--writable", store=tmp_path / "none")[0] == "1"
    assert not (tmp_path / "none").exists()
    assert "--port" in refusal("--port", serve(path, "--writable").port)
    assert refusal("--writable")[0] == "1"
