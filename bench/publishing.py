"""Publishes and rolls back a table under a following server, and checks every reply and its memory.

python bench/publishing.py build/bin/embtier [--dir DIR] [--rows N] [--json]

It fails if a reply is wrong, nil, mixed or stale, or if the server's peak resident size is more
than a quarter above its idle size, which is taken with a full cache and no request under way.
"""

import argparse
import json
import os
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from serve_writes import info, output, server
from turns import keys_of, positive

import embtier

DIM, REQUEST_KEYS, HOT_ROWS = 4, 16, 1000
BUILDS = 1, 2, 3  # The third has another seed, so publishing it makes a new table.
REPLY_ROW = np.dtype([("head", "S5"), ("row", "<f4", DIM), ("end", "S2")])
END = b"+PONG\r\n"  # A PING follows each request, to mark the end of a reply of any shape.


def rows_of(numbers: NDArray[np.int64], build: int) -> NDArray[np.float32]:
    """Each row says which it is, and which build it is from."""
    rows = np.full((len(numbers), DIM), build, np.float32)
    rows[:, 1], rows[:, 2] = numbers >> 12, numbers & 4095
    return rows


def make_build(path: Path, build: int, kind: str, options: argparse.Namespace) -> None:
    numbers, seed = np.arange(options.rows), build // 3
    if kind == "import":
        np.save(keys := path.with_suffix(".keys.npy"), keys_of(numbers))
        np.save(rows := path.with_suffix(".rows.npy"), rows_of(numbers, build))
        output(options.program, "import", path, "t", rows, "--keys", keys, "--seed", seed)
        keys.unlink()
        rows.unlink()
        return
    with embtier.open(path, dram="64MiB") as store:
        table = store.create_table("t", DIM, seed=seed)
        for part in np.array_split(numbers, 1 + len(numbers) // 65536):
            table.upsert(keys_of(part), rows_of(part, build))


def judge(reply: bytes, numbers: NDArray[np.int64]) -> int | str:
    """Return the build whose rows these are, or else what is wrong with them."""
    head = b"*%d\r\n" % len(numbers)
    if len(reply) != len(head) + len(numbers) * REPLY_ROW.itemsize or not reply.startswith(head):
        return "nil" if b"$-1\r\n" in reply else "wrong"
    rows = np.frombuffer(reply, REPLY_ROW, offset=len(head))["row"]
    if (rows[:, 0] != rows[0, 0]).any():
        return "mixed"
    return int(rows[0, 0]) if (rows == rows_of(numbers, rows[0, 0])).all() else "wrong"


@dataclass
class Request:
    numbers: NDArray[np.int64]
    sent_s: float
    first_state: int  # The newest state that any reply had shown when this was sent.
    reply: bytes = b""


@dataclass
class Load:
    """Clients that each send their next MGET when they have their last reply."""

    rows: int
    states: list[int]  # The builds that the store has been told to hold, in order.
    seen_state: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    seconds: list[float] = field(default_factory=list)
    worst_at_switch_s: float = 0  # Of the requests that were under way when the server moved.
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(1))
    selector: selectors.BaseSelector = field(default_factory=selectors.DefaultSelector)
    requests: dict[Any, Request] = field(default_factory=dict)

    def connect(self, port: int) -> None:
        line = socket.create_connection(("127.0.0.1", port))
        self.selector.register(line, selectors.EVENT_READ)
        self.send(line)

    def send(self, line: Any) -> None:
        """Half of the requests are for hot rows alone, and the rest for those and any others."""
        numbers = self.random.integers(0, self.rows, REQUEST_KEYS)
        numbers[: REQUEST_KEYS >> len(self.seconds) % 2] %= HOT_ROWS
        self.requests[line] = Request(numbers, time.monotonic(), self.seen_state)
        keys = b"".join(b" t:%d" % key for key in keys_of(numbers).tolist())
        line.sendall(b"MGET%s\r\nPING\r\n" % keys)

    def receive(self, line: Any) -> None:
        request = self.requests[line]
        request.reply += line.recv(65536) or sys.exit("the server hung up")
        if not request.reply.endswith(END):
            return
        self.seconds.append(time.monotonic() - request.sent_s)
        found = judge(request.reply.removesuffix(END), request.numbers)
        if isinstance(found, str) or found not in self.states[request.first_state :]:
            self.faults[found if isinstance(found, str) else "stale"] += 1
        else:
            self.seen_state = max(self.seen_state, self.states.index(found, request.first_state))
        if self.seen_state > request.first_state:
            self.worst_at_switch_s = max(self.worst_at_switch_s, self.seconds[-1])
        self.send(line)

    def run_until(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 1800
        while not is_done():
            if time.monotonic() > deadline:
                sys.exit("the server is stuck")
            for key, _ in self.selector.select(0.05):
                self.receive(key.fileobj)

    def move_to(self, build: int, *command: object) -> None:
        """Run a command, and go on until the server has moved and every client has asked again."""
        self.states.append(build)
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
            self.run_until(lambda: process.poll() is not None)
        if process.returncode:
            sys.exit(f"{command[1]} failed")
        last = len(self.states) - 1
        self.run_until(lambda: all(each.first_state == last for each in self.requests.values()))


def fill_cache(port: int, options: argparse.Namespace) -> None:
    random = np.random.default_rng(2)
    with embtier.connect("127.0.0.1", port) as remote:
        table = remote["t"]
        for _ in range(1 + min(options.dram_mib * 2**20 // 32, 4 * options.rows) // 1024):
            table.lookup(keys_of(random.integers(0, options.rows, 1024)))


def measure(kind: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    for build in BUILDS:
        make_build(folder / str(build), build, kind, options)
    live, flags = folder / "live", ["--no-pack"] if options.no_pack else []
    output(options.program, "publish", folder / "1", live, *flags)
    with server(
        options.program, "serve", live, "--follow", "--dram", options.dram_mib << 20
    ) as port:
        fill_cache(port, options)
        before = info(port)
        load, start_s = Load(options.rows, [1]), time.monotonic()
        for _ in range(options.clients):
            load.connect(port)
        for turn in range(options.rounds):
            build = BUILDS[1 + turn % 2]
            load.move_to(build, options.program, "publish", folder / str(build), live, *flags)
            load.move_to(1, options.program, "rollback", live)
        status = Path("/proc", before["process_id"], "status").read_text()
        for line in load.requests:
            line.close()
    return {
        "build": kind,
        "seconds": time.monotonic() - start_s,
        "replies": len(load.seconds),
        "faults": dict(load.faults),
        "idle_mib": int(before["used_memory_rss"]) / 2**20,
        "peak_mib": int(status.split("VmHWM:")[1].split()[0]) / 2**10,
        "median_reply_ms": 1000 * float(np.median(load.seconds)),
        "worst_reply_ms": 1000 * max(load.seconds),
        "worst_at_switch_ms": 1000 * load.worst_at_switch_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of embtier")
    parser.add_argument("--dir", default=".", help="on the SSD, for the builds and the store")
    parser.add_argument("--rows", type=positive, default=20_000_000)
    parser.add_argument("--clients", type=positive, default=200)
    parser.add_argument("--rounds", type=positive, default=20, help="of a publish and a rollback")
    parser.add_argument("--dram-mib", type=positive, default=64)
    parser.add_argument("--build", choices=["import", "upsert"], help="only builds made this way")
    parser.add_argument("--no-pack", action="store_true", help="pass that to embtier publish")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ.pop("EMBTIER_PASSWORD", None)
    runs = []
    for kind in [options.build] if options.build else ["import", "upsert"]:
        with tempfile.TemporaryDirectory(dir=options.dir) as folder:
            runs.append(measure(kind, Path(folder).absolute(), options))
    line = "{build}: {replies:,} replies in {seconds:.0f} s, faults {faults}; "
    line += "{idle_mib:.0f} MiB idle, {peak_mib:.0f} at most; "
    line += "median {median_reply_ms:.0f} ms, worst {worst_reply_ms:.0f} ms, "
    line += "worst at a switch {worst_at_switch_ms:.0f} ms"
    lines = (line.format(**run) for run in runs)
    print(json.dumps({"runs": runs}, indent=2) if options.json else "\n".join(lines))
    sys.exit(any(run["faults"] or run["peak_mib"] > 1.25 * run["idle_mib"] for run in runs))


if __name__ == "__main__":
    main()
