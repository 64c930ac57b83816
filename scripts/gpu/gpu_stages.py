"""What `make gpu-check` checks and times. Given the emulator's build it rehearses, with small models."""

import hashlib
import importlib.util
import json
import math
import random
import re
import shlex
import shutil
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from scripts.gpu.gpu_report import OUT_OF_TIME, SKIPPED, Unfinished, verdict

ROOT = Path(__file__).resolve().parents[2]
SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
TWIN_PACKAGES = ("torch", "numpy", "safetensors")
# NVIDIA's figures for dense bf16, by the name that the driver gives.
PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989}
RECIPE = "clock-openwebtext"


def settings(text: str) -> list[str]:
    return [word for assignment in text.split() for word in ("--set", assignment)]


@dataclass
class Size:
    vocabulary: int
    context: int
    model: str  # what is set over the recipe's

    @property
    def shape(self) -> str:
        return f"prompt=1,target={self.context - 1},vocabulary={self.vocabulary}"


FULL = Size(50257, 1024, "")
SMALL = Size(300, 32, "model.layers=1 model.width=64 model.heads=1 data.context=32 clock.window=4")
QUIET = "train.valid_rows=0 train.samples=0"


def two_layers(size: Size) -> list[str]:
    """Every shape of the recipe's model, in runs that are short and small. The steps are large enough to open
    the gates that start at zero, and rounding does not reach the eps."""
    return settings(
        f"model.layers=2 {size.model} data.tokenizer= data.vocabulary={size.vocabulary} data.valid_share=0"
        f" train.batch=2 train.micro_batch=1 train.warmup=1 train.learning_rate=1e-3 train.eps=1e-5 {QUIET}"
        " train.log_every=1"
    )


def made_up_text(size: Size, folder: Path) -> Path:
    """Enough words to fill the vocabulary."""
    draw, path = random.Random(0), folder / "words.txt"
    words = ["".join(draw.choices(string.ascii_lowercase, k=7)) for _ in range(size.vocabulary)]
    path.write_text("".join(" ".join(draw.choices(words, k=100)) + "\n" for _ in words[::10]))
    return path


def without_passes(output: str) -> str:
    return "".join(line for line in output.splitlines(keepends=True) if " pass " not in line)


def objects_in(lines: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines.split("\n") if line]


def missing_packages() -> list[str]:
    return [name for name in TWIN_PACKAGES if importlib.util.find_spec(name) is None]


@dataclass
class Outcome:
    numbers: list[float]  # the loss and gradient norm of each step
    weights: str  # their hash


