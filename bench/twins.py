"""The PyTorch twin of a workload, with weights of the right shapes."""

import json
import re
import tempfile
import tomllib
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from bench.harness import Options, Workload, output_of
from tests.twin import network, smoothie_network
from tests.twin.methods import Twin
from tests.twin.smoothie import SmoothieTwin

AnyTwin = Twin | SmoothieTwin
VOCABULARY_AXES = {"embedding.weight": 0, "head.weight": 0, "head.bias": 1, "table": 0}


def twin_of(workload: Workload, options: Options) -> AnyTwin:
    """dlm takes one step with one layer and few tokens, and that run's weights are repeated to full size."""
    torch.set_flush_denormal(True)
    torch.set_num_threads(options.threads)
    settings = dict(setting.split("=") for setting in workload.settings.split())
    own = tomllib.loads(output_of(options.dlm, "recipes", workload.recipe))
    repeats_a_layer = "model.layers" in settings or not workload.is_smoothie
    small = "train.batch=1 train.samples=0 data.valid_share=0" + " model.layers=1" * repeats_a_layer
    with tempfile.TemporaryDirectory() as scratch:
        data, folder = Path(scratch, "data.jsonl"), Path(scratch, "run")
        data.write_text("".join(json.dumps({"a": f"from {i}", "b": f"on to {i}"}) + "\n" for i in range(400)))
        flags = ["--data", data, "--target", "b", *["--source", "a"] * (workload.prompt > 1), "--stop-at", 1]
        flags += [
            "--device",
            options.device,
            "--threads",
            options.threads,
            *workload.changed(small).set_flags(),
        ]
        output_of(options.dlm, "train", workload.recipe, "--out", folder, *flags)
        recipe = tomllib.loads((folder / "recipe.toml").read_text())
        weights = load_file(folder / "model.safetensors")
        table = folder / "embeddings.safetensors"
        width = load_file(table)["embeddings"].shape[1] if table.exists() else 0

    recipe["train"]["batch"] = int(settings.get("train.batch", own["train"]["batch"]))
    if repeats_a_layer:
        recipe["model"]["layers"] = int(settings.get("model.layers", own["model"]["layers"]))
        for name in [name for name in weights if name.startswith("blocks.0.")]:
            weights |= {re.sub(r"\d+", str(i), name): weights[name] for i in range(recipe["model"]["layers"])}
    tokens, device = torch.arange(workload.vocabulary), options.device.split(":")[0]
    for name in VOCABULARY_AXES.keys() & weights.keys():
        axis = VOCABULARY_AXES[name]
        weights[name] = weights[name].index_select(axis, tokens % weights[name].shape[axis])
    if not width:
        return Twin(recipe, weights, device)
    embeddings = {"embeddings": torch.randn(len(tokens), width), "tokens": tokens}
    twin = SmoothieTwin(recipe, weights, embeddings, len(tokens) - 1, device)
    twin.own_noise = True
    return twin


def use_attention(twin: AnyTwin, fused: bool) -> None:
    if isinstance(twin, Twin):
        twin.network.attention = network.fused_attention if fused else network.plain_attention
    else:
        twin.network.attention = F.scaled_dot_product_attention if fused else smoothie_network.plain_attention
