"""Who may reach the server, and how: TLS, the Unix socket, and the log of failed logins."""

import os
import shutil
import signal
import socket
import ssl
import stat
import subprocess
import urllib.error
import urllib.request

import pytest
import redis
from served import PROGRAM, encode, row, rows_of, until

import embtier


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """Two authorities. 'ca' signs 'server' and 'client', and 'other' signs 'stranger'."""
    folder = tmp_path_factory.mktemp("pki")

    def make(name, *flags):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        files = f"-subj /CN={name} -keyout {name}.key -out {name}.crt"
        words = [*command.split(), *files.split(), *flags]
        subprocess.run(words, cwd=folder, check=True, capture_output=True)

    for name in "ca", "other":
        make(name, "-addext", "keyUsage=critical,keyCertSign")
    for name, ca in ("server", "ca"), ("client", "ca"), ("stranger", "other"):
        leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        make(name, "-CA", f"{ca}.crt", "-CAkey", f"{ca}.key", *leaf.split())
    return folder


def tls_flags(folder, name="server"):
    return "--tls-cert-file", folder / f"{name}.crt", "--tls-key-file", folder / f"{name}.key"


def identity(pki, name):
    return {"ssl_certfile": pki / f"{name}.crt", "ssl_keyfile": pki / f"{name}.key"}


def client_of(server, pki, ca="ca", **options):
    options |= {"ssl": True, "ssl_ca_certs": pki / f"{ca}.crt", "retry": None}
    return redis.Redis("127.0.0.1", server.port, **options)


def cli(*words):
    command = ["redis-cli", "--no-auth-warning", *map(str, words)]
    done = subprocess.run(command, capture_output=True, timeout=60)
    return done.stdout + done.stderr


def https(server, route, pki, client=None, **headers):
    context = ssl.create_default_context(cafile=pki / "ca.crt")
    if client:
        context.load_cert_chain(*identity(pki, client).values())
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    url = f"https://127.0.0.1:{server.announced['metrics_port']}{route}"
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=60) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


