"""The readers, through `dlm data --print`, against what Python, pandas and pyarrow write."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import tarfile
import zipfile

import pandas
import pyarrow
import pyarrow.parquet
import pytest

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


def table(rows=PAIRS, header=("in put", "output"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def json_lines(values, **options):
    return "".join(json.dumps(value, **options) + "\n" for value in values)


def tar(members, compression=""):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=f"w:{compression}") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content := content if isinstance(content, bytes) else content.encode())
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def columnar(objects, writer=pyarrow.parquet.ParquetWriter):
    data, rows = io.BytesIO(), pyarrow.Table.from_pylist(objects)
    with writer(data, rows.schema) as file:
        for first in range(0, len(rows), 1000):
            file.write_table(rows.slice(first, 1000))
    return data.getvalue()


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def escaped(rows, delimiter, names=False):
    """As Spark and R write: a backslash before each quote. R puts a name before each row but the header."""
    lines = [['"' + text.replace('"', '\\"') + '"' for text in row] for row in [("in put", "output"), *rows]]
    return "".join(
        delimiter.join([f'"{n}"'] * (names and n > 0) + line) + "\n" for n, line in enumerate(lines)
    )


def chat(*turns, role="role", content="content"):
    return [{role: name, content: text} for name, text in turns]


def strip(text):
    return text.removeprefix("\ufeff").strip(" \t\n\r\v\f")


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def read(dlm):
    """Returns the records, with lone texts as strings, and the notices."""

    def read_records(*arguments, **options):
        result = dlm("data", "--print", *arguments, encoding="utf-8", **options)
        records = map(json.loads, result.stdout.split("\n")[:-1])
        return [record.get("text", record) for record in records], result.stderr

    return read_records


FRAME = pandas.DataFrame(OBJECTS).assign(score=[1.5, None, 2, None, -3])
FORMS = {
    "clean.csv": table(),
    "clean.tsv": table(delimiter="\t"),
    "bom.csv": table().encode("utf-8-sig"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "excel-unicode.txt": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "big-endian.csv": ("\ufeff" + table()).encode("utf-16-be"),
    "unmarked-utf-16.csv": table().encode("utf-16-le"),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "commas.tsv": table(),
    "declared.csv": "sep=|\n" + table(delimiter="|"),
    "all-quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "title.csv": "My corpus\n\n" + table(),
    "details.csv": "Exported;today\nBy;me\n;\n" + table(delimiter=";"),
    "blank-rows.csv": "\n" + table().replace("walk.\n", "walk.\n\n,\n  \n"),
    "other-case.csv": table(header=("IN_PUT ", "Output")),
    "reordered.csv": table([(n, b, a) for n, (a, b) in enumerate(PAIRS)], ("", "output", "in put")),
    "joined.csv": "\ufeff" + table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
    "no-last-line-end.csv": table().rstrip(),
    "zipped.CSV.GZ": gzip.compress(table().encode()),
    "two-members.csv.gz": gzip.compress(table()[:30].encode()) + gzip.compress(table()[30:].encode()),
    "lines.jsonl": json_lines(OBJECTS),
    "unescaped.jsonl": json_lines(OBJECTS, ensure_ascii=False).replace("\n", "\r\n\r\n").encode("utf-16"),
    "array.json": json.dumps(OBJECTS),
    "indented.json": json.dumps(OBJECTS, indent=2),
    "indented.jsonl": json_lines(OBJECTS, indent=1),
    "mixed-case.jsonl": json_lines(OBJECTS).replace('"output"', '"Output"', 2),
    "json-without-extension": json_lines(OBJECTS),
    "utf-32.csv": table().encode("utf-32"),
    "spark.csv": table(escapechar="\\", doublequote=False).replace(
        'She said \\"no\\" to me.', '"She said \\"no\\" to me."'
    ),
    "spark-all-quoted.tsv": escaped(PAIRS, "\t"),
    "r-default.txt": escaped(PAIRS, " ", names=True),
    "r-without-names.txt": escaped(PAIRS, " "),
    "r.csv": escaped(PAIRS, ",", names=True),
    "r.tsv": escaped(PAIRS, "\t", names=True),
    "row-numbers.csv": table([(n, *pair) for n, pair in enumerate(PAIRS)]),
    "nan.jsonl": json_lines({**row, "n": [float(x) for x in ["nan", "inf", "-inf"]]} for row in OBJECTS),
    "wrapped.json": json.dumps({"data": OBJECTS}),
    "wrapped-with-details.json": json.dumps({"version": 1.1, "pairs": OBJECTS, "tags": ["a"]}, indent=1),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "lists-with-details.json": json.dumps({"name": "x", **FRAME.to_dict("list"), "size": 5}),
    "keyed.json": json.dumps({f"id{n}": row for n, row in enumerate(OBJECTS)}),
    "pandas-named-rows.json": FRAME.set_axis(list("abcde")).to_json(),
    **{
        f"pandas-{way}.json": FRAME.to_json(orient=way)
        for way in ["columns", "index", "split", "table", "records"]
    },
    "t.csv.bz2": bz2.compress(table().encode()),
    "t.csv.xz": lzma.compress(table().encode()),
    "t.jsonl.zst": pyarrow.compress(json_lines(OBJECTS).encode(), "zstd", asbytes=True),
    "t.csv.lz4": pyarrow.compress(table().encode(), "lz4", asbytes=True),
    "stored.zip": zipped({"t.csv": table()}, zipfile.ZIP_STORED),
    "mac.zip": zipped(
        {"d/": "", "d/données.csv": table(), "__MACOSX/d/._t.csv": b"\0\0\0", "d/README.md": "Hi"}
    ),
    "parts.tgz": tar({"./a.csv": table(PAIRS[:2]), "./b.jsonl": json_lines(OBJECTS[2:])}, "gz"),
    "nested.tar": tar({"a.xz": tar({"b.zip": zipped({"c.csv.gz": gzip.compress(table().encode())})}, "xz")}),
    "t.parquet": columnar([{**row, "image": b"\xff\xd8", "score": float("nan")} for row in OBJECTS]),
    "bytes-without-extension": columnar([{k: v.encode() for k, v in row.items()} for row in OBJECTS]),
    "stream.arrow": columnar(OBJECTS, pyarrow.ipc.new_stream),
    "t.feather": columnar(OBJECTS, pyarrow.ipc.new_file),
    "parquet.zip": zipped({"t.parquet": columnar(OBJECTS)}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_records(read, write, name):
    assert read(write(name, FORMS[name]), *COLUMNS)[0] == RECORDS


def test_standard_input(read):
    assert read("-", *COLUMNS, input=table())[0] == RECORDS


@pytest.mark.parametrize(
    "form", ["csv", "semicolons.csv", "tsv", "utf-16.tsv", "jsonl", "json", "columns.json", "parquet"]
)
def test_random_text_survives_chunk_and_sample_boundaries(read, write, form):
    rng = random.Random(form)
    pieces = ["a", "word ", " ", '"', '""', ",", ";", "\n", "\\", "é", "語", "🙂", "{", "]", "\x7f", "\x85"]

    def text():
        return "x" + "".join(rng.choices(pieces, k=rng.randrange(200))) + "y"

    rows = [(text(), text()) for _ in range(3000)]
    objects = [{"in put": a, "output": b} for a, b in rows]
    if form == "parquet":
        content = columnar(objects)
    elif form == "columns.json":
        content = pandas.DataFrame(objects).to_json()
    elif "json" in form:
        content = json_lines(objects) if form == "jsonl" else json.dumps(objects, ensure_ascii=False)
    else:
        delimiter = "\t" if "tsv" in form else ";" if "semi" in form else ","
        content = table(rows, delimiter=delimiter).replace("\n", "\r\n")
    path = write(f"random.{form}", content.encode("utf-16") if "16" in form else content)
    assert read(path, *COLUMNS)[0] == [{"source": a, "targets": [b]} for a, b in rows]


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hello," she said.', "b b"), ('"Whole."', 'He is 6" tall.')],
        [("a a", '"opens here'), ("c c", "d d"), ("e e", 'closes here"')],
        [('"never closed', "b b"), ("c c", "d d")],
        [('"a ""b"" c"', 'd "e" f'), ('"g ""h"""', "i")] * 5,
    ],
)
def test_stray_quotes_in_tsv_are_text(read, write, rows):
    path = write("stray.tsv", "in put\toutput\n" + "".join(f"{a}\t{b}\n" for a, b in rows))
    assert read(path, *COLUMNS)[0] == [{"source": a, "targets": [b]} for a, b in rows]


