"""`embtier.connect` and `RemoteStore`: the tables and versions of one or more servers."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from ctypes import c_void_p
from datetime import datetime, timezone
from ssl import SSLContext, create_default_context
from typing import Any, NoReturn

from . import _c, _optimizers, _options, _values
from ._base_store import BaseStore, Version, table_names, version_name
from ._base_table import BaseTable
from ._batch import Batch, KeyType
from ._errors import MismatchError, NotFoundError
from ._line import Refusal
from ._optimizers import SGD, Initializer, Optimizer
from ._remote_table import RemoteTable, read_info
from ._routes import call_features
from ._servers import Servers

FilePath = str | os.PathLike[str]

_ADDRESS = re.compile(r"(?:\[([^\]]+)\]|([^:\s,]+)):(\d{1,5})")


def connect(
    host: str | Sequence[FilePath] = "127.0.0.1",
    port: int = 6379,
    password: str | None = None,
    *,
    timeout: float | None = None,
    unix_socket_path: FilePath | None = None,
    ssl: bool = False,
    ssl_ca_certs: FilePath | None = None,
    ssl_certfile: FilePath | None = None,
    ssl_keyfile: FilePath | None = None,
) -> RemoteStore:
    """Connect to `embtier serve`: to one server, or to a list over which the keys are spread.

    host: one server's host, or a list of servers. Each of those is "host:port", or the path of a
        Unix socket with a slash in it. Every client must give the same list, in the same order.
    password: by default the value of EMBTIER_PASSWORD, if that is set.
    timeout: the seconds to wait for a reply. By default there is no limit.
    unix_socket_path: the server's `--unixsocket`, to use in place of the host and port.
    ssl: use TLS, and check that each server's certificate is trusted and names its host. Any of the
        next three arguments turns it on too.
    ssl_ca_certs: a PEM file of the authorities to trust, beside the system's.
    ssl_certfile, ssl_keyfile: the client's certificate and key, if the servers require them.
    """
    addresses: list[tuple[str, int] | str]
    if isinstance(host, str) and (host.count(":") == 1 or not set(host).isdisjoint(",/[")):
        host = [host]
    if isinstance(host, str):
        addresses = [(host, int(port)) if unix_socket_path is None else os.fspath(unix_socket_path)]
    elif not isinstance(host, Sequence) or not host:
        raise TypeError(f'host is {host!r}, but must be a host or a list such as ["a:6380"]')
    elif unix_socket_path is not None or port != 6379:
        raise TypeError("a list of servers takes no port or unix_socket_path; put them in the list")
    else:
        addresses = [_address(each) for each in host]
    tls = None
    if ssl or ssl_ca_certs or ssl_certfile or ssl_keyfile:
        if any(isinstance(each, str) for each in addresses):
            raise ValueError("a Unix socket has no TLS; give either its path or ssl")
        tls = _tls(ssl_ca_certs, ssl_certfile, ssl_keyfile)
    password = password or os.environ.get("EMBTIER_PASSWORD")
    arguments: dict[str, Any] = {"host": host, "port": port, "unix_socket_path": unix_socket_path}
    arguments |= {"timeout": timeout, "ssl": ssl, "ssl_ca_certs": ssl_ca_certs}
    arguments |= {"ssl_certfile": ssl_certfile, "ssl_keyfile": ssl_keyfile}
    servers = Servers(addresses, password, tls, timeout, not isinstance(host, str))
    return RemoteStore(servers, arguments)


def _address(server: FilePath) -> tuple[str, int] | str:
    if isinstance(server, os.PathLike) or ("/" in str(server) and "://" not in str(server)):
        return os.fspath(server)
    match = _ADDRESS.fullmatch(server.strip()) if isinstance(server, str) else None
    if match and 0 < int(match[3]) < 65536:
        return match[1] or match[2], int(match[3])
    raise ValueError(
        f'a server is {server!r}, but must be "host:port", "[::1]:port", or the path of a Unix '
        'socket, such as "./socket". Give several as a list, such as ["a:6380", "b:6380"]'
    )


def _tls(
    authorities: FilePath | None, certificate: FilePath | None, key: FilePath | None
) -> SSLContext:
    for path in filter(None, (authorities, certificate, key)):
        os.stat(path)  # The ssl module does not say which file is missing.
    context = create_default_context()
    if authorities:
        context.load_verify_locations(authorities)
    if certificate:
        context.load_cert_chain(certificate, key)
    return context


def _settings_json(pointer: c_void_p, struct: Any, kinds: tuple[str, ...]) -> dict[str, Any]:
    fields: dict[str, Any] = struct.from_address(pointer.value).as_dict()
    return fields | {"kind": kinds[fields["kind"]]}


class RemoteStore(BaseStore):
    """The tables of one or more servers, from `embtier.connect`.

    Threads and forked children may share it. After a lost connection a request is sent again, and
    is applied once. If that fails, it raises ConnectionError.
    """

    # It has no directory or GPU on this machine, and a call after `close` connects again.
    path = gpu_device = _version = None
    closed = False

    def __init__(self, servers: Servers, arguments: dict[str, Any]) -> None:
        self._servers = servers
        self._arguments = arguments  # For `connect` in another process, without the password.
        self._tables: dict[str, RemoteTable] = {}
        self._by_pointer: dict[int, RemoteTable] = {}  # It has replaced tables too.

    @property
    def servers(self) -> list[str]:
        """The servers' addresses, in the order of their shards."""
        return [server.place for server in self._servers.all]

    @property
    def readonly(self) -> bool:
        return not all(server.facts["writable"] for server in self._servers.all)

    def close(self) -> None:
        self._servers.close()

    def __enter__(self) -> RemoteStore:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<embtier.RemoteStore of {', '.join(self.servers)}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client cannot be pickled or copied; pass its servers, and connect there")

    def _read_all(self, *command: Any) -> list[Any]:
        return [reply for (reply,) in self._servers.read([[command]] * len(self._servers))]

    def _write_all(self, *command: Any) -> None:
        self._servers.write([command] * len(self._servers))

    def _remove_all(self, *command: Any) -> None:
        """Remove something from the servers that have it. It is an error if none has."""
        replies = self._servers.write([command] * len(self._servers), ignored="NOTFOUND")
        if all(isinstance(each, Refusal) for each in replies):
            raise NotFoundError(replies[0].message)

    def _call_features(
        self, function: Any, features: int | bytes, count: int, *results: object
    ) -> None:
        try:
            call_features(self._servers, self._by_pointer, function, features, count, *results)
        except MismatchError:
            # A table may have been replaced, and the next call by its name must get the new one.
            for name in list(self._tables):
                with suppress(NotFoundError, MismatchError):
                    self[name]
            raise

    def _struct_of(self, batch: Batch, table: BaseTable) -> Any:
        batch.widen_keys()
        return batch.as_feature(table)

    def __iter__(self) -> Iterator[str]:
        first, *others = self._read_all("EMB.TABLES")
        return (_c.text(name) for name in first if all(name in each for each in others))

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __getitem__(self, name: str) -> RemoteTable:
        new = RemoteTable(self, name, read_info(self._servers, _table_name(name)))
        table = self._tables.setdefault(name, new)
        if table._definition != new._definition:
            table = self._tables[name] = new
        return self._by_pointer.setdefault(table._pointer, table)

    def _table(self, name: str) -> RemoteTable:
        """Return a table without a round trip, if it has been opened before."""
        return self._tables[name] if name in self._tables else self[name]

    @property
    def tables(self) -> dict[str, RemoteTable]:
        """The tables by name, oldest first."""
        return {name: self[name] for name in self}

    def create_table(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer | None = None,
        initializer: Initializer | None = None,
        *,
        seed: int | None = None,
        dtype: Any = None,
        key_type: KeyType | None = None,
        max_batch: int | None = None,
        admit_after: int | None = None,
        max_rows: int | None = None,
        expire_after: int | None = None,
        exist_ok: bool = False,
    ) -> RemoteTable:
        """Add a table to every server, with the options of `Store.create_table`.

        With `exist_ok`, several workers may create the same table at once. Each server gets an
        equal share of `max_rows`, rounded down.
        """
        encoded, count = _table_name(name), len(self._servers)
        limits = max_batch, admit_after, max_rows, expire_after
        options = _options.table_options(dim, None, None, seed, dtype, *limits, key_type)
        rule = _optimizers.optimizer_to_c(SGD() if optimizer is None else optimizer)
        description = {
            "dim": options.dim,
            "dtype": _c.ROW_TYPES[options.row_type],
            "key_type": _c.KEY_TYPES[options.key_type],
            "admit_after": options.admit_after,
            "step": 0,
            "max_batch": options.max_batch,
            "max_rows": options.max_rows and max(options.max_rows // count, 1),
            "expire_after": options.expire_after,
            "seed": str(
                _c.hash_text(encoded, len(encoded)) % 2**64 if seed is None else options.seed
            ),
            "optimizer": _settings_json(rule, _c.Optimizer, _c.OPTIMIZERS),
            "initializer": None,
        }
        if initializer is not None:
            start = _optimizers.initializer_to_c(initializer)
            description["initializer"] = _settings_json(start, _c.Initializer, _c.INITIALIZERS)
        text = json.dumps(description, allow_nan=False)
        command: list[Any] = ["EMB.CREATE", encoded, text, "EXIST_OK"]
        # The first server decides between workers whose options differ.
        first = command if _values.flag("exist_ok", exist_ok) else command[:-1]
        self._servers.join()
        self._servers.write([first, *[None] * (count - 1)])
        self._servers.write([None, *[command] * (count - 1)])
        return self[name]

    def drop_table(self, name: str) -> None:
        """Remove a table and its rows. Calls on it then raise NotFoundError."""
        self._remove_all("EMB.DROP", _table_name(name))

    def commit(self) -> None:
        """Make every client's writes durable. Only a server with `--commit-every` needs this."""
        self._read_all("SAVE")
        self._servers.note_saved()

    @property
    def versions(self) -> dict[str, Version]:
        """The versions that every server has, oldest first. `commit` is the first server's."""
        listings = [{name: rest for name, *rest in own} for own in self._read_all("EMB.VERSIONS")]
        versions = {}
        for name in listings[0]:
            with suppress(KeyError):
                commits, times, sizes, temporary = zip(
                    *(own[name] for own in listings), strict=True
                )
                time = datetime.fromtimestamp(max(times) / 1e9, timezone.utc)
                versions[_c.text(name)] = Version(commits[0], time, sum(sizes), any(temporary))
        return versions

    def tag(self, name: str, *, commit: bool = True, temporary: bool = False) -> None:
        """Have every server commit, and keep that commit by name, as `Store.tag` does.

        A temporary version goes when its server stops. A step that another worker takes meanwhile
        may be in the version on only some servers.
        """
        encoded = version_name(name)
        options = ["UNCOMMITTED"] * (not _values.flag("commit", commit))
        options += ["TEMPORARY"] * _values.flag("temporary", temporary)
        listings = self._read_all("EMB.VERSIONS") if len(self._servers) > 1 else []
        if temporary or not any(each[0] == encoded for own in listings for each in own):
            self._write_all("EMB.TAG", encoded, *options)
        else:
            # After a failure here, the name must not stand for old rows on some servers and new
            # ones on others. The spare version has the rows while no version has the name.
            spare = encoded[:250] + b".next"
            for version in spare, encoded:
                with suppress(NotFoundError):
                    self._remove_all("EMB.UNTAG", version)
                self._write_all("EMB.TAG", version, *options)
            with suppress(NotFoundError):
                self._remove_all("EMB.UNTAG", spare)
        if commit:
            self._servers.note_saved()

    def keep(self, name: str) -> None:
        """Make a temporary version permanent."""
        self._write_all("EMB.KEEP", version_name(name))

    def untag(self, name: str) -> None:
        """Remove a version from the servers that have it."""
        self._remove_all("EMB.UNTAG", version_name(name))

    def rollback(
        self, name: str = "previous", tables: Iterable[str | RemoteTable] | None = None
    ) -> None:
        """Return every server to a version, as `Store.rollback` does, for all clients."""
        encoded, names = version_name(name), table_names(tables)
        if name not in (versions := self.versions):
            raise NotFoundError(
                f"there is no version {name!r} on all of {', '.join(self.servers)}; "
                f"they have {list(versions)}"
            )
        self._write_all("EMB.ROLLBACK", encoded, *names)
        self._servers.note_saved()


def _table_name(name: str) -> bytes:
    return _values.text("the table's name", name)
