"""`dlm data --out`, with its shards read back as docs/data.md describes them."""

import json
import random
import struct
import zlib
from array import array

import pytest


def read_shard(path):
    raw = path.read_bytes()
    magic, version, vocabulary, _pairs, _ = struct.unpack_from("<8s4I", raw)
    tokens, texts, checksum, _ = struct.unpack("<2Q2I", raw[-24:])
    assert (magic, version, checksum) == (b"DLMSHARD", 1, zlib.crc32(raw[:-24]))
    assert vocabulary <= 65536
    ids = array("H", raw[24 : 24 + 2 * tokens])
    ends = array("Q", raw[-24 - 8 * texts : -24])
    return [list(ids[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def corpus(tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(2, 7))) for _ in range(300)]
    path = tmp_path / "corpus.txt"
    path.write_text("".join(" ".join(rng.choices(words, k=12)) + "\n" for _ in range(2000)))
    return path


def test_shards_hold_the_ids_of_the_text(dlm, corpus, tmp_path):
    texts = corpus.read_text().splitlines()
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text("".join(json.dumps(texts[i : i + 2]) + "\n" for i in range(0, len(texts), 2)))
    out = tmp_path / "shards"
    flags = ["--source", 1, "--target", 2, "--vocabulary", 400, "--valid-share", 0, "--json"]
    summary = json.loads(dlm("data", pairs, "--out", out, *flags).stdout)
    vocabulary = json.loads((out / "tokenizer.json").read_text())["model"]["vocab"]
    spellings = {token: spelling.replace("Ġ", " ") for spelling, token in vocabulary.items()}
    manifest = json.loads((out / "shards.json").read_text())
    assert manifest == {"version": 1, "pairs": True, "train": ["train-00000.shard"], "valid": []}
    stored = read_shard(out / "train-00000.shard")
    assert ["".join(spellings[token] for token in tokens) for tokens in stored] == texts
    assert (summary["train_examples"], summary["train_tokens"]) == (1000, sum(map(len, stored)))


def test_threads_change_no_byte(dlm, corpus, tmp_path):
    for threads in (1, 3):
        dlm("data", corpus, "--out", tmp_path / str(threads), "--threads", threads, "--vocabulary", 400)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    assert 50 < len(read_shard(tmp_path / "1/valid-00000.shard")) < 150


def test_a_pipe_is_read_like_a_file_and_many_texts_fill_several_shards(dlm, corpus, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    dlm("data", corpus, "--out", first, "--vocabulary", 300)
    dlm("data", "-", "--out", tmp_path / "piped", "--vocabulary", 300, input=corpus.read_text())
    assert contents(tmp_path / "piped") == contents(first)
    dlm(
        "data", "-", "--out", second, "--tokenizer", first, "--valid-share", 0, input="a\n" * 2**20 + "b\nc\n"
    )
    assert json.loads((second / "shards.json").read_text())["train"] == [
        "train-00000.shard",
        "train-00001.shard",
    ]
    assert len(read_shard(second / "train-00001.shard")) == 2


def test_a_damaged_shard_is_never_trained_on(dlm, corpus, tmp_path):
    shards, run = tmp_path / "shards", tmp_path / "run"
    dlm("data", corpus, "--out", shards, "--vocabulary", 300)
    train = ["train", "ar-tiny", "--data", shards, "--set", "model.layers=1", "--stop-at", 1, "--out"]
    dlm(*train, run)
    for name, commands in [
        ("train-00000.shard", [["train", "--resume", run], [*train, tmp_path / "new"]]),
        ("valid-00000.shard", [["eval", run, "--data", shards]]),
    ]:
        with (shards / name).open("r+b") as shard:
            shard.seek(1000)
            shard.write(bytes(100))
        for command in commands:
            assert f"{name}: the shard is damaged" in dlm(*command, status=2).stderr


def test_a_failed_run_can_be_repeated_and_a_finished_one_is_kept(dlm, corpus, tmp_path):
    out, bad = tmp_path / "out", tmp_path / "bad.txt"
    bad.write_bytes(b"\0\1\2\0\0\xff")
    dlm("data", corpus, "--valid", bad, "--out", out, "--vocabulary", 300, status=2)
    dlm("data", corpus, "--out", out, "--vocabulary", 300)
    before = contents(out)
    assert "not empty" in dlm("data", corpus, "--out", out, status=2).stderr
    assert contents(out) == before
    assert "already tokenised" in dlm("data", out, "--out", tmp_path / "again", status=2).stderr
    bad.unlink()
    dlm("data", tmp_path, "--out", tmp_path / "inner", "--vocabulary", 300)
    assert contents(tmp_path / "inner") == before
    assert "--out" in dlm("data", corpus, status=2).stderr
