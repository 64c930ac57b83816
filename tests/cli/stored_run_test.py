"""Runs stored in format 1 must open whole in every later release. Never write their files again."""

import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(Path(__file__).parents[1] / "stored" / name, tmp_path / "run")


def test_its_weights_score_and_write_as_they_did(dlm, stored):
    run = stored("format1")
    # The release drew once, and its mean over 1,500 seeds is 0.014 ± 0.0035.
    assert json.loads(dlm("eval", run, "--json", cwd=run).stdout)["nats"] == pytest.approx(0.012, abs=0.004)
    assert dlm("sample", run, "--prompt", "one").stdout == "uno\n"


@pytest.mark.parametrize(("name", "rouge"), [("format1_smoothie", 85), ("format1_aligned", 87.5)])
def test_it_translates_and_reports_as_it_did(dlm, stored, name, rouge):
    run = stored(name)
    assert dlm("sample", run, "--prompt", "two five").stdout == "dos cinco\n"
    # One word of the four held-out texts may follow the noise.
    assert json.loads(dlm("eval", run, "--json", cwd=run).stdout)["rouge1"] == pytest.approx(rouge, abs=15)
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
    run = stored("format1_aligned")
    valid = shutil.copy(run / "data/test.tsv", run / "copy.tsv")

    def seen(child):
        flags = ["--data", "new.tsv", "--valid", valid, "--steps", 1, "--json", "--out", child]
        return json.loads(dlm("train", "--init", run, *flags, cwd=run).stdout)["rows_seen_in_training"]

    (run / "new.tsv").write_text("source\ttarget\none\tuno\n")
    assert seen("a") >= 2  # of 6 rows, and it held out 4 of all 36
    shutil.rmtree(run / "data")
    assert seen("b") is None


# The aligned run trained on its folder's test.tsv. The last cut its documents, and held out most text.
@pytest.mark.parametrize(
    ("name", "step", "loss"),
    [
        ("format1", 301, 0.10835),
        ("format1_smoothie", 1201, 0.0060244),
        ("format1_aligned", 1201, 0.0069089),
        ("format1_documents", 301, 0.18307),
        ("format1_setdlm", 1201, 3.7404e-05),
        ("format1_converted", 1201, 0.095429),
        ("format1_chats", 1201, 0.00015838),
    ],
)
def test_it_resumes_on_its_own_split_and_rows_to_the_loss_it_did(dlm, stored, name, step, loss):
    run = stored(name)
    dlm("train", "--resume", run, "--stop-at", step, cwd=run)
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["loss"]) == (step, pytest.approx(loss, rel=1e-3))
