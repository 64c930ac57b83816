"""Smoothie and its baselines through the command line."""

import json
from pathlib import Path

import pytest

from tests.jobs import outcome, run, sets, skip_without_mpi

SMALL = sets(
    "model.layers=2 model.width=32 model.heads=2 model.hidden=48 data.context=32"
    " data.vocabulary=330 train.batch=9 train.micro_batch=2 train.warmup=2"
    " train.log_every=1 train.valid_every=4 train.samples=1 sample.steps=2 smoothie.self_conditioning=0.5"
)
METHODS = ["smoothie", "embedding", "simplex"]


@pytest.fixture(scope="module")
def training(pairs_file):
    def arguments(folder, method="smoothie", steps=6, threads=1, source=("--source", "source")):
        data = ["--data", pairs_file, *source, "--target", "target", *sets("data.valid_share=0.3")]
        data += sets("smoothie.encoder_layers=1") if source else []
        return [
            "train",
            f"{method}-tiny",
            *data,
            *SMALL,
            "--steps",
            steps,
            "--out",
            folder,
            "--threads",
            threads,
        ]

    return arguments


@pytest.mark.parametrize("method", METHODS)
def test_threads_and_a_stop_change_no_bit(dlm, training, alone, tmp_path, method):
    dlm(*training(tmp_path, method, threads=3), "--stop-at", 4)
    dlm("train", "--resume", tmp_path, "--threads", 2)
    assert outcome(tmp_path) == outcome(alone[method])


@pytest.mark.parametrize("method", ["smoothie", "simplex"])
def test_two_ranks_give_the_same_bytes(build, training, alone, tmp_path, method):
    skip_without_mpi(build / "dlm")
    run("mpirun", "-n", 2, build / "dlm", *training(tmp_path, method))
    assert outcome(tmp_path) == outcome(alone[method])


@pytest.mark.parametrize("method", METHODS)
def test_the_built_in_task_needs_no_data(dlm, tmp_path, method):
    short = sets("train.valid_rows=2 data.valid_limit=2 data.context=64")
    dlm("train", f"{method}-tiny", *SMALL, *short, "--steps", 1, "--out", tmp_path, "--threads", 1)
    result = json.loads(dlm("eval", tmp_path, "--json", "--threads", 1).stdout)
    assert result["loss"] > 0 and result["pass_at_1"] == 0


def test_it_learns_and_diagnose_shows_the_noise_rising(dlm, training, tmp_path):
    quick = sets(
        "train.micro_batch=0 train.valid_every=1000 train.learning_rate=5e-3 smoothie.self_conditioning=0"
    )
    dlm(*training(tmp_path, steps=300), *quick, *sets("smoothie.sigma_min=6"))
    output = dlm("diagnose", tmp_path, "--times", 3, "--example", 2, "--json", "--threads", 1).stdout
    clean, _, noise = lines = [json.loads(line) for line in output.split("\n")[:-1]]
    assert [line["t"] for line in lines] == [0, 0.5, 1]
    assert clean["accuracy"] > 75 > noise["accuracy"] and clean["loss"] < noise["loss"] / 2
    assert clean["noisy_accuracy"] > 95 and noise["noisy_accuracy"] < 5
    assert clean["noisy"] == clean["target"] == " ".join(reversed(clean["source"].split())) != noise["noisy"]
    table = dlm("diagnose", tmp_path, "--times", 3, "--example", 2, "--batch", 1, "--threads", 1).stdout
    assert f"{noise['loss']:.4f}" in table and clean["target"] in table
    assert "only 4 rows" in dlm("diagnose", tmp_path, "-n", 4, "--example", 5, status=2).stderr


def test_a_prompt_is_a_prefix_that_must_leave_room(dlm, training, tmp_path):
    dlm(*training(tmp_path, source=()), *sets("data.target_length=5"))
    assert dlm("sample", tmp_path, "--prompt", "red blue").stdout.startswith("red blue")
    assert (
        "fills this model's canvas of 6" in dlm("sample", tmp_path, "--prompt", "red " * 6, status=2).stderr
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("smoothie.sigma_min=300", "must be below smoothie.sigma_max"),
        ("model.network=qwen3", "does not go with"),
        ("sample.sampler=standard", "which has rebuild"),
    ],
)
def test_a_contradiction_is_refused(dlm, training, tmp_path, settings, message):
    assert message in dlm(*training(tmp_path / "run", source=()), *sets(settings), status=2).stderr


def test_diagnose_refuses_another_method(dlm):
    assert (
        "this run's method is clock"
        in dlm("diagnose", Path(__file__).parents[1] / "stored/format1", status=2).stderr
    )
