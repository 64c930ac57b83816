"""dlm profile. Counts are checked against sums made here; no test depends on how long anything takes."""

import json
import re

import pytest

from tests.jobs import pairs_in, sets

QUICK = ["--device", "cpu", "--threads", 1, "--repeats", 1]
SMALL = sets("model.layers=2 model.width=32 model.heads=2 train.batch=3 train.precision=fp32")
ROWS = ["--shape", "prompt=4,target=7,vocabulary=50"]


def parsed(text):
    kinds = {}
    for line in map(json.loads, text.splitlines()):
        kinds.setdefault(line["kind"], []).append(line)
    (summary,) = kinds["summary"]
    return kinds | {"summary": summary, "op": {line["op"]: line for line in kinds["op"]}}


@pytest.fixture(scope="module")
def profile(dlm):
    return lambda *arguments: parsed(dlm("profile", *arguments, *QUICK, "--no-peaks", "--json").stdout)


def sees(mask, length, window, query, key):
    """The masks of the paper, over `length` clean tokens and then, under a clock, as many noisy ones."""
    if query < length:
        size = window if mask in ("blocks", "block_clock") else 1
        return key < length and (mask == "full" or key // size <= query // size)
    group = (query - length) // window
    return key // window < group if key < length else (key - length) // window == group


@pytest.mark.parametrize("mask", ["causal", "full", "blocks", "sliding", "block_clock"])
def test_attention_counts_only_what_its_mask_needs(profile, mask):
    rows = range(42 if mask in ("sliding", "block_clock") else 21)
    pairs = sum(sees(mask, 21, 4, query, key) for query in rows for key in rows)
    window = "" if mask in ("causal", "full") else ",window=4"
    ops = profile("attention", "--shape", f"mask={mask},sequences=2,length=21,heads=3,head_size=8{window}")[
        "op"
    ]
    assert ops["attention"]["flops"] == 2 * pairs * 3 * 8 * 4
    assert ops["attention_backward"]["flops"] == 2 * ops["attention"]["flops"]


@pytest.mark.parametrize(("precision", "size"), [("fp32", 4), ("bf16", 2)])
def test_a_matmul_by_pass_and_precision(profile, precision, size):
    def matmul(*flags):
        line = profile("matmul", "--shape", "rows=5,in=6,out=7", "--precision", precision, *flags)["op"][
            "matmul"
        ]
        return line["calls"], line["flops"], line["bytes"]

    moved = size * (5 * 6 + 6 * 7 + 5 * 7)
    assert matmul("--pass", "forward") == (1, 420, moved)
    # The weight's gradient is fp32, and is added to.
    assert matmul("--pass", "backward") == (2, 840, 2 * moved + (8 - size) * 6 * 7)
    assert matmul()[:2] == (3, 1260)


def test_every_op_takes_sizes_and_describes_its_kernels(dlm, profile):
    ops = dlm("profile", status=2).stderr.split("the ops ")[1].strip().split(", ")
    assert "smooth" in ops
    for op in ops:
        sizes = dlm("profile", op, "--shape", "wrong=1", status=2).stderr.split("there are ")[1].strip()
        small = re.sub(r"=(\d+)", lambda match: f"={min(int(match[1]), 4)}", sizes)
        result = profile(op, "--shape", small)
        assert small in result["summary"]["workload"]
        assert all(line["bytes"] > 0 for line in result["op"].values()), op


def test_a_training_step_its_memory_and_its_trace(dlm, profile, tmp_path):
    flags = ["--set", "train.muon=0", "--by-shape", "--trace", tmp_path / "trace.json"]
    result = profile("ar-tiny", *SMALL, *ROWS, *flags)
    ops, summary = result["op"], result["summary"]
    assert summary["tokens"] == 3 * 7
    # Each row feeds the network all its tokens but the last.
    assert ops["attention"]["flops"] == 2 * 3 * (10 * 11 // 2) * 4 * 32
    assert ops["head"]["flops"] == 2 * 3 * 7 * 32 * 50
    assert sum(line["calls"] for line in result["shape"]) == sum(line["calls"] for line in ops.values())
    outside = summary["outside_seconds"] / summary["profiled_seconds"]
    assert outside > 0 and sum(line["share"] for line in ops.values()) + outside == pytest.approx(1)

    memory = {line["owner"]: line["bytes"] for line in result["memory"]}
    assert sum(memory.values()) == summary["peak_bytes"]
    assert memory["weights"] == memory["gradients"] == memory["optimiser's moments"] / 2
    # It reads the gradients, and rewrites the weights, both moments and the average.
    assert ops["adamw"]["bytes"] == pytest.approx(9 * memory["weights"], rel=1e-3)

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    *calls, step = [event for event in events if event["ph"] == "X"]
    assert step["name"] == "step" and len(calls) == sum(line["calls"] for line in ops.values())
    times = [
        step["ts"],
        *(time for e in calls for time in (e["ts"], e["ts"] + e["dur"])),
        step["ts"] + step["dur"],
    ]
    assert all(later > earlier - 0.01 for earlier, later in zip(times, times[1:], strict=False))


def test_every_tiny_recipe_trains_and_samples_on_random_rows(dlm, profile):
    recipes = re.findall(r"^\S+-tiny", dlm("recipes").stdout, re.MULTILINE)
    assert {"clock-tiny", "smoothie-tiny", "mdlm-tiny"} <= set(recipes)
    for recipe in recipes:
        trained = profile(recipe, *SMALL, *ROWS)["op"]
        sampled = profile(recipe, *SMALL, *ROWS, "--sample", "--batch", 2)["op"]
        assert "adamw" in trained and "attention" in sampled and "attention_backward" not in sampled
        assert all(line["bytes"] > 0 for line in [*trained.values(), *sampled.values()]), recipe


def test_data_a_run_and_the_table_of_train(dlm, profile, pairs_file, tmp_path):
    data = [*pairs_in(pairs_file), *SMALL]
    notices = dlm("train", "ar-tiny", *data, "--out", tmp_path, "--steps", 2, "--profile", *QUICK[:4]).stderr
    assert re.search(r"^attention_backward +8 .*% (FLOPs|bytes)$", notices, re.MULTILINE)
    of_run, of_data = profile(tmp_path), profile("ar-tiny", *data)
    assert of_run["op"]["matmul"]["flops"] == of_data["op"]["matmul"]["flops"]
    assert "KV cache" in [line["owner"] for line in profile(tmp_path, "--sample")["memory"]]


def test_the_roofline_and_a_baseline(dlm, tmp_path):
    saved = tmp_path / "saved.jsonl"
    copy = ["profile", "copy", "--shape", "rows=8,cols=8", "--pass", "forward", *QUICK]
    assert "over 256 KiB" not in dlm(*copy, "--cold", "--save", saved).stdout
    before = parsed(saved.read_text())
    (peaks,), line = before["peaks"], before["op"]["copy"]
    assert line["roofline"] == pytest.approx(
        max(line["gflops"] / peaks["fp32_gflops"], line["gbps"] / peaks["memory_gbps"])
    )
    result = dlm(*copy, "--no-peaks", "--baseline", saved, "--json")
    after = parsed(result.stdout)["op"]["copy"]
    assert after["speedup"] == pytest.approx(line["seconds"] / after["seconds"])
    assert "another setting" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "one of the ops"),
        ("matmul --shape rows", "each size once"),
        ("matmul --shape rows=0", "rows=0: not a whole number from 1"),
        ("matmul --shape rows=16000000,in=16000000", "more than 16 GiB"),
        ("attention --shape mask=dense", "not one of sliding"),
        ("attention --shape heads=3,kv_heads=2", "do not divide"),
        ("adamw --shape count=4 --pass backward", "no backward pass"),
        ("adamw --pass sideways", "sideways not in {forward,backward}"),
        ("noise --precision bf16", "always runs in fp32"),
        ("rope --sample", "for a recipe"),
        ("ar-tiny --cold", "for one op"),
        ("ar-tiny --shape target=100000", "target=100000"),
        ("ar-tiny --trace /nowhere/trace.json", "/nowhere/trace.json"),
        (f"ar-tiny --baseline {__file__}", "line 1"),
    ],
)
def test_bad_input(dlm, arguments, message):
    result = dlm("profile", *arguments.split(), *QUICK, "--no-peaks", status=2)
    assert message in result.stderr and result.stderr.count("\n") == 1
