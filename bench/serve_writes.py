"""Times SET on a writable embtier serve beside Redis with an append-only file, in turns.

python bench/serve_writes.py build/bin/embtier [--dir DIR] [--json]
"""

import argparse
import csv
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from turns import DIM, positive

ROW = "a" * 4 * DIM  # As float32, each value is about 2.6e20.
CLIENTS = 1, 64
# By when a write is durable: embtier's flags, and Redis's appendfsync.
MODES = {"Before its reply": ([], "always"), "Within a second": (["--commit-every", 1], "everysec")}


def output(*words: object, given: bytes = b"") -> str:
    command = list(map(str, words))
    done = subprocess.run(command, input=given, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed: {done.stderr.decode()}")
    return done.stdout.decode()


def ask(port: int, *words: object, given: bytes = b"") -> str:
    return output("redis-cli", "-h", "127.0.0.1", "-p", port, *words, given=given).strip()


def info(port: int) -> dict[str, str]:
    return dict(line.split(":", 1) for line in ask(port, "INFO").splitlines() if ":" in line)


@contextmanager
def server(*words: object) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = list(map(str, [*words, "--bind", "127.0.0.1", "--port", port]))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as line:
                    if line.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.01)
            else:
                sys.exit(f"{command[0]} did not start")
            yield port
        finally:
            process.kill()


def load(port: int, keys: int) -> None:
    """redis-benchmark writes its random numbers with twelve digits."""
    request = f"*3\r\n$3\r\nSET\r\n$14\r\nt:%012d\r\n${len(ROW)}\r\n{ROW}\r\n".encode()
    ask(port, "--pipe", given=b"".join(request % key for key in range(keys)))


def rate(port: int, clients: int, writes: int, keys: int) -> float:
    """Each client sends its next SET when it has its last reply. An error reply ends the run."""
    while info(port).get("aof_rewrite_in_progress") == "1":
        time.sleep(0.05)
    flags = "-h", "127.0.0.1", "-p", port, "-c", clients, "-n", writes, "-r", keys, "--csv"
    report = output("redis-benchmark", *flags, "SET", "t:__rand_int__", ROW)
    return float(next(csv.DictReader(report.splitlines()))["rps"])


def turns(ports: list[int], clients: int, options: argparse.Namespace) -> dict[str, Any]:
    """The first port is embtier's, and the others are Redis's with 1, 2, ... I/O threads."""
    counts = [20 * clients] * len(ports)
    rounds = []
    for _ in range(2 + options.rounds):  # The first two warm up, and size the turns.
        commit, writes = int(info(ports[0])["commit"]), counts[0]
        rates = [rate(p, clients, n, options.keys) for p, n in zip(ports, counts, strict=True)]
        rounds.append([writes / max(1, int(info(ports[0])["commit"]) - commit), *rates])
        counts = [max(2 * clients, round(min(each, 1e6) * options.seconds)) for each in rates]
    group, ours, *theirs = map(statistics.median, zip(*rounds[2:], strict=True))
    return {
        "clients": clients,
        "embtier_per_s": ours,
        "writes_per_commit": group,
        "redis_per_s": max(theirs),
        "redis_io_threads": 1 + theirs.index(max(theirs)),
        "ratio": ours / max(theirs),
    }


def measure(mode: str, folder: Path, options: argparse.Namespace) -> list[dict[str, Any]]:
    flags, appendfsync = MODES[mode]
    np.save(folder / "row.npy", np.zeros((1, DIM), np.float32))
    output(options.program, "import", folder / "store", "t", folder / "row.npy")
    commands = [[options.program, "serve", folder / "store", "--writable", *flags]]
    beside = os.path.dirname(os.path.abspath(options.program))  # The build links Redis there.
    redis = shutil.which("redis-server", path=beside) or "redis-server"
    for threads in 1, 2:
        (folder / str(threads)).mkdir()
        durability = "--save", "", "--appendonly", "yes", "--appendfsync", appendfsync
        tuning = "--io-threads", threads, "--io-threads-do-reads", "yes"
        commands.append([redis, "--dir", folder / str(threads), *durability, *tuning])
    with ExitStack() as stack:
        ports = [stack.enter_context(server(*command)) for command in commands]
        for port in ports:
            load(port, options.keys)
        runs = [{"durable": mode} | turns(ports, clients, options) for clients in CLIENTS]
        for port in ports:
            if ask(port, "DBSIZE") != str(options.keys) or ask(port, "GET", f"t:{0:012}") != ROW:
                sys.exit("a server does not hold the rows that it was sent")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of embtier")
    parser.add_argument("--dir", default=".", help="on the SSD, for both sides' files")
    parser.add_argument("--keys", type=positive, default=100_000)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="about how long a turn lasts")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ.pop("EMBTIER_PASSWORD", None)
    runs = []
    for mode in MODES:
        with tempfile.TemporaryDirectory(dir=options.dir) as folder:
            runs += measure(mode, Path(folder).absolute(), options)
    if options.json:
        print(json.dumps({"runs": runs}, indent=2))
        return
    line = "{durable:17}{clients:3} clients {embtier_per_s:9,.0f}/s, {writes_per_commit:9,.1f} a "
    line += "commit   Redis {redis_per_s:9,.0f}/s {ratio:6.2f}x"
    print("\n".join(line.format(**run) for run in runs))


if __name__ == "__main__":
    main()
