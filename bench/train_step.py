"""Times a training step beside the PyTorch twin: the same recipe, shapes and precision, taking turns.

The twin gets its best: rows that need no padding, batches laid out beforehand, a tuned allocator, fused
AdamW, Muon in batches, and whichever of its attentions is fastest, eager or with the whole loss compiled.
Our time includes laying out each batch.
"""

import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from bench.harness import (
    Line,
    Options,
    Workload,
    fastest,
    full_size,
    rounds,
    seconds_of,
    take_turns,
    tiny,
)
from bench.twins import AnyTwin, twin_of, use_attention
from tests.twin.layout import Layout, Row
from tests.twin.methods import Twin
from tests.twin.optimizer import Optimizer


def flex_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    return flex.flex_attention(q, k, v, block_mask=layout.block_mask)


def add_block_mask(layout: Layout) -> None:
    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return layout.sees(batch, head, query, key)  # FlexAttention would count a method's `self`

    rows, length = layout.padded.shape
    layout.block_mask = flex.create_block_mask(sees, rows, None, length, length, layout.mask.device)


class TwinTrainer:
    """Trains on the steps that `dlm profile` times, 1 to `steps`, so it draws the same coins."""

    def __init__(self, twin: AnyTwin, workload: Workload, steps: int) -> None:
        self.twin = twin
        self.train, self.rate = twin.recipe["train"], twin.recipe["model"]["dropout"]
        self.optimizer, self.weights = Optimizer(twin.weights, twin.recipe), list(twin.weights.values())
        draw, length = random.Random(0), workload.prompt + workload.target
        texts = (draw.choices(range(workload.vocabulary), k=length) for _ in range(self.train["batch"]))
        rows = [Row(number, tokens, workload.prompt) for number, tokens in enumerate(texts)]
        self.batches: list[Any] = [twin.training_batch(rows, step) for step in range(1, steps + 1)]
        self.tokens = steps * len(rows) * workload.target
        self.precision = self.train["precision"]

    def loss(self, batch: Any) -> Tensor:
        def dropout(x: Tensor, *_: object) -> Tensor:
            return F.dropout(x, self.rate)

        if isinstance(self.twin, Twin):
            return torch.stack(list(self.twin.losses(batch, 1, dropout).values())).sum()
        return self.twin.loss(batch, dropout)

    def add_gradients(self, batch: Any, loss: Callable[[Any], Tensor]) -> None:
        # The schedule's few numbers take second derivatives, which torch.compile cannot.
        if isinstance(self.twin, Twin) and self.twin.is_clock:
            levels, learns = self.twin.schedule(batch.layout.times), self.train["schedule_learning_rate"] > 0
            batch = replace(batch, levels=levels if learns else tuple(map(Tensor.detach, levels)))
        with torch.autocast(self.twin.device, torch.bfloat16, enabled=self.precision == "bf16"):
            total = loss(batch)
        total.backward()

    def update(self) -> None:
        self.optimizer.step(1)

    def run(self, loss: Callable[[Any], Tensor]) -> None:
        for batch in self.batches:
            self.add_gradients(batch, loss)
            self.update()
        if self.twin.device == "cuda":
            torch.cuda.synchronize()

    def first_step_bytes(self) -> int:
        """The most that tensors hold at once, with the leaner attention and no allocator's waste."""
        use_attention(self.twin, fused=True)
        with torch.profiler.profile(profile_memory=True) as profiler:
            self.add_gradients(self.batches[0], self.loss)
        self.update()
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
        kept = 4 * sum(weight.nbytes for weight in self.weights)  # with two moments and the average
        return (
            kept + (0 if isinstance(self.twin, Twin) else self.twin.table.nbytes) + max(accumulate(changes))
        )

    def variant(self, fused: bool, compiled: bool, flexible: bool = False) -> Callable[[], float]:
        """Returns a function that trains for a turn, and gives its tokens a second."""
        twin = self.twin
        # Outside a compiled graph FlexAttention is slow, so with it a break in the graph is an error.
        compile_whole = partial(torch.compile, fullgraph=flexible, dynamic=len(self.batches) > 1)
        loss = compile_whole(self.loss) if compiled else self.loss
        for batch in self.batches if flexible else []:
            for layout in filter(None, (batch.layout, batch.first)):
                add_block_mask(layout)

        def turn() -> float:
            use_attention(twin, fused)
            if flexible and isinstance(twin, Twin):
                twin.network.attention = flex_attention
            return self.tokens / seconds_of(partial(self.run, loss))

        if compiled:
            torch.compiler.reset()
            turn()
        return turn


def compare(workload: Workload, options: Options, is_full_size: bool) -> Iterator[Line]:
    steps = options.steps or (1 if is_full_size else 12)
    workload = workload.changed(f"train.batch={options.batch}" if options.batch else "")
    workload = workload.changed(f"train.precision={options.precision}")
    peer = TwinTrainer(twin_of(workload, options), workload, steps)
    peer_bytes = peer.first_step_bytes()
    peers = {
        f"PyTorch, {kind} attention": peer.variant(kind == "fused", False) for kind in ("plain", "fused")
    }
    if not (options.eager or options.quick):
        try:
            peers["PyTorch, compiled"] = peer.variant(
                False, True, peer.twin.device == "cuda" and not workload.is_smoothie
            )
        except RuntimeError as error:
            print(f"torch.compile did not run: {str(error).splitlines()[0]}", file=sys.stderr)
    profile = partial(workload.profile, options, "--repeats", steps, *["--no-peaks"] * (not is_full_size))
    results: dict[str, Any] = take_turns(rounds(options, is_full_size), {"dlm": profile, **peers})

    ours, what = results.pop("dlm"), f"training step, {workload.name}, {peer.precision}"
    speeds = [result.tokens_per_second() for result in ours]
    yield Line(what, "tokens/s", speeds, *fastest(results), at_least=1.75 if is_full_size else 2.5)
    if is_full_size:
        rates = [1e-9 * result.total("flops") / result["seconds"] for result in ours]
        yield Line(
            what,
            "GFLOP/s",
            rates,
            "peak",
            [result[f"{peer.precision}_gflops"] for result in ours],
            at_least=0.8,
        )
        sizes = [ours[0]["peak_bytes"] / 2**20], "PyTorch, fused attention", [peer_bytes / 2**20]
        yield Line(f"peak training memory, {workload.name}", "MiB", *sizes)


def tiny_steps(options: Options) -> Iterator[Line]:
    for method in ("clock", "smoothie"):
        yield from compare(tiny(method), options, False)


def full_clock_step(options: Options) -> Iterator[Line]:
    return compare(full_size("clock", options), options, True)


def full_smoothie_step(options: Options) -> Iterator[Line]:
    return compare(full_size("smoothie", options), options, True)
