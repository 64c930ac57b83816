"""How fast is the GPU's work? Each check returns its section's text, or raises Unfinished."""

import importlib.util
import json
import re
import shlex
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from scripts.gpu.gpu_report import SKIPPED, Unfinished
from scripts.gpu.gpu_runner import Runner, objects_in
from scripts.gpu.gpu_workloads import CLOCK, Workload, settings

TWIN_PACKAGES = ("torch", "numpy", "safetensors", "tomllib")
# NVIDIA's figures for dense bf16, by the name that the driver gives.
PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989}
COUNTED_OPS = (
    "attention",
    "rotary_attention_backward",
    "head",
    "head_backward",
    "residual_norm",
    "residual_norm_backward",
)
COUNTERS = (
    "SpeedOfLight",
    "ComputeWorkloadAnalysis",
    "MemoryWorkloadAnalysis",
    "WarpStateStats",
    "Occupancy",
)


def missing_packages() -> list[str]:
    return [name for name in TWIN_PACKAGES if importlib.util.find_spec(name) is None]


def tuned(runner: Runner) -> list[object]:
    table = runner.files / "tuning.json"
    return ["--device", "cuda", *["--tuning", table] * table.exists()]


def dry_run(runner: Runner, workload: Workload, *flags: object) -> list[dict[str, Any]]:
    return objects_in(
        runner.ours("profile", *workload.arguments, "--device", "cuda", "--dry-run", *flags, "--json")
    )


def train_key(runner: Runner, workload: Workload, key: str) -> int:
    own = re.findall(rf"(?m)^{key} = (\d+)", runner.ours("recipes", workload.recipe))
    return int([*own, *re.findall(rf"train\.{key}=(\d+)", workload.keys)][-1])


def two_micro_batches(runner: Runner, workload: Workload) -> Workload:
    """Of the recipe's own size, unless this GPU has room only for smaller ones."""
    if workload not in runner.known:
        whole, room = runner.sized(workload), 0.9 * 2**20 * int(re.findall(r"(\d+) MiB", runner.gpu)[-1])
        rows = train_key(runner, whole, "micro_batch")
        while rows > 0:
            step = whole.changed(f"train.micro_batch={rows} train.batch={2 * rows}")
            if dry_run(runner, step)[-1]["peak_bytes"] < room:
                break
            rows //= 2
        else:
            raise Unfinished(SKIPPED, "This model does not fit this GPU.")
        runner.known[workload] = step
    fitted: Workload = runner.known[workload]
    return fitted


def tune(workload: Workload, runner: Runner) -> str:
    """One table grows over all the models."""
    step, grown = two_micro_batches(runner, workload), runner.scratch / "tuning.json"
    output = runner.ours("tune", *step.arguments, *tuned(runner), "--out", grown)
    shutil.move(grown, runner.files / "tuning.json")
    return output


def beside_estimate(
    runner: Runner, workload: Workload, *flags: object, repeats: int = 2, calls: int | None = 1
) -> tuple[str, float]:
    """The table, and the tokens a second. Each op's time at each of its shapes goes to times.jsonl.
    The times are for one of `calls` calls, which without it are counted by the head's."""
    *predicted, estimate = dry_run(runner, workload, *flags)
    timing = ["--repeats", 1 if runner.rehearsal else repeats, "--no-peaks", "--by-shape", "--json"]
    lines = objects_in(runner.ours("profile", *workload.arguments, *tuned(runner), *timing, *flags))
    with (runner.files / "times.jsonl").open("a") as file:
        file.writelines(json.dumps({"of": shlex.join(workload.arguments), **line}) + "\n" for line in lines)
    summary, ops = lines[0], [line for line in lines if line["kind"] == "op"]
    calls = calls or sum(op["calls"] for op in ops if op["op"] == "head")
    seconds, speed = summary["seconds"] / calls, summary["tokens"] / summary["seconds"]
    measured = f"{1e3 * seconds:.3f} ms, {speed:.0f} tokens/s"
    if peak := PEAK_TFLOPS.get(runner.gpu.split(" (")[0]):
        measured += f", {estimate['model_flops'] / seconds / peak / 1e12:.1%} MFU"
    text = [
        estimate["workload"],
        f"measured   {measured}" + f"; the mean of {calls:.0f} calls" * (calls > 1),
        f"estimated  {1e3 * estimate['estimated_seconds']:.3f} ms, {estimate['estimated_mfu']:.1%} MFU, "
        f"for {estimate['assumed_device']}; {estimate['launches']} launches",
        f"\n{'op':32} {'measured ms':>12} {'estimated ms':>13}",
    ]
    for op in ops:
        expected = sum(row["estimated_seconds"] for row in predicted if row["op"] == op["op"])
        text.append(f"{op['op']:32} {1e3 * op['seconds'] / calls:12.3f} {1e3 * expected:13.3f}")
    return "\n".join(text), speed


