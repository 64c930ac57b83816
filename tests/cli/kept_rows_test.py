"""A run keeps what it read, and a folder has one writer."""

import json
import shutil
import signal
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.jobs import outcome, pairs_in, sets, started

SMALL = ["ar-tiny", "--threads", 1, "--steps", 6]
SMALL += sets("model.layers=1 model.width=16 model.heads=2 train.batch=4 train.samples=0")


def scores(dlm, run):
    return {
        key: value
        for key, value in json.loads(dlm("eval", run, "--json").stdout).items()
        if "second" not in key
    }


@pytest.fixture
def corpus(pairs_file, tmp_path):
    (tmp_path / "data").mkdir()
    header, *rows = pairs_file.read_text().splitlines(keepends=True)
    (tmp_path / "data/train.tsv").write_text("".join([header, *rows[5:]]))
    (tmp_path / "data/valid.tsv").write_text("".join([header, *rows[:5]]))
    return tmp_path / "data"


@pytest.mark.parametrize("kind", ["pairs", "both ways", "documents", "pipe"])
def test_resuming_and_evaluating_read_no_file_of_the_users(dlm, corpus, tmp_path, kind):
    text = (corpus / "train.tsv").read_text()
    data = {
        "pairs": pairs_in(corpus),
        "both ways": [*pairs_in(corpus), *sets("data.both_ways=true")],
        "documents": ["--data", corpus, "--target", "target"],
        "pipe": [*pairs_in("-"), *sets("data.format=tsv")],
    }[kind]
    whole, parted = tmp_path / "whole", tmp_path / "parted"
    dlm("train", *SMALL, *data, "--out", whole, input=text)
    dlm("train", *SMALL, *data, "--out", parted, "--stop-at", 3, input=text)
    expected = scores(dlm, whole)
    shutil.copy(corpus / "train.tsv", corpus / "valid.tsv")
    (corpus / "train.tsv").unlink()
    assert list(parted.glob("rows-*.shard"))
    dlm("train", "--resume", parted, input="")
    assert outcome(parted) == outcome(whole)
    assert scores(dlm, parted) == expected
    assert not list(parted.glob("rows-*.shard"))
    again = json.loads(dlm("train", "--resume", parted, "--json").stdout)
    assert (again["step"], again["rows_seen_in_training"]) == (6, 0) and outcome(parted) == outcome(whole)


def test_a_shard_folder_is_named_and_not_copied(dlm, corpus, tmp_path):
    shards, run = tmp_path / "shards", tmp_path / "run"
    dlm("data", *pairs_in(corpus)[1:], "--out", shards)
    dlm("train", *SMALL, "--data", shards, "--out", run, "--stop-at", 3)
    assert not list(run.glob("rows-*.shard"))
    moved = shards.rename(tmp_path / "moved")
    assert json.loads(dlm("eval", run, "--json").stdout)["rows"] == 5
    assert "shard folder is not here" in dlm("train", "--resume", run, status=2).stderr
    (run / "recipe.toml").write_text((run / "recipe.toml").read_text().replace(str(shards), str(moved)))
    dlm("train", "--resume", run)


@pytest.mark.parametrize("name", ["rows.json", "rows-00000.shard", "held_out-00000.shard", "held_out.jsonl"])
def test_damaged_rows_are_refused(dlm, corpus, tmp_path, name):
    run = tmp_path / "run"
    dlm("train", *SMALL, *pairs_in(corpus), "--out", run, "--stop-at", 3)
    damaged = bytearray((run / name).read_bytes())
    damaged[5] ^= 1
    (run / name).write_bytes(damaged)
    assert name.split(".")[0].split("-")[0] in dlm("train", "--resume", run, status=2).stderr


