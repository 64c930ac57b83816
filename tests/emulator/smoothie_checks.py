"""Smoothie and its baselines on the emulated GPU, beside the CPU."""

import json
import math

import pytest

from tests.emulator.checks import COUNTED, FORWARD, T4, counts_in, emulate, logged, weights  # noqa: F401
from tests.jobs import sets

# Small steps, or every sample would be empty; a large eps, so that rounding cannot flip an update.
SMALL = (
    "model.layers=2 model.width=32 model.heads=1 model.hidden=32 smoothie.encoder_layers=1 data.context=24"
    " data.target_length=7 data.vocabulary=280 smoothie.self_conditioning=0.5 train.batch=3 train.warmup=1"
    " train.learning_rate=1e-3 train.eps=1e-3 train.valid_rows=0 train.samples=0 train.log_every=1"
)
POST_NORM = "smoothie.pre_norm=false smoothie.copying_start=false embeddings.width=32"


def pairs_in(folder):
    rows = "".join(f"{i} and {i % 7}\t{'x ' * (i % 5)}is {i}\n" for i in range(40))
    (folder / "pairs.tsv").write_text("a\tb\n" + rows)
    return ["--data", folder / "pairs.tsv", "--source", "a", "--target", "b"]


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
    samples = {}
    for device in ("cpu", "cuda"):
        place = ["--device", device, "--threads", 1]
        data = [*pairs_in(tmp_path), "--out", tmp_path / device]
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


def test_a_warp_for_each_row_trains_as_the_cpu_does(emulate, tmp_path):  # noqa: F811
    """Only rows of over 256 columns have that variant."""
    wide = "model.width=264 model.head_size=32 train.precision=bf16"
    flags = [
        "smoothie-tiny",
        *sets(f"{SMALL} {POST_NORM} {wide}"),
        *pairs_in(tmp_path),
        "--steps",
        2,
        "--threads",
        1,
    ]
    sites = dict.fromkeys(["residual_norm.post.264", "residual_norm_backward.post.264"], 1)
    (tmp_path / "table.json").write_text(json.dumps({"variants": sites}))
    runs = {"cpu": ["cpu"], "teams": ["cuda"], "warps": ["cuda", "--tuning", tmp_path / "table.json"]}
    for name, device in runs.items():
        emulate("dlm", "train", *flags, "--out", tmp_path / name, "--device", *device)
        assert logged(tmp_path / name) == pytest.approx(logged(tmp_path / "cpu"), rel=1e-2)
    assert weights(tmp_path / "warps") != weights(tmp_path / "teams")


@pytest.mark.parametrize(
    ("method", "is_plain_text", "sampling"),
    [
        ("smoothie", False, "sample.sampler=rebuild"),
        ("embedding", False, "sample.sampler=ddim sample.estimate=token sample.feed_back=false"),
        ("simplex", True, "sample.sampler=hybrid"),
    ],
)
def test_a_steady_step_is_one_upload_and_one_graph(emulate, tmp_path, method, is_plain_text, sampling):  # noqa: F811
    """With the tiny recipes' additions, and on plain text with a prompt that each step must put back."""
    (tmp_path / "text.txt").write_text("".join(f"{i} and {i % 7}\n\n" for i in range(40)))
    data = ["--data", tmp_path / "text.txt"] if is_plain_text else pairs_in(tmp_path)
    keys = SMALL.replace("smoothie.encoder_layers=1", "" if is_plain_text else "smoothie.encoder_layers=1")
    recipe = [f"{method}-tiny", *sets(f"{keys} train.precision=fp32")]
    emulate("dlm", "train", *recipe, *data, "--steps", 2, "--device", "cpu", "--out", tmp_path / "run")

    def sample(device, steps):
        flags = ["--prompt", "3", "-n", 2, "--steps", steps, "--device", device, "--json", *sets(sampling)]
        result = emulate("dlm", "sample", tmp_path / "run", *flags, machine=COUNTED)
        return [
            (line["text"], line["nfe"]) for line in map(json.loads, result.stdout.split("\n")[:-1])
        ], result.stderr

    (few, short), (texts, long) = sample("cuda", 5), sample("cuda", 8)
    assert texts == sample("cpu", 8)[0] and any(text for text, _ in texts)
    calls = max(nfe for _, nfe in texts) - max(nfe for _, nfe in few)
    names = ("launches", "uploads", "graph launches", "blocking reads", "allocations")
    assert [counts_in(long)[name] - counts_in(short)[name] for name in names] == [0, calls, calls, 0, 0]
