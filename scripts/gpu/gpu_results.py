"""Is the GPU's work right? Each check returns its section's text, or raises Unfinished.

Those that compare with the CPU have a partner, which computes its side before the GPU is needed.
"""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Any

from scripts.gpu.gpu_report import SKIPPED, Unfinished, verdict
from scripts.gpu.gpu_runner import Runner, objects_in, without_passes
from scripts.gpu.gpu_workloads import COMPARED, settings

VARIANTS = 4  # that a kernel of ours may have
OPS_WITH_VARIANTS = ("attention", "head", "residual_norm")
TOLERANCES = {"fp32": 2e-3, "bf16": 5e-2}
QUESTION = "Ann has 3 pens and buys 4 more. How many pens does she have?"


def machine(runner: Runner) -> str:
    return runner.ours("info") + (runner.run("nvidia-smi") if shutil.which("nvidia-smi") else "")


def unit_tests(which: str, runner: Runner) -> str:
    return runner.ours(which, program=runner.tests)


def device_tests(runner: Runner) -> str:
    if runner.rehearsal:
        raise Unfinished(SKIPPED, "The emulator's own tests run these.")
    return unit_tests("~[fragments]~[nccl]", runner)


def op_cases(variant: int, runner: Runner) -> str:
    """The emulator's own tests run them all, so a rehearsal takes one op."""
    op = ["loss"] * runner.rehearsal
    return without_passes(runner.ours("check", *op, "--device", "cuda", "--variant", variant))


def one_step(runner: Runner, model: str, device: str, precision: str, variant: int = 0) -> dict[str, Any]:
    workload = runner.sized(COMPARED[model]).changed(f"train.precision={precision}")
    words = [device, variant, workload.recipe, workload.shape, *workload.keys.split()]
    return objects_in(runner.ours(*words, program=runner.one_step))[0]


def step_on_the_cpu(model: str, runner: Runner) -> dict[str, Any]:
    path = runner.expected / f"{model.replace(' ', '-')}.json"
    if not path.exists():
        path.write_text(json.dumps(one_step(runner, model, "cpu", "fp32")))
    return objects_in(path.read_text())[0]