def test_the_forecast_counts_the_rows_and_an_export_holds_none(dlm, tmp_path):
    run = tmp_path / "run"
    forecast = json.loads(dlm("train", *SMALL, "--dry-run", "--json").stdout)["disk_bytes"]
    dlm("train", *SMALL, "--out", run, "--stop-at", 3)
    assert forecast == pytest.approx(sum(path.stat().st_size for path in run.iterdir()), rel=0.15)
    dlm("export", run, "--out", tmp_path / "export")
    assert not [*(tmp_path / "export").glob("rows*"), *(tmp_path / "export").glob("held_out*")]


def test_an_export_never_reads_the_runs_files(dlm, corpus, tmp_path):
    dlm("train", *SMALL, *pairs_in("data"), "--out", "run", "--stop-at", 3, cwd=tmp_path)
    dlm("export", "run", "--out", "export", cwd=tmp_path)
    names = set((tmp_path / "export").iterdir())
    assert "cannot be resumed" in dlm("train", "--resume", "export", cwd=tmp_path, status=2).stderr
    assert "give --data" in dlm("eval", "export", cwd=tmp_path, status=2).stderr
    assert set((tmp_path / "export").iterdir()) == names


def test_a_trace_takes_the_kept_rows(dlm, corpus, tmp_path):
    dlm("train", *SMALL, *pairs_in(corpus), "--out", tmp_path / "run", "--stop-at", 3)
    before = dlm("trace", tmp_path / "run").stdout
    shutil.rmtree(corpus)
    assert dlm("trace", tmp_path / "run").stdout == before


def test_a_run_with_no_history_resumes(dlm, corpus, tmp_path):
    dlm("train", *SMALL, *pairs_in(corpus), "--out", tmp_path / "run", "--stop-at", 3)
    (tmp_path / "run/history.jsonl").unlink()
    dlm("train", "--resume", tmp_path / "run")


def test_a_tensor_that_has_no_place_is_refused(dlm, corpus, tmp_path):
    dlm("train", *SMALL, *pairs_in(corpus), "--out", tmp_path / "run")
    weights = tmp_path / "run/model.safetensors"
    save_file(load_file(weights) | {"blocks.1.qkv.weight": np.zeros((2, 2), "f4")}, weights)
    assert (
        "blocks.1.qkv.weight has no place"
        in dlm("sample", tmp_path / "run", "--prompt", "a", status=2).stderr
    )


@pytest.mark.parametrize("recipe", ["clock-openwebtext", "clock-gsm8k", "clock-cnndm", "smoothie-qqp"])
def test_a_full_size_recipe_has_no_built_in_task(dlm, tmp_path, recipe):
    assert "give the data with --data" in dlm("train", recipe, "--out", tmp_path / "run", status=2).stderr


@pytest.mark.parametrize("first", [["data", "-"], ["embed", "--data", "-"]])
def test_a_folder_has_one_writer_and_a_killed_one_leaves_it_free(dlm, build, corpus, tmp_path, first):
    out, text = tmp_path / "out", corpus / "train.tsv"
    commands = [
        ["train", *SMALL, *pairs_in(corpus)],
        ["data", text, "--target", "target"],
        ["export", tmp_path / "run"],
    ]
    dlm(*commands[0], "--out", tmp_path / "run")
    with started(build / "dlm", *first, "--out", out) as writer:
        while not (out / ".lock").exists() and writer.poll() is None:
            time.sleep(0.01)
        for command in commands:
            assert "another dlm is writing" in dlm(*command, "--out", out, status=2).stderr
        writer.send_signal(signal.SIGKILL)
        writer.wait()
    dlm(*commands[2], "--out", out)


def test_only_a_commands_own_leftovers_are_taken_over(dlm, corpus, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / ".lock").write_text("train-00007.shard\ntokenizer.json\n")
    for name in ("train-00007.shard", "tokenizer.json.partial", "mine.shard"):
        (out / name).write_text("half")
    assert "not empty" in dlm("data", corpus, "--target", "target", "--out", out, status=2).stderr
    (out / "mine.shard").unlink()
    dlm("data", corpus, "--target", "target", "--out", out)
    names = {path.name for path in out.iterdir()}
    assert names == {"shards.json", "tokenizer.json", "train-00000.shard", "valid-00000.shard"}
