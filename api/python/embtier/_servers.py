"""`Servers`, which sends a request to each of a list of servers at once.

It keeps three promises:

1. Each new connection is checked to reach the shard that its place in the list stands for.
2. After a lost connection a request is sent again, and a write is applied once (see EMB.ONCE).
3. A server that has restarted, and may have lost this client's writes, causes a ConnectionError.
"""

from __future__ import annotations

import hashlib
import json
import os
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from . import _errors
from ._line import Command, Line, Refusal, encode

_BY_CODE: dict[str, type[_errors.Error]] = {
    "NOTFOUND": _errors.NotFoundError,
    "COLLISION": _errors.ExistsError,
    "CORRUPT": _errors.CorruptError,
    "IOERR": _errors.DiskError,
    "UNSAVED": _errors.UnsavedError,
    "FULL": _errors.FullError,
    "OOM": _errors.NoMemoryError,
    "REPLACED": _errors.MismatchError,
}

# The seconds to wait before each new try, after a connection is lost.
RETRY_DELAYS = (0, 0.05, 0.25, 1)
_ONCE_BYTES = 80  # The most that EMB.ONCE adds to a request.
_LIST_REMEDY = (
    "list all the servers of one job, in the order that it first used. To change their number, "
    "stop them and run 'embtier reshard'"
)
_RESUME = "start it again, and resume the job from its last checkpoint"


@dataclass(eq=False)
class Server:
    address: tuple[str, int] | str
    facts: dict[str, Any] = field(default_factory=dict)  # Its last reply to EMB.SHARD.
    # Set while it has acknowledged a write of this client that a restart would lose.
    has_unsaved: bool = False

    @property
    def place(self) -> str:
        if isinstance(self.address, str):
            return self.address
        host, port = self.address
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def __str__(self) -> str:
        return f"the server at {self.place}"


@dataclass(eq=False)
class _Link:
    """One thread's connection to one server. Its ticket outlasts the connection."""

    index: int
    server: Server
    line: Line | None = None
    ticket: int = 0
    number: int = 0
    run: str = ""  # The run of the server that the ticket is from.

    def drop(self) -> None:
        if self.line:
            self.line.close()
        self.line = None


class _RestartError(ConnectionError):
    """Another try would not help."""