def refusal(store, *flags):
    command = [PROGRAM, "serve", store, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    return done.stderr


def test_stock_clients_work_over_tls_and_a_wrong_password_or_certificate_does_not(serve, path, pki):
    server = serve(path, "--writable", *tls_flags(pki), EMBTIER_PASSWORD="right")
    assert server.announced["tls"] is True
    for protocol in 2, 3:
        client = client_of(server, pki, password="right", protocol=protocol)
        assert client.set("t:1", row(protocol, 2)) and client.get("t:1") == row(protocol, 2)
    with pytest.raises(redis.AuthenticationError):
        client_of(server, pki, password="wrong").ping()
    with pytest.raises(redis.ConnectionError, match="certificate verify failed"):
        client_of(server, pki, "other", password="right").ping()
    with pytest.raises(redis.ConnectionError):
        redis.Redis("127.0.0.1", server.port, password="right", retry=None).ping()

    tls = "-h", "127.0.0.1", "-p", server.port, "--tls", "--cacert"
    assert cli(*tls, pki / "ca.crt", "-a", "right", "GET", "t:1") == row(3, 2) + b"\n"
    assert b"NOAUTH" in cli(*tls, pki / "ca.crt", "-a", "wrong", "GET", "t:1")
    assert b"verify failed" in cli(*tls, pki / "other.crt", "-a", "right", "GET", "t:1")

    with embtier.connect("127.0.0.1", server.port, "right", ssl_ca_certs=pki / "ca.crt") as remote:
        assert remote["t"].lookup([1]).tolist() == [[3, 2]]
    with pytest.raises(ConnectionError, match="verify failed"):
        embtier.connect("127.0.0.1", server.port, "right", ssl=True)
    with pytest.raises(ConnectionError, match="mismatch"):
        embtier.connect("localhost", server.port, "right", ssl_ca_certs=pki / "ca.crt")

    assert https(server, "/ready", pki) == 200 and https(server, "/metrics", pki) == 401
    assert https(server, "/metrics", pki, Authorization="Bearer right") == 200
    with pytest.raises(OSError):
        server.get("/ready")


def test_a_server_may_require_client_certificates(serve, path, pki):
    server = serve(path, *tls_flags(pki), "--tls-ca-cert-file", pki / "ca.crt")
    socket.create_connection(("127.0.0.1", server.port)).close()  # As a load balancer probes.
    assert client_of(server, pki, **identity(pki, "client")).ping()
    for options in {}, identity(pki, "stranger"):
        with pytest.raises(redis.ConnectionError):
            client_of(server, pki, **options).ping()
    until(lambda: server.log.read_text().count("failed login") == 2)
    without, stranger = (x for x in server.log.read_text().splitlines() if "failed login" in x)
    assert "from 127.0.0.1:" in without and "did not return a certificate" in without
    assert "issuer" in stranger

    tls = "-h", "127.0.0.1", "-p", server.port, "--tls", "--cacert", pki / "ca.crt"
    for name in "client", "stranger":
        reply = cli(*tls, "--cert", pki / f"{name}.crt", "--key", pki / f"{name}.key", "PING")
        assert (reply == b"PONG\n") == (name == "client")
    options = {"ssl_ca_certs": pki / "ca.crt", **identity(pki, "client")}
    assert sorted(embtier.connect("127.0.0.1", server.port, **options)) == ["a:b", "t", "u"]

    assert https(server, "/ready", pki) == 200 and https(server, "/metrics", pki) == 403
    assert https(server, "/metrics", pki, "client") == 200
    with pytest.raises(OSError):
        https(server, "/metrics", pki, "stranger")


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_large_pipelines_cross_tls_whole(serve, path, pki, version):
    """Both directions pass what the sockets hold, and the client reads nothing until it has sent
    everything."""
    with embtier.open(path) as store:
        store.create_table("w", dim=1000)
    server = serve(path, "--writable", "--commit-every", 0, *tls_flags(pki))
    context = ssl.create_default_context(cafile=pki / "ca.crt")
    context.maximum_version = version
    rows = [each.tobytes() for each in rows_of(range(3000), 1000)]
    requests = (encode("SET", f"w:{k}", v) + encode("GET", f"w:{k}") for k, v in enumerate(rows))
    plain = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    with context.wrap_socket(plain, server_hostname="127.0.0.1", suppress_ragged_eofs=False) as tls:
        tls.sendall(b"".join(requests) + encode("QUIT"))
        expected = b"".join(b"+OK\r\n$4000\r\n%s\r\n" % each for each in rows) + b"+OK\r\n"
        assert tls.makefile("rb").read() == expected


def test_certificates_that_cannot_work_are_refused_at_the_start(path, pki, tmp_path):
    def cause(cert, key, *flags):
        return refusal(path, "--port", 0, "--tls-cert-file", cert, "--tls-key-file", key, *flags)

    cert, key, locked = pki / "server.crt", pki / "server.key", tmp_path / "locked.key"
    encrypt = ["openssl", "pkey", "-in", key, "-out", locked, "-aes128", "-passout", "pass:word"]
    subprocess.run(encrypt, check=True)
    assert "No such file" in cause(tmp_path / "none", key)
    assert "must be a PEM file" in cause(key, key)
    assert "mismatch" in cause(cert, pki / "client.key")
    assert "no passphrase" in cause(cert, locked)
    assert "CA certificates" in cause(cert, key, "--tls-ca-cert-file", key)
    assert "needs both" in refusal(path, "--port", 0, "--tls-cert-file", cert)
    assert "needs both" in refusal(path, "--port", 0, "--tls-ca-cert-file", pki / "ca.crt")


def test_sighup_reloads_the_password_and_the_certificates(serve, path, pki, tmp_path):
    def install(name, password):
        for end in "crt", "key":
            shutil.copy(pki / f"{name}.{end}", tmp_path / f"live.{end}")
        (tmp_path / "secret").write_text(password)

    def reload(times):
        server.process.send_signal(signal.SIGHUP)
        until(lambda: server.log.read_text().count("SIGHUP: serving") == times)

    install("server", "old")
    server = serve(path, *tls_flags(tmp_path, "live"), "--password-file", tmp_path / "secret")
    before = client_of(server, pki, password="old")
    assert before.ping()
    install("stranger", "new")
    reload(1)
    assert client_of(server, pki, "other", password="new").ping() and before.ping()
    with pytest.raises(redis.AuthenticationError):
        client_of(server, pki, "other", password="old").ping()

    install("server", "")
    shutil.copy(pki / "client.key", tmp_path / "live.key")
    reload(2)
    assert client_of(server, pki, "other", password="new").ping()
    assert "is empty" in server.log.read_text() and "mismatch" in server.log.read_text()


def test_a_unix_socket_replaces_only_a_stale_one(serve, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path is short.

    def mode():
        return stat.S_IMODE(os.stat("s").st_mode)

    server = serve(path, "--writable", "--unixsocket", "s")
    assert mode() == 0o600 and server.announced["unixsocket"] == "s"
    assert redis.Redis(unix_socket_path="s").set("t:1", row(1, 2))
    assert "another server listens" in refusal(path, "--unixsocket", "s")
    assert cli("-s", "s", "GET", "t:1") == row(1, 2) + b"\n"
    assert server.line()("EXISTS", "t:1") == b":1\r\n"
    server.kill()

    command = [PROGRAM, "serve", path, "--unixsocket", "s", "--unixsocketperm", "660"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as alone:
        try:
            assert alone.stdout.readline() == b"Serving 1 rows on s (read-only)\n"
            assert mode() == 0o660
            assert redis.Redis(unix_socket_path="s").info()["tcp_port"] == 0
            with embtier.connect(unix_socket_path="s") as remote:
                assert remote["t"].lookup([1]).tolist() == [[1, 2]]
        finally:
            alone.terminate()
    assert not os.path.exists("s")

    (tmp_path / "notes").write_text("kept")
    assert "not a socket" in refusal(path, "--unixsocket", "notes")
    assert (tmp_path / "notes").read_text() == "kept"
    assert "1 to 107" in refusal(path, "--unixsocket", "s" * 108)
    assert "octal" in refusal(path, "--unixsocket", "s", "--unixsocketperm", "rw")
    assert refusal("none", "--unixsocket", "s") and not os.path.exists("s")


def test_a_failed_login_is_logged_without_the_password_and_cannot_flood(serve, path):
    server = serve(path, EMBTIER_PASSWORD="right")
    line = server.line()
    peer = f"failed login from 127.0.0.1:{line.socket.getsockname()[1]}: "
    assert line("AUTH", "right") == b"+OK\r\n" and "login" not in server.log.read_text()
    line("AUTH", "secret-1")
    line("HELLO", 3, "AUTH", "secret-2", "secret-3")
    assert server.get("/metrics", Authorization="Bearer secret-4")[0] == 401
    log = server.log.read_text()
    assert log.count(peer) == 2 and "wrong password for /metrics" in log and "secret" not in log

    assert all(line("AUTH", "no").startswith(b"-WRONGPASS") for _ in range(500))
    assert server.log.read_text().count("failed login from") == 20
    assert b"\nfailed_logins:503\r" in line("INFO")
