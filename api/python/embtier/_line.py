"""`Line`, one connection to a server: its socket, and the Redis protocol's framing.

redis-py is not used, because its parser copies a large reply several times.
"""

from __future__ import annotations

import select
import socket
import ssl
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ._arrays import Array

# A command's name and arguments. An array travels as its bytes, and a number as text.
Command: TypeAlias = Sequence[bytes | str | float | Array]

# With these, a host that has gone silent breaks the connection within about a minute.
_TCP_OPTIONS = {
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 15,
    socket.TCP_KEEPINTVL: 5,
    socket.TCP_USER_TIMEOUT: 60_000,
}


@dataclass(frozen=True)
class Refusal:
    """An error reply."""

    code: str
    message: str


def encode(command: Command) -> bytes:
    parts: list[Any] = [b"*%d\r\n" % len(command)]
    for word in command:
        if isinstance(word, np.ndarray):
            parts += b"$%d\r\n" % word.nbytes, np.ascontiguousarray(word), b"\r\n"
        else:
            data = word if isinstance(word, bytes) else str(word).encode()
            parts.append(b"$%d\r\n%b\r\n" % (len(data), data))
    return b"".join(parts)


class Line:
    """An open connection to a host and port, or to the path of a Unix socket."""

    def __init__(
        self, address: tuple[str, int] | str, tls: ssl.SSLContext | None, timeout: float | None
    ) -> None:
        held = ExitStack()
        self.close = weakref.finalize(self, held.close)
        try:
            if isinstance(address, str):
                self._socket = held.enter_context(socket.socket(socket.AF_UNIX))
                self._socket.settimeout(timeout)
                self._socket.connect(address)
            else:
                self._socket = held.enter_context(socket.create_connection(address, timeout))
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _TCP_OPTIONS.items():
                    self._socket.setsockopt(socket.IPPROTO_TCP, option, value)
                if tls:
                    secured = tls.wrap_socket(self._socket, server_hostname=address[0])
                    self._socket = held.enter_context(secured)
        except BaseException:
            self.close()
            raise
        self._file = held.enter_context(self._socket.makefile("rb"))
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self.send = self._socket.sendall

    def is_broken(self) -> bool:
        """Return whether the server has hung up. No reply may be outstanding."""
        return bool(self._poll.poll(0))

    def reply(self) -> Any:
        head = self._file.readline(4096)
        kind, text = head[:1], head[1:-2]
        if not head.endswith(b"\r\n"):
            raise ConnectionError("it closed the connection")
        if kind == b"+":
            return text
        if kind == b"-":
            code, _, message = text.decode(errors="replace").partition(" ")
            return Refusal(code, message)
        if kind not in b":*$" or not text.isdigit():
            raise ConnectionError("it does not speak the Redis protocol")
        if kind == b":":
            return int(text)
        if kind == b"*":
            return [self.reply() for _ in range(int(text))]
        data = self._file.read(int(text))
        if self._file.read(2) != b"\r\n":
            raise ConnectionError("it closed the connection")
        return data
