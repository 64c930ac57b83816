"""Some steps of dlm and of a twin, from one checkpoint."""

from collections.abc import Callable

import torch
from safetensors.torch import load_file
from torch import Tensor

from tests.twin.methods import Twin
from tests.twin.optimizer import Optimizer
from tests.twin.run import Run
from tests.twin.smoothie import SmoothieTwin


def relative_error(got: Tensor, expected: Tensor) -> float:
    return float((got - expected).norm() / expected.norm().clamp(min=1e-30))


def check_updates(
    dlm: Callable[..., object],
    run: Run,
    twin: Twin | SmoothieTwin,
    loss_of_step: Callable[[int], Tensor],
    steps: range,
) -> None:
    """The run and its twin stand before the first of the steps."""
    before = {name: x.clone() for name, x in load_file(run.folder / "checkpoint.safetensors").items()}
    names, optimizer = {w: name for name, w in twin.weights.items()}, Optimizer(twin.weights, run.recipe)
    optimizer.average = [before[f"ema.{name}"].clone() for name in twin.weights]
    for weight, name in names.items():
        moments = {"exp_avg": before[f"adam.first.{name}"], "exp_avg_sq": before[f"adam.second.{name}"]}
        optimizer.rules[0].state[weight] = {"step": torch.tensor(float(steps[0])), **moments}
    for group in (group for muon in optimizer.rules[1:] for group in muon.param_groups):
        group["first"] = torch.stack([before[f"adam.first.{names[weight]}"] for weight in group["params"]])
    for step in steps:
        loss_of_step(step).backward()
        optimizer.step(step)

    dlm("train", "--resume", run.folder, "--stop-at", steps.stop)
    raw, averaged = (load_file(run.folder / f"{name}.safetensors") for name in ("checkpoint", "model"))
    for (name, weight), average in zip(twin.weights.items(), optimizer.average, strict=True):
        assert relative_error(raw[name] - before[name], weight.detach() - before[name]) < 2e-3, name
        assert relative_error(averaged[name] - before[name], average - before[name]) < 2e-3, name
