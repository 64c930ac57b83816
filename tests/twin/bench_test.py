"""The twin as the benchmarks' peer, on the machines that they run on."""

import argparse
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from bench.decode import CachedNetwork, write_ar, write_clock
from bench.harness import Workload
from bench.packed_twin import PackedTwin, mask_for, random_weights
from bench.recipe_step import recipe_of
from bench.train_step import TwinTrainer, add_block_mask, flex_attention
from bench.twins import twin_of
from tests.jobs import sets
from tests.twin.layout import Row
from tests.twin.methods import Twin
from tests.twin.run import Run

SMALL = "data.tokenizer= model.width=32 model.heads=2 model.dropout=0 data.context=32 clock.window=6"
SMALL += " train.batch=8 train.precision=fp32 clock.self_conditioning=0.5 clock.prior_warmup=3"
WORKLOAD = Workload("", "clock-openwebtext", 1, 31, 300, SMALL)


@pytest.fixture
def options(build):
    return argparse.Namespace(dlm=build / "dlm", device="cpu", threads=1)


def test_the_packed_twin_is_the_twin_and_compiles_one_block(options):
    workload = WORKLOAD.changed("model.layers=3")
    recipe = recipe_of(workload, options)
    torch.manual_seed(0)
    weights = {name: w + torch.randn_like(w) / 10 for name, w in random_weights(recipe, 300).items()}
    shapes = {name: weight.shape for name, weight in twin_of(workload, options).weights.items()}
    assert {name: weight.shape for name, weight in weights.items()} == shapes

    twin, counter = Twin(recipe, weights), CompileCounterWithBackend("eager")
    packed = PackedTwin(
        recipe, weights, "cpu", partial(torch.compile, fullgraph=True, dynamic=False, backend=counter)
    )
    tokens = torch.randint(300, (8, 32))
    batch = twin.training_batch([Row(i, row, 1, closed=False) for i, row in enumerate(tokens.tolist())], 1)
    shifts = torch.tensor([6 - row.groups.count(0) for row in batch.rows])
    first = torch.tensor([row.self_conditioned for row in batch.rows])
    assert 0 < first.sum() < 8 and batch.reconstructs.any() and len(shifts.unique()) > 2
    same = replace(
        batch,
        layout=packed.packed_layout(tokens, batch.layout.times, shifts),
        first=packed.packed_layout(tokens[first], batch.first.times, shifts[first]),
    )
    expected, got = twin.losses(batch, 1, None), packed.losses(same, 1, None)
    torch.testing.assert_close(got, expected)
    sum([*expected.values(), *got.values()]).backward()
    for name, weight in twin.weights.items():
        unpadded = packed.weights[name].grad[: weight.shape[0], : weight.shape[1]]
        assert (unpadded - weight.grad).norm() < 1e-4 * weight.grad.norm(), name
    assert counter.frame_count == 4  # the block and the head, with gradients and without

    # On a CPU, FlexAttention has no backward pass.
    same.first.mask = mask_for(shifts[first], 32, 6, flexible=True)
    torch.testing.assert_close(packed.losses(same, 1, None), expected)


def test_pytorch_compiles_the_whole_loss_as_one_graph(options):
    workload = WORKLOAD.changed("model.layers=1")
    trainer = TwinTrainer(twin_of(workload, options), workload, 1)
    batch = trainer.batches[0]

    def gradients(loss):
        for weight in trainer.weights:
            weight.grad = None
        trainer.add_gradients(batch, loss)
        return [weight.grad for weight in trainer.weights]

    compiled = torch.compile(trainer.loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(gradients(compiled), gradients(trainer.loss))

    with torch.no_grad():
        batch.levels = trainer.twin.schedule(batch.layout.times)
        expected = trainer.loss(batch)
        for layout in (batch.layout, batch.first):
            add_block_mask(layout)
        trainer.twin.network.attention = flex_attention
        torch.testing.assert_close(compiled(batch), expected)


@pytest.mark.parametrize("method", ["ar", "clock"])
def test_the_cached_twin_writes_the_tiny_recipes_text(dlm, pairs, pairs_file, tmp_path, method):
    flags = ["--data", pairs_file, "--source", "source", "--target", "target", "--out", tmp_path]
    keys = "model.layers=2 model.width=48 model.heads=3 train.batch=12 train.precision=fp32 train.samples=0"
    keys += " train.warmup=5" + " clock.prior_warmup=10" * (method == "clock")
    dlm("train", f"{method}-tiny", *flags, "--stop-at", 100, *sets(keys))
    run = Run(tmp_path)
    twin, lengths = run.twin("model"), []
    for source, _ in pairs[:6]:
        ours = json.loads(dlm("sample", run.folder, "--prompt", source, "--json").stdout)
        prompt, length = torch.tensor(run.prompt(source)), ours["tokens"] + ours["ended"]
        twin.network = network = CachedNetwork(twin, len(prompt), length)
        with torch.no_grad():
            tokens = (partial(write_clock, twin) if twin.is_clock else write_ar)(network, prompt, length)
        assert run.tokenizer.decode(tokens) == ours["text"]
        lengths.append(length)
    assert max(lengths) > 4  # a window
