"""What dlm trace saves, beside PyTorch's autograd on the twin."""

import json

import pytest
from safetensors.torch import load_file

from tests.jobs import objects_in, pairs_in, sets
from tests.twin.run import Run
from tests.twin.twin_test import VARIANTS, relative_error, step_losses


def keep_linear_layers(network):
    """Returns each layer's input and output in the pass that has gradients, once that has run."""
    kept, linear = {}, network.linear

    def keeping(name, x):
        y = linear(name, x)
        if y.requires_grad:
            y.retain_grad()
            kept[name] = x, y
        return y

    network.linear = keeping
    return kept


@pytest.mark.parametrize("variant", ["adaln", "qwen3", "autoregressive"])
def test_saved_tensors_are_the_twins(dlm, pairs, pairs_file, tmp_path, variant):
    settings = f"{VARIANTS[variant]} train.warmup=2 train.samples=0 data.valid_share=0"
    settings += " clock.prior_warmup=4" * (variant != "autoregressive")
    flags = ["--stop-at", 5, "--out", tmp_path / "run", "--threads", 1]
    dlm("train", "clock-tiny", *pairs_in(pairs_file), *flags, *sets(settings))
    flags = ["--set", "train.batch=12", "--save", tmp_path / "trace", "--json", "--threads", 1]
    ops = objects_in(dlm("trace", tmp_path / "run", *flags).stdout)
    saved, run = load_file(tmp_path / "trace"), Run(tmp_path / "run")
    twin = run.twin()
    layers = keep_linear_layers(twin.network)
    sum(step_losses(run, twin, pairs, 5).values()).backward()

    def tensor(place, op, role, backward=False):
        found = (
            saved[operand["tensor"]]
            for line in ops
            if (line["place"], line["op"], "forward" in line) == (place, op, backward)
            and not line.get("paused")
            for operand in line["inputs"] + line["outputs"]
            if operand["role"] == role
        )
        return next(found)

    errors = {}
    for name, weight in twin.weights.items():
        assert saved[name].equal(weight)
        errors[name] = relative_error(saved[f"grad.{name}"], weight.grad)
    for name in (f"blocks.{block}.{part}" for block in (0, 1) for part in ("qkv", "out", "up", "down")):
        x, y = layers[name]
        errors[f"{name}'s input"] = relative_error(tensor(name, "matmul", "a"), x.detach())
        errors[f"{name}'s gradient"] = relative_error(tensor(name, "matmul", "aᵀ", backward=True), y.grad)
    errors["qkv"] = relative_error(tensor("blocks.1.qkv", "matmul", "y"), layers["blocks.1.qkv"][1].detach())
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}

    for operand in (operand for line in ops for operand in line["inputs"] + line["outputs"]):
        values = saved[operand["tensor"]].double()
        if operand["tensor"][0].isdigit():
            assert list(values.shape) == operand["shape"], json.dumps(operand)
            assert values.square().mean().sqrt().item() == pytest.approx(operand["rms"])