class Servers:
    """Threads and forked children may share it."""

    def __init__(
        self,
        addresses: Sequence[tuple[str, int] | str],
        password: str | None,
        tls: ssl.SSLContext | None,
        timeout: float | None,
        checks_keys: bool,
    ) -> None:
        self.all = [Server(address) for address in addresses]
        self._password, self._tls, self._timeout = password, tls, timeout
        self._checks_keys = checks_keys
        self.waits = True  # Whether it gives a server that is down a moment to come back.
        self._idle: list[list[_Link]] = []
        self._process = os.getpid()
        self._group = ""
        with self._links() as links:
            for link in links:
                try:
                    self._open(link)
                except OSError as error:
                    raise self._failure(link.server, error, "") from None
            self._check_list()

    def __len__(self) -> int:
        return len(self.all)

    def close(self) -> None:
        """Close the idle connections. A later request opens new ones."""
        with suppress(IndexError):
            while True:
                for link in self._idle.pop():
                    link.drop()

    @contextmanager
    def _links(self) -> Iterator[list[_Link]]:
        """Borrow a link to each server. An exception closes them, since replies may be unread."""
        if self._process != os.getpid():
            self._idle, self._process = [], os.getpid()
        try:
            links = self._idle.pop()
        except IndexError:
            links = [_Link(index, server) for index, server in enumerate(self.all)]
        try:
            yield links
        except BaseException:
            for link in links:
                link.drop()
            raise
        finally:
            self._idle.append(links)

    # Connecting.

    def _ask(self, link: _Link, *command: Any) -> Any:
        assert link.line
        link.line.send(encode(command))
        if isinstance(reply := link.line.reply(), Refusal):
            link.drop()
            raise self.error(link.server, reply)
        return reply

    def _open(self, link: _Link) -> None:
        server = link.server
        link.line = Line(server.address, self._tls, self._timeout)
        if self._password:
            self._ask(link, "AUTH", "default", self._password.encode(errors="surrogateescape"))
        place = (link.index, len(self)) if self._checks_keys else ()
        facts = json.loads(self._ask(link, "EMB.SHARD", *place))
        self._check_place(link, facts)
        has_restarted = facts["run"] != server.facts.get("run")
        server.facts = facts
        if has_restarted and server.has_unsaved:
            raise _RestartError("it has restarted, and may have lost writes that it had not saved")
        if facts["run"] != link.run:
            link.ticket, link.run = 0, facts["run"]

    def _check_place(self, link: _Link, facts: dict[str, Any]) -> None:
        server, known = link.server, link.server.facts
        if facts["count"] and (facts["index"], facts["count"]) != (link.index, len(self)):
            raise _errors.MismatchError(
                f"{server} has shard {facts['index']} of {facts['count']}, but is listed as shard "
                f"{link.index} of {len(self)}; {_LIST_REMEDY}"
            )
        if not known or len(self) == 1:
            return
        is_unchanged = facts["store"] == known["store"] or (
            not facts["writable"] and not known["count"] and facts["tables"] == known["tables"]
        )
        if facts["group"] != self._group if facts["count"] else not is_unchanged:
            raise _errors.MismatchError(
                f"{server} now serves another store than it did; start it on its own store"
            )

    def _check_list(self) -> None:
        """Check that the servers belong together, and find the name of their group."""
        runs = {server.facts["run"]: server for server in self.all}
        for server in self.all:
            if (twin := runs[server.facts["run"]]) is not server:
                raise _errors.MismatchError(
                    f"{server} and {twin} are the same; list each server once"
                )
        # Every client of this list arrives at this name, so several may join at once.
        stores = " ".join(server.facts["store"] for server in self.all)
        self._group = hashlib.sha256(stores.encode()).hexdigest()[:16]
        if len(self) == 1:
            return
        joined = [server for server in self.all if server.facts["count"]]
        first = (joined or self.all)[0]
        if len(joined) == len(self):
            self._group = first.facts["group"]
        if joined:
            strangers = [each for each in joined if each.facts["group"] != first.facts["group"]]
            if first.facts["group"] != self._group:
                strangers = [each for each in self.all if each not in joined] or strangers
        else:
            rows = sum(each.facts["rows"] for each in self.all)
            none_is_empty = (1 - 1 / len(self)) ** rows < 1e-10  # But for a chance this small.
            first = max(self.all, key=lambda each: each.facts["rows"])
            strangers = [
                each
                for each in self.all
                if each.facts["tables"] != first.facts["tables"]
                or (not each.facts["rows"] and none_is_empty)
            ]
        if strangers:
            raise _errors.MismatchError(
                f"{first} and {strangers[0]} do not have shards of the same tables; {_LIST_REMEDY}"
            )

    # Errors.

    def error(self, server: Server, refusal: Refusal, consequence: str = "") -> Exception:
        """Return the exception for an error reply."""
        code, message = refusal.code, refusal.message
        if code in ("NOAUTH", "WRONGPASS"):
            return _PasswordError(f"{server} needs the right password")
        if code == "READONLY":
            return _errors.ReadOnlyError(f"{server} was started without --writable")
        if code == "MISMATCH":
            return _errors.MismatchError(f"{server}: {message}; {_LIST_REMEDY}")
        if code == "NOREPLY" or message == "max number of clients reached":
            return ConnectionError(f"{server}: {message}")
        if message.startswith("unknown command"):
            return _errors.UnsupportedError(
                f"{server} is not 'embtier serve', or is of an older release; upgrade it"
            )
        where = f"{server}: " if len(self) > 1 else ""
        return _BY_CODE.get(code, _errors.InvalidError)(where + message + consequence)

    def _failure(self, server: Server, error: OSError, consequence: str) -> OSError:
        if isinstance(error, _errors.Error):
            return error
        if isinstance(error, _PasswordError):
            return PermissionError(*error.args)
        if _is_timeout(error):
            return TimeoutError(f"{server} did not answer in time{consequence}")
        if consequence:
            server.has_unsaved = False  # The caller is told now.
        return ConnectionError(f"{server}: {error}{consequence}")

    # Requests.

    def read(self, requests: Sequence[Sequence[Command]]) -> list[list[Any]]:
        """Send each server its commands, and return their replies. It raises the first error.

        A server's commands all see one commit.
        """
        replies = self.exchange(requests, writes=False)
        for server, own in zip(self.all, replies, strict=True):
            for reply in own:
                if isinstance(reply, Refusal):
                    raise self.error(server, reply)
        return replies

    def write(self, commands: Sequence[Command | None], ignored: str = "") -> list[Any]:
        """Send each server its write, if any. An error with the code `ignored` is returned."""
        exchanged = self.exchange([[each] if each else [] for each in commands], writes=True)
        replies = [own[0] if own else None for own in exchanged]
        for server, reply in zip(self.all, replies, strict=True):
            if isinstance(reply, Refusal) and reply.code != ignored:
                is_partial = any(not isinstance(each, Refusal | None) for each in replies)
                consequence = ". Other servers have done their part" if is_partial else ""
                raise self.error(server, reply, consequence)
        return replies

    def join(self) -> None:
        """Have every server note its place, as a write to all of them would."""
        with self._links() as links:
            for link in links:
                self._prepare(_Call(link, [[]], writes=True))

    def note_saved(self) -> None:
        for server in self.all:
            server.has_unsaved = False

    def exchange(self, requests: Sequence[Sequence[Command]], writes: bool) -> list[list[Any]]:
        with self._links() as links:
            calls = [
                _Call(link, commands, writes)
                for link, commands in zip(links, requests, strict=True)
                if commands
            ]
            # No server gets a write unless all are ready for theirs.
            for call in calls:
                self._prepare(call)
            for call in calls:
                try:
                    call.send()
                except OSError as error:
                    call.failure = error  # The other servers get their part first.
            replies: list[list[Any]] = [[] for _ in links]
            for call in calls:
                replies[call.link.index] = self._finish(call)
            return replies

    def _prepare(self, call: _Call) -> None:
        link = call.link
        if call.writes and link.line and link.line.is_broken():
            link.drop()
        if not link.line or (call.writes and not link.ticket):
            self._persist(call, lambda: self._connect(call))
        if len(call.data) + _ONCE_BYTES > (limit := link.server.facts["max_request"]):
            raise _errors.InvalidError(
                f"the request has {len(call.data):,} bytes, but the limit of {link.server} is "
                f"{limit:,}; split it, or raise --max-request"
            )

    def _connect(self, call: _Call) -> None:
        link = call.link
        if not link.line:
            self._open(link)
        if call.writes and not link.ticket:
            if call.copies_sent:
                raise _RestartError("it has restarted, or no longer knows this client")
            link.ticket = self._ask(link, "EMB.JOIN", link.index, len(self), self._group)

    def _finish(self, call: _Call) -> list[Any]:
        link = call.link

        def receive() -> list[Any]:
            while True:
                if call.is_waiting:
                    replies = call.receive()
                    if not (isinstance(replies[0], Refusal) and replies[0].code == "NOTICKET"):
                        return replies
                    link.ticket = 0
                    call.copies_sent -= 1  # This copy did not run.
                self._connect(call)
                call.send()

        replies: list[Any] = self._persist(call, receive)
        if call.writes and link.server.facts["defers_commits"]:
            link.server.has_unsaved = True
        return replies

    def _persist(self, call: _Call, attempt: Any) -> Any:
        """Return the result of `attempt`, which is tried again if the connection fails."""
        delays = iter(RETRY_DELAYS if self.waits else (0, 0))
        while True:
            try:
                return attempt()
            except OSError as error:
                call.link.drop()
                call.is_waiting = False
                is_final = isinstance(error, _RestartError | _PasswordError | _errors.Error)
                if (
                    not is_final
                    and not _is_timeout(error)
                    and (delay := next(delays, None)) is not None
                ):
                    time.sleep(delay)
                    continue
                consequence = "; the write may have been applied" * bool(
                    call.writes and call.copies_sent
                )
                if isinstance(error, _RestartError):
                    consequence += "; resume the job from its last checkpoint"
                elif not _is_timeout(error):
                    consequence += f". If it has stopped, {_RESUME}"
                raise self._failure(call.link.server, error, consequence) from None


