"""Decodes and encodes Parquet for the programs, which embed this script and run it.

The arguments are "read", "trace" or "write", a socket's descriptor, and for "read" that of a file
in memory, the window. A message is a length of 8 bytes and then its content. A reply's content is
JSON, and {"error": cause} may replace any reply. parquet.c, parquet_export.c and the trace reader's
blocks.c list the messages.

It needs only pyarrow.
"""

import sys

# Python puts the current folder first on the path, and an import must not run files from there.
if "" in sys.path:
    sys.path.remove("")

import array
import json
import os
import socket
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

CHANNEL = socket.socket(fileno=int(sys.argv[2])).makefile("rwb")
WINDOW_BYTES, MAX_WINDOW_ROWS, ROW_GROUP_BYTES = 2 << 20, 1 << 15, 16 << 20
MAX_ID_BYTES, TRACE_ROWS = 65535, 1 << 14
UNNAMED_INDEX = "__index_level_0__"
current_file = 0  # The position of the file that an error is about.


def receive() -> bytes:
    """Return the next message. If embtier has gone, there is nobody to work for or to tell."""
    start = CHANNEL.read(8)
    length = int.from_bytes(start, "little")
    message = CHANNEL.read(length)
    if len(start) + len(message) < 8 + length:
        os._exit(1)
    return message


def reply(**fields: object) -> None:
    text = json.dumps(fields).encode()
    try:
        CHANNEL.write(len(text).to_bytes(8, "little") + text)
        CHANNEL.flush()
    except OSError:
        os._exit(1)


def fail(cause: str) -> NoReturn:
    reply(error=cause.encode(errors="backslashreplace").decode(), file=current_file)
    os._exit(1)


class Unneeded:
    """pyarrow imports these modules if it can, which takes longer than reading a small file."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in ("numpy", "pandas"):
            raise ModuleNotFoundError(name)


sys.meta_path.insert(0, Unneeded())
try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    if int(pa.__version__.split(".")[0]) < 18:
        raise ImportError(f"it has version {pa.__version__}")
except ImportError as error:
    fail(
        f"Parquet needs pyarrow 18 or later, which {sys.executable} cannot import ({error}); run "
        "pip install 'embtier[parquet]' or pip install -U pyarrow, or set EMBTIER_PYTHON to a "
        "Python that has it"
    )

# ---- The columns of the parts ----


def unwrapped(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return unwrapped(kind.storage_type)
    return unwrapped(kind.value_type) if pa.types.is_dictionary(kind) else kind


def number_type(kind: pa.DataType) -> str:
    """Return embtier's name for a type of numbers, or "" for another type."""
    if pa.types.is_decimal(kind):
        return "float64" if kind.scale else "int64"
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind) if pa.types.is_integer(kind) else ""


def is_spark_vector(kind: pa.DataType) -> bool:
    names = [field.name for field in kind] if pa.types.is_struct(kind) else []
    return names == ["type", "size", "indices", "values"]


@dataclass(frozen=True)
class Column:
    kind: str  # "integer", "float", "text", "list" or "other".
    numbers: str = ""  # The type of its numbers.
    width: int = 0  # A list's length, if the schema states it.
    members: tuple[tuple[str, ...], ...] = ()  # The paths within a list of structs.


