"""Runs stored in format 1 must open whole in every later release. Never write their files again."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.jobs import lines_of, objects_in

HELD_OUT_BY_THE_RELEASE = {"four one", "six four", "two five", "two six"}  # in format1_chats


@pytest.fixture
def stored(tmp_path):
    def copy(name):
        run = shutil.copytree(Path(__file__).parents[1] / "stored" / name, tmp_path / "run")
        if (run / "history.jsonl").exists():
            (run / "history.jsonl").touch()  # a checkout keeps no times
        return run

    return copy


def test_its_weights_score_and_write_as_they_did(dlm, stored):
    run = stored("format1")
    # The release drew once, and its mean over 1,500 seeds is 0.014 ± 0.0035.
    assert json.loads(dlm("eval", run, "--json", cwd=run).stdout)["nats"] == pytest.approx(0.012, abs=0.004)
    assert dlm("sample", run, "--prompt", "one").stdout == "uno\n"


# What the release wrote for the held-out sources. The second run has lost one, which was in its test.tsv.
@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("format1_smoothie", ["dos cinco", "dos s s", "cuatro uno", "seis cuatro"]),
        ("format1_aligned", ["dos cinco", "dos s", "cuatro uno"]),
    ],
)
def test_it_translates_and_reports_as_it_did(dlm, stored, tmp_path, name, texts):
    run = stored(name)
    assert dlm("sample", run, "--prompt", "two five").stdout == "dos cinco\n"
    dlm("eval", run, "--outputs", tmp_path / "texts.jsonl", cwd=run)
    assert [json.loads(line)["text"] for line in (tmp_path / "texts.jsonl").read_text().splitlines()] == texts
    dlm("report", run, "--out", run / "page.html", "--no-profile", cwd=run)
    saved = json.loads((run / "evaluations.jsonl").read_text())
    assert saved["rouge1_protocol"] in (run / "page.html").read_text()


@pytest.mark.parametrize(
    ("name", "prompt", "text"),
    [
        ("format1_setdlm", "two five", "dos cinco\n"),
        ("format1_chats", "two five", "dos cinco\n"),
        ("format1_export", "two five", "dos cinco\n"),
        (
            "format1_converted",
            "The",
            "Thesix five four three two one six five four three two one six five five",
        ),
    ],
)
def test_it_writes_what_its_release_wrote(dlm, stored, name, prompt, text):
    assert dlm("sample", stored(name), "--prompt", prompt, "--set", "sample.temperature=0").stdout.startswith(
        text
    )


def test_its_tokenizer_cannot_be_swapped(dlm, stored):
    run = stored("format1_aligned")
    shutil.copy(Path(__file__).parents[1] / "stored/format1_documents/tokenizer.json", run)
    assert "tokenizer.json: not the one" in dlm("sample", run, "--prompt", "two", status=2).stderr


def test_a_child_knows_its_texts_while_its_files_last(dlm, stored):
    run = stored("format1_smoothie")
    valid = shutil.copy(run / "data/pairs.tsv", run / "copy.tsv")

    def seen(child):
        flags = ["--data", "new.tsv", "--valid", valid, "--steps", 1, "--json", "--out", child]
        return json.loads(dlm("train", "--init", run, *flags, cwd=run).stdout)["rows_seen_in_training"]

    (run / "new.tsv").write_text("source\ttarget\none\tuno\n")
    assert seen("a") == 32  # it held out 4 of 36
    shutil.rmtree(run / "data")
    assert seen("b") is None


def last_line(path):
    return json.loads(path.read_text().splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "step", "loss"),
    [
        ("format1", 301, 0.10835),
        ("format1_smoothie", 1201, 0.0060244),
        ("format1_setdlm", 1201, 3.7404e-05),
        ("format1_converted", 1201, 0.095429),
    ],
)
def test_it_resumes_on_its_own_rows_to_the_loss_it_did_and_then_keeps_them(dlm, stored, name, step, loss):
    run = stored(name)
    dlm("train", "--resume", run, "--stop-at", step, cwd=run)
    last = last_line(run / "metrics.jsonl")
    assert (last["step"], last["loss"]) == (step, pytest.approx(loss, rel=1e-3))
    assert "migration" not in last_line(run / "history.jsonl")
    dlm("train", "--resume", run, "--stop-at", step + 1, cwd=run.parent)  # from where its files are not found


# The first trained on its folder's test.tsv, the second held out most of its text,
# and the third lost its chats' history.
@pytest.mark.parametrize(
    ("name", "step"), [("format1_aligned", 1201), ("format1_documents", 301), ("format1_chats", 1201)]
)
def test_files_that_are_now_read_otherwise_give_todays_rows(dlm, stored, name, step):
    run = stored(name)
    assert "now read otherwise" in dlm("train", "--resume", run, "--stop-at", step, cwd=run).stderr
    assert last_line(run / "metrics.jsonl")["step"] == step
    assert "now read otherwise" in last_line(run / "history.jsonl")["migration"]
    assert "otherwise" not in dlm("train", "--resume", run, "--stop-at", step + 1).stderr


def test_it_then_validates_only_on_what_it_had_held_out(dlm, stored):
    run = stored("format1_chats")
    dlm("train", "--resume", run, "--stop-at", 1201, cwd=run)
    sources = {json.loads(line)["source"] for line in (run / "held_out.jsonl").read_text().splitlines()}
    assert sources and sources <= HELD_OUT_BY_THE_RELEASE


@pytest.mark.parametrize(
    ("name", "file"), [("format1_setdlm", "pairs.tsv"), ("format1_aligned", "train.tsv")]
)
def test_files_that_have_changed_are_refused(dlm, stored, name, file):
    run = stored(name)
    with (run / "data" / file).open("a") as data:
        data.write("seven\tsiete\n")
    os.utime(run / "history.jsonl", (0, 0))
    for command in (["train", "--resume"], ["eval"]):
        assert "has changed" in dlm(*command, run, cwd=run, status=2).stderr
    assert not (run / "rows.json").exists()


# The runs below are of version 0.3.0, and keep their rows. Their files of data, and the model, are gone.


@pytest.mark.parametrize(
    ("name", "texts", "nats"),
    [
        ("format1_rows", ["cuatro uno"], 0.0123506),
        ("format1_finished", ["cuatro uno"], None),
        ("format1_published", ["cuatro cuatro", "uatreincuao uatro"], 0.867245),
    ],
)
def test_it_scores_the_rows_that_it_kept_as_it_did(dlm, stored, tmp_path, name, texts, nats):
    run = stored(name)
    result = json.loads(dlm("eval", run, "--outputs", tmp_path / "texts.jsonl", "--json").stdout)
    assert [line["text"] for line in lines_of(tmp_path / "texts.jsonl")] == texts
    assert result["rows_seen_in_training"] == 0
    assert nats is None or result["nats"] == pytest.approx(nats, rel=1e-3)
    assert dlm("sample", run, "--prompt", "two five").stdout == "dos cinco\n"


@pytest.mark.parametrize(
    ("name", "step", "loss"), [("format1_rows", 1201, 0.0153747), ("format1_published", 601, 0.00770097)]
)
def test_it_resumes_on_the_rows_that_it_kept_to_the_loss_it_did(dlm, stored, name, step, loss):
    run = stored(name)
    dlm("train", "--resume", run, "--stop-at", step)
    last = last_line(run / "metrics.jsonl")
    assert (last["step"], last["loss"]) == (step, pytest.approx(loss, rel=1e-3))


def test_it_chats_by_the_template_that_it_kept(dlm, stored):
    answers = objects_in(
        dlm("chat", stored("format1_published"), "--json", input="one two\ntwo one one\n").stdout
    )
    assert [(answer["text"], answer["ended"]) for answer in answers] == [
        ("uno dos", True),
        ("dos uno uno", True),
    ]