def largest_error(got: dict[str, Any], expected: dict[str, Any]) -> tuple[float, str]:
    """Of the losses, or of one parameter's gradient, as a share of its length. A gradient far shorter than
    the median is what cancelled, and is held to the error of a longer one."""
    lengths = {name: math.hypot(*sketch) for name, sketch in expected["gradients"].items()}
    least = sorted(lengths.values())[len(lengths) // 2] / 10
    errors = {
        name: math.dist(got["gradients"][name], sketch) / max(lengths[name], least)
        for name, sketch in expected["gradients"].items()
    }
    errors["the losses"] = math.dist(got["losses"], expected["losses"]) / math.hypot(*expected["losses"])
    return max((error, name) for name, error in errors.items())


def compared(pairs: dict[str, tuple[dict[str, Any], dict[str, Any], str]]) -> str:
    errors = {
        title: (*largest_error(got, expected), TOLERANCES[kind])
        for title, (got, expected, kind) in pairs.items()
    }
    lines = (
        f"{title}: {error:.1e} in {name}, of {most:.0e} allowed"
        for title, (error, name, most) in errors.items()
    )
    return verdict(all(error <= most for error, _, most in errors.values()), "\n".join(lines))


def agreement(model: str, runner: Runner) -> str:
    """At shapes for which the op cases' reference would take too long."""
    cpu = step_on_the_cpu(model, runner)
    bf16 = runner.known["bf16", model] = one_step(runner, model, "cuda", "bf16")
    fp32 = one_step(runner, model, "cuda", "fp32")
    return compared(
        {
            "bf16 beside the CPU": (bf16, cpu, "bf16"),
            "bf16 beside fp32": (bf16, fp32, "bf16"),
            "fp32 beside the CPU": (fp32, cpu, "fp32"),
        }
    )


def agreement_of_variants(runner: Runner) -> str:
    return compared(
        {
            f"{model}, variant {variant}": (
                one_step(runner, model, "cuda", "bf16", variant),
                step_on_the_cpu(model, runner),
                "bf16",
            )
            for model in COMPARED
            for variant in range(1, 2 if runner.rehearsal else VARIANTS)
        }
    )


def determinism(runner: Runner) -> str:
    hashes = {}
    for model in COMPARED:
        first = runner.known.get(("bf16", model)) or one_step(runner, model, "cuda", "bf16")
        hashes[model] = {first["hash"], one_step(runner, model, "cuda", "bf16")["hash"]}
    return verdict(
        all(len(both) == 1 for both in hashes.values()), f"The hashes of two steps in bf16: {hashes}"
    )


def train_tiny(runner: Runner, recipe: str, folder: Path, *flags: object, steps: int = 600) -> None:
    keys = "train.valid_rows=0 train.samples=0"
    if runner.rehearsal:
        keys += " model.layers=1 model.width=32 model.heads=1 train.batch=2 train.warmup=1"
        keys += " train.log_every=1 sample.max_tokens=2"
        steps = 4
    runner.ours("train", recipe, "--steps", steps, "--out", folder, *settings(keys), *flags)


def losses_of(folder: Path) -> list[float]:
    return [line["loss"] for line in objects_in((folder / "metrics.jsonl").read_text()) if "loss" in line]


def texts_of(runner: Runner, folder: Path, device: str) -> list[str]:
    flags: list[object] = ["-n", 1 if runner.rehearsal else 20, *settings("train.precision=fp32")]
    flags += ["--steps", 2] * (runner.rehearsal and (folder / "embeddings.safetensors").exists())
    output = runner.ours("sample", folder, "--prompt", QUESTION, "--device", device, "--json", *flags)
    return [line["text"] for line in objects_in(output)]


def run_on_the_cpu(recipe: str, runner: Runner) -> tuple[Path, list[str]]:
    """A run with only the weights that sampling reads, and what it writes."""
    folder, texts = runner.expected / recipe, runner.expected / f"{recipe}.json"
    if not texts.exists():
        shutil.rmtree(folder, ignore_errors=True)
        train_tiny(
            runner, recipe, folder, "--device", "cpu", *settings("data.vocabulary=300" * runner.rehearsal)
        )
        (folder / "checkpoint.safetensors").unlink()
        texts.write_text(json.dumps(texts_of(runner, folder, "cpu")))
    return folder, json.loads(texts.read_text())


def learning(recipe: str, runner: Runner) -> str:
    """The loss must fall, and with the CPU's weights the GPU must write its texts. Rounding may tip a few."""
    (stored, cpu), folder = run_on_the_cpu(recipe, runner), runner.scratch / recipe
    tokens = "embeddings.table" if (stored / "embeddings.safetensors").exists() else "data.tokenizer"
    train_tiny(runner, recipe, folder, "--device", "cuda", "--threads", 1, "--set", f"{tokens}={stored}")
    losses, gpu = losses_of(folder), texts_of(runner, stored, "cuda")
    last = losses_of(stored)[-1]
    same = sum(ours == theirs for ours, theirs in zip(gpu, cpu, strict=True))
    return verdict(
        losses[-1] < (1.1 * last if runner.rehearsal else losses[0] / 2) and same >= 0.8 * len(cpu),
        f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}, and on the CPU to {last:.3f}.\n"
        f"{same} of {len(cpu)} texts are the CPU's. The first:\ncuda {gpu[0]!r}\ncpu  {cpu[0]!r}",
    )


def sanitizer(tool: str, runner: Runner, *which: object) -> str:
    options, cases = ["--tool", tool, "--error-exitcode", 1], ["loss"] if runner.rehearsal else which
    output = runner.under(
        "compute-sanitizer",
        options,
        "check",
        *cases,
        "--device",
        "cuda",
        environment="DLM_SEPARATE_TENSORS=1",
    )
    if runner.rehearsal:
        raise Unfinished(SKIPPED, "This needs a GPU.")
    return without_passes(output)


def races_in_variants(runner: Runner) -> str:
    return "".join(
        sanitizer("racecheck", runner, op, "--variant", variant)
        for op in OPS_WITH_VARIANTS
        for variant in range(1, VARIANTS)
    )


def nccl_version(runner: Runner) -> str:
    found = re.search(r"(?m)^nccl +([\d.]+)$", runner.ours("info"))
    if found is None:
        raise Unfinished(SKIPPED, "This build has no NCCL, or this machine has no libnccl.so.2.")
    return f"NCCL {found[1]}\n"


def one_rank(runner: Runner) -> str:
    return nccl_version(runner) + unit_tests("[nccl]", runner)


def two_gpus(runner: Runner) -> str:
    devices = objects_in(runner.ours("info", "--json"))
    if sum(device["usable"] and device["device"].startswith("cuda:") for device in devices) < 2:
        raise Unfinished(SKIPPED, "This needs two GPUs.")
    version, weights = nccl_version(runner), set()
    for gpus in (1, 2):
        folder = runner.scratch / f"on-{gpus}"
        flags = ["--device", "cuda", "--gpus", gpus, *settings("train.micro_batch=1")]
        train_tiny(runner, "clock-tiny", folder, *flags, steps=20)
        weights.add((folder / "model.safetensors").read_bytes())
    return verdict(
        len(weights) == 1, f"{version}The weights from one GPU and from two, compared bit for bit."
    )