def listed_members(kind: pa.DataType, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yield the paths to the members of the structs in a list."""
    while hasattr(kind, "value_field"):
        kind = kind.value_type
    if pa.types.is_struct(kind):
        for field in kind:
            yield from listed_members(field.type, (*path, field.name))
    elif path:
        yield path


def column_of(kind: pa.DataType) -> Column:
    kind = unwrapped(kind)
    if is_spark_vector(kind):
        return Column("list", "float64")
    if hasattr(kind, "value_field"):
        numbers = number_type(unwrapped(kind.value_type))
        width, inner = getattr(kind, "list_size", 0), tuple(listed_members(kind))
        return Column("list" if numbers else "other", numbers, width, inner)
    if numbers := number_type(kind):
        return Column("integer" if "int" in numbers else "float", numbers)
    return Column("text" if "string" in str(kind) or "binary" in str(kind) else "other")


def members(kind: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Column]]:
    """Yield the columns of a schema with their paths. Each member of a struct is a column."""
    for field in kind:
        if pa.types.is_struct(field.type) and not is_spark_vector(field.type):
            yield from members(field.type, (*path, field.name))
        else:
            yield (*path, field.name), column_of(field.type)


def common_type(columns: list[Column]) -> str:
    """Return a type that holds the numbers of all these columns."""
    types = {column.numbers for column in columns}
    if len(types) == 1:
        return types.pop()
    if all("int" in numbers for numbers in types):
        return "int64"
    return "float32" if types == {"float16", "float32"} else "float64"


def open_file(path: bytes) -> pq.ParquetFile:
    """Without a buffer size, pyarrow would load a whole row group's column at once."""
    return pq.ParquetFile(
        pa.OSFile(path), buffer_size=1 << 14, pre_buffer=False, page_checksum_verification=True
    )


class Part:
    """What a file's footer says."""

    def __init__(self, position: int, path: bytes) -> None:
        self.position, self.path = position, path
        file = open_file(path)
        columns, metadata = list(members(file.schema_arrow)), file.metadata.metadata or {}
        self.rows: int = file.metadata.num_rows
        self.description: str = metadata.get(b"embtier", b"").decode()
        self.columns = {".".join(path): column for path, column in columns}
        self.paths = {".".join(path): path for path, _ in columns}
        if len(self.columns) < len(columns):
            fail("two of its columns have the same name; rename one")
        self.uuids = {leaf.path for leaf in file.schema if leaf.logical_type.type == "UUID"}
        self.decimals = {leaf.path for leaf in file.schema if leaf.logical_type.type == "DECIMAL"}

        # pandas stores an index of evenly spaced integers only as its start, stop and step.
        self.indexes: list[str] = []
        self.ranges: dict[str, range] = {}
        for index in json.loads(metadata.get(b"pandas", b"{}")).get("index_columns", []):
            if isinstance(index, str):
                self.indexes.append(index)
                continue
            name = str(index["name"])
            if index["name"] is None or name in self.columns:
                name = UNNAMED_INDEX
            numbers = range(index["start"], index["stop"], index["step"])
            if len(numbers) == self.rows:
                self.indexes.append(name)
                self.ranges[name] = numbers
                self.columns[name] = Column("integer", "int64")

    def is_numbered(self) -> bool:
        """Return whether its index is pandas's default, which says nothing."""
        return self.ranges.get(UNNAMED_INDEX) == range(self.rows)

    def counts_up(self, name: str) -> bool:
        batch = next(batches([self], [name], 100), None)
        numbers = batch.column(name).to_pylist() if batch else [0]
        return numbers == list(range(numbers[0], numbers[0] + len(numbers)))

    def repeating(self) -> set[str]:
        """Return the columns of integers or text in which most of the first values occur twice."""
        names = [name for name in self.paths if self.columns[name].kind in ("integer", "text")]
        batch = next(batches([self], names[:64], 100), None) if names else None
        return {
            name
            for name in names[:64]
            if batch and 2 * len(pc.unique(batch.nullable(name))) < len(batch.records)
        }


def survey(parts: list[Part]) -> list[dict[str, object]]:
    """List every column that any part has, with a data frame's index first, as in its CSV file."""
    order = ["other", "integer", "float", "text", "list"]
    kinds: dict[str, str] = {}
    counts_up = False
    for part in parts:
        for name, column in part.columns.items():
            if name == UNNAMED_INDEX and part.is_numbered():
                continue
            if name == UNNAMED_INDEX and name not in kinds and column.kind == "integer":
                counts_up = part.counts_up(name)
            kinds[name] = max(kinds.get(name, "other"), column.kind, key=order.index)
    repeating = parts[0].repeating() if len(kinds) > 2 else set()
    return [
        {
            "name": name,
            "kind": kinds[name],
            "counts_up": counts_up and name == UNNAMED_INDEX,
            "repeats": name in repeating,
        }
        for name in sorted(kinds, key=lambda name: name not in parts[0].indexes)
    ]


def named_index(part: Part) -> str:
    name = part.indexes[0] if len(part.indexes) == 1 else ""
    can_be_ids = name in part.columns and part.columns[name].kind in ("integer", "text")
    return name if can_be_ids and name != UNNAMED_INDEX else ""


def columns_named(parts: list[Part], name: str, kinds: set[str], wanted: str) -> list[Column]:
    global current_file
    for part in parts:
        current_file = part.position
        if name not in part.columns:
            fail(f"it lacks the column '{name}', which other files have; write them alike")
        if part.columns[name].kind not in kinds:
            fail(f"its column '{name}' does not hold {wanted}; correct it, or choose another")
    return [part.columns[name] for part in parts]


# ---- Reading ----


class Batch:
    """Some rows of a part. Its methods refuse nulls, except for nullable."""

    def __init__(self, part: Part, first: int, records: pa.RecordBatch) -> None:
        self.part, self.first, self.records = part, first, records

    def refuse(self, is_bad: pa.Array, cause: str, width: int = 1) -> None:
        if is_bad.true_count:
            row = self.first + pc.index(is_bad, True).as_py() // width
            fail(f"row {row:,} (counting from 0) {cause}; drop or correct such rows")

    def nullable(self, name: str) -> pa.Array:
        if name in self.part.ranges:
            return pa.array(self.part.ranges[name][self.first :][: len(self.records)], pa.int64())
        outermost, *inner = self.part.paths[name]
        values = self.records[outermost]
        for member in inner:
            values = pc.struct_field(values, [member])
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        return values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values

    def column(self, name: str) -> pa.Array:
        values = self.nullable(name)
        self.refuse(values.is_null(), f"has a null in '{name}'")
        return values

    def lists(self, name: str) -> pa.Array:
        values = self.column(name)
        if not is_spark_vector(values.type):
            return values
        if pc.all(pc.equal(values.field("type"), 1)).as_py():
            return values.field("values")
        return pa.array(map(dense_vector, values.to_pylist()), pa.list_(pa.float64()))

    def flat_lists(self, name: str, width: int) -> pa.Array:
        lists = self.lists(name)
        lengths = pc.fill_null(pc.list_value_length(lists), 0)
        is_ragged = pc.not_equal(lengths, width)
        if is_ragged.true_count:
            length = lengths.filter(is_ragged)[0]
            self.refuse(is_ragged, f"has {length} values in '{name}', and the first has {width}")
        values = lists.flatten()
        if values.null_count:
            cause = f"has a null among the values of '{name}', which is how pandas writes NaN"
            self.refuse(values.is_null(), cause, width)
        return values

    def integer_ids(self, name: str) -> pa.Array:
        ids = self.column(name)
        if pa.types.is_floating(ids.type):
            # Beyond this limit the type skips integers, so an id may have been rounded.
            limit = {16: 2.0**11, 32: 2.0**24, 64: 2.0**53}[ids.type.bit_width]
            ids = ids.cast(pa.float64())
            is_bad = pc.or_(pc.not_equal(pc.floor(ids), ids), pc.greater_equal(pc.abs(ids), limit))
            self.refuse(is_bad, f"has a float in '{name}' that is not an exact integer")
        if pa.types.is_integer(ids.type):
            return ids
        try:
            return ids.cast(pa.int64() if pc.min(ids).as_py() < 0 else pa.uint64())
        except pa.ArrowInvalid:
            fail(f"the ids in '{name}' do not fit 64 bits; write them as strings")

    def text_ids(self, name: str) -> pa.Array:
        if self.part.columns[name].kind != "text":
            ids = self.integer_ids(name).cast(pa.string())
        elif name in self.part.uuids:
            ids = pa.array([str(uuid.UUID(bytes=id)) for id in self.column(name).to_pylist()])
        else:
            ids = self.column(name)
        # Concatenation makes the offsets start at 0.
        ids = pa.concat_arrays([ids.cast(pa.large_binary())])
        is_long = pc.greater(pc.binary_length(ids), MAX_ID_BYTES)
        self.refuse(is_long, f"has an id of over {MAX_ID_BYTES:,} bytes in '{name}'")
        return ids


def dense_vector(vector: dict[str, Any]) -> "array.array[float]":
    if vector["type"] == 1:
        return array.array("d", vector["values"])
    values = array.array("d", bytes(8 * vector["size"]))
    for position, index in enumerate(vector["indices"]):
        values[index] = vector["values"][position]
    return values


def batches(parts: list[Part], names: list[str], rows: int) -> Iterator[Batch]:
    global current_file
    for part in parts:
        current_file, first = part.position, 0
        if part.rows == 0:
            continue
        stored = [name for name in dict.fromkeys(names) if name not in part.ranges]
        for records in open_file(part.path).iter_batches(rows, columns=stored, use_threads=False):
            if len(records):
                yield Batch(part, first, records)
            first += len(records)
        if first != part.rows:
            fail(f"it is damaged, with {first:,} of its {part.rows:,} rows; copy or write it again")


def bytes_of(values: pa.Array) -> pa.Buffer:
    size = values.type.byte_width
    return values.buffers()[1].slice(values.offset * size, len(values) * size)


@dataclass
class Field:
    """An array in the window. It comes from one column of lists, or from columns of numbers."""

    name: str
    sources: list[str]
    numbers: str
    width: int = 1
    is_list: bool = False
    offset: int = 0

    @property
    def value_bytes(self) -> int:
        return int(pa.type_for_alias(self.numbers).byte_width)

    def layout(self, capacity: int) -> dict[str, object]:
        return {
            "name": self.name,
            "type": self.numbers,
            "dimensions": 2 if self.is_list or self.name == "rows" else 1,
            "width": self.width,
            "offset": self.offset,
            "column_bytes": capacity * self.value_bytes if len(self.sources) > 1 else 0,
        }

    def pieces(self, batch: Batch, capacity: int) -> Iterator[tuple[int, pa.Buffer]]:
        """Yield each column's offset in the window, and its bytes."""
        for position, source in enumerate(self.sources):
            if self.name == "id_ends":
                _, offsets, texts = batch.text_ids(source).buffers()
                yield self.offset, offsets.slice(8, 8 * len(batch.records))
                yield self.offset + 8 * capacity, texts or b""
                return
            if self.name == "keys":
                values = batch.integer_ids(source)
            elif self.is_list:
                values = batch.flat_lists(source, self.width)
            else:
                values = batch.column(source)
            # An integer may be rounded to a float, and a key keeps the bits of a uint64.
            is_checked = self.name != "keys" and "int" in self.numbers
            values = values.cast(self.numbers, safe=is_checked)
            yield self.offset + position * capacity * self.value_bytes, bytes_of(values)


def plan_field(parts: list[Part], name: str, sources: list[str], dim: int) -> Field:
    if any(part.columns.get(sources[0], Column("")).kind == "list" for part in parts):
        columns = columns_named(parts, sources[0], {"list"}, "lists of numbers")
        first = next(batches(parts, sources, 1), None)
        width = len(first.lists(sources[0])[0]) if first else columns[0].width or dim
        return Field(name, sources, common_type(columns), width, is_list=True)
    kinds = {"integer", "float"}
    columns = [one for source in sources for one in columns_named(parts, source, kinds, "numbers")]
    return Field(name, sources, common_type(columns), len(sources))


def plan_ids(parts: list[Part], source: str) -> Field:
    columns = columns_named(parts, source, {"integer", "float", "text"}, "integers or text")
    if any(column.kind == "text" for column in columns):
        return Field("id_ends", [source], "int64")
    types = {column.numbers for column in columns}
    if types == {"uint64"}:
        return Field("keys", [source], "uint64")
    low = high = 0
    # Spark writes a uint64 as a decimal, and pandas may choose a type for each part.
    if "uint64" in types or any(source in part.decimals for part in parts):
        for batch in batches(parts, [source], MAX_WINDOW_ROWS):
            ends = pc.min_max(batch.integer_ids(source)).as_py()
            low, high = min(low, ends["min"]), max(high, ends["max"])
    if low < 0 and high >= 2**63:
        fail(f"the ids in '{source}' do not fit 64 bits; write them as strings")
    return Field("keys", [source], "uint64" if high >= 2**63 else "int64")


def plan(parts: list[Part], choice: dict[str, Any]) -> list[Field]:
    arrays = choice["arrays"]
    fields = [plan_field(parts, name, arrays[name], choice["dim"]) for name in arrays]
    rows = fields[0]
    # A table has no rows of these types. The exception is an export of int8 rows, with its scales.
    if "scale" not in arrays and rows.value_bytes < 4 and "int" in rows.numbers:
        rows.numbers = "float32"
    elif rows.numbers in ("uint32", "uint64"):
        rows.numbers = "int64"
    # The ids come last, because their texts have no fixed length.
    return fields + [plan_ids(parts, source) for source in choice["ids"]]


def read(window: int) -> None:
    global current_file
    parts = []
    for current_file, path in enumerate(receive().split(b"\0")[:-1]):
        parts.append(Part(current_file, path))
    # An empty part's schema may be a guess, so it counts only if there is no other.
    parts = [part for part in parts if part.rows] or parts[:1]
    reply(
        columns=survey(parts),
        index=named_index(parts[0]),
        rows=sum(part.rows for part in parts),
        descriptions=list(dict.fromkeys(part.description for part in parts)),
    )

    fields = plan(parts, json.loads(receive()))
    row_bytes = sum(field.width * field.value_bytes for field in fields)
    capacity, offset = min(WINDOW_BYTES // (row_bytes or 1) + 1, MAX_WINDOW_ROWS), 0
    for field in fields:
        field.offset = offset
        offset += capacity * field.width * field.value_bytes
    layout = [field.layout(capacity) for field in fields]
    if fields[-1].name == "id_ends":
        layout.append(Field("id_bytes", [], "uint8", offset=offset).layout(capacity))
    reply(arrays=layout)

    # A batch is decoded while embtier loads the one before it, and then waits for the window.
    for batch in batches(parts, [name for field in fields for name in field.sources], capacity):
        pieces = [piece for field in fields for piece in field.pieces(batch, capacity)]
        receive()
        for offset, content in pieces:
            if os.pwrite(window, content, offset) < len(content):
                raise MemoryError
        reply(rows=len(batch.records), id_bytes=len(pieces[-1][1]))
    receive()
    reply(rows=0, id_bytes=0)


# ---- Reading a trace ----


def int64_bytes(numbers: pa.Array) -> bytes:
    return bytes(bytes_of(numbers.cast(pa.int64()))) if len(numbers) else b""


def trace_column(
    batch: Batch, name: str, inner: tuple[str, ...]
) -> tuple[dict[str, object], bytes]:
    """Return a column of a block, as blocks.c describes it: its header and its bytes."""
    values = batch.nullable(name)
    is_list = hasattr(values.type, "value_field")
    ends = pa.array([], pa.int64())
    # Each step flattens one level of lists, takes a member of their structs, or drops the nulls.
    while (has_lists := hasattr(values.type, "value_field")) or inner or values.null_count:
        if inner and not has_lists:
            values, inner = pc.struct_field(values, [inner[0]]), inner[1:]
            continue
        counts = pc.list_value_length(values).fill_null(0) if has_lists else values.is_valid()
        sums = pc.cumulative_sum(pa.concat_arrays([pa.array([0]), counts.cast(pa.int64())]))
        ends = sums.take(ends) if len(ends) else sums[1:]
        values = values.flatten() if has_lists else values.drop_null()
    values = values.cast(unwrapped(values.type))
    column, text = column_of(values.type), b""
    if name in batch.part.uuids:
        values = pa.array([str(uuid.UUID(bytes=id)) for id in values.to_pylist()], pa.string())
    elif pa.types.is_decimal(values.type) and column.kind == "integer":
        values, column = values.cast(pa.string()), Column("text")
    if len(values) == 0:
        kind, content = "int64", b""
    elif column.kind == "text":
        kind = "text" if "string" in str(values.type) else "bytes"
        _, offsets, texts = pa.concat_arrays([values.cast(pa.large_binary())]).buffers()
        content = bytes(offsets.slice(8, 8 * len(values)))
        text = bytes(texts or b"")[: int.from_bytes(content[-8:], sys.byteorder)]
    elif column.kind == "other":
        kind, content, values = str(values.type), b"", values[:0]
    else:
        kind = column.numbers if column.kind == "float" or column.numbers == "uint64" else "int64"
        content = bytes(bytes_of(values.cast("float64" if column.kind == "float" else kind)))
    header = {
        "name": name,
        "kind": kind,
        "has_ends": len(ends) > 0,
        "is_list": is_list,
        "values": len(values),
        "text_bytes": len(text),
    }
    return header, int64_bytes(ends) + content + text + bytes(-len(text) % 8)


def send_trace() -> NoReturn:
    while True:
        part = Part(0, receive())
        # pandas's index is no column that a number counts, but it may be picked by its name.
        names = sorted(part.columns, key=lambda name: name in part.indexes)
        names = [name for name in names if not name.startswith("__index_level_")]
        offered: list[tuple[str, tuple[str, ...]]] = [(name, ()) for name in names]
        offered += [(name, inner) for name in names for inner in part.columns[name].members]
        reply(names=[".".join((name, *inner)) for name, inner in offered] if part.rows else [])
        picked = [offered[position] for position in json.loads(receive())]
        for batch in batches([part], [name for name, _ in picked], TRACE_ROWS):
            columns = [trace_column(batch, *pick) for pick in picked]
            content = b"".join(content for _, content in columns)
            reply(rows=len(batch.records), bytes=len(content), columns=[h for h, _ in columns])
            CHANNEL.write(content)
        reply(rows=0, bytes=0)


# ---- Writing ----


class Writer:
    """Writes text ids as strings. If one is not UTF-8, it starts again with a column of bytes."""

    def __init__(self, path: bytes, schema: pa.Schema) -> None:
        self.path, self.schema = path, schema
        self.begin()

    def begin(self) -> None:
        self.file = pa.OSFile(self.path, "wb")
        self.writer = pq.ParquetWriter(
            self.file,
            self.schema,
            use_dictionary=False,
            write_statistics=["keys"],
            write_page_checksum=True,
        )

    def write(self, table: pa.Table) -> None:
        try:
            table = table.cast(self.schema)
        except pa.ArrowInvalid:
            self.close()
            written = open_file(self.path)
            os.unlink(self.path)
            self.schema = self.schema.set(0, self.schema[0].with_type(pa.binary()))
            self.begin()
            for group in range(written.num_row_groups):
                self.writer.write_table(written.read_row_group(group).cast(self.schema))
            table = table.cast(self.schema)
        self.writer.write_table(table)

    def close(self) -> None:
        self.writer.close()
        self.file.close()


def receive_array(kind: pa.DataType, rows: int) -> pa.Array:
    if pa.types.is_fixed_size_list(kind):
        values = receive_array(kind.value_type, rows * kind.list_size)
        return pa.FixedSizeListArray.from_arrays(values, kind.list_size)
    buffers = [None, pa.py_buffer(receive())]
    if kind == pa.string():
        return pa.Array.from_buffers(pa.large_binary(), rows, [*buffers, pa.py_buffer(receive())])
    return pa.Array.from_buffers(kind, rows, buffers)


def write() -> None:
    path, request = receive(), json.loads(receive())
    fields = []
    for name, alias, width in request["arrays"]:
        kind = pa.type_for_alias(alias)
        fields.append(pa.field(name, pa.list_(kind, width) if width else kind, nullable=False))
    schema = pa.schema(fields, {"embtier": request["description"]})
    writer = Writer(path, schema)
    reply()

    group: list[pa.RecordBatch] = []
    while True:
        rows = json.loads(receive())["rows"]
        if rows:
            arrays = [receive_array(field.type, rows) for field in schema]
            group.append(pa.record_batch(arrays, schema.names))
        if group and (not rows or sum(batch.nbytes for batch in group) >= ROW_GROUP_BYTES):
            writer.write(pa.Table.from_batches(group))
            group.clear()
        if not rows:
            writer.close()
            return reply()


try:
    if sys.argv[1] == "read":
        read(int(sys.argv[3]))
    elif sys.argv[1] == "trace":
        send_trace()
    else:
        write()
except MemoryError:
    fail("pyarrow ran out of memory")
except Exception as error:
    is_system_error = isinstance(error, OSError) and error.errno
    if sys.argv[1] == "write" or is_system_error:
        fail(f"cannot {'write' if sys.argv[1] == 'write' else 'read'} it: {error}")
    fail(f"pyarrow cannot read it ({error}); if it is cut short or damaged, copy or write it again")
