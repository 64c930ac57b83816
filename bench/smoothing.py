"""Times Smoothie's vocabulary work at the paper's size, taking turns: the op beside PyTorch, then a sampling
step of Smoothie beside one of Embedding.

Run `python -m bench.smoothing` from the repository's root, after `make build/dlm build/smoothing_bench`.
PyTorch gets its best: its own generator, a tuned allocator, and the fastest of several ways to write the op.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.harness import keep_freed_memory
from tests.twin.smoothing import distance_scores, smoothed

WEIGHT = 1 / 26**2  # 1/σ², halfway through the schedule


def plain(query: Tensor, table: Tensor, _: Tensor) -> Tensor:
    scores = WEIGHT * distance_scores(query, table)
    return smoothed(scores + torch.randn_like(scores), table)


def noisy_bias(query: Tensor, bias: Tensor) -> Tensor:
    return torch.randn(len(query), len(bias), dtype=query.dtype, device=query.device).add_(bias)


def in_place(query: Tensor, table: Tensor, bias: Tensor) -> Tensor:
    return smoothed(noisy_bias(query, bias).addmm_(query, table.T, alpha=WEIGHT), table)


def by_rows(query: Tensor, table: Tensor, bias: Tensor) -> Tensor:
    return torch.cat([in_place(part, table, bias) for part in query.split(640)])


def by_tokens(query: Tensor, table: Tensor, bias: Tensor) -> Tensor:
    largest, mass, sums = (
        torch.full_like(query[:, :1], -torch.inf),
        torch.zeros_like(query[:, :1]),
        torch.zeros_like(query),
    )
    for part, its_bias in zip(table.split(1024), bias.split(1024), strict=True):
        scores = noisy_bias(query, its_bias).addmm_(query, part.T, alpha=WEIGHT)
        before, largest = largest, torch.maximum(largest, scores.amax(-1, keepdim=True))
        shrink, weights = (before - largest).exp(), scores.sub_(largest).exp_()
        mass = mass * shrink + weights.sum(-1, keepdim=True)
        sums.mul_(shrink).addmm_(weights, part)
    return sums / mass


def as_attention(query: Tensor, table: Tensor, bias: Tensor) -> Tensor:
    q, keys, mask = (x[None, None] for x in (query, table, noisy_bias(query, bias)))
    return F.scaled_dot_product_attention(q, keys, keys, mask, scale=WEIGHT)[0, 0]


# Each takes the query, the table and -WEIGHT·½|table|².
VARIANTS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "the plain formula": plain,
    "in place": in_place,
    "in chunks of rows": by_rows,
    "in chunks of tokens": by_tokens,
    "as fused attention": as_attention,
}


def output_of(*command: object) -> list[str]:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    return result.stdout.splitlines()


def profile(options: argparse.Namespace, *arguments: object) -> list[dict[str, Any]]:
    device = ["--device", options.device, "--threads", options.threads]
    return [
        json.loads(line)
        for line in output_of(options.build / "dlm", "profile", *arguments, *device, "--json")
    ]


def report(names: tuple[str, str], rounds: Sequence[tuple[float, ...]], verdict: str) -> None:
    """`verdict` has a place for the ratio of the first time to the second."""
    for name, seconds in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"  {name:44} {statistics.median(seconds) * 1e3:9.1f} ms")
    ratios = [first / second for first, second in rounds]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} rounds"
    print(f"  {verdict.format(statistics.median(ratios))} ({spread})")


def compare_op(options: argparse.Namespace, precision: str, peak_gflops: float) -> None:
    rows, device = options.batch * options.length, options.device.split(":")[0]
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    query, table = (
        torch.randn(n, options.width, dtype=dtype, device=device) for n in (rows, options.vocabulary)
    )
    bias = -WEIGHT / 2 * table.square().sum(-1)
    shape = f"rows={rows},width={options.width},vocabulary={options.vocabulary}"

    def ours() -> float:
        lines = profile(
            options, "smooth", "--shape", shape, "--precision", precision, "--repeats", 1, "--no-peaks"
        )
        return sum(line["seconds"] for line in lines if line.get("op") == "smooth")

    def twin(name: str) -> float:
        start = time.perf_counter()
        VARIANTS[name](query, table, bias)[0, 0].item()  # which waits for a GPU
        return time.perf_counter() - start

    print(f"the op, {shape}")
    for variant in VARIANTS.values():  # loads its libraries
        variant(query[:8], table, bias)
    torch.ones(4, rows, options.vocabulary, dtype=dtype, device=device)  # and faults its memory in
    trials = {name: twin(name) for name in VARIANTS}
    print(
        "  one try of each: "
        + ", ".join(f"{name} {seconds * 1e3:.0f} ms" for name, seconds in trials.items())
    )
    best = min(trials, key=trials.__getitem__)
    rounds = [(twin(best), ours()) for _ in range(options.rounds)]
    report((f"PyTorch, {best}", "dlm"), rounds, "dlm is {:.2f}× as fast")
    least = 4e-9 * rows * table.numel() / peak_gflops
    bound = statistics.median(seconds for seconds, _ in rounds) / least
    print(f"  the two products alone, at the peak of {peak_gflops:.0f} GFLOP/s, would be {bound:.2f}×")


def compare_steps(options: argparse.Namespace, precision: str) -> None:
    print(f"a sampling step, 12×{options.width}, {options.batch} texts of {options.length} tokens")
    keys = (
        f"model.width={options.width} model.heads={options.width // 64} data.vocabulary={options.vocabulary} "
        f"data.context={options.length + 1} train.batch={options.batch}"
    )
    lines = output_of(
        options.build / "smoothing_bench",
        options.device,
        options.threads,
        precision,
        options.rounds,
        *keys.split(),
    )
    rounds = [tuple(map(float, line.split())) for line in lines]
    report(("Smoothie", "Embedding"), rounds, "Smoothie takes {:.2f}× as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["op", "step"])
    for size, paper in {"vocabulary": 28996, "width": 768, "batch": 32, "length": 80}.items():
        parser.add_argument(f"--{size}", type=int, default=paper)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    keep_freed_memory()
    peaks = profile(options, "--peaks")[0]
    precision = "bf16" if "bf16_gflops" in peaks else "fp32"
    print(f"smoothing, {precision}, {peaks['device']}, PyTorch {torch.__version__}")
    if options.only != "step":
        compare_op(options, precision, peaks[f"{precision}_gflops"])
    if options.only != "op":
        compare_steps(options, precision)


if __name__ == "__main__":
    main()
