"""What the rows of `python -m bench` share: options, `dlm profile`, taking turns, and the table."""

import argparse
import contextlib
import ctypes
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")
Options = argparse.Namespace


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="few rounds, and no torch.compile")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--dlm", default="build/dlm")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, help="turns that each contestant takes")
    parser.add_argument("--steps", type=int, help="training steps in a turn")
    parser.add_argument("--batch", type=int, help="rows in a training step")
    parser.add_argument("--layers", type=int, default=12, help="of the full-size models")
    return parser


def rounds(options: Options, slow: bool = False) -> int:
    return options.rounds or ((1 if slow else 3) if options.quick else (3 if slow else 7))


def keep_freed_memory() -> None:
    """Stops glibc from returning each large tensor to the system, to fault it in again a moment later."""
    trim_threshold, mmap_max = -1, -4
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def output_of(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    return result.stdout


class Profile:
    """One run of `dlm profile`. Its figures are for one step."""

    def __init__(self, options: Options, *arguments: object, threads: int | None = None) -> None:
        device = ["--device", options.device, "--threads", threads or options.threads]
        output = output_of(options.dlm, "profile", *arguments, *device, "--json")
        self.lines = [json.loads(line) for line in output.splitlines()]

    def all(self, kind: str) -> list[dict[str, Any]]:
        return [line for line in self.lines if line["kind"] == kind]

    def __getitem__(self, key: str) -> Any:
        """A field of the summary or of the peaks."""
        return {k: v for line in self.all("summary") + self.all("peaks") for k, v in line.items()}[key]

    def total(self, field: str, op: str | None = None) -> float:
        return sum(line[field] for line in self.all("op") if op in (None, line["op"]))

    def tokens_per_second(self) -> float:
        return self["tokens"] / self["seconds"]


@dataclass(frozen=True)
class Workload:
    """A recipe with some keys set, on rows of random tokens that all have one shape."""

    name: str
    recipe: str
    prompt: int
    target: int
    vocabulary: int
    settings: str = ""

    @property
    def is_smoothie(self) -> bool:
        return "smoothie" in self.name.lower()

    def changed(self, settings: str = "", **fields: Any) -> "Workload":
        return replace(self, settings=f"{self.settings} {settings}", **fields)

    def set_flags(self) -> list[str]:
        return [word for setting in self.settings.split() for word in ("--set", setting)]

    def profile(self, options: Options, *flags: object, threads: int | None = None) -> Profile:
        shape = f"prompt={self.prompt},target={self.target},vocabulary={self.vocabulary}"
        return Profile(options, self.recipe, "--shape", shape, *self.set_flags(), *flags, threads=threads)


def tiny(method: str) -> Workload:
    """The recipe as it ships, on rows as long as ParaDetox's.

    Smoothie's canvas is then 20 tokens, and is never tried again longer.
    """
    settings = "data.target_length=19" * (method == "smoothie")
    return Workload(f"{method}-tiny", f"{method}-tiny", 18, 13, 2048, settings)


def full_size(method: str, options: Options) -> Workload:
    """The papers' sizes: one row of 1,024 GPT-2 tokens, or for Smoothie 32 rows of 80 of BERT's."""
    name = f"{options.layers}×768"
    settings = f"model.method={method} model.layers={options.layers} data.tokenizer= train.micro_batch=0"
    if method == "smoothie":
        settings += " train.batch=32 data.pack=false data.context=81"
        return Workload(f"Smoothie {name}", "clock-openwebtext", 1, 80, 28996, settings)
    settings += " train.batch=1"
    title = "ClockDLM" if method == "clock" else "AR"
    return Workload(f"{title} {name}", "clock-openwebtext", 1, 1023, 50257, settings)


def take_turns(count: int, contestants: dict[str, Callable[[], T]]) -> dict[str, list[T]]:
    """In turns, so that a change in the machine's load falls on everyone."""
    results: dict[str, list[T]] = {name: [] for name in contestants}
    for _ in range(count):
        for name, contestant in contestants.items():
            time.sleep(0.2)  # for the last one's threads to stop spinning
            results[name].append(contestant())
    return results


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fastest(rates: dict[str, list[float]]) -> tuple[str, list[float]]:
    return max(rates.items(), key=lambda item: median(item[1]))


@dataclass
class Line:
    """Our figure and the one it is held against, for each round."""

    what: str
    unit: str
    ours: list[float]
    against: str
    theirs: list[float]
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        ratios = [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        ratio, target = median(ratios), ""
        if self.at_least:
            target = f"≥ {self.at_least:g}, {'met' if ratio >= self.at_least else 'missed'}"
        if self.at_most:
            target = f"≤ {self.at_most:g}, {'met' if ratio <= self.at_most else 'missed'}"
        spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)}" if len(ratios) > 1 else "1 round"
        ours, theirs = (
            f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in map(median, (self.ours, self.theirs))
        )
        cells = self.what, self.unit, ours, self.against, theirs, f"{ratio:.2f} ({spread})", target
        return f"| {' | '.join(cells)} |"


def timed_race(
    options: Options, what: str, ours: Callable[[], object], theirs: Callable[[], object], peer: str
) -> Line:
    turns = {"ours": partial(seconds_of, ours), "theirs": partial(seconds_of, theirs)}
    results = take_turns(rounds(options, slow=True), dict(turns))
    return Line(what, "seconds", results["ours"], peer, results["theirs"])


def skipped(what: str, missing: str) -> str:
    return f"| {what} | | | skipped: {missing} is not installed | | | |"


def print_table(lines: Iterable[Line | str]) -> None:
    print(
        "| measurement | unit | dlm | against | its figure | ratio | target |\n|---|---|--:|---|--:|--:|---|"
    )
    for line in lines:
        print(line, flush=True)
