"""Everything that needs a GPU, from fragment layouts to benchmarks, in one report. It uses no network.

`make gpu-check` runs it. It needs only Python's standard library, and PyTorch for the last comparison.
Given the emulator's build it rehearses, with small models.
"""

import argparse
import importlib.util
import json
import math
import os
import random
import re
import shutil
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASS, FAIL, SKIPPED, OUT_OF_TIME = "pass", "FAIL", "skipped", "out of time"
SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
LINES_KEPT = 150
# NVIDIA's figures for dense bf16, by the name that the driver gives.
PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989}


def settings(text: str) -> list[str]:
    return [word for assignment in text.split() for word in ("--set", assignment)]


@dataclass
class Size:
    layers: int
    width: int
    vocabulary: int
    context: int

    def flags(self) -> list[str]:
        return settings(
            f"model.layers={self.layers} model.width={self.width} model.heads={self.width // 64}"
            f" data.vocabulary={self.vocabulary} data.context={self.context}"
        )

    def flops_per_token(self) -> int:
        """Forward and backward. A token is two rows, clean and noisy, each seeing half the context on
        average, and one row of logits. Self-conditioning's extra pass and recomputation are left out."""
        row = self.layers * (12 * self.width**2 + self.context * self.width)
        return 6 * (2 * row + self.width * self.vocabulary)


FULL, SMALL = Size(12, 768, 50257, 1024), Size(1, 64, 300, 128)
PAPER_MODEL = settings(
    "model.condition=128 model.dropout=0.1 model.tied=false clock.window=16 clock.level_features=256"
    " clock.joint_weight=0 data.pack=true data.valid_share=0"
    " clock.self_conditioning=0.25 train.schedule_learning_rate=0.01 clock.gamma0=-3 clock.gamma1=6"
)


class Unfinished(Exception):
    def __init__(self, status: str, text: str):
        self.status, self.text = status, text


def without_passes(output: str) -> str:
    return "".join(line for line in output.splitlines(keepends=True) if " pass " not in line)


def verdict(passes: bool, text: str) -> str:
    if not passes:
        raise Unfinished(FAIL, text)
    return text


def metrics(folder: Path) -> list[dict[str, float]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]


