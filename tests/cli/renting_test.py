"""What serves a long run: its forecast, its live page, and its export."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.report_test import runs_in
from tests.jobs import finish, lines_of, pairs_in, recipe_of, sets, started, wait_until

SMALL = sets("model.layers=1 data.vocabulary=300 train.batch=4 train.valid_rows=4 train.samples=0")


@pytest.fixture(scope="module")
def run(dlm, pairs_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("author") / "run"
    dlm("train", "ar-tiny", *pairs_in(pairs_file), *SMALL, "--steps", 2, "--out", folder, "--threads", 1)
    return folder


def test_the_forecast_of_a_full_size_run_needs_no_gpu(dlm, run):
    keys = sets(f"data.tokenizer={run} model.layers=6 train.valid_rows=0 train.samples=0")
    command = ["train", "clock-openwebtext", *keys, "--dry-run", "--device", "cuda"]
    one, six, eight = (json.loads(dlm(*command, "--ranks", n, "--json").stdout) for n in (1, 6, 8))
    assert eight["tokens"] == 10**6 * 512 * 1024
    # Two rows a token. A quarter of the examples take a second forward pass.
    forward = 2 * eight["tokens"] * 2 * 6 * (12 * 768**2 + 1024 * 768)
    assert one["flops"] == eight["flops"] == pytest.approx(3.25 * forward, rel=0.1)
    assert one["peak_bytes"] == eight["peak_bytes"]
    # Of 16 micro-batches, the busiest rank takes 2 or 3.
    assert eight["estimated_seconds"] == pytest.approx(one["estimated_seconds"] * 2 / 16, rel=0.1)
    assert six["estimated_seconds"] == pytest.approx(one["estimated_seconds"] * 3 / 16, rel=0.1)
    text = dlm(*command, "--ranks", 6).stdout
    assert "524.3 billion" in text and "unevenly" in text and text.splitlines()[-1].startswith("estimate ")
    assert "17 ranks need a micro-batch each" in dlm(*command, "--ranks", 17, status=2).stderr
    assert "goes with --dry-run" in dlm("train", "ar-tiny", "--ranks", 2, status=2).stderr


def test_the_forecast_counts_the_sum_of_gradients(dlm, run):
    def step_seconds(ranks, keys=""):
        keys += (
            f" data.tokenizer={run} data.context=32 train.batch={ranks} train.micro_batch=1 model.width=1536"
        )
        flags = ["--steps", 1, "--dry-run", "--gpus", ranks, "--json"]
        plan = json.loads(dlm("train", "clock-openwebtext", *sets(keys), *flags).stdout)
        assert plan["ranks"] == ranks
        return plan["estimated_seconds"], plan["parameters"]

    # Each rank has one short row whatever their number, so only the sum can differ.
    (alone, parameters), (eight, _), (sixteen, _) = (step_seconds(ranks) for ranks in (1, 8, 16))
    ring = 2 * 7 / 8 * 8 * parameters / 400e9
    assert ring / 4 <= 1.001 * (eight - alone) <= ring and sixteen - eight > ring / 4
    assert alone < step_seconds(8, "train.exact_sum=false")[0] < eight


@pytest.mark.parametrize("recipe", ["clock-tiny", "smoothie-tiny"])
def test_the_forecast_knows_the_folders_size(dlm, pairs_file, tmp_path, recipe):
    command = [
        "train",
        recipe,
        *pairs_in(pairs_file),
        *SMALL,
        "--steps",
        2,
        "--out",
        tmp_path,
        "--threads",
        1,
    ]
    forecast = json.loads(dlm(*command, "--dry-run", "--json").stdout)
    dlm(*command)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert forecast["disk_bytes"] == pytest.approx(size, rel=0.02)
    assert forecast["estimated_seconds"] is None


def test_a_watched_page_follows_training_to_its_end(dlm, build, pairs_file, tmp_path):
    folder, page = tmp_path / "run", tmp_path / "page.html"
    dlm("train", "ar-tiny", *pairs_in(pairs_file), *SMALL, "--steps", 6, "--stop-at", 2, "--out", folder)

    def shows(step):
        return page.exists() and runs_in(page.read_text())[0]["step"] == step

    with started(build / "dlm", "report", folder, "--watch", "--out", page) as watcher:
        for step in (2, 4):
            dlm("train", "--resume", folder, "--stop-at", step)
            wait_until(lambda step=step: shows(step), watcher)
        assert '"refresh_seconds":' in page.read_text()
        dlm("train", "--resume", folder)
        finish(watcher)
    assert shows(6) and '"refresh_seconds":' not in page.read_text()


@pytest.mark.parametrize("recipe", ["clock-tiny", "smoothie-tiny"])
def test_an_export_works_elsewhere_and_names_no_path(dlm, run, pairs_file, tmp_path, recipe):
    home, away = tmp_path / "private", tmp_path / "away"
    shutil.copytree(run, home / "tokens")
    shutil.copy(pairs_file, home)
    flags = [
        *pairs_in(home / "pairs.tsv"),
        *sets(f"model.layers=1 train.batch=4 data.tokenizer={home}/tokens"),
    ]
    dlm("train", recipe, *flags, "--steps", 2, "--out", home / "first", "--threads", 1)
    dlm("train", "--init", home / "first", "--steps", 2, "--out", home / "run", "--threads", 1)

    def outputs(folder, *data):
        short = [*sets("sample.max_tokens=6"), "--json", "--threads", 1]
        scores = json.loads(dlm("eval", folder, *data, "-n", 4, *short, cwd=tmp_path).stdout)
        kept = ["bleu", "data_hash", "weights_hash", "rows_seen_in_training"]
        return [scores[key] for key in kept], json.loads(
            dlm("sample", folder, "--prompt", "red", *short).stdout
        )["text"]

    expected = outputs(home / "run", "--data", pairs_file)
    dlm("export", home / "run", "--out", away)
    shutil.rmtree(home)
    assert not (away / "checkpoint.safetensors").exists()
    assert not [path for path in away.iterdir() if b"private" in path.read_bytes()]
    assert outputs(away, "--data", pairs_file) == expected
    assert "give --data" in dlm("eval", away, status=2, cwd=tmp_path).stderr
    shutil.copy(pairs_file, tmp_path)
    dlm("train", "--init", away, "--steps", 1, "--out", "tuned", cwd=tmp_path)


def test_an_export_takes_the_best_weights_and_replaces_nothing(dlm, run, tmp_path):
    dlm("export", run, "--weights", "best", "--out", tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (run / "best.safetensors").read_bytes()
    assert lines_of(tmp_path / "metrics.jsonl") and recipe_of(tmp_path)["data"]["files"] == ["pairs.tsv"]
    for taken in (tmp_path, run):
        assert "not empty" in dlm("export", run, "--out", taken, status=2).stderr


def test_a_run_of_version_0_1_is_exported(dlm, tmp_path):
    dlm("export", Path(__file__).parents[1] / "stored/format1_smoothie", "--out", tmp_path)
    assert dlm("sample", tmp_path, "--prompt", "two five").stdout == "dos cinco\n"
