"""The rows that need no peer: ops beside the memory's bandwidth, threads, and growth with size."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

from bench.harness import Line, Options, Profile, full_size, rounds, take_turns, tiny

# Operands of about 100 MB, which no cache holds. Of `gelu` only the backward epilogue counts.
MEMORY_BOUND = {
    "layer_norm": "rows=32768",
    "rms_norm": "rows=32768",
    "residual_norm": "rows=16384",
    "modulate": "rows=32768",
    "rope": "rows=32768",
    "swiglu": "rows=8192",
    "gelu": "rows=8192,in=8",
    "embedding": "rows=32768,vocabulary=50257",
    "copy": "rows=32768",
    "adamw": "count=16777216",
    "fixed_sum": "count=16777216",
}


def memory_bound_ops(options: Options) -> Iterator[Line]:
    def bandwidth(op: str) -> float:
        profile = Profile(options, op, "--shape", MEMORY_BOUND[op], "--repeats", 3, "--no-peaks")
        kernels = [line for line in profile.all("op") if line["op"] != "matmul"]
        return 1e-9 * sum(line["bytes"] for line in kernels) / sum(line["seconds"] for line in kernels)

    ops: dict[str, Callable[[], float]] = {op: partial(bandwidth, op) for op in MEMORY_BOUND}
    rates = take_turns(
        rounds(options, slow=True), {"peak": lambda: Profile(options, "--peaks")["memory_gbps"], **ops}
    )
    for op in MEMORY_BOUND:
        yield Line(op, "GB/s", rates[op], "a plain copy", rates["peak"], at_least=0.7)


def thread_scaling(options: Options) -> Iterator[Line]:
    wide = full_size("clock", options).changed(
        "model.layers=2", name="ClockDLM 2×768", target=511, vocabulary=8192
    )
    for workload, steps in [(tiny("clock"), 8), (tiny("smoothie"), 8), (wide, 1)]:
        profile = partial(workload.profile, options, "--repeats", steps, "--no-peaks")
        results = take_turns(rounds(options), {"all": profile, "one": partial(profile, threads=1)})
        many, one = ([result.tokens_per_second() for result in results[name]] for name in ("all", "one"))
        what = f"training step on {options.threads} threads, {workload.name}"
        yield Line(what, "tokens/s", many, "1 thread", one, at_least=0.925 * options.threads)


def busy_machine(options: Options) -> Iterator[Line]:
    """Beside as many endless loops as there are threads."""
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(options.threads)]
    try:
        for workload in (tiny("clock"), tiny("smoothie")):
            profile = partial(workload.profile, options, "--repeats", 12, "--no-peaks")
            results = take_turns(rounds(options), {"all": profile, "one": partial(profile, threads=1)})
            many, one = ([1e3 * result["seconds"] for result in results[name]] for name in ("all", "one"))
            what = f"training step on {options.threads} threads of a busy machine, {workload.name}"
            yield Line(what, "ms", many, "1 thread", one, at_most=1.2)
    finally:
        for loop in loops:
            loop.kill()


def growth(options: Options) -> Iterator[Line]:
    row = tiny("clock").changed("data.context=2560 train.batch=1", prompt=1, target=255)
    pairs = {"length, ClockDLM": (row, row.changed(target=2559))}
    for name, batch in {"ClockDLM": tiny("clock"), "Smoothie": tiny("smoothie")}.items():
        pairs[f"vocabulary, {name}"] = batch.changed(vocabulary=5000), batch.changed(vocabulary=50000)
    for name, (small, large) in pairs.items():
        sizes = {"small": (small, 4), "large": (large, 1)}
        results = take_turns(
            rounds(options, slow=True),
            {
                size: partial(w.profile, options, "--repeats", steps, "--no-peaks")
                for size, (w, steps) in sizes.items()
            },
        )
        turns = list(zip(results["large"], results["small"], strict=True))
        time, memory = ([a[key] / b[key] for a, b in turns] for key in ("seconds", "peak_bytes"))
        flops = [a.total("flops") / b.total("flops") for a, b in turns]
        yield Line(f"time at 10× the {name}", "×", time, "FLOPs", flops, at_most=1.1)
        yield Line(f"memory at 10× the {name}", "×", memory, "linear", [10] * len(turns), at_most=1)
