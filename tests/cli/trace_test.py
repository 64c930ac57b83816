"""dlm trace. tests/twin/trace_test.py checks its tensors, and porting_test.py another device's."""

import re
from pathlib import Path

import pytest

from tests.jobs import lines_of, objects_in, pairs_in, sets

ROOT = Path(__file__).resolve().parents[2]
SMALL = [*sets("model.layers=2 data.vocabulary=300"), "--threads", 1]


@pytest.mark.parametrize("recipe", ["clock-tiny", "bd3lm-tiny", "smoothie-tiny", "simplex-tiny"])
def test_it_is_the_first_step_of_training_and_explains_every_op(dlm, pairs_file, tmp_path, recipe):
    flags = [recipe, *pairs_in(pairs_file), *SMALL]
    ops = objects_in(dlm("trace", *flags, "--json").stdout)
    assert [op["pass"] for op in ops] == sorted((op["pass"] for op in ops), reverse=True)
    assert all(op["equation"] and op["place"] and (ROOT / op["source"]).is_file() for op in ops)
    assert {op["place"] for op in ops if op["op"] == "attention"} >= {"blocks.0", "blocks.1"}
    recorders = [op["forward"] for op in ops if op["pass"] == "backward"]
    assert recorders == sorted(recorders, reverse=True)
    fused = {("residual_norm", "embedding_backward"), ("rotary_norm", "norm_backward")}
    for op in (op for op in ops if op["op"].endswith("_backward") and op["op"] != "epilogue_backward"):
        recorder = ops[op["forward"] - 1]["op"]
        assert recorder in op["op"] or (recorder, op["op"]) in fused

    losses = re.search(r"\nloss\n(.*?)\n\n", dlm("trace", *flags).stdout, re.S)[1]
    same = sets("train.batch=2 train.micro_batch=0 train.precision=fp32 train.samples=0 train.valid_rows=0")
    dlm("train", *flags, *same, "--stop-at", 1, "--out", tmp_path)
    logged = lines_of(tmp_path / "metrics.jsonl")[0]
    for term, value in map(str.split, losses.splitlines()):
        assert float(value) == pytest.approx(logged[f"{term}_loss"], rel=1e-4)


def test_save_replaces_only_a_trace(dlm, pairs_file, tmp_path):
    flags = ["ar-tiny", *pairs_in(pairs_file), *SMALL]
    dlm("train", *flags, "--steps", 1, "--out", tmp_path / "run")
    for _ in range(2):
        dlm("trace", tmp_path / "run", "--save", tmp_path / "trace")
    plain = ["--data", pairs_file, "--source", ""]
    assert "was trained on pairs" in dlm("trace", tmp_path / "run", *plain, status=2).stderr
    weights = tmp_path / "run/model.safetensors"
    before = weights.read_bytes()
    assert "is not a saved trace" in dlm("trace", *flags, "--save", weights, status=2).stderr
    assert weights.read_bytes() == before


def test_the_chapter_quotes_the_real_trace(dlm):
    def ops_in(text):
        """Each op's three lines, and apart from them its sizes, whose last digits vary between processors."""
        size = re.compile(r" \(([\d.e-]+)\)")
        ops = re.findall(r"^ +\d+  \S.*\n.*\n.*→.*", text, re.M)
        return {size.sub("", op): list(map(float, size.findall(op))) for op in ops}

    real = ops_in(dlm("trace", ROOT / "examples/step.toml", "--threads", 1).stdout)
    quoted = ops_in((ROOT / "docs/step.md").read_text())
    assert len(quoted) > 20
    for op, sizes in quoted.items():
        assert real.get(op) == pytest.approx(sizes, rel=0.02), op