class Checks:
    """Each check returns its section's text, or raises Unfinished."""

    def __init__(self, dlm: Path, tests: Path, libraries: list[str], gpu: str, scratch: Path):
        """`libraries` goes before each of our own programs, and before no other."""
        self.dlm, self.tests, self.libraries = dlm, tests, libraries
        self.gpu, self.scratch = gpu, scratch
        self.rehearsal = gpu.startswith("emulator")
        self.size = SMALL if self.rehearsal else FULL
        self.deadline = math.inf
        self.most_bytes = 0  # on the disk at once
        self.outcomes: dict[tuple[object, ...], Outcome] = {}

    def run(self, *command: object) -> str:
        """The command's standard output, if it succeeds in time."""
        words, seconds = [str(word) for word in command], self.deadline - time.monotonic()
        if seconds <= 0:
            raise Unfinished(OUT_OF_TIME, "No time was left to start it.")
        # Into files, since a pipe would stay open as long as a killed command's children live.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            try:
                status = subprocess.run(words, stdout=out, stderr=err, timeout=seconds, cwd=ROOT).returncode
            except subprocess.TimeoutExpired:
                status = None
            out.seek(0)
            err.seek(0)
            output, errors = (file.read().decode(errors="replace") for file in (out, err))
        failure = f"{without_passes(output)}{errors}{shlex.join(words)}"
        if status is None:
            raise Unfinished(OUT_OF_TIME, failure)
        verdict(status == 0, f"{failure}: exit {status}")
        return output

    def ours(self, *arguments: object, program: Path | None = None) -> str:
        return self.run(*self.libraries, program or self.dlm, *arguments)

    def train(self, *arguments: object) -> Path:
        """The run's folder, which replaces the last one's."""
        folder = self.scratch / "run"
        shutil.rmtree(folder, ignore_errors=True)
        self.ours("train", *arguments, "--out", folder)
        self.most_bytes = max(self.most_bytes, sum(path.stat().st_size for path in self.scratch.rglob("*")))
        return folder

    def outcome(self, device: str, precision: str, *flags: object, again: bool = False) -> Outcome:
        key = device, precision, *flags
        if again or key not in self.outcomes:
            model = [RECIPE, "--data", made_up_text(self.size, self.scratch), *two_layers(self.size)]
            model += settings(f"train.precision={precision}")
            folder = self.train(*model, "--steps", 5, "--stop-at", 4, "--device", device, *flags)
            steps = [line for line in objects_in((folder / "metrics.jsonl").read_text()) if "loss" in line]
            self.outcomes[key] = Outcome(
                [line[name] for line in steps for name in ("loss", "gradient_norm")],
                hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest(),
            )
        return self.outcomes[key]

    def needs_a_gpu(self) -> None:
        if self.rehearsal:
            raise Unfinished(SKIPPED, "This needs a GPU.")

    def machine(self) -> str:
        return self.ours("info") + (self.run("nvidia-smi") if shutil.which("nvidia-smi") else "")

    def unit_tests(self, which: str) -> str:
        return self.ours(which, program=self.tests)

    def op_cases(self) -> str:
        return without_passes(self.ours("check", "--device", "cuda"))

    def agreement(self, precision: str, tolerance: float) -> str:
        """At shapes for which the op cases' reference would take too long."""
        gpu, cpu = (self.outcome(device, precision).numbers for device in ("cuda", "cpu"))
        close = len(gpu) == len(cpu) > 0 and all(map(partial(math.isclose, rel_tol=tolerance), gpu, cpu))
        return verdict(close, f"loss and gradient norm of each step\ncuda {gpu}\ncpu  {cpu}")

    def determinism(self) -> str:
        same = self.outcome("cuda", "bf16") == self.outcome("cuda", "bf16", again=True)
        return verdict(same, "The weights of two runs, compared bit for bit.")

    def two_gpus(self) -> str:
        devices = objects_in(self.ours("info", "--json"))
        if sum(device["usable"] and device["device"].startswith("cuda:") for device in devices) < 2:
            raise Unfinished(SKIPPED, "This needs two GPUs.")
        if "\nnccl " not in self.ours("info"):
            raise Unfinished(SKIPPED, "This build has no NCCL.")
        same = self.outcome("cuda", "bf16") == self.outcome("cuda", "bf16", "--gpus", 2)
        return verdict(same, "The weights from one GPU and from two, compared bit for bit.")

    def learning(self, recipe: str) -> str:
        """The loss must fall, and the GPU must then write what the CPU does. Rounding may tip a few texts."""
        steps, texts = (6, 2) if self.rehearsal else (600, 20)
        small = "model.layers=1 model.width=32 model.heads=1 data.vocabulary=300 train.batch=2 train.warmup=1"
        small += " train.log_every=1 sample.max_tokens=4"
        flags = settings(f"{QUIET} {small * self.rehearsal}")
        folder = self.train(recipe, "--device", "cuda", "--steps", steps, *flags)
        losses = [
            line["loss"] for line in objects_in((folder / "metrics.jsonl").read_text()) if "loss" in line
        ]
        question = "Ann has 3 pens and buys 4 more. How many pens does she have?"
        sample = ["sample", folder, "--prompt", question, "-n", texts, *settings("train.precision=fp32")]
        sample += ["--json", *["--steps", 2] * (self.rehearsal and "smoothie" in recipe)]
        gpu, cpu = (
            [line["text"] for line in objects_in(self.ours(*sample, "--device", device))]
            for device in ("cuda", "cpu")
        )
        same = sum(ours == theirs for ours, theirs in zip(gpu, cpu, strict=True))
        return verdict(
            losses[-1] < losses[0] * (1 if self.rehearsal else 0.5) and same >= 0.8 * texts,
            f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {steps} steps.\n"
            f"{same} of {texts} texts are the CPU's. The first:\ncuda {gpu[0]!r}\ncpu  {cpu[0]!r}",
        )

    def sanitizer(self, tool: str) -> str:
        self.needs_a_gpu()
        program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        if program is None:
            raise Unfinished(SKIPPED, "compute-sanitizer was not found.")
        watch = ["env", "DLM_SEPARATE_TENSORS=1", program, "--tool", tool, "--error-exitcode", 1]
        return without_passes(self.run(*self.libraries, *watch, self.dlm, "check", "--device", "cuda"))

    def profile(self, *flags: object) -> list[dict[str, Any]]:
        model = [RECIPE, "--shape", self.size.shape, *settings(self.size.model), "--device", "cuda"]
        return objects_in(self.ours("profile", *model, *flags, "--json"))

    @cached_property
    def step_settings(self) -> str:
        """The recipe's own step, unless this GPU has room only for smaller micro-batches."""
        if self.rehearsal:
            return "train.batch=4 train.micro_batch=2"
        room = 0.9 * 2**20 * int(re.findall(r"(\d+) MiB", self.gpu)[-1])
        for change in (
            "",
            *(f"train.micro_batch={rows} train.batch={16 * rows}" for rows in (16, 8, 4, 2, 1)),
        ):
            if self.profile("--dry-run", *settings(change))[-1]["peak_bytes"] < room:
                break
        return change

    def beside_estimate(self, flags: list[str], counts_calls: bool = False) -> str:
        *predicted, estimate = self.profile("--dry-run", *flags)
        summary, *lines = self.profile("--repeats", 1 if self.rehearsal else 2, "--no-peaks", *flags)
        ops = [line for line in lines if line["kind"] == "op"]
        calls = sum(op["calls"] for op in ops if op["op"] == "head") if counts_calls else 1
        seconds = summary["seconds"] / calls
        measured = f"{1e3 * seconds:.3f} ms, {summary['tokens'] / summary['seconds']:.0f} tokens/s"
        if peak := PEAK_TFLOPS.get(self.gpu.split(" (")[0]):
            measured += f", {estimate['model_flops'] / seconds / peak / 1e12:.1%} MFU"
        text = [
            estimate["workload"],
            f"measured   {measured}" + f"; the mean of {calls:.0f} calls" * counts_calls,
            f"estimated  {1e3 * estimate['estimated_seconds']:.3f} ms, {estimate['estimated_mfu']:.1%} MFU, "
            f"for {estimate['assumed_device']}; {estimate['launches']} launches",
            f"\n{'op':32} {'measured ms':>12} {'estimated ms':>13}",
        ]
        for op in ops:
            expected = sum(row["estimated_seconds"] for row in predicted if row["op"] == op["op"])
            text.append(f"{op['op']:32} {1e3 * op['seconds'] / calls:12.3f} {1e3 * expected:13.3f}")
        return "\n".join(text)

    def step_time(self) -> str:
        return self.beside_estimate(settings(self.step_settings))

    def decoding_time(self) -> str:
        tokens = 4 if self.rehearsal else 512
        return self.beside_estimate(["--sample", *settings(f"sample.max_tokens={tokens}")], counts_calls=True)

    def op_times(self) -> str:
        self.needs_a_gpu()
        return self.ours("check", "--time", "--device", "cuda")

    def beside_pytorch(self) -> str:
        if missing := missing_packages():
            raise Unfinished(SKIPPED, f"This Python lacks {', '.join(missing)}.")
        dlm = self.scratch / "dlm"
        dlm.write_text(f'#!/bin/sh\nexec {shlex.join([*self.libraries, str(self.dlm)])} "$@"\n')
        dlm.chmod(0o755)
        # PyTorch has no emulator, and takes minutes to compile for a CPU.
        device = "--device cpu --threads 1 --eager" if self.rehearsal else "--device cuda"
        workload = ["--vocabulary", self.size.vocabulary, "--context", self.size.context]
        workload += settings(f"{self.size.model} {self.step_settings}")
        return self.run(sys.executable, "-m", "bench.recipe_step", "--dlm", dlm, *device.split(), *workload)


