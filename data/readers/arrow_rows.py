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


def batches(file: BinaryIO) -> Iterator[Any]:
    file.seek(0)
    start = file.read(6)
    file.seek(0)
    if start == b"ARROW1":
        reader = pyarrow.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    if start.startswith(b"\xff\xff\xff\xff"):
        return iter(pyarrow.ipc.open_stream(file))
    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    return iter(parquet.iter_batches(BATCH_ROWS, use_threads=False))


def as_text(value: object) -> object:
    """Some writers store text as bytes. Other bytes, such as an image, are an empty cell."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        return None


encode = json.JSONEncoder(default=as_text).encode
for batch in batches(sys.stdin.buffer):
    for first in range(0, batch.num_rows, BATCH_ROWS):
        sys.stdout.write("".join(encode(row) + "\n" for row in batch.slice(first, BATCH_ROWS).to_pylist()))
