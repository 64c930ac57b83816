"""A few pairs, and the means to write them in each format that dlm reads."""

import csv
import io
import json
import tarfile
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow
import pyarrow.parquet

Rows = Iterable[Sequence[str]]
Members = dict[str, str | bytes]

PAIRS = [
    ("Is it far, or near?", "It is near; walk."),
    ('She said "no" to me.', "Zoë refused 🙂."),
    ("Two\nlines here.", "One line."),
    ("你好吗？", "Very well, thanks."),
    ("The last one.", "Nothing more."),
]
RECORDS = [{"source": source, "targets": [target]} for source, target in PAIRS]
OBJECTS = [{"in put": source, "output": target} for source, target in PAIRS]
COLUMNS = ("--source", "in put", "--target", "output")


def table(rows: Rows = PAIRS, header: Sequence[str] = ("in put", "output"), **dialect: Any) -> str:
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def json_lines(values: Iterable[object], **options: Any) -> str:
    return "".join(json.dumps(value, **options) + "\n" for value in values)


def tar(members: Members, compression: str = "") -> bytes:
    data = io.BytesIO()
    mode: Any = f"w:{compression}"
    with tarfile.open(fileobj=data, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content := content if isinstance(content, bytes) else content.encode())
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def zipped(members: Members, compression: int = zipfile.ZIP_DEFLATED) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def columnar(objects: Sequence[object], writer: Any = pyarrow.parquet.ParquetWriter) -> bytes:
    data, rows = io.BytesIO(), pyarrow.Table.from_pylist(objects)
    with writer(data, rows.schema) as file:
        for first in range(0, len(rows), 1000):
            file.write_table(rows.slice(first, 1000))
    return data.getvalue()


def flip(data: bytes, at: int) -> bytes:
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def escaped(rows: Rows, delimiter: str, names: bool = False) -> str:
    """As Spark and R write: a backslash before each quote. R puts a name before each row but the header."""
    lines = [['"' + text.replace('"', '\\"') + '"' for text in row] for row in [("in put", "output"), *rows]]
    return "".join(
        delimiter.join([f'"{n}"'] * (names and n > 0) + line) + "\n" for n, line in enumerate(lines)
    )


def chat(*turns: tuple[str, object], role: str = "role", content: str = "content") -> list[object]:
    return [{role: name, content: text} for name, text in turns]


def strip(text: str) -> str:
    return text.removeprefix("\ufeff").strip(" \t\n\r\v\f")
