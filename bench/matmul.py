"""A 12×768 block's four linear layers, in each layout, beside the multiply-add peak and the best library."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bench.harness import Line, Options, Profile, fastest, rounds, seconds_of, take_turns

ROWS, REPEATS = 2048, 3
LAYERS = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
GIGAFLOPS = sum(2e-9 * ROWS * inputs * outputs for inputs, outputs in LAYERS)
LAYOUTS = ["x·wᵀ", "dy·w", "dyᵀ·x"]
Product = Callable[[Tensor, Tensor, Tensor], object]


def our_rates(options: Options, precision: str) -> list[float]:
    seconds = [0.0] * len(LAYOUTS)
    for inputs, outputs in LAYERS:
        flags = f"--shape rows={ROWS},in={inputs},out={outputs} --precision {precision} --repeats {REPEATS}"
        for line in Profile(options, "matmul", *flags.split(), "--by-shape", "--no-peaks").all("shape"):
            seconds[0 if "bᵀ" in line["shapes"] else 2 if "aᵀ" in line["shapes"] else 1] += line["seconds"]
    return [GIGAFLOPS / total for total in seconds]


def library_rates(product: Product, dtype: torch.dtype) -> list[float]:
    seconds = [0.0] * len(LAYOUTS)
    for inputs, outputs in LAYERS:
        x, w, dy = (
            torch.rand(size, dtype=dtype) for size in [(ROWS, inputs), (outputs, inputs), (ROWS, outputs)]
        )
        for layout, (a, b) in enumerate([(x, w.T), (dy, w), (dy.T, x)]):
            work = partial(product, a, b, a.new_zeros(len(a), b.shape[1]))
            seconds[layout] += min(seconds_of(work) for _ in range(REPEATS))
    return [GIGAFLOPS / total for total in seconds]


def libraries(precision: str) -> dict[str, Product]:
    products: dict[str, Product] = {"PyTorch": lambda a, b, y: torch.mm(a, b, out=y)}
    if precision == "fp32":
        products["OpenBLAS"] = lambda a, b, y: np.matmul(a.numpy(), b.numpy(), out=y.numpy())
        if torch.backends.mkldnn.is_available():
            products["oneDNN"] = lambda a, b, _: torch.ops.mkldnn._linear_pointwise(
                a, b.T, None, "none", [], ""
            )
    return products


def lines(options: Options) -> Iterator[Line]:
    def peak(precision: str) -> list[float]:
        return [Profile(options, "--peaks")[f"{precision}_gflops"]] * len(LAYOUTS)

    (peaks,) = Profile(options, "--peaks").all("peaks")
    for precision, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        if f"{precision}_gflops" not in peaks:
            continue
        peers = {
            name: partial(library_rates, product, dtype) for name, product in libraries(precision).items()
        }
        results = take_turns(
            rounds(options),
            {"peak": partial(peak, precision), "dlm": partial(our_rates, options, precision), **peers},
        )
        for index, layout in enumerate(LAYOUTS):
            rates = {name: [turn[index] for turn in turns] for name, turns in results.items()}
            what, ours = f"matmul {layout}, {precision}", rates.pop("dlm")
            yield Line(what, "GFLOP/s", ours, "peak", rates.pop("peak"), at_least=0.85)
            yield Line(what, "GFLOP/s", ours, *fastest(rates), at_least=1)
