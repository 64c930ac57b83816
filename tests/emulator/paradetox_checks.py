"""The tiny recipes as they ship, on real pairs: the emulated GPU beside the CPU."""

import json
import math

import pytest

from tests.emulator.checks import emulate, logged, weights  # noqa: F401
from tests.jobs import sets

# A large eps, so that rounding cannot flip an update.
SHORT = "train.batch=2 train.warmup=1 train.eps=1e-3 train.log_every=1 train.valid_rows=0 train.samples=0"


def paradetox(real_data):
    return ["--data", real_data / "paradetox/paradetox.tsv", "--source", "toxic", "--target", "neutral1"]


@pytest.mark.parametrize(
    ("recipe", "sampling"),
    [("clock-tiny", "sample.min_tokens=3 sample.max_tokens=3"), ("smoothie-tiny", "sample.steps=5")],
)
def test_training_and_sampling_agree_with_the_cpu(emulate, real_data, tmp_path, recipe, sampling):  # noqa: F811
    data = paradetox(real_data)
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


def test_smoothie_agrees_with_the_cpu_under_each_variant(emulate, real_data, tmp_path):  # noqa: F811
    """Variants are for bf16."""

    def train_and_sample(name, *device):
        flags = ["--device", *device, "--threads", 1]
        recipe = ["smoothie-tiny", *paradetox(real_data), *sets(f"{SHORT} train.precision=bf16")]
        emulate("dlm", "train", *recipe, *flags, "--stop-at", 2, "--out", tmp_path / name)
        prompt = ["--prompt", "this is a damn good idea", "--steps", 5]
        return emulate("dlm", "sample", tmp_path / name, *prompt, *flags).stdout

    text, theirs = train_and_sample("cpu", "cpu"), weights(tmp_path / "cpu")
    assert text.strip()
    for variant in "0123":
        (tmp_path / "table.json").write_text(json.dumps({"elsewhere": int(variant)}))
        assert train_and_sample(variant, "cuda", "--tuning", tmp_path / "table.json") == text
        assert logged(tmp_path / variant) == pytest.approx(logged(tmp_path / "cpu"), rel=1e-2)
        assert math.dist(weights(tmp_path / variant), theirs) < 1e-3 * math.hypot(*theirs)