def test_a_stray_quote_among_quoted_fields(read, write):
    path = write("mixed.tsv", table(delimiter="\t") + '"stray\tone\nplain\trow\n')
    extra = [{"source": '"stray', "targets": ["one"]}, {"source": "plain", "targets": ["row"]}]
    assert read(path, *COLUMNS)[0] == RECORDS + extra


def test_quoting_can_be_chosen(read, write):
    path = write("quotes.tsv", 'text\n"Whole."\n')
    assert read(path, "--quoting", "none")[0] == ['"Whole."']
    assert read(path, "--quoting", "csv")[0] == ["Whole."]


def test_columns_join_or_are_alternatives(read, write):
    path = write("t.csv", "a,b,c,a+b\n1 1,2 2,3 3,4 4\n5 5,,6 6,7 7\n")
    assert read(path, "--target", "c+A+2")[0] == ["3 3 1 1 2 2", "6 6 5 5"]
    assert read(path, "--target", "a+b")[0] == ["4 4", "7 7"]
    assert read(path, "--source", "1", "--target", "b", "c")[0] == [
        {"source": "1 1", "targets": ["2 2", "3 3"]},
        {"source": "5 5", "targets": ["6 6"]},
    ]


def test_json_paths_lists_and_numbers(read, write):
    value = {"chat": [{"say": "hi"}, {"say": "yo"}], "refs": ["a", "b"], "meta": {"n": 1.5}}
    path = write("t.jsonl", json_lines([value]))
    records, _ = read(path, "--source", "chat.1.say+meta.n", "--target", "refs", "chat.2.say")
    assert records == [{"source": "hi 1.5", "targets": ["a", "b", "yo"]}]
    assert read(write("strings.json", '["a b", "c d"]'))[0] == ["a b", "c d"]
    assert read(write("lists.json", '["a b"]\n["c d"]'))[0] == ["a b", "c d"]


