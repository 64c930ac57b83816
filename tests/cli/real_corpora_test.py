"""The papers' corpora give the records that Python's own readers find in them."""

import csv
import gzip
import io
import json
import lzma
import tarfile

import pytest

from tests.sample_files import strip, tar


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
