"""Times the real step of clock-openwebtext beside PyTorch under regional compilation (bench/packed_twin.py).

`make gpu-check` runs it twice: to compile, while other checks share the GPU, and then alone to time.
"""

import gc
import json
import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.harness import (
    Line,
    Options,
    Workload,
    keep_freed_memory,
    output_of,
    parser_for,
    print_table,
    seconds_of,
)
from bench.packed_twin import PackedTwin, random_weights
from bench.train_step import TwinTrainer

ROUNDS, TIMED_MICRO_BATCHES = 2, 3


def recipe_of(workload: Workload, options: Options) -> dict[str, Any]:
    recipe = tomllib.loads(output_of(options.dlm, "recipes", workload.recipe))
    recipe["run"] = {"conditional": False}
    for setting in workload.settings.split():
        table, key, value = setting.replace(".", "=", 1).split("=")
        recipe[table][key] = value if isinstance(recipe[table][key], str) else json.loads(value)
    if recipe["train"]["precision"] == "auto":
        recipe["train"]["precision"] = "bf16"
    return recipe


def mean_seconds(work: Callable[[], object], count: int) -> float:
    def queue_and_wait(times: int) -> None:
        for _ in range(times):
            work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    queue_and_wait(0)
    return seconds_of(partial(queue_and_wait, count)) / count


def warm_micro_batch(trainer: TwinTrainer, twin: PackedTwin) -> tuple[int, Callable[[], None]]:
    """The largest micro-batch that fits, up to dlm's, and what adds its gradients. All is then compiled."""
    rows = twin.train["micro_batch"]
    while True:
        work = partial(trainer.add_gradients, twin.random_batch(rows), trainer.loss)
        try:
            work()
            trainer.update()
            work()
            return rows, work
        except torch.cuda.OutOfMemoryError:
            if rows == 1:
                raise
        rows //= 2
        gc.collect()
        torch.compiler.reset()


def attention_yardstick(twin: PackedTwin) -> str:
    """Clock's mask has as many pairs as two causal triangles."""
    shape = 2 * twin.train["micro_batch"], twin.network.heads, twin.context, twin.network.head_size
    q, k, v, dy = (torch.randn(shape, device="cuda", dtype=torch.bfloat16).requires_grad_() for _ in range(4))

    def both_passes() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, is_causal=True), (q, k, v), dy)

    try:
        both_passes()
    except RuntimeError as error:  # it has no kernel for some GPUs
        return f"cuDNN's attention did not run: {error!r:.300}"
    seconds = mean_seconds(both_passes, 20)
    return f"cuDNN's causal attention, forward and backward, on {shape}: {1e3 * seconds:.3f} ms"


def lines(workload: Workload, options: Options) -> Iterator[Line | str]:
    # dlm goes first and alone, so that each has all of the GPU's memory.
    if not (options.ours or options.compile_only):
        options.ours = workload.profile(options, "--repeats", ROUNDS, "--no-peaks").tokens_per_second()
    if options.cache and options.cache.exists():
        torch.compiler.load_cache_artifacts(options.cache.read_bytes())
    recipe, device = recipe_of(workload, options), options.device.split(":")[0]
    compiler = partial(torch.compile, fullgraph=True, dynamic=False, disable=options.eager)
    twin = PackedTwin(recipe, random_weights(recipe, workload.vocabulary), device, compiler)
    trainer = TwinTrainer(twin, workload, steps=0)
    rows, micro_batch = warm_micro_batch(trainer, twin)
    if options.compile_only:
        if options.cache and (saved := torch.compiler.save_cache_artifacts()):
            options.cache.write_bytes(saved[0])
        yield f"PyTorch {torch.__version__} is ready, with micro-batches of {rows}."
        return

    def tokens_per_second() -> float:
        batch = twin.train["batch"]
        seconds = mean_seconds(micro_batch, TIMED_MICRO_BATCHES) * batch / rows + mean_seconds(
            trainer.update, 1
        )
        return float(batch * workload.target / seconds)

    yield Line(
        f"training step, {workload.name}, {trainer.precision}, micro-batches of {twin.train['micro_batch']}",
        "tokens/s",
        [options.ours] * ROUNDS,
        f"PyTorch, {'eager' if options.eager else 'regional compilation'}, of {rows}",
        [tokens_per_second() for _ in range(ROUNDS)],
        at_least=None if options.eager else 1.5,
    )
    if device == "cuda":
        yield f"\n{attention_yardstick(twin)}"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--vocabulary", type=int, default=50257)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--set", action="append", default=[], help="a size as key=value, over the recipe's")
    parser.add_argument("--ours", type=float, help="dlm's tokens a second, if they are known")
    parser.add_argument("--compile-only", action="store_true", help="fill PyTorch's caches, and time nothing")
    parser.add_argument("--cache", type=Path, help="a file of compiled kernels, which --compile-only writes")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(options.threads)
    name, settings = "clock-openwebtext", " ".join([f"data.context={options.context}", *options.set])
    results = lines(Workload(name, name, 1, options.context - 1, options.vocabulary, settings), options)
    if options.compile_only:
        print(*results)
    else:
        print_table(results)


if __name__ == "__main__":
    main()
