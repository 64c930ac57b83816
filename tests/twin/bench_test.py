"""The twin as the benchmarks' peer, on the machines that they run on."""

import argparse
import tomllib
from pathlib import Path

import torch

from bench.harness import Workload
from bench.train_step import TwinTrainer, add_block_mask, flex_attention
from bench.twins import twin_of
from tests.twin.recipe import parse_recipe

ROOT = Path(__file__).resolve().parents[2]


def test_recipes_read_as_toml_does(dlm):
    stored = (ROOT / "tests/stored/format1/recipe.toml").read_text()
    for text in (stored, dlm("recipes", "clock-openwebtext").stdout, dlm("recipes", "smoothie-tiny").stdout):
        tables = parse_recipe(text)
        assert tables.pop("top") | tables == tomllib.loads(text)


def test_pytorch_compiles_the_whole_loss_as_one_graph(build):
    small = "data.tokenizer= model.layers=1 model.width=32 model.heads=2 model.dropout=0 data.context=32"
    workload = Workload("", "clock-openwebtext", 1, 31, 300, f"{small} train.batch=8 train.precision=fp32")
    options = argparse.Namespace(dlm=build / "dlm", device="cpu", threads=1)
    trainer = TwinTrainer(twin_of(workload, options), workload, 1, 4)
    batch = trainer.batches[0]
    assert len(batch.first.padded) == 1  # a quarter of the rows

    def gradients(loss):
        trainer.gradients(batch, loss)
        return [weight.grad for weight in trainer.weights]

    compiled = torch.compile(trainer.loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(gradients(compiled), gradients(trainer.loss))

    # On a CPU, FlexAttention has no backward pass.
    with torch.no_grad():
        batch.levels = trainer.twin.schedule(batch.layout.times)
        expected = trainer.loss(batch)
        for layout in (batch.layout, batch.first):
            add_block_mask(layout)
        trainer.twin.network.attention = flex_attention
        torch.testing.assert_close(compiled(batch), expected)
