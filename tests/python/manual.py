"""Runs the examples of README.md and docs/.

A page's code blocks run from top to bottom, in one new directory. A block's language says how:

python       runs, and shares its variables with the page's other blocks
c            compiles with warnings as errors, and runs if it has a main
sh, console  runs, if it calls embtier, tierbench or redis-cli. A command that ends in
             "# prints TEXT" must print that line. A server stays up until the next one starts
text, none   is not an example

A block that begins "# Not run in CI: REASON" only has its syntax or its flags checked.
"""

import contextlib
import gzip
import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("EMBTIER_BUILD", ROOT / "build")).absolute()
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*/*.md"))]
FENCE = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.M)
CALL = re.compile(r"(?<![\w-])(?:embtier|tierbench|redis-cli) +[-\w]")
CLIENT = re.compile(r"embtier serve|redis-cli|Redis\(|embtier\.connect\(")
# A page belongs to the first of these that its code imports.
FRAMEWORKS = {
    "keras": r"import keras",
    "trainers": r"(import|from) (accelerate|lightning|torchrec|transformers)",
    "torch": r"import torch",
}
PORT = "6380"  # Each run replaces this with a free port.


@dataclass
class Block:
    path: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.path}:{self.line}"

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            return [line[2:] for line in lines if line.startswith("$ ")]
        return [line for line in lines if line and not line.startswith("#")]

    @property
    def is_example(self):
        if self.language in ("python", "c"):
            return True
        return any(CALL.search(line.partition(" #")[0]) for line in self.commands)

    @property
    def is_skipped(self):
        return bool(re.match(r"# Not run in CI: \w", self.text))

    def compiled(self):
        """Compile the block with the page's line numbers, so that a traceback points at it."""
        return compile("\n" * self.line + self.text, str(self.path), "exec")


def examples(page):
    text, found = (ROOT / page).read_text(), []
    for match in FENCE.finditer(text):
        block = Block(ROOT / page, text.count("\n", 0, match.start()) + 1, match[2], match[3])
        allowed = ["python", "c", "sh", "console"] + ([] if block.is_example else ["text", ""])
        assert block.language in allowed, f"{block}: label it as one of {allowed}"
        found += [block] if block.is_example else []
    return found


def pages_for(framework):
    """Return the pages whose examples need that framework: a key of FRAMEWORKS, or None."""
    pages = []
    for page in PAGES:
        code = "".join(block.text for block in examples(page) if not block.is_skipped)
        needed = next((name for name, use in FRAMEWORKS.items() if re.search(use, code)), None)
        pages += [page] if code and needed == framework else []
    return pages


def _zipf(shape):
    return np.random.default_rng(0).zipf(1.2, shape) % 1000


# The files that the pages expect a reader to have.
INPUTS = {
    "clicks.csv": lambda: ["user,item", *(f"{u},{i}" for u, i in _zipf((50_000, 2)))],
    "day_0.gz": lambda: ["\t".join(f"{x:08x}" for x in row) for row in _zipf((10_000, 40)) % 50],
    "glove.txt.gz": lambda: [f"word{n} " + " ".join(["0.5"] * 50) for n in range(100)],
}


class Session:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = str(probe.getsockname()[1])
        self.variables = {}
        self.server = None
        path = f"{BUILD}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.environment = os.environ | {"PATH": path}

    def run(self, block):
        for name, lines in INPUTS.items():
            if name in block.text and not Path(name).exists():
                data = "\n".join([*lines(), ""]).encode()
                Path(name).write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)
        for line in block.commands:
            # The default port may be that of someone's Redis.
            names_server = PORT in line or "unix_socket_path=" in line
            assert names_server or not CLIENT.search(line), f"{block}: name the port {PORT}"
        block.text = re.sub(rf"\b{PORT}\b", self.port, block.text)
        if block.language == "python":
            exec(block.compiled(), self.variables)
        elif block.language == "c":
            self.build(block)
        else:
            for command in block.commands:
                (self.serve if command.startswith("embtier serve") else self.call)(block, command)

    def build(self, block):
        Path("example.c").write_text(f'#line {block.line + 1} "{block.path}"\n{block.text}')
        command = f"cc -std=c11 -Wall -Wextra -Wpedantic -Werror -I'{ROOT}/api/c' example.c"
        link = f"-L'{BUILD}/lib' -Wl,-rpath,'{BUILD}/lib' -lembtier && ./a.out"
        self.call(block, f"{command} {link if 'int main(' in block.text else '-c'}")

    def start(self, command):
        return subprocess.Popen(
            ["bash", "-eo", "pipefail", "-c", command],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            errors="replace",  # A row is not text.
            start_new_session=True,
        )

    def call(self, block, command):
        with self.start(command) as process:
            try:
                output = process.communicate(timeout=100)[0]
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        # redis-cli exits with 0 after an error reply.
        failed = process.returncode or output.startswith("ERR")
        assert not failed, f"{block}: this failed: {command}\n{output}"
        if expected := command.partition("# prints ")[2]:
            assert expected in output.splitlines(), f"{block}: {command}\nIt printed: {output}"

    def serve(self, block, command):
        self.close()
        self.server = self.start(f"exec {command}")
        assert self.server.stdout.readline().startswith("Serving"), f"{block}: {command}"

    def close(self):
        if self.server:
            with self.server as server:
                server.terminate()
            self.server = None


def run(page, languages=("python", "c", "sh", "console")):
    """Run the page's examples in the current directory."""
    blocks = [block for block in examples(page) if not block.is_skipped]
    assert blocks, f"{page} has no example to run"
    with contextlib.closing(Session()) as session:
        for block in blocks:
            if block.language in languages:
                session.run(block)


def _prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    """Return the anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.*)", _prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", _prose(ROOT / page)))
    return [link for link in found if "://" not in link]


def broken_links(page):
    broken = []
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken
