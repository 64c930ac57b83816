"""The readers, through `dlm data --print`, against what Python, pandas and pyarrow write."""

import bz2
import csv
import gzip
import json
import lzma
import os
import random
import zipfile

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from tests.sample_files import (
    COLUMNS,
    OBJECTS,
    PAIRS,
    RECORDS,
    chat,
    columnar,
    escaped,
    json_lines,
    table,
    tar,
    zipped,
)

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
    "padded.tgz": tar({"t.csv": table()}, "gz").ljust(10240, b"\0"),
    "joined.tar": tar({"a.csv": table(PAIRS[:2])}) + tar({"b.csv": table(PAIRS[2:])}),
    "t.zip.xz": lzma.compress(zipped({"t.csv": table()})),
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
    assert read(write("columns.json", '{"text": [1.50, NaN, 3e2]}'))[0] == ["1.50", "3e2"]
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


@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t.csv", "t.parquet"])
def test_code_keeps_its_white_space_and_a_sentence_is_trimmed(read, write, name):
    code = [("def f(x):\n", "    y = x\n    return y\n"), ("if x:\n    ", "\tpass"), ("\nf(", "  1, 2)")]
    rows = [*code, (" A question? ", "An answer.  "), ("Nothing", " \n ")]
    objects = [{"in put": a, "output": b} for a, b in rows]
    content = {
        "t.jsonl": json_lines(objects),
        "t.json": pandas.DataFrame(objects).to_json(),
        "t.csv": table(rows, quoting=csv.QUOTE_ALL),
        "t.parquet": columnar(objects),
    }
    records, _ = read(write(name, content[name]), *COLUMNS)
    assert records == [{"source": a, "targets": [b]} for a, b in [*code, ("A question?", "An answer.")]]


def test_a_lone_column_of_prompts_has_a_header(read, write):
    assert read(write("t.csv", "prompt\nhello there\ngood day\n"))[0] == ["hello there", "good day"]


def test_nanoseconds_need_no_pandas(read, write, tmp_path):
    times = {
        "timestamp": pyarrow.timestamp("ns"),
        "span": pyarrow.duration("ns"),
        "time": pyarrow.time64("ns"),
    }
    columns = {name: pyarrow.array([1_000_000_001], kind) for name, kind in times.items()}
    notes = pyarrow.list_(pyarrow.struct([("at", times["timestamp"]), ("say", pyarrow.string())]))
    rows = pyarrow.table({**columns, "notes": pyarrow.array([[{"at": 1, "say": "a b"}]], notes)})
    pyarrow.parquet.write_table(rows, tmp_path / "t.parquet")
    write("hidden/pandas.py", "raise ImportError")
    without = {**os.environ, "PYTHONPATH": str(tmp_path / "hidden")}
    assert read(tmp_path / "t.parquet", "--target", "notes.1.say", env=without)[0] == ["a b"]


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


@pytest.mark.parametrize("name", ["nested.tar", "stored.zip", "t.parquet", "pandas-columns.json"])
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
