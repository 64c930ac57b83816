"""dlm beside the same models in plain PyTorch, through its command line and its files alone."""

import json
import math
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.jobs import sets
from tests.twin.network import same_dropout
from tests.twin.optimizer import Muon
from tests.twin.run import Run
from tests.twin.sampling import sample
from tests.twin.updates import check_updates, relative_error

SIZE = "model.layers=2 model.width=48 model.heads=3 data.vocabulary=330 train.batch=12"
CLOCK = f"{SIZE} clock.self_conditioning=0.25 train.schedule_learning_rate=0.01 clock.prior_warmup=20"
SMALL = f"{CLOCK} model.shifted=false model.qk_norm=false"
BLOCKS = f"{SIZE} model.method=bd3lm model.shifted=false model.qk_norm=false"
PAPER = "model.condition=24 model.tied=false model.aligned=false clock.gamma0=-3 clock.gamma1=6"
VARIANTS = {
    "clock-tiny": "clock.prior_warmup=20",
    "the paper's loss": "clock.prior_warmup=20 clock.guess_weight=0 clock.joint_weight=2",
    "scattered blocks": f"{SIZE} clock.kind=block clock.prior_warmup=20 clock.self_conditioning=0.5"
    " clock.soft_input=true clock.soft_feedback=10",
    "adaln": f"{SMALL} {PAPER} model.dropout=0.2 train.micro_batch=5",
    "qwen3": f"{CLOCK} model.shifted=false model.network=qwen3 model.heads=4"
    " model.kv_heads=2 model.head_size=16",
    "diffusion only": f"{SMALL} clock.joint_weight=0 model.logit_cap=2 model.dropout=0 clock.shared_time=0",
    "shifted": f"{SMALL} {PAPER} model.shifted=true model.qk_norm=true clock.joint_weight=0 clock.kind=block",
    "soft": f"{CLOCK} model.shifted=true model.network=qwen2 clock.soft_input=true clock.guess_weight=0.7",
    "stopped": f"{SMALL} {PAPER} clock.stop_gradient=true clock.self_conditioning=0.5 train.micro_batch=2",
    "as Plaid": f"{SMALL} clock.as_plaid=true clock.reconstruction_share=0.3 train.micro_batch=5",
    "autoregressive": f"{SIZE} model.method=ar model.qk_norm=false",
    "block": f"{SMALL} clock.kind=block clock.joint_weight=0 model.condition=24",
    "full": f"{SMALL} clock.kind=full clock.joint_weight=0 data.target_length=20",
    "joint full": f"{SMALL} clock.kind=full data.context=44",
    "bd3lm": f"{BLOCKS} masked.block=4 train.micro_batch=5",
    "authors' bd3lm": f"{BLOCKS} masked.block=4 masked.as_authors=true model.condition=24",
    "authors' plain bd3lm": f"{BLOCKS} masked.block=4 masked.as_authors=true",
    "joint bd3lm": f"{BLOCKS} masked.block=3 masked.by_count=true masked.joint_weight=0.7",
    "shifted bd3lm": f"{BLOCKS} masked.block=4 masked.by_count=true model.shifted=true",
    "clipped bd3lm": f"{BLOCKS} masked.block=5 masked.least_rate=0.3 masked.most_rate=0.8",
    "mdlm": f"{SIZE} model.method=mdlm model.shifted=false masked.weighted=false model.network=qwen3"
    " data.target_length=20",
}


@pytest.fixture
def train(dlm, pairs_file, tmp_path):
    def start(settings, stop_at, source=("--source", "source")):
        common = "train.precision=fp32 train.log_every=1 train.warmup=5 train.samples=0 data.valid_share=0"
        data = ["--data", pairs_file, *source, "--target", "target"]
        flags = ["--seed", 2**40 + 3, "--stop-at", stop_at, "--out", tmp_path]
        dlm("train", "clock-tiny", *data, *flags, *sets(common, settings))
        return Run(tmp_path)

    return start


def step_losses(run, twin, pairs, step):
    batch = twin.training_batch(run.rows_of_step(pairs, step), step)
    dropout = same_dropout(run.recipe["model"]["dropout"], run.recipe["train"]["seed"], step)
    return twin.losses(batch, step, dropout)