@dataclass
class Stage:
    seconds: int  # the most that it may take, out of 560
    checks: dict[str, Callable[[Checks], str]]
    side_by_side: bool = False


# The most basic first, since it explains every later failure. Those up to "pytorch" are sure of their time,
# and the others get what is left.
STAGES = {
    "machine": Stage(10, {"machine": Checks.machine}),
    "fragments": Stage(10, {"fragment layouts": partial(Checks.unit_tests, which="[fragments]")}),
    "ops": Stage(
        60, {"device": partial(Checks.unit_tests, which="~[fragments]"), "op cases": Checks.op_cases}, True
    ),
    "agreement": Stage(
        110,
        {
            "fp32 beside the CPU": partial(Checks.agreement, precision="fp32", tolerance=1e-3),
            "bf16 beside the CPU": partial(Checks.agreement, precision="bf16", tolerance=5e-2),
            "determinism": Checks.determinism,
        },
    ),
    "learning": Stage(
        50, {recipe: partial(Checks.learning, recipe=recipe) for recipe in ("clock-tiny", "smoothie-tiny")}
    ),
    "step": Stage(40, {"a training step": Checks.step_time}),
    "decoding": Stage(20, {"a decoding call": Checks.decoding_time}),
    "pytorch": Stage(260, {"the step beside PyTorch": Checks.beside_pytorch}),
    "sanitizer": Stage(
        100,
        {f"compute-sanitizer {tool}": partial(Checks.sanitizer, tool=tool) for tool in SANITIZER_TOOLS},
        True,
    ),
    "ranks": Stage(40, {"two GPUs": Checks.two_gpus}),
    "op-times": Stage(60, {"op times": Checks.op_times}),
}
