"""Times the real step of clock-openwebtext, with its micro-batches and exact sum, beside the PyTorch twin.

`make gpu-check` runs it. Each line is printed as soon as it is known, and compiling comes last.
"""

import gc
from collections.abc import Iterator

import torch

from bench.harness import Line, Options, Workload, keep_freed_memory, parser_for, print_table
from bench.train_step import TwinTrainer
from bench.twins import twin_of
from tests.twin.methods import Twin

ROUNDS = 2


def lines(workload: Workload, options: Options) -> Iterator[Line]:
    # dlm goes first and alone, so that each has all of the GPU's memory.
    ours = [workload.profile(options, "--repeats", ROUNDS, "--no-peaks").tokens_per_second()] * ROUNDS
    twin = twin_of(workload, options)
    assert isinstance(twin, Twin)
    own_rows = rows = twin.train["micro_batch"]

    def against(name: str, compiled: bool, flexible: bool = False) -> Line:
        turn = TwinTrainer(twin, workload, 1, rows).variant(True, compiled, flexible)
        if not compiled:
            turn()
        what = f"training step, {workload.name}, {twin.train['precision']}, micro-batches of {own_rows}"
        theirs = [turn() for _ in range(ROUNDS)]
        return Line(what, "tokens/s", ours, f"{name}, of {rows}", theirs, at_least=1.3 if compiled else None)

    def free_memory() -> None:
        gc.collect()
        torch.cuda.empty_cache()

    # PyTorch gets the largest micro-batch, up to ours, that fits.
    while True:
        try:
            yield against("PyTorch, eager", False)
            break
        except torch.cuda.OutOfMemoryError:
            if rows == 1:
                raise
            rows //= 2
        free_memory()
    if options.eager:
        return
    if twin.device == "cuda":
        free_memory()
        try:
            yield against("PyTorch, compiled with FlexAttention", True, True)
            return
        except Exception as error:  # its limits change with each release
            print(f"FlexAttention did not run: {error!r:.300}", flush=True)
    free_memory()
    yield against("PyTorch, compiled", True)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--vocabulary", type=int, default=50257)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--set", action="append", default=[], help="key=value, over the recipe's")
    options = parser.parse_args()
    keep_freed_memory()
    name, settings = "clock-openwebtext", " ".join(["data.tokenizer=", *options.set])
    print_table(lines(Workload(name, name, 1, options.context - 1, options.vocabulary, settings), options))


if __name__ == "__main__":
    main()