def test_what_python_adds_to_json_is_read(read, write):
    values = [{"text": "a \ud83d b \ude42 🙂 NaN \\ud83d"}, {"text": float("nan")}, {"text": "Infinity"}]
    assert read(write("t.jsonl", json_lines(values)))[0] == ["a \ufffd b \ufffd 🙂 NaN \\ud83d", "Infinity"]
    assert read(write("series.json", pandas.Series(["a b", None, "c d"]).to_json()))[0] == ["a b", "c d"]
    assert read(write("numbers.json", "[1,-2.5,3e2]"))[0] == ["1", "-2.5", "3e2"]


def test_a_lone_record_is_no_table(read, write):
    path = write("t.json", json.dumps({"in put": "a", "output": ["b", "c"], "starts": [1, 2]}))
    assert read(path, *COLUMNS)[0] == [{"source": "a", "targets": ["b", "c"]}]
    path = write("t.json", json.dumps({"id": 7, "body": "a b", "tags": [{"name": "c"}]}))
    assert read(path)[0] == ["a b"]
    path = write("t.json", json.dumps({"translation": {"en": "a", "de": "b"}}))
    assert read(path, "--target", "translation.de")[0] == ["b"]
    long = ["x " * 2**20 + "y", "z"]
    assert read(write("t.jsonl", json_lines({"text": text, "n": [1, 2]} for text in long)))[0] == long
    assert read(write("no-extension", json.dumps({"text": long})))[0] == long


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_turns_are_chosen_by_role(read, write, name):
    chats = [
        chat(("user", "a"), ("assistant", "b")),
        chat(
            ("system", "s"),
            ("user", "c"),
            ("assistant", "d"),
            ("user", "e"),
            ("user", "f"),
            ("assistant", "g"),
        ),
        chat(("assistant", "hello"), ("user", "h"), ("assistant", None), ("tool", "t"), ("assistant", "i")),
    ]
    records = [{"id": n, "messages": turns} for n, turns in enumerate(chats)]
    path = write(name, json_lines(records) if name == "t.jsonl" else columnar(records))

    def pairs(source):
        return [
            (r["source"], *r["targets"]) for r in read(path, "--source", source, "--target", "assistant")[0]
        ]

    assert pairs("user") == [("a", "b"), ("c", "d"), ("e\nf", "g"), ("h", "i")]
    assert pairs("system+user") == [("a", "b"), ("s c", "d"), ("s e\nf", "g"), ("h", "i")]


