import os
import shutil
import socket
import subprocess

import pytest
from served import PROGRAM, ROOT, Disk, Line, Server, until

import embtier


@pytest.fixture
def path(tmp_path):
    """A store with the empty tables t, u and a:b, of two floats a row."""
    with embtier.open(tmp_path / "served") as store:
        for name in "t", "u", "a:b":
            store.create_table(name, dim=2)
    return tmp_path / "served"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.delenv("EMBTIER_PASSWORD", raising=False)
    servers = []

    def start(store, *flags, **environment):
        servers.append(Server(store, flags, tmp_path / f"{len(servers)}.log", environment))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture(scope="session")
def stall_library(tmp_path_factory):
    library, source = (
        tmp_path_factory.mktemp("stall") / "stall.so",
        ROOT / "tests/tools/server/stall.c",
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", library, source], check=True)
    return library


@pytest.fixture
def disk(tmp_path, stall_library, serve):
    """It asks for serve so that its faults end before the servers are stopped."""
    yield Disk(tmp_path / "faults", stall_library)
    shutil.rmtree(tmp_path / "faults")


@pytest.fixture
def real_redis(tmp_path):
    """Starts the system's redis-server, and returns its port."""
    search = [os.path.dirname(PROGRAM), *os.get_exec_path()]  # The build links it beside ours.
    program = shutil.which("redis-server", path=os.pathsep.join(search))
    assert program, "install redis-tools and build again, or install redis-server"
    processes = []

    def answers(port):
        assert processes[-1].poll() is None
        try:
            Line(port).close()
        except ConnectionRefusedError:
            return False
        return True

    def start(*flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *flags]
        processes.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL))
        until(lambda: answers(port))
        return port

    yield start
    for process in processes:
        process.kill()
        process.wait()
