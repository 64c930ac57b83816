"""Times dlm beside its peers and this machine's peaks, and prints a Markdown table of medians.

Run it from the repository's root: `python -m bench [ROW ...] [--quick]`.
"""

import importlib
import os
from collections.abc import Iterator

from bench.harness import Line, Options, keep_freed_memory, parser_for, print_table, skipped

ROWS = {
    "matmul": ("matmul", "lines"),
    "ops": ("roofline", "memory_bound_ops"),
    "train-tiny": ("train_step", "tiny_steps"),
    "train-clock": ("train_step", "full_clock_step"),
    "train-smoothie": ("train_step", "full_smoothie_step"),
    "sample-tiny": ("decode", "tiny_sampling"),
    "sample-full": ("decode", "full_sampling"),
    "samplers": ("decode", "every_sampler"),
    "decode": ("decode", "one_token_and_a_window"),
    "threads": ("roofline", "thread_scaling"),
    "busy": ("roofline", "busy_machine"),
    "growth": ("roofline", "growth"),
}


def lines(options: Options) -> Iterator[Line | str]:
    for row in options.rows or ROWS:
        module, function = ROWS[row]
        try:
            yield from getattr(importlib.import_module(f"bench.{module}"), function)(options)
        except ModuleNotFoundError as missing:
            yield skipped(row, str(missing.name))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} (default: all)")
    parser.add_argument("--precision", default="auto", help="of a training step")
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"no row is called {unknown[0]}; there are {', '.join(ROWS)}")
    # Each library picks its own kernels and its own way to wait. They read these when they are imported.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_WAIT_POLICY"):
        os.environ.pop(name, None)
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(options.threads)
    os.environ["KINETO_LOG_LEVEL"] = "6"  # silences PyTorch's profiler
    keep_freed_memory()
    print_table(lines(options))


if __name__ == "__main__":
    main()
