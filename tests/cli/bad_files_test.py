"""A file that cannot be read is refused with its place and the cause."""

import bz2
import gzip
import json
import lzma
import random
import struct
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from tests.sample_files import COLUMNS, OBJECTS, chat, columnar, flip, json_lines, table, tar, zipped

LINES = json_lines([{"text": "some words"}] * 3).encode()
TWO = {"a.txt": "one", "b.txt": "two"}
STREAM = columnar(OBJECTS * 400, pyarrow.ipc.new_stream)
# A zstd frame that asks for a window of 2 GiB, as --long=31 does, and holds one raw block.
LONG_ZSTD = b"\x28\xb5\x2f\xfd\0" + bytes([21 << 3]) + struct.pack("<I", len(LINES) << 3 | 1)[:3] + LINES

REFUSED = {
    "column.csv": (
        table(header=("in put", "reply")),
        COLUMNS,
        ':1: no column "output"; the columns are "in put", "reply"',
    ),
    "number.tsv": ("a b.\tc d.\n", ["--target", "3"], ':1: no column "3"; there is no header'),
    "twice.csv": ("a,a\nx,y\n", ["--target", "a"], ":1: columns 1 and 2 are both named"),
    "which.csv": (table(), [], ":1: choose the text with --target"),
    "pair.tsv": ("a b.\tc d.\ne f.\tg h.\n", [], ":1: choose the text with --target"),
    "words.tsv": ("cat\tchat\ndog\tchien\n", ["--target", "2"], ":1: this row may be a header or data"),
    "wide.csv": (table() + "a,b,c\n", COLUMNS, ":8: the row has 3 fields and the table 2"),
    "open.csv": (table() + 'a,"b\nc,d\n', COLUMNS, ":8: field 2 opens with a quote"),
    "mixed.txt": ("é\n".encode() * 40000 + b"caf\xe9 au lait\n", [], ":40001: byte 0xE9 is not UTF-8"),
    "russian.txt": (
        "Hello\nЭто не то, что мы хотели.\n".encode("cp1251"),
        [],
        ":2: this is neither Unicode nor",
    ),
    "polish.txt": (
        "Nie wiem, czy się uda, ale można spróbować jeszcze raz po południu.\n".encode("cp1250"),
        [],
        ":1: this is neither Unicode nor Windows-1252",
    ),
    "noise.bin": (random.Random(1).randbytes(5000), [], ":1: this is a binary file"),
    "odd.txt": ("ab\ncd".encode("utf-16")[:-1], [], ":2: byte 0x64 is not UTF-16LE"),
    "cut.txt.gz": (gzip.compress(b"some text\n" * 99)[:-9], [], ": the gzip data is cut short"),
    "cut.xz": (lzma.compress(b"some text\n" * 99)[:-20], [], ": cannot unpack"),
    "cut.tar": (tar({"a.txt": "text\n" * 999})[:2000], [], ": cannot unpack"),
    "flipped.tgz": (
        flip(gzip.compress(tar({"a.txt": "text"}), 0), 15 + 512),
        [],
        ": the gzip data is damaged",
    ),
    "flipped.zip": (flip(zipped({"a.txt": "text"}, zipfile.ZIP_STORED), 36), [], ": cannot unpack"),
    "lost-member.zip": (flip(zipped(TWO), zipped(TWO).rindex(b"PK\3\4")), [], ": cannot unpack"),
    "cut-list.zip": (zipped(TWO)[:-30], [], ": cannot unpack: the zip lacks the list at its end"),
    "no-end.tar": (tar(TWO)[:1024], [], ": cannot unpack: the tar lacks its end blocks"),
    "zeros.tar": (tar(TWO)[:1024] + bytes(2**16), [], ": cannot unpack: zero bytes stand in place"),
    "only-zeros.txt": (bytes(4096), [], ": cannot unpack: zero bytes stand in place"),
    "zeros.txt": (b"some text\n" * 200 + bytes(100_000), [], ":201: zero bytes stand in place"),
    "hole.csv": (
        b"text\n" + b"a b\n" * 20_000 + bytes(512) + b"c d\n",
        [],
        ":20002: zero bytes stand in place",
    ),
    "zeros.arrow": (
        STREAM[:-8] + bytes(800),
        COLUMNS,
        ": cannot read it as Parquet or Arrow: OSError: the stream",
    ),
    "two.arrow": (STREAM * 2, COLUMNS, ": cannot read it as Parquet or Arrow: OSError: the stream"),
    "empty.parquet": ("", [], ": the file is empty"),
    "late-key.jsonl": (
        json_lines([{f"k{n}": "a" for n in range(5000)}] * 2),
        ["--target", "k4999"],
        ":1: only the first 4096 keys can be chosen",
    ),
    "deep.zip": (
        zipped({"2": zipped({"3": zipped({"4": zipped({"5": zipped({"a": "b"})})})})}),
        [],
        ": archives are nested more than 4 deep",
    ),
    "member.zip": (zipped({"d/a.jsonl": '{"text": "a"}\n{'}), [], "/d/a.jsonl:2: not valid JSON"),
    "book.xlsx": (zipped({"[Content_Types].xml": "<Types/>"}), [], ": this is a workbook"),
    "cut.parquet": (columnar(OBJECTS)[:-9], [], ": cannot read it as Parquet or Arrow"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", [], ": this is a Git LFS pointer"),
    "uneven.json": (
        '{"in put": ["a", "b"], "output": ["c"]}',
        COLUMNS,
        ':1: "in put" and "output" do not match',
    ),
    "splits.json": (
        json.dumps({"train": OBJECTS, "test": OBJECTS}),
        COLUMNS,
        ':1: both "train" and "test" hold records',
    ),
    "places.jsonl": (
        json_lines([{"m": chat(("user", "a"))}, {"m": chat(("system", "b"))}]),
        ["--target", "m.1.content"],
        ':2: m.1.role is "system" here and "user" above; choose turns by role',
    ),
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b}\n{"text": "c"}\n', [], ":3: not valid JSON"),
    "fenced.json": ('```json\n["a"]\n```', [], ":1: not valid JSON, which has no comments, fences"),
    "open.json": ('[{"text": "a"},\n', [], ":2: not valid JSON: the array is never closed"),
    "header-only.csv": ("in put,output\n", COLUMNS, ": there is no text to read"),
    "deep.jsonl": ('{"a":' * 100_000, [], ":1: the record is over the limit of 64 levels"),
    "long-name.jsonl": (json.dumps({"k" * 2000: "a"}), [], ":1: the record is over the limit of 1024 bytes"),
    "many.jsonl": (
        '[{"a":[' + "0," * 2**20 + "0]}]",
        [],
        ":1: the record is over the limit of 1048576 values",
    ),
    "columns.csv": ("a," * 5000, [], ":1: the row is over the limit of 4096 columns"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input_is_refused_with_its_place_and_cause(dlm, write, name):
    content, flags, message = REFUSED[name]
    path = write(name, content)
    result = dlm("data", "--print", path, *flags, status=2)
    assert result.stderr.splitlines()[-1].startswith(f"dlm: {path}{message}")


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("damage", ["zeros", "magic", "cut"])
@pytest.mark.parametrize("codec", ["gzip", "bz2", "xz", "zstd", "lz4"])
def test_a_stream_must_reach_its_true_end(dlm, read, write, codec, damage, inside):
    packers = {"gzip": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    part = packers[codec](LINES) if codec in packers else pyarrow.compress(LINES, codec, asbytes=True)

    def file(second):
        return write("t.tar", tar({"t.jsonl": part + second})) if inside else write("t.jsonl", part + second)

    assert len(read(file(part))[0]) == 6
    second = {"zeros": bytes(400), "magic": flip(part, 0), "cut": part[:3]}[damage]
    assert "t.jsonl: " in dlm("data", "--print", file(second), status=2).stderr.splitlines()[-1]


def test_a_long_zstd_window_has_its_remedy(dlm, write):
    error = dlm("data", "--print", write("t.zst", LONG_ZSTD), status=2).stderr
    assert "too much memory" in error and "zstd -d --long=31" in error


def test_parquet_counts_towards_the_limit_of_unpacking(dlm, write):
    member = tarfile.TarInfo(".hidden")  # it uses up the limit, which would take long as rows
    member.size = 2**30
    rows = pyarrow.table({"text": pyarrow.DictionaryArray.from_arrays([0] * 100, ["a " * 2**19])})
    pyarrow.parquet.write_table(rows, path := write("t.parquet", ""), compression="zstd")
    parts = [member.tobuf(), bytes(2**24), tar({"t.parquet": path.read_bytes()})]
    header, zeros, parquet = (pyarrow.compress(part, "zstd", asbytes=True) for part in parts)
    path = write("t.tar.zst", header + zeros * 64 + parquet)
    assert "more than the limit of 1 GiB" in dlm("data", "--print", path, status=2).stderr


def test_an_endless_line_is_refused(dlm, write):
    path = write("endless.txt.gz", gzip.compress(b"a" * 2**20) * 1000)
    assert ":1: the line is over the limit of 128 MiB" in dlm("data", "--print", path, status=2).stderr


def test_an_archive_that_unpacks_without_end_is_refused(dlm, write):
    member = tarfile.TarInfo(".hidden")
    member.size = 2**32
    zeros = pyarrow.compress(bytes(2**24), "zstd", asbytes=True)
    path = write("bomb.tar.zst", pyarrow.compress(member.tobuf(), "zstd", asbytes=True) + zeros * 256)
    assert "more than the limit of 1 GiB and 1000 times" in dlm("data", "--print", path, status=2).stderr