@pytest.mark.parametrize(
    ("record", "source", "target"),
    [
        ({"conversations": chat(("human", "a"), ("gpt", "b"), role="from", content="value")}, "human", "gpt"),
        (
            {"messages": chat(("user", [{"type": "text", "text": "a"}]), ("assistant", "b"))},
            "User",
            "assistant",
        ),
        (
            {"user": "a", "chosen": chat(("assistant", "b")), "rejected": chat(("assistant", "c"))},
            "user",
            "chosen.assistant",
        ),
        (chat(("user", "a"), ("assistant", "b")), "user", "assistant"),
    ],
)
def test_other_shapes_of_chats(read, write, record, source, target):
    records, _ = read(write("t.jsonl", json_lines([record] * 2)), "--source", source, "--target", target)
    assert records == [{"source": "a", "targets": ["b"]}] * 2


def test_windows_1252_is_read_however_late_it_shows(read, write):
    texts = ["plain text"] * 9000 + ["Zoë said “it costs 3 €”, at the café.", "That isn’t naïve."]
    records, notices = read(write("t.csv", table([[text] for text in texts], ["text"]).encode("cp1252")))
    assert records == texts and "Windows-1252" in notices


@pytest.mark.parametrize("before", range(2**16 - 4, 2**16 + 1))
def test_a_first_wide_character_may_straddle_two_chunks(read, write, before):
    assert read(write("t.txt", "a" * before + "🙂"))[0] == ["a" * before + "🙂"]


def test_missing_values_from_r(read, write):
    assert read(write("t.csv", '"","text"\n"1","a b"\n"2",NA\n"3","NA"\n'))[0] == ["a b", "NA"]


def test_a_test_split_is_left_out_at_any_depth(read, write):
    splits = zipped({"d/train.txt": "a\nb", "d/test.txt": "c", "d/dataset_info.json": "{}"})
    assert read(write("d.zip", splits))[0] == ["a", "b"]
    records, notices = read(write("d.tar", tar({"d.zip": splits})))
    assert records == ["a", "b"] and "other splits in nested archives skipped: 2" in notices


def test_the_only_file_of_an_archive_is_not_one_of_many(read, write):
    assert read(write("one.zip", zipped({"LICENSE": "x", "a.txt": "a\nb"})))[0] == ["a", "b"]
    assert read(write("two.zip", zipped({"a.txt": "a\nb", "b.txt": "c\nd"})))[0] == ["a\nb", "c\nd"]


