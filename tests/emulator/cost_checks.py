"""The dry run's counts against the emulator's own, and the graphs that a sampler replays."""

# ruff: noqa: F811

import json

import numpy as np
import pytest

from tests.cli.pretrained_test import write_model
from tests.emulator.checks import COUNTED, counts_in, emulate  # noqa: F401
from tests.jobs import sets

SMALL = sets("model.layers=2 model.width=64 model.heads=2 train.precision=bf16")
ROWS = ["--shape", "prompt=3,target=12,vocabulary=60", "--device", "cuda"]
FULL_ROWS = ["--shape", "prompt=1,target=1023,vocabulary=50257", "--device", "cuda"]


def dry_run(emulate, *arguments):
    *ops, total = map(
        json.loads, emulate("dlm", "profile", *arguments, "--dry-run", "--json").stdout.splitlines()
    )
    assert sum(op["launches"] for op in ops) == total["launches"]
    return total


@pytest.mark.parametrize(
    "recipe", [["clock-tiny", *sets("model.condition=16")], ["smoothie-tiny"]], ids=lambda r: r[0]
)
def test_a_step_is_counted_as_the_emulator_runs_it(emulate, recipe):
    flags = [*recipe, *SMALL, *sets("train.batch=4 train.micro_batch=2"), *ROWS]

    def run(steps):
        return counts_in(
            emulate("dlm", "profile", *flags, "--no-peaks", "--repeats", steps, machine=COUNTED).stderr
        )

    # A profile runs each of its steps twice.
    one, two, counted = run(1), run(2), dry_run(emulate, *flags)
    for ours, theirs in [("kernels", "kernels"), ("cublas_calls", "cublas calls"), ("uploads", "uploads")]:
        assert 2 * counted[ours] == two[theirs] - one[theirs], ours
    assert counted["blocking_reads"] == 0


def test_the_full_size_step_and_call_are_lean(emulate):
    step = dry_run(emulate, "clock-openwebtext", *FULL_ROWS)
    assert step["launches"] <= 20000 and step["row_kernel_bytes_per_sequence"] <= 2.9e9
    assert step["estimated_mfu"] >= 0.31
    # Six FLOPs for each weight of a row, for two rows a token, with the attention and the head.
    formula = 6 * 512 * 1024 * (2 * 12 * (12 * 768**2 + 1024 * 768) + 768 * 50257)
    assert step["model_flops"] == pytest.approx(formula, rel=0.02)
    call = dry_run(emulate, "clock-openwebtext", *FULL_ROWS, "--sample")
    assert call["launches"] <= 140
    assert (call["uploads"], call["blocking_reads"], call["graph_replays"]) == (1, 1, 1)


BERT_ROWS = ["--shape", "vocabulary=28996", "--device", "cuda"]


@pytest.mark.parametrize(
    ("task", "seconds", "launches"),
    [("rocstories", 0.054, 2000), ("qqp", 0.057, 2000), ("xsum", 0.19, 3200), ("openwebtext", 0.39, 4800)],
)
def test_a_step_of_smoothie_is_lean_and_fills_a_card_of_24_gb(emulate, task, seconds, launches):
    step = dry_run(emulate, f"smoothie-{task}", *BERT_ROWS)
    assert step["estimated_seconds"] <= seconds and step["launches"] <= launches
    assert 8 << 30 < step["peak_bytes"] < 22 << 30


@pytest.mark.parametrize("recipe", ["smoothie-qqp", "smoothie-tiny", "embedding-tiny", "simplex-tiny"])
def test_a_step_of_a_solver_is_one_upload_and_one_graph(emulate, recipe):
    call = dry_run(emulate, recipe, *BERT_ROWS, "--sample")
    assert (call["uploads"], call["blocking_reads"], call["graph_replays"]) == (1, 0, 1)


LLAMA = "model.network=llama model.heads=32 model.kv_heads=8 model.dropout=0 clock.soft_input=true"
LLAMA_ROWS = ["--shape", "prompt=1,target=1023,vocabulary=128256", "--device", "cuda"]


@pytest.mark.parametrize("recipe", ["clock-tiny", "clock-openwebtext"])
def test_a_step_of_a_converted_1b_model_is_lean(emulate, recipe):
    shape = "model.layers=16 model.width=2048 model.hidden=8192 model.tied=true model.shifted=true"
    step = "data.context=1024 train.batch=64 train.micro_batch=8 train.muon=0 clock.guess_weight=1"
    counted = dry_run(emulate, recipe, *sets(f"{LLAMA} {shape} {step} model.logit_cap=0"), *LLAMA_ROWS)
    assert counted["launches"] <= 9000 and counted["estimated_seconds"] <= 2.15


def test_an_8b_model_samples_on_a_card_of_24_gb_whatever_its_context(emulate):
    shape = "model.layers=32 model.width=4096 model.hidden=14336 model.tied=false data.context=131072"
    flags = sets(f"{LLAMA} {shape} sample.max_tokens=64")
    assert dry_run(emulate, "clock-tiny", *flags, *LLAMA_ROWS, "--sample")["peak_bytes"] < 16 << 30


