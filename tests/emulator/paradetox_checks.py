"""The tiny recipes as they ship, on real pairs: the emulated GPU beside the CPU."""

import json
import math

import pytest

from tests.emulator.checks import emulate, logged, weights  # noqa: F401
from tests.jobs import sets

# A large eps, so that rounding cannot flip an update.
SHORT = "train.batch=2 train.warmup=1 train.eps=1e-3 train.log_every=1 train.valid_rows=0 train.samples=0"


@pytest.mark.parametrize(
    ("recipe", "sampling"),
    [("clock-tiny", "sample.min_tokens=3 sample.max_tokens=3"), ("smoothie-tiny", "sample.steps=2")],
)
def test_training_and_sampling_agree_with_the_cpu(emulate, real_data, tmp_path, recipe, sampling):  # noqa: F811
    data = ["--data", real_data / "paradetox/paradetox.tsv", "--source", "toxic", "--target", "neutral1"]
    texts = {}
    for device in ("cpu", "cuda"):
        flags = ["--device", device, "--threads", 1, *sets("train.precision=fp32")]
        emulate(
            "dlm", "train", recipe, *data, *sets(SHORT), *flags, "--stop-at", 3, "--out", tmp_path / device
        )
        prompt = ["--prompt", "this is a damn good idea", *sets(sampling), "--json"]
        texts[device] = json.loads(emulate("dlm", "sample", tmp_path / device, *prompt, *flags).stdout)[
            "text"
        ]
    assert len(logged(tmp_path / "cpu")) == 6
    assert logged(tmp_path / "cuda") == pytest.approx(logged(tmp_path / "cpu"), rel=2e-4)
    ours, theirs = weights(tmp_path / "cuda"), weights(tmp_path / "cpu")
    assert math.dist(ours, theirs) < 2e-5 * math.hypot(*theirs)
    assert texts["cuda"] == texts["cpu"] != ""