@pytest.mark.parametrize("name", ["nested.tar", "t.parquet", "pandas-columns.json"])
def test_what_needs_seeking_can_come_through_a_pipe(dlm, write, name):
    reading, writing = os.pipe()
    os.write(writing, write(name, FORMS[name]).read_bytes())
    os.close(writing)
    output = dlm("data", "--print", "-", *COLUMNS, stdin=reading).stdout
    os.close(reading)
    assert list(map(json.loads, output.splitlines())) == RECORDS


def test_parquet_says_what_it_needs_and_runs_nothing_from_its_folder(dlm, read, write, tmp_path):
    path = write("t.parquet", FORMS["t.parquet"])
    write("pyarrow.py", "raise ModuleNotFoundError")
    assert read(path, *COLUMNS, cwd=tmp_path)[0] == RECORDS
    for variable in ["PATH", "PYTHONPATH"]:
        error = dlm("data", "--print", path, status=2, env={**os.environ, variable: str(tmp_path)}).stderr
        assert error.endswith("pip install pyarrow\n") and error.count("\n") == 1


def test_everything_skipped_is_counted(read, write):
    path = write("t.csv", "Title\nin put,output\na,b\n\n,c\nd,\ne,\nin put,output\nf\n")
    records, notices = read(path, *COLUMNS)
    assert records == [{"source": "a", "targets": ["b"]}]
    assert notices.replace(str(path), "").splitlines() == [
        ":4: blank rows skipped: 1",
        ":8: repeats of the header skipped: 1",
        ":1: rows skipped above the table: 1",
        ":5: rows skipped for an empty source: 1",
        ":6: rows skipped for an empty target: 3, the first here",
        ":9: short rows, whose missing fields were taken as empty: 1",
    ]


@pytest.mark.parametrize(
    ("content", "flags", "documents", "notice"),
    [
        ("a\n\nb\nc\n", [], ["a", "b", "c"], "each line"),
        ("a\nb\n\nc\n\n\nd\n \ne", [], ["a\nb", "c", "d", "e"], "each paragraph"),
        ("a\n\nb\n<|endoftext|>\nc<|endoftext|>\nd", [], ["a\n\nb", "c", "d"], "before each <|endoftext|>"),
        ("a\nb<|endoftext|>c\nd<|endoftext|> e", [], ["a\nb", "c\nd", "e"], "before each <|endoftext|>"),
        ("a\nb<|endoftext|>c\nd", ["--documents", "line"], ["a", "b", "c", "d"], ""),
        ("a\nb ---\n---\n---\nc", ["--separator=---"], ["a\nb ---", "c"], "empty documents skipped: 1"),
        ("a\n\nb\n", ["--documents", "file"], ["a\n\nb"], ""),
        ("a\nb\n\nc\n", ["--documents", "paragraph"], ["a\nb", "c"], ""),
        ("a\tb\nc\td\n", [], ["a\tb", "c\td"], "every line holds a tab"),
        ("[1] a note\n{b}\n", [], ["[1] a note", "{b}"], "each line"),
    ],
)
def test_text_divides_into_documents(read, write, content, flags, documents, notice):
    records, notices = read(write("t.txt", content), *flags)
    assert records == documents
    assert notice in notices


def test_a_folder_is_read_in_name_order(read, write, tmp_path):
    for name in ["b.txt", "a/z.txt", "a/y.txt", ".hidden", "README.md"]:
        write(name, f"{name}\n\nmore")
    write("empty.txt", "")
    (tmp_path / "loop").symlink_to(tmp_path)
    records, notices = read(tmp_path)
    assert records == ["a/y.txt\n\nmore", "a/z.txt\n\nmore", "b.txt\n\nmore"]
    for count in ["licence files skipped: 2", "empty files skipped: 1", "links to folders skipped: 1"]:
        assert count in notices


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


