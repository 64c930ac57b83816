"""Smoothie and its baselines on the emulated GPU, beside the CPU."""

import json
import math

import pytest

from tests.emulator.checks import FORWARD, T4, emulate, logged, weights  # noqa: F401
from tests.jobs import sets

# Small steps, or every sample would be empty; a large eps, so that rounding cannot flip an update.
SMALL = (
    "model.layers=2 model.width=32 model.heads=1 model.hidden=32 smoothie.encoder_layers=1 data.context=24"
    " data.target_length=7 data.vocabulary=280 smoothie.self_conditioning=0.5 train.batch=3 train.warmup=1"
    " train.learning_rate=1e-3 train.eps=1e-3 train.valid_rows=0 train.samples=0 train.log_every=1"
)
POST_NORM = "smoothie.pre_norm=false smoothie.copying_start=false embeddings.width=32"


@pytest.mark.parametrize(
    ("method", "settings", "precision"),
    [
        ("smoothie", "", "fp32"),
        ("smoothie", POST_NORM, "bf16"),
        ("embedding", POST_NORM, "fp32"),
        ("simplex", "", "fp32"),
    ],
)
def test_training_and_sampling_agree_with_the_cpu(emulate, tmp_path, method, settings, precision):  # noqa: F811
    machine, tolerance = (T4, 2e-4) if precision == "fp32" else (FORWARD, 5e-2)
    pairs = tmp_path / "pairs.tsv"
    pairs.write_text("a\tb\n" + "".join(f"{i} and {i % 7}\t{'x ' * (i % 5)}is {i}\n" for i in range(40)))
    samples = {}
    for device in ("cpu", "cuda"):
        place = ["--device", device, "--threads", 1]
        data = ["--data", pairs, "--source", "a", "--target", "b", "--out", tmp_path / device]
        recipe = [f"{method}-tiny", *sets(f"{SMALL} {settings} train.precision={precision}")]
        emulate("dlm", "train", *recipe, *data, *place, "--steps", 2, machine=machine)
        # Both sample from the CPU's weights.
        flags = ["--prompt", "3 and 4", "-n", 3, "--batch", 2, "--steps", 3, "--sampler", "hybrid", "--json"]
        output = emulate("dlm", "sample", tmp_path / "cpu", *place, *flags, machine=machine).stdout
        samples[device] = [json.loads(line)["text"] for line in output.split("\n")[:-1]]
    assert len(logged(tmp_path / "cpu")) == 4
    assert logged(tmp_path / "cuda") == pytest.approx(logged(tmp_path / "cpu"), rel=tolerance)
    ours, theirs = weights(tmp_path / "cuda"), weights(tmp_path / "cpu")
    assert math.dist(ours, theirs) < tolerance * math.hypot(*theirs) / 10
    assert any(samples["cpu"])
    if precision == "fp32":  # bf16 may tip a close call
        assert samples["cuda"] == samples["cpu"]
