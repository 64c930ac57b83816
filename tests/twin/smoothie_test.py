"""Smoothie and its baselines beside their twin, through the command line and the run's files alone."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.jobs import sets
from tests.twin.layout import Row
from tests.twin.run import Run
from tests.twin.smoothie import SmoothieTwin
from tests.twin.smoothie_network import same_dropout
from tests.twin.streams import scheduled_row
from tests.twin.updates import check_updates

SMALL = (
    "model.layers=3 model.width=24 model.heads=2 model.hidden=40 data.context=40"
    " data.vocabulary=330 data.valid_share=0 train.batch=6 train.precision=fp32 train.log_every=1"
    " train.warmup=5 train.samples=0 train.beta1=0 train.clip=0"
    " train.learning_rate=3e-4"  # low, or every sample would be empty
)
PAPER = (
    "smoothie.pre_norm=false smoothie.rotary=false smoothie.copying_start=false"
    " smoothie.self_conditioning=0.5 data.target_length=14 embeddings.width=24 model.dropout=0.1"
)
PAIRS = "smoothie.encoder_layers=1 smoothie.canvas_margin=0"
EMBEDDING = f"{PAPER} smoothie.schedule_scale=5 sample.end_threshold=0 sample.strength=0"
SMOOTHIE = f"{EMBEDDING} smoothie.sigma_min=1.5 smoothie.rescale_input=false"
SIMPLEX = f"{PAPER} smoothie.simplex_first=0 smoothie.simplex_last=1 sample.end_probability=0"
# The method, whether it is conditional, and settings.
VARIANTS = {
    "smoothie": ("smoothie", True, f"{SMOOTHIE} {PAIRS} model.layers=4 train.micro_batch=4"),
    "smoothie, the authors'": (
        "smoothie",
        True,
        f"{SMOOTHIE} {PAIRS} train.micro_batch=4 smoothie.as_authors=true",
    ),
    "smoothie, tiny": (
        "smoothie",
        True,
        "smoothie.encoder_layers=1 model.kv_heads=1 smoothie.canvas_margin=1 sample.end_threshold=0.2",
    ),
    "smoothie, plain": ("smoothie", False, f"{SMOOTHIE} smoothie.variance=code embeddings.width=17"),
    "embedding": (
        "embedding",
        True,
        f"{EMBEDDING} {PAIRS} smoothie.pre_norm=true sample.feed_back=false sample.estimate=token",
    ),
    "embedding, plain": ("embedding", False, EMBEDDING),
    "simplex": ("simplex", True, f"{SIMPLEX} {PAIRS} embeddings.cut=true"),
    "simplex, plain": ("simplex", False, "data.target_length=14 embeddings.width=32"),
}
STEP = 6


@pytest.fixture(scope="module")
def examples(pairs):
    """Every other target is much longer than its source."""
    return [(a.split()[0] if i % 2 == 0 else a, b) for i, (a, b) in enumerate(pairs)]


@pytest.fixture(scope="module", params=VARIANTS)
def trained(request, dlm, examples, tmp_path_factory):
    """A run, and its twin as it was before the last step."""
    method, conditional, settings = VARIANTS[request.param]
    folder = tmp_path_factory.mktemp("smoothie")
    (folder / "data.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in [("a", "b"), *examples]))
    data = ["--data", folder / "data.tsv", "--target", "b", *(["--source", "a"] if conditional else [])]
    flags = [*data, "--seed", 2**40 + 3, "--threads", 1]
    flags += ["--stop-at", STEP, "--out", folder / "run"]
    settings = f"{SMALL} {settings}"
    if "as_authors" in settings:
        dlm("data", *data[1:], "--vocabulary", 330, "--out", folder / "shards")
        tokenizer = json.loads((folder / "shards" / "tokenizer.json").read_text())
        pad = {"id": len(tokenizer["model"]["vocab"]), "content": "[PAD]"}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | pad)
        (folder / "padded.json").write_text(json.dumps(tokenizer))
        settings = settings.replace("data.vocabulary=330", f"data.tokenizer={folder}/padded.json")
    dlm("train", f"{method}-tiny", *flags, *sets(settings))
    run = Run(folder / "run")
    twin = SmoothieTwin.of(run)
    dlm("trace", run.folder, "--set", "train.batch=6", "--save", folder / "trace", "--threads", 1)
    dlm("train", "--resume", run.folder, "--stop-at", STEP + 1, "--threads", 1)
    return run, twin


def prompt_of(run, text):
    return run.prompt(text) if run.recipe["run"]["conditional"] else run.prompt(text)[:-1]


def batch_of_step(run, twin, examples, step):
    train, rows = run.recipe["train"], []
    for i in range(train["batch"]):
        source, target = examples[scheduled_row(train["seed"], len(examples), step * train["batch"] + i)]
        prompt = prompt_of(run, source if twin.conditional else "")
        kept = run.prompt(target)[1:-1][: run.recipe["data"]["target_length"] or None]
        rows.append(Row(i, [*prompt, *kept, run.end], len(prompt)))
    return twin.training_batch(rows, step)


@pytest.mark.parametrize("settings", ["", "train.muon=2.5 smoothie.self_conditioning=0.5"])
def test_the_weights_and_their_average_after_some_steps(dlm, pairs, pairs_file, tmp_path, settings):
    flags = ["--data", pairs_file, "--source", "source", "--target", "target", "--out", tmp_path]
    keys = f"{SMALL} train.beta1=0.9 train.clip=1 model.dropout=0 train.learning_rate=2e-3 {settings}"
    dlm("train", "smoothie-tiny", *flags, "--stop-at", 4, *sets(keys))
    run = Run(tmp_path)
    twin = SmoothieTwin.of(run)
    check_updates(
        dlm, run, twin, lambda step: twin.loss(batch_of_step(run, twin, pairs, step), None), range(4, 8)
    )


def test_loss_and_every_gradient(trained, examples):
    # With no momentum and no clipping, Adam's first moment is the last step's gradient.
    run, twin = trained
    train, batch = run.recipe["train"], batch_of_step(run, twin, examples, STEP)
    assert batch.first or not twin.config["self_conditioning"]
    assert len(batch.weights.unique()) == (2 if twin.conditional and twin.config["canvas_margin"] else 1)

    loss = twin.loss(batch, same_dropout(run.recipe["model"]["dropout"], train["seed"], STEP))
    loss.backward()
    assert run.metrics()[-1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    stored = load_file(run.folder / "checkpoint.safetensors")
    traced = load_file(run.folder.parent / "trace")
    for name in twin.weights:
        torch.testing.assert_close(traced[f"grad.{name}"], stored[f"adam.first.{name}"], rtol=1e-4, atol=1e-5)
    errors = {
        n: float((stored[f"adam.first.{n}"] - w.grad).norm() / w.grad.norm()) for n, w in twin.weights.items()
    }
    assert not {name: error for name, error in errors.items() if not error < 1e-4}


@pytest.mark.parametrize("solver", ["rebuild", "ddpm", "ddim", "hybrid"])
def test_sampling(dlm, trained, solver):
    run, twin = trained[0], SmoothieTwin.of(trained[0], "model")
    # The second has tokens that a cut table lacks. Two slots, so the third takes over one of them.
    # The last doubles a token.
    prompts = ["red", "blue Zebra lamp", "seven north", "red QQ"]
    flags = ["--sampler", solver, "--steps", 5, "--delta", 0.8, "--seed", 9, "--batch", 2, "--threads", 1]
    lines = dlm("sample", run.folder, "--input", "-", "--json", *flags, input="\n".join(prompts)).stdout
    theirs = twin.sample([prompt_of(run, prompt) for prompt in prompts], 5, solver, 0.8, 9)
    assert [json.loads(line)["tokens"] for line in lines.split("\n")[:-1]] == list(map(len, theirs))
    assert [json.loads(line)["text"] for line in lines.split("\n")[:-1]] == list(
        map(run.tokenizer.decode, theirs)
    )
    assert any(theirs)