def test_an_endless_line_is_refused(dlm, write):
    path = write("endless.txt.gz", gzip.compress(b"a" * 2**20) * 1000)
    assert ":1: the line is over the limit of 128 MiB" in dlm("data", "--print", path, status=2).stderr


def test_an_archive_that_unpacks_without_end_is_refused(dlm, write):
    member = tarfile.TarInfo(".hidden")
    member.size = 2**32
    zeros = pyarrow.compress(bytes(2**24), "zstd", asbytes=True)
    path = write("bomb.tar.zst", pyarrow.compress(member.tobuf(), "zstd", asbytes=True) + zeros * 256)
    assert "more than the limit of 1 GiB and 1000 times" in dlm("data", "--print", path, status=2).stderr


def text_of(path):
    return (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()


def lines_of(path):
    return [line for line in text_of(path).split("\n") if line.strip()]


@pytest.mark.parametrize(
    ("name", "source", "targets"),
    [
        ("paradetox/paradetox.tsv", "toxic", ["neutral1", "neutral2", "neutral3"]),
        ("cnn_dailymail/sample.csv", "text", ["y"]),
        ("gsm8k/train.jsonl.gz", "question", ["answer"]),
        ("gsm8k/test.jsonl", "question", ["answer"]),
        ("gsm8k/test-programs.jsonl", "question", ["generated"]),
        ("tinygsm/sample.jsonl", "question", ["code"]),
        ("qqp/train.jsonl.gz", "src", ["trg"]),
        ("qqp/valid.jsonl", "src", ["trg"]),
        ("qqp/test.jsonl", "src", ["trg"]),
        ("quasar-t/valid.jsonl", "src", ["trg"]),
        ("xsum/test-sample.jsonl", "document", ["summary"]),
    ],
)
def test_real_pairs(read, real_data, name, source, targets):
    path = real_data / name
    if ".jsonl" in name:
        rows = map(json.loads, lines_of(path))
    else:
        rows = csv.DictReader(io.StringIO(text_of(path)), delimiter="\t" if ".tsv" in name else ",")
    expected = []
    for row in rows:
        texts = [text for t in targets for text in (row[t] if isinstance(row[t], list) else [row[t]])]
        record = {"source": strip(row[source]), "targets": [strip(text) for text in texts if strip(text)]}
        if record["source"] and record["targets"]:
            expected.append(record)
    assert read(path, "--source", source, "--target", *targets)[0] == expected


@pytest.mark.parametrize(
    ("name", "divide"),
    [
        ("tinystories/sample.txt", lambda path: text_of(path).split("<|endoftext|>")),
        ("tinyshakespeare/input.txt", lambda path: text_of(path).split("\n\n")),
        ("paradetox/test.toxic.txt", lines_of),
        ("paradetox/test.refs.txt", lines_of),
        ("rocstories/valid.json", lambda path: [json.loads(line)[0] for line in lines_of(path)]),
        (
            "rocstories/train.tsv.gz",
            lambda path: [" ".join(map(strip, x.split("\t"))) for x in lines_of(path)],
        ),
    ],
)
def test_real_documents_need_no_flags(read, real_data, name, divide):
    assert read(real_data / name)[0] == [strip(text) for text in divide(real_data / name) if strip(text)]


def test_real_openwebtext(read, real_data, write, tmp_path):
    path = real_data / "openwebtext/urlsf_subset00-1_data.tar"
    with tarfile.open(path) as archive:
        files = sorted(write(member.name, archive.extractfile(member).read()) for member in archive)
    expected = [strip(text_of(file)) for file in files]
    assert read(tmp_path)[0] == expected
    assert read(*files)[0] == expected
    release = write(
        "release.tar",
        tar({"openwebtext/urlsf_subset00-1_data.xz": lzma.compress(path.read_bytes(), preset=0)}),
    )
    assert sorted(read(release)[0]) == sorted(read(path)[0]) == sorted(expected)