@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_and_every_gradient(dlm, train, pairs, variant):
    # With no momentum and no clipping, Adam's first moment is the last step's gradient.
    source = () if "plain" in variant else ("--source", "source")
    run = train(f"{VARIANTS[variant]} train.beta1=0 train.clip=0", stop_at=12, source=source)
    twin = run.twin()
    dlm("train", "--resume", run.folder, "--stop-at", 13)

    losses = step_losses(run, twin, pairs, 12)
    sum(losses.values()).backward()
    logged = {key.removesuffix("_loss"): value for key, value in run.metrics()[-1].items() if "_loss" in key}
    assert logged == pytest.approx({name: loss.item() for name, loss in losses.items()}, rel=1e-4)
    stored = load_file(run.folder / "checkpoint.safetensors")
    gradients = {name: 0 * w.detach() if w.grad is None else w.grad for name, w in twin.weights.items()}
    errors = {
        name: relative_error(stored[f"adam.first.{name}"], wanted) for name, wanted in gradients.items()
    }
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.parametrize("variant", ["clock-tiny", "guessing", "AdamW alone"])
def test_the_weights_and_their_average_after_some_steps(dlm, train, pairs, variant):
    keys = VARIANTS.get(variant, f"{SMALL} train.muon=0 clock.as_plaid=true")
    run = train(f"{keys} train.ema=0.45 train.weight_decay=0.5 train.warmup=10", stop_at=4)
    twin = run.twin()
    check_updates(dlm, run, twin, lambda step: sum(step_losses(run, twin, pairs, step).values()), range(4, 8))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_muon_in_batches_is_pytorchs(monkeypatch, dtype, error):
    torch.manual_seed(0)
    start = [torch.randn(shape) / 10 for shape in [(8, 24), (24, 8), (8, 8)] * 2]
    ours, theirs = ([weight.clone() for weight in start] for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.5, "momentum": 0.9}
    rules = Muon(ours, dtype, **settings), torch.optim.Muon(theirs, **settings)
    monkeypatch.setattr(torch, "bfloat16", dtype)  # in which PyTorch always iterates
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for rule in rules:
            rule.step()
    assert max(relative_error(a - s, b - s) for a, b, s in zip(ours, theirs, start, strict=True)) < error


def check_bound(dlm, run, pairs, pairs_file):
    result = json.loads(
        dlm("eval", run.folder, "--data", pairs_file, "--seed", 5, "--error", 1, "--json").stdout
    )
    for term, nats in run.twin("model").bound(run.rows(pairs * result["draws"]), 5).items():
        assert result[f"{term}_nats"] == pytest.approx(nats, rel=1e-4)
    size = sum(len(target.encode()) for _, target in pairs)
    assert result["bits_per_byte"] == pytest.approx(
        result["nats"] * result["scored_tokens"] / size / math.log(2)
    )


def check_sample(dlm, run, source, settings, expected):
    keys = " ".join(f"sample.{setting}" for setting in f"{settings} max_tokens=12".split())
    ours = json.loads(
        dlm("sample", run.folder, "--prompt", source, "--seed", 9, "--json", *sets(keys)).stdout
    )
    tokens, calls = expected(run.prompt(source), ours["tokens"] + ours["ended"])
    assert (ours["text"], ours["nfe"]) == (run.tokenizer.decode(tokens), calls), settings
    assert ours["ended"] == (tokens[-1] == run.end)


@pytest.mark.parametrize("variant", ["adaln", "qwen3", "block", "full", "shifted", "soft"])
def test_bound_and_cached_sampling(dlm, train, pairs, pairs_file, variant):
    run = train(f"{VARIANTS[variant]} clock.prior_warmup=10", stop_at=40)
    check_bound(dlm, run, pairs, pairs_file)
    twin = run.twin("model")
    for updates, heat, tau, eta, noise in [
        (4, 0, 1, 1, 1),
        (2, 0, 1, 1, 0),
        (8, 1, 0.9, 1, 0),
        (6, 0.7, 1, 1, 1),
        (8, 0, 0.5, 0.3, 0.5),
    ]:
        settings = f"updates={updates} temperature={heat} noise_temperature={tau}"
        settings += f" greedy_noise={noise}" * (heat == 0)
        settings += f" sampler=confidence threshold={eta}" * (eta < 1)
        settings += " stagger=true" * (eta < 1 and twin.kind == "sliding")
        expected = partial(
            sample,
            twin,
            updates=updates,
            temperature=heat,
            tau=tau,
            seed=9,
            threshold=eta,
            greedy_noise=noise,
        )
        check_sample(dlm, run, pairs[0][0], settings, expected)


@pytest.mark.parametrize("variant", ["bd3lm", "authors' bd3lm", "joint bd3lm", "shifted bd3lm", "mdlm"])
def test_masked_bound_and_cached_sampling(dlm, train, pairs, pairs_file, variant):
    run = train(VARIANTS[variant], stop_at=40)
    check_bound(dlm, run, pairs, pairs_file)
    for eta in (0.15, 0.9):
        expected = partial(run.twin("model").sample, threshold=eta)
        check_sample(dlm, run, pairs[0][0], f"threshold={eta}", expected)
