"""Prints the rows of the Parquet or Arrow file on standard input as JSON lines, a batch at a time."""

import sys

if sys.path[0] == "":
    del sys.path[0]  # the working folder may be a download, and nothing in it is to be run

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

BATCH_ROWS = 256
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def batches(file: BinaryIO) -> Iterator[Any]:
    file.seek(0)
    start = file.read(6)
    file.seek(0)
    if start == b"ARROW1":
        reader = pyarrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    elif start.startswith(END_OF_STREAM[:4]):
        yield from pyarrow.ipc.open_stream(file)
        file.seek(-len(END_OF_STREAM), 1)
        if file.read(len(END_OF_STREAM) + 1) != END_OF_STREAM:
            raise OSError(
                "the stream does not end as a whole one does, so it is damaged or was not fetched whole"
            )
    else:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from parquet.iter_batches(BATCH_ROWS, use_threads=False)


def in_microseconds(kind: Any) -> Any:
    """The same type without nanoseconds, which Python's own times cannot hold."""
    if getattr(kind, "unit", "") == "ns":
        if pyarrow.types.is_timestamp(kind):
            return pyarrow.timestamp("us", kind.tz)
        return pyarrow.duration("us") if pyarrow.types.is_duration(kind) else pyarrow.time64("us")
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(in_microseconds(field.type)) for field in kind])
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(kind.value_field.with_type(in_microseconds(kind.value_type)))
    return kind


def as_text(value: object) -> object:
    """Some writers store text as bytes. Other bytes, such as an image, are an empty cell."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        return None


encode = json.JSONEncoder(default=as_text).encode
for batch in batches(sys.stdin.buffer):
    columns = [column.cast(in_microseconds(column.type), safe=False) for column in batch.columns]
    rows = pyarrow.RecordBatch.from_arrays(columns, batch.schema.names)
    for first in range(0, rows.num_rows, BATCH_ROWS):
        sys.stdout.writelines(encode(row) + "\n" for row in rows.slice(first, BATCH_ROWS).to_pylist())