class Checks:
    """Each check returns its section's text, or raises Unfinished."""

    def __init__(self, options: argparse.Namespace, gpu: str, scratch: Path):
        self.dlm, self.tests = options.dlm.resolve(), options.tests.resolve()
        self.deadline = time.monotonic() + options.seconds
        self.gpu, self.scratch = gpu, scratch
        self.rehearsal = gpu.startswith("emulator")
        self.size = SMALL if self.rehearsal else FULL
        # Sequences of the full model. PyTorch's plain attention must fit beside ours.
        self.batch = max(2, min(8, int(re.findall(r"(\d+) MiB", gpu)[0]) // 10_000))
        # Time does not depend on the text, so made-up words fill the vocabulary.
        draw = random.Random(0)
        words = ["".join(draw.choices(string.ascii_lowercase, k=7)) for _ in range(self.size.vocabulary)]
        self.text = scratch / "words.txt"
        self.text.write_text("".join(" ".join(draw.choices(words, k=100)) + "\n" for _ in words[::10]))

    def run(self, *command: object, limit: float = 60) -> str:
        """The command's standard output, if it succeeds in time. For `dlm train`, its progress too."""
        words = [str(word) for word in command]
        seconds = max(0, min(limit, self.deadline - time.monotonic()))
        try:
            result = subprocess.run(words, capture_output=True, text=True, timeout=seconds, cwd=ROOT)
        except subprocess.TimeoutExpired as late:
            raise Unfinished(OUT_OF_TIME, (late.stdout or b"").decode(errors="replace")) from None
        failure = f"{without_passes(result.stdout)}{result.stderr}{' '.join(words)}: exit {result.returncode}"
        verdict(result.returncode == 0, failure)
        return result.stdout + (result.stderr if "train" in words else "")

    def train(self, name: str, device: str, steps: int, *flags: object) -> str:
        quiet = settings("train.valid_rows=0 train.samples=0")
        small = [*SMALL.flags(), *settings("train.batch=2 train.warmup=1")] if self.rehearsal else []
        place = ["--out", self.scratch / name, "--device", device, "--steps", steps]
        return self.run(self.dlm, "train", "clock-tiny", *place, *quiet, *small, *flags, limit=90)

    def full_model(self, batch: int) -> list[object]:
        return ["--data", self.text, *PAPER_MODEL, *self.size.flags(), *settings(f"train.batch={batch}")]

    def needs_a_gpu(self) -> None:
        if self.rehearsal:
            raise Unfinished(SKIPPED, "This needs a GPU.")

    def machine(self) -> str:
        return self.run(self.dlm, "info") + (self.run("nvidia-smi") if shutil.which("nvidia-smi") else "")

    def op_cases(self) -> str:
        return without_passes(self.run(self.dlm, "check", "--device", "cuda"))

    def sanitizer(self, tool: str) -> str:
        self.needs_a_gpu()
        program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        if program is None:
            raise Unfinished(SKIPPED, "compute-sanitizer was not found.")
        command = [program, "--tool", tool, "--error-exitcode", 1, self.dlm, "check", "--device", "cuda"]
        return without_passes(self.run(*command, limit=100))

    def determinism(self) -> str:
        for name in "ab":
            self.train(name, "cuda", 3, *self.full_model(2), *settings("train.micro_batch=1 train.warmup=1"))
        first, second = ((self.scratch / name / "model.safetensors").read_bytes() for name in "ab")
        return verdict(first == second, "The weights of two runs of the full model, compared bit for bit.")

    def two_gpus(self) -> str:
        if '"cuda:1"' not in self.run(self.dlm, "info", "--json"):
            raise Unfinished(SKIPPED, "This needs two GPUs.")
        if not self.rehearsal and "\nnccl " not in self.run(self.dlm, "info"):
            raise Unfinished(SKIPPED, "This build has no NCCL.")
        flags = [*self.full_model(4), *settings("train.micro_batch=1 train.warmup=1")]
        text = "".join(self.train(f"gpus-{gpus}", "cuda", 3, *flags, "--gpus", gpus) for gpus in (1, 2))
        one, two = ((self.scratch / f"gpus-{gpus}/model.safetensors").read_bytes() for gpus in (1, 2))
        return verdict(one == two, f"{text}The weights from one GPU and from two, compared bit for bit.")

    def agreement(self, precision: str, tolerance: float) -> str:
        """Two layers of the full model: shapes at which the op cases' reference would take too long."""
        flags = settings(f"model.layers=2 train.precision={precision} train.log_every=1 train.warmup=1")
        # Steps large enough to open the gates that start at zero, and an eps that rounding does not reach.
        rates = settings("train.learning_rate=1e-3 train.eps=1e-5")
        numbers = {}
        for device in ("cuda", "cpu"):
            name = f"{precision}-{device}"
            self.train(name, device, 4, *self.full_model(2), *flags, *rates)
            numbers[device] = [
                line[key] for line in metrics(self.scratch / name) for key in ("loss", "gradient_norm")
            ]
        close = all(map(partial(math.isclose, rel_tol=tolerance), numbers["cuda"], numbers["cpu"]))
        return verdict(
            close, f"loss and gradient norm of each step\ncuda {numbers['cuda']}\ncpu  {numbers['cpu']}"
        )

    def learning(self) -> str:
        steps, rows, most_perplexity = (12, 1, SMALL.vocabulary / 2) if self.rehearsal else (1000, 200, 30)
        self.train("tiny", "cuda", steps)
        scores = self.run(self.dlm, "eval", self.scratch / "tiny", "--device", "cuda", "-n", rows, "--json")
        return verdict(
            json.loads(scores)["perplexity"] < most_perplexity, f"clock-tiny after {steps} steps: {scores}"
        )

    def op_times(self) -> str:
        self.needs_a_gpu()
        return self.run(self.dlm, "check", "--time", "--device", "cuda")

    def step_time(self) -> str:
        steps, model = 2 if self.rehearsal else 20, self.full_model(2 * self.batch)
        self.train(
            "timed", "cuda", 2 * steps, *model, *settings(f"train.log_every={steps} train.valid_every=99")
        )
        speed = metrics(self.scratch / "timed")[-1]["tokens_per_second"]
        tflops = speed * self.size.flops_per_token() / 1e12
        text = f"{self.size}, batch {2 * self.batch}: {speed:.0f} tokens/s, {tflops:.1f} TFLOP/s"
        if peak := PEAK_TFLOPS.get(self.gpu.split(" (")[0]):
            text += f", {tflops / peak:.1%} MFU"
        return f"{text}\n{self.train('profiled', 'cuda', steps, *model, '--profile')}"

    def beside_pytorch(self) -> str:
        if importlib.util.find_spec("torch") is None:
            raise Unfinished(SKIPPED, "PyTorch was not found.")
        flags = "--device cuda --size full --steps 10 --rounds 3"
        if self.rehearsal:  # PyTorch has no emulator
            flags = "--device cpu --steps 2 --rounds 1 --threads 1 --eager"
        command = [sys.executable, "-m", "bench.train_step", "--dlm", self.dlm, "--batch", self.batch]
        return self.run(*command, *flags.split(), limit=400)

    def stages(self) -> list[dict[str, Callable[[], str]]]:
        """The most basic first, since it explains every later failure. A stage's checks run side by side."""
        tests = partial(self.run, self.tests)
        return [
            {"machine": self.machine},
            {"fragment layouts": partial(tests, "[fragments]")},
            {"device": partial(tests, "~[fragments]"), "op cases": self.op_cases},
            {f"compute-sanitizer {tool}": partial(self.sanitizer, tool) for tool in SANITIZER_TOOLS},
            {"determinism": self.determinism, "fp32 beside the CPU": partial(self.agreement, "fp32", 1e-3)},
            {"training": self.learning, "bf16 beside the CPU": partial(self.agreement, "bf16", 5e-2)},
            {"two GPUs": self.two_gpus},
            {"step time": self.step_time},
            {"op times": self.op_times},
            {"step time beside PyTorch": self.beside_pytorch},
        ]


@dataclass
class Section:
    title: str
    status: str
    text: str
    seconds: float


def attempt(title: str, check: Callable[[], str]) -> Section:
    start = time.monotonic()
    try:
        status, text = PASS, check()
    except Unfinished as unfinished:
        status, text = unfinished.status, unfinished.text
    print(f"{status:12}{title}\n", end="", flush=True)  # in one piece, among other threads
    return Section(title, status, text, time.monotonic() - start)


def report(heading: str, sections: list[Section]) -> str:
    lines = [f"# {heading}", "", "| check | result | seconds |", "|---|---|---|"]
    lines += [f"| {section.title} | {section.status} | {section.seconds:.0f} |" for section in sections]
    for section in sections:
        lines += ["", f"## {section.title}", "", "```", *section.text.splitlines()[-LINES_KEPT:], "```"]
    return "\n".join(lines) + "\n"


def find_a_bundles_libraries() -> None:
    """Its own are in lib/. cuBLAS may be in a Toolkit, or among PyTorch's wheels."""
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), str(ROOT / "lib"), "/usr/local/cuda/lib64"]
    folders += [
        str(lib.parent) for root in sys.path for lib in Path(root).glob("nvidia/*/lib/libcublas.so.*")
    ]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dlm", type=Path, default=ROOT / "dlm")
    parser.add_argument("--tests", type=Path, default=ROOT / "cuda_tests")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=560, help="stop whatever still runs after this long")
    options = parser.parse_args()
    if (ROOT / "lib").is_dir():
        find_a_bundles_libraries()

    info = subprocess.run([options.dlm.resolve(), "info", "--json"], capture_output=True, text=True)
    devices = {line["device"]: line["description"] for line in map(json.loads, info.stdout.splitlines())}
    if "cuda:0" not in devices:
        print(f"There is no GPU to check: {devices.get('cuda', info.stderr)}", file=sys.stderr)
        return 2

    sections: list[Section] = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(SANITIZER_TOOLS)) as pool:
        checks = Checks(options, devices["cuda:0"], Path(scratch))
        heading = "Rehearsal on the emulator: no GPU ran this" if checks.rehearsal else checks.gpu
        for stage in checks.stages():
            sections += pool.map(attempt, stage.keys(), stage.values())
            options.out.write_text(report(heading, sections))  # a run that is cut off still leaves one
    print(f"The report is in {options.out}")
    return int(any(section.status in (FAIL, OUT_OF_TIME) for section in sections))


if __name__ == "__main__":
    sys.exit(main())