class _PasswordError(PermissionError):
    """The server's refusal, as opposed to the system's."""


def _is_timeout(error: OSError) -> bool:
    """Return whether the caller's timeout ran out. The kernel's own has an errno."""
    return isinstance(error, TimeoutError) and error.errno is None


class _Call:
    """One server's part of a request."""

    def __init__(self, link: _Link, commands: Sequence[Command], writes: bool) -> None:
        self.link, self.writes, self.count = link, writes, len(commands)
        self.copies_sent = 0  # How many copies of it the server may have run.
        self.is_waiting = False
        self.failure: OSError | None = None
        self.words = len(commands[0])
        if self.count > 1:
            commands = [["MULTI"], *commands, ["EXEC"]]
        self.data = b"".join(map(encode, commands))
        link.number += writes

    def send(self) -> None:
        link = self.link
        assert link.line
        self.copies_sent += 1
        self.is_waiting = True
        if not self.writes:
            return link.line.send(self.data)
        once = encode(["EMB.ONCE", link.ticket, link.number]).partition(b"\n")[2]
        arguments = memoryview(self.data)[self.data.index(b"\n") + 1 :]
        return link.line.send(b"".join([b"*%d\r\n" % (self.words + 3), once, arguments]))

    def receive(self) -> list[Any]:
        line = self.link.line
        assert line
        if failure := self.failure:
            self.failure = None
            raise failure
        replies = [line.reply() for _ in range(self.count + 2 * (self.count > 1))]
        self.is_waiting = False
        if self.count == 1:
            return replies
        refused = [each for each in replies if isinstance(each, Refusal)]
        return refused or list(replies[-1])
