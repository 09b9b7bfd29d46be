"""A server in a process of its own, and a client that shows the protocol's very bytes."""

import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[3]
# EMBTIER_PROGRAM names a build with a sanitizer.
PROGRAM = os.path.abspath(
    os.environ.get("EMBTIER_PROGRAM")
    or Path(os.environ.get("EMBTIER_BUILD", ROOT / "build")) / "bin/embtier"
)


def row(*values):
    return np.array(values, "<f4").tobytes()


def rows_of(keys, dim, version=0):
    """Exact in float32, and different for each key, column and version."""
    return (np.asarray(keys)[:, None] % 9973 * 64 + np.arange(dim) + version / 4).astype("<f4")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def encode(*words):
    words = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in words)


class Line:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.file = self.socket.makefile("rb")

    def send(self, data):
        self.socket.sendall(data)

    def reply(self):
        """Empty if the server has hung up."""
        line = self.file.readline()
        if line[:1] in (b"$", b"=") and line[1:2] != b"-":
            return line + self.file.read(int(line[1:]) + 2)
        if line[:1] in (b"*", b"~", b"%"):
            items = int(line[1:]) * (2 if line[:1] == b"%" else 1)
            return line + b"".join(self.reply() for _ in range(items))
        return line

    def __call__(self, *words):
        self.send(encode(*words))
        return self.reply()

    def close(self):
        self.file.close()
        self.socket.close()


class Disk:
    """A server with this environment meets the faults of tests/tools/server/stall.c."""

    def __init__(self, folder, library):
        folder.mkdir()
        self.folder = folder
        sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
        self.environment = {
            "LD_PRELOAD": str(library),
            "FAULTS": str(folder),
            "ASAN_OPTIONS": sanitizer,
        }

    def fault(self, name):
        """The fault lasts while this file exists."""
        return self.folder / name


class Server:
    def __init__(self, store, flags, log, environment):
        self.log = log
        command = [PROGRAM, "serve", store, "--json", *flags]
        command += [f"{port}=0" for port in ("--port", "--metrics-port") if port not in flags]
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | environment,
            )
        lines = []
        while not lines or lines[-1] not in (b"}\n", b""):
            lines.append(self.process.stdout.readline())
        self.process.stdout.close()
        self.announced = json.loads(b"".join(lines) or "{}")
        fields = {"store", "address", "port", "metrics_port", "mode", "commit", "rows"}
        assert fields <= self.announced.keys(), log.read_text()
        self.port = self.announced["port"]
        self._lines = []

    def line(self):
        self._lines.append(Line(self.port))
        return self._lines[-1]

    def get(self, route, **headers):
        url = f"http://127.0.0.1:{self.announced['metrics_port']}{route}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(urllib.request.Request(url, headers=headers), timeout=60) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def unready(self):
        """The cause that /ready gives, or an empty string."""
        status, text = self.get("/ready")
        assert status == (200 if text == "ready\n" else 503)
        return "" if status == 200 else text.rstrip("\n")

    def ready(self):
        return not self.unready()

    def metric(self, name):
        lines = self.get("/metrics")[1].splitlines()
        return next(int(x.split()[1]) for x in lines if x.startswith(f"embtier_{name} "))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """A sanitizer's finding fails here."""
        if self.process.returncode is None:
            self.process.terminate()
            assert self.process.wait(60) == 0, self.log.read_text()
        for line in self._lines:
            line.close()