@pytest.mark.parametrize(
    ("recipe", "vocabulary", "launches"), [("clock-cnndm", 151669, 12000), ("clock-gsm8k", 49152, 12000)]
)
def test_the_other_recipes_fill_a_card_of_24_gb(emulate, recipe, vocabulary, launches):
    step = dry_run(emulate, recipe, "--shape", f"vocabulary={vocabulary}", "--device", "cuda")
    assert step["launches"] <= launches and 11 << 30 < step["peak_bytes"] < 22 << 30


def test_a_converted_model_gets_the_largest_micro_batch_that_fits(emulate, tmp_path):
    shapes = {"gate": (8192, 32), "up": (8192, 32), "down": (32, 8192)}
    wide = {f"model.layers.0.mlp.{name}_proj.weight": np.ones(shape, "f4") for name, shape in shapes.items()}
    model, text = write_model(tmp_path / "model", {"intermediate_size": 8192}, wide), tmp_path / "text.txt"
    text.write_text("".join(f"line {i}\n" for i in range(9000)))

    def peak(device, gibibytes, keys=""):
        flags = ["--init", model, "--data", text, "--steps", 1, "--device", device, "--dry-run", "--json"]
        flags += sets(f"data.context=1024 data.pack=true train.batch=24 train.precision=fp32 {keys}")
        machine = {"DLM_EMULATE_MEMORY_MIB": str(gibibytes << 10)}
        return json.loads(emulate("dlm", "train", "clock-tiny", *flags, machine=machine).stdout)["peak_bytes"]

    assert peak("cpu", 8) == peak("cpu", 8, "train.micro_batch=1")
    assert peak("cuda", 8) == peak("cuda", 8, "train.micro_batch=8")
    assert peak("cuda", 2) == peak("cuda", 2, "train.micro_batch=4") < 0.9 * (2 << 30)
    assert peak("cuda", 2, "train.micro_batch=5") > 0.9 * (2 << 30)


def test_a_dry_run_says_what_it_is(emulate):
    text = emulate("dlm", "profile", "ar-tiny", *SMALL, *ROWS, "--dry-run").stdout
    assert "nothing was run or timed" in text and text.splitlines()[-1].startswith("estimate ")
    assert (
        "--device cuda"
        in emulate("dlm", "profile", "ar-tiny", "--device", "cpu", "--dry-run", status=2).stderr
    )


SAMPLERS = {
    "standard": ("clock-tiny", ""),
    "confidence": ("clock-tiny", "sample.threshold=0.02 sample.top_p=0.9 sample.repetition_penalty=1.3"),
    "ssd": ("clock-tiny", ""),
    "ar": ("clock-tiny", "sample.top_k=9"),
    "first-hitting": ("bd3lm-tiny", "sample.min_tokens=20"),
}


@pytest.fixture(scope="module")
def runs(emulate, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "text.txt").write_text("".join(f"line {i} of {i % 7} and so on\n" for i in range(60)))
    small = "model.layers=2 model.width=32 model.heads=1 data.vocabulary=280 data.context=48 train.batch=4"
    fast = "train.warmup=1 train.learning_rate=0.01 train.valid_rows=0 train.samples=0 train.precision=fp32"
    for recipe, own in [("clock-tiny", "model.condition=8"), ("bd3lm-tiny", "masked.block=4")]:
        place = ["--data", folder / "text.txt", "--out", folder / recipe, "--steps", 4, "--threads", 1]
        emulate("dlm", "train", recipe, *place, "--device", "cpu", *sets(f"{small} {fast} {own}"))
    return folder


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_replayed_calls_write_what_the_cpu_writes(emulate, runs, sampler):
    recipe, keys = SAMPLERS[sampler]
    flags = [runs / recipe, "--sampler", sampler, "-n", 3, "--batch", 2, "--json", "--threads", 1]
    flags += sets(f"sample.max_tokens=20 {keys}")
    ours = emulate("dlm", "sample", *flags, "--device", "cuda", machine=COUNTED)
    theirs = emulate("dlm", "sample", *flags, "--device", "cpu")

    def written(result):
        return [(line["text"], line["nfe"]) for line in map(json.loads, result.stdout.splitlines())]

    assert written(ours) == written(theirs) and any(text for text, _ in written(ours))
    counts = counts_in(ours.stderr)
    assert counts["graph launches"] > 2 * counts["captures"] > 0


def test_a_steady_call_is_one_upload_one_graph_and_one_read(emulate, runs):
    def run(tokens):
        flags = sets(f"sample.max_tokens={tokens} sample.min_tokens=40")
        return counts_in(
            emulate(
                "dlm",
                "sample",
                runs / "clock-tiny",
                "--sampler",
                "ar",
                "--device",
                "cuda",
                *flags,
                machine=COUNTED,
            ).stderr
        )

    short, long = run(10), run(15)
    added = {
        name: long[name] - short[name]
        for name in ("launches", "uploads", "graph launches", "blocking reads", "allocations")
    }
    assert added == {"launches": 0, "uploads": 5, "graph launches": 5, "blocking reads": 5, "allocations": 0}
