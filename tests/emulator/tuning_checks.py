"""Every variant, and `dlm tune`, under the emulator. Its timings mean nothing, so any variant may win."""

import json
import math

import pytest

from tests.emulator.checks import FORWARD, emulate, logged, weights  # noqa: F401
from tests.jobs import sets

# Heads of 64, rows of over 64 queries and a vocabulary that is a multiple of 8, to visit every site.
RECIPE = [
    "clock-tiny",
    *sets(
        "model.layers=2 model.width=64 model.heads=1 model.condition=16 data.vocabulary=264 data.context=40"
        " data.pack=true train.batch=1 train.warmup=1 train.learning_rate=0.02 train.eps=1e-3"
        " train.precision=bf16 train.valid_rows=0 train.samples=0 train.log_every=1"
        " clock.window=4 clock.prior_warmup=0 train.schedule_learning_rate=0.01"
    ),
]
SITES = [
    *(f"attention.{kernel}" for kernel in ("forward", "rope", "dq", "dkv")),
    *("head.forward", "head.backward", "gelu", "matmul.nt", "matmul.tn", "matmul.nn"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuning")
    (path / "text.txt").write_text("".join(f"{i} and {i % 7} make {i + i % 7}\n" for i in range(100)))
    return path


@pytest.fixture(scope="module")
def run(emulate, folder):  # noqa: F811
    def run(command, out, *flags, device="cuda", **options):
        place = ["--data", folder / "text.txt", "--out", folder / out, "--device", device, "--threads", 1]
        steps = ["--steps", 3] if command == "train" else []
        return emulate("dlm", command, *RECIPE, *place, *steps, *flags, **options)

    return run


@pytest.fixture(scope="module")
def on_cpu(run, folder):
    run("train", "cpu", device="cpu")
    return folder / "cpu"


def table(folder, name, content):
    (folder / name).write_text(json.dumps(content))
    return ["--tuning", folder / name]


def history(run_folder):
    return list(map(json.loads, (run_folder / "history.jsonl").read_text().splitlines()))


# Our kernels have up to four. The stand-in for cuBLASLt refuses some shapes at 5, and has no 7.
VARIANTS = [1, 2, 3, 5, 7]


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_of_a_product_agrees_with_its_reference(emulate, variant):  # noqa: F811
    for op in ("matmul", "gelu_mlp", "residual_norm"):
        emulate("dlm", "check", op, "--device", "cuda", "--variant", variant)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_trains_and_samples_as_the_cpu_does(emulate, run, folder, on_cpu, variant):  # noqa: F811
    tuning = table(folder, f"{variant}.json", {"elsewhere": variant})
    run("train", str(variant), *tuning)
    assert logged(folder / str(variant)) == pytest.approx(logged(on_cpu), rel=5e-2)
    ours, theirs = weights(folder / str(variant)), weights(on_cpu)
    assert math.dist(ours, theirs) < 5e-2 * math.hypot(*theirs)
    # bf16 may tip a close draw, so each op is compared, and not the text.
    flags = ["--prompt", "3 and 4", "--json", *sets("sample.min_tokens=3 sample.max_tokens=3")]
    sampled = emulate("dlm", "sample", on_cpu, "--device", "cuda", "--compare-cpu", *tuning, *flags)
    assert json.loads(sampled.stdout)["text"]


def test_a_variant_that_keeps_its_own_layout_can_be_compared_op_by_op(run, folder):
    run("train", "compared", *table(folder, "all.json", {"elsewhere": 3}), "--compare-cpu", "--stop-at", 2)


def test_tuning_writes_a_table_that_a_run_keeps(emulate, run, folder):  # noqa: F811
    earlier = table(folder, "earlier.json", {"variants": {"another model's site": 2}})
    tuned = run(
        "tune", "tuned.json", *earlier, "--set", "model.qk_norm=false", "--json"
    )  # or no site turns q
    assert "left out" not in tuned.stderr
    sites = {line["site"]: line["variant"] for line in map(json.loads, tuned.stdout.splitlines())}
    assert all(any(site.startswith(kind) for site in sites) for kind in SITES)
    written = json.loads((folder / "tuned.json").read_text())
    assert written["variants"] == sites | {"another model's site": 2}
    assert "sm_90" in written["device"] and "GiB" in written["device"]

    tuning = table(folder, "tuned.json", written | {"variants": dict.fromkeys(sites, 1)})
    run("train", "whole", *tuning)
    run("train", "broken", *tuning, "--stop-at", 1)
    run("train", "untuned")
    (folder / "tuned.json").unlink()
    resumed = emulate("dlm", "train", "--resume", folder / "broken", "--device", "cuda")
    assert "bits may differ" not in resumed.stderr
    assert weights(folder / "broken") == weights(folder / "whole") != weights(folder / "untuned")
    first, second = (line["build.tuning"] for line in history(folder / "broken"))
    assert first == second != history(folder / "untuned")[0]["build.tuning"]


def test_a_run_resumes_on_another_card_with_the_defaults_and_a_notice(emulate, run, folder):  # noqa: F811
    run("train", "first", "--stop-at", 1)
    card = history(folder / "first")[0]["device"]
    tuning = table(folder, "card.json", {"device": card, "elsewhere": 1})
    run("train", "moved", *tuning, "--stop-at", 1)
    resume = ["dlm", "train", "--resume", folder / "moved", "--device", "cuda"]
    assert "--tuning" in emulate(*resume, *tuning, status=2).stderr

    smaller = FORWARD | {"DLM_EMULATE_MEMORY_MIB": "4096"}
    notice = emulate(*resume, "--stop-at", 2, machine=smaller).stderr
    assert "bits may differ" in notice and "4 GiB" in notice and "build.tuning is none" in notice
    assert f"card.json: its device is {card}" in run("train", "no", *tuning, machine=smaller, status=2).stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([], "JSON object"),
        ({"variant": {}}, '"variant" does not belong'),
        ({"variants": {"gelu": -1}}, "gelu is not a whole number"),
        ({"settings": {"a": [0.5]}}, "a is not a list"),
        ({"cublas": "11.0.0"}, "its cublas is 11.0.0"),
    ],
)
def test_a_bad_table_is_bad_input(run, folder, content, cause):
    errors = run("train", "refused", *table(folder, "bad.json", content), status=2).stderr
    assert "bad.json: " in errors and cause in errors


def test_only_a_gpu_is_tuned_and_only_a_table_is_replaced(run, folder):
    assert "no variants" in run("tune", "cpu.json", device="cpu", status=2).stderr
    assert not (folder / "cpu.json").exists()
    (folder / "notes.json").write_text("{}")
    assert "not a tuning table" in run("tune", "notes.json", status=2).stderr