def step_time(workload: Workload, runner: Runner) -> str:
    text, runner.known["speed", workload] = beside_estimate(runner, two_micro_batches(runner, workload))
    return text


def decoding_time(runner: Runner) -> str:
    workload = runner.sized(CLOCK).changed(f"sample.max_tokens={2 if runner.rehearsal else 512}")
    return beside_estimate(runner, workload, "--sample", repeats=1, calls=None)[0]


def solver_time(workload: Workload, runner: Runner) -> str:
    steps, texts = (2, 1) if runner.rehearsal else (100, 32)
    sized = runner.sized(workload).changed(f"sample.steps={steps}")
    return beside_estimate(runner, sized, "--sample", "--batch", texts, repeats=1, calls=steps)[0]


def whole_step(runner: Runner) -> Workload:
    step = two_micro_batches(runner, CLOCK)
    return step if runner.rehearsal else step.changed(f"train.batch={8 * train_key(runner, step, 'batch')}")


def pytorch(runner: Runner, *flags: object) -> str:
    if missing := missing_packages():
        raise Unfinished(SKIPPED, f"This Python lacks {', '.join(missing)}.")
    dlm = runner.scratch / "dlm-with-libraries"
    dlm.write_text(f'#!/bin/sh\nexec {shlex.join([*runner.libraries, str(runner.dlm)])} "$@"\n')
    dlm.chmod(0o755)
    step = whole_step(runner)
    # PyTorch has no emulator, and takes minutes to compile for a CPU.
    device = "--device cpu --threads 1 --eager --context 16" if runner.rehearsal else "--device cuda"
    workload = ["--vocabulary", step.vocabulary, *settings(step.keys)]
    return runner.run(
        sys.executable, "-m", "bench.recipe_step", "--dlm", dlm, *device.split(), *workload, *flags
    )


def compile_pytorch(runner: Runner) -> str:
    return pytorch(runner, "--compile-only", "--cache", runner.files / "pytorch.cache")


def beside_pytorch(runner: Runner) -> str:
    if ("speed", CLOCK) not in runner.known and not missing_packages():
        step_time(CLOCK, runner)
    return pytorch(runner, "--ours", runner.known.get(("speed", CLOCK)))


def counters(runner: Runner) -> str:
    """Of each kernel's first launch in those ops. ncu would fix the clocks, unless it is told not to."""
    options: list[object] = ["--clock-control", "none", "--nvtx", "--kernel-id", ":::1"]
    options += [word for op in COUNTED_OPS for word in ("--nvtx-include", f"{op}/")]
    options += [word for section in COUNTERS for word in ("--section", section)]
    step = two_micro_batches(runner, CLOCK).changed("model.layers=2")
    output = runner.under(
        "ncu", options, "profile", *step.arguments, *tuned(runner), "--repeats", 1, "--no-peaks"
    )
    (runner.files / "counters.txt").write_text(output)
    if runner.rehearsal:
        raise Unfinished(SKIPPED, "This needs a GPU.")
    shown = r"Context \d|  Duration|Throughput +%|Achieved Occupancy"
    return "\n".join(line.strip()[:150] for line in output.splitlines() if re.search(shown, line))


def steady(runner: Runner) -> str:
    """Fifteen whole steps, of which the last seven are timed: a card slows down as it gets hot."""
    query, readings = "clocks.sm,power.draw,temperature.gpu", []
    with ThreadPoolExecutor(1) as pool:
        timing = pool.submit(beside_estimate, runner, whole_step(runner), repeats=7)
        while shutil.which("nvidia-smi") and not timing.done():
            readings.append(runner.run("nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader"))
            time.sleep(1)
    return f"{timing.result()[0]}\n\n{query}, each second\n{''.join(readings)}"
