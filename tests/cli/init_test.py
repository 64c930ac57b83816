"""Fine-tuning: dlm train --init."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.jobs import lines_of, outcome, pairs_in, recipe_of, run, sets, skip_without_mpi

SMALL = sets(
    "model.layers=2 model.width=32 model.heads=2 data.vocabulary=300 train.batch=4 train.micro_batch=2"
    " train.warmup=2 train.log_every=1 train.valid_every=2 train.valid_rows=2 train.samples=0"
)
FROZEN = sets("train.learning_rate=0 train.table_learning_rate=0 train.schedule_learning_rate=0")


@pytest.fixture(scope="module")
def on_pairs(pairs_file):
    return [*pairs_in(pairs_file), *SMALL, "--threads", 1]


@pytest.fixture(scope="module")
def parent(dlm, on_pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    dlm("train", "clock-tiny", *on_pairs, "--steps", 20, "--out", folder)
    return folder


@pytest.fixture
def other_pairs(tmp_path):
    path = tmp_path / "other.tsv"
    path.write_text("source\ttarget\none\tuno\ntwo\tdos\nthree\ttres\n")
    return path


def weights_of(folder, name="model"):
    return load_file(folder / f"{name}.safetensors")


def test_it_starts_from_the_averaged_weights_with_a_fresh_optimiser(dlm, parent, other_pairs, tmp_path):
    changes = sets(
        "clock.kind=block clock.window=4 clock.joint_weight=0 data.context=40 train.beta1=0.5", "train.muon=0"
    )
    child = tmp_path / "child"
    dlm("train", "--init", parent, "--data", other_pairs, *changes, *FROZEN, "--steps", 1, "--out", child)
    state = weights_of(child, "checkpoint")
    for name, values in weights_of(parent).items():
        assert np.array_equal(state[name], values) and np.array_equal(state[f"ema.{name}"], values)
        # After one step from zero, both moments are shares of the same gradient.
        gradient = state[f"adam.first.{name}"] / 0.5
        np.testing.assert_allclose(state[f"adam.second.{name}"], 0.01 * gradient**2, rtol=1e-4, atol=1e-30)
    assert (child / "tokenizer.json").read_bytes() == (parent / "tokenizer.json").read_bytes()
    assert lines_of(child / "metrics.jsonl")[0]["step"] == 1
    recipe = recipe_of(child)
    assert (recipe["run"]["init"], recipe["model"]["width"]) == (str(parent), 32)
    assert (recipe["clock"]["window"], recipe["clock"]["prior_warmup"]) == (4, 0)


def test_it_learns_new_data(dlm, parent, other_pairs, tmp_path):
    settings = sets("train.learning_rate=0.01 train.valid_rows=0 data.valid_share=0")
    dlm(
        "train",
        "--init",
        parent,
        "--data",
        other_pairs,
        *settings,
        "--steps",
        200,
        "--threads",
        1,
        "--out",
        tmp_path / "a",
    )
    assert dlm("sample", tmp_path / "a", "--prompt", "two", "--sampler", "ar").stdout == "dos\n"


def test_the_new_run_needs_the_old_one_no_more(dlm, parent, on_pairs, tmp_path):
    old = shutil.copytree(parent, tmp_path / "old")
    tune = ["train", "clock-tiny", *on_pairs, "--init", old, "--steps", 4, "--out"]
    dlm(*tune, tmp_path / "whole")
    dlm(*tune, tmp_path / "parts", "--stop-at", 2)
    dlm("train", tmp_path / "whole/recipe.toml", "--threads", 1, "--out", tmp_path / "again")
    # This one overflows before it saves again, so its replay starts from step 0.
    explosive = sets(
        "train.learning_rate=1000 train.weight_decay=1000 train.valid_every=50 train.log_every=50"
    )
    failure = dlm(
        "train", "--init", old, *explosive, "--steps", 50, "--out", tmp_path / "failed", status=1
    ).stderr
    assert "it began in" in failure
    shutil.rmtree(old)

    dlm("train", "--resume", tmp_path / "parts", "--threads", 1)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole") == outcome(tmp_path / "again")
    assert (
        dlm("train", "--resume", tmp_path / "failed", status=1).stderr.splitlines()[-1]
        == failure.splitlines()[-1]
    )
    (tmp_path / "failed/checkpoint.safetensors").unlink()
    assert (
        "checkpoint.safetensors: cannot read"
        in dlm("train", "--resume", tmp_path / "failed", status=2).stderr
    )


def test_ranks_give_the_same_bytes_in_a_folder_that_a_kill_left(dlm, build, parent, tmp_path):
    skip_without_mpi(build / "dlm")
    tune = ["train", "--init", parent, "--steps", 4, "--threads", 1, "--out"]
    dlm(*tune, tmp_path / "alone")
    (tmp_path / "ranks").mkdir()
    (tmp_path / "ranks/.lock").write_text("checkpoint.safetensors\nrecipe.toml\n")
    for name in ("checkpoint.safetensors", "recipe.toml.partial"):
        (tmp_path / "ranks" / name).write_text("half")
    run("mpirun", "-n", 2, build / "dlm", *tune, tmp_path / "ranks")
    assert outcome(tmp_path / "ranks") == outcome(tmp_path / "alone")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("model.layers=3", "its model.layers is 2, not 3"),
        ("model.heads=4", "its model.heads is 2, not 4"),
        ("model.method=ar", 'its model.method is "clock", not "ar"'),
        ("model.tied=false", "tensor head.weight is missing; its model.tied is true, not false"),
        ("clock.latent=8", "not F32 [300, 8]; its clock.latent is 16, not 8"),
    ],
)
def test_another_network_is_refused_by_name(dlm, parent, tmp_path, assignment, message):
    errors = dlm("train", "--init", parent, "--set", assignment, "--out", tmp_path / "new", status=2).stderr
    assert message in errors and not (tmp_path / "new").exists()


def test_the_parents_tokenizer_overrules_the_recipes(dlm, parent):
    refusal = dlm("train", "--init", parent, "--set", "data.vocabulary=500", "--dry-run", status=2).stderr
    assert "has no effect" in refusal and "data.vocabulary is 300, not 500" in refusal
    network = sets("model.layers=2 model.width=32 model.heads=2")
    result = dlm("train", "clock-tiny", "--init", parent, *network, "--dry-run", "--json")
    assert "data.vocabulary is 300, not 2048" in result.stderr
    assert json.loads(result.stdout)["parameters"] == sum(
        values.size for values in weights_of(parent).values()
    )


def test_a_parent_that_is_not_aligned_stays_so(dlm, on_pairs, tmp_path):
    dlm(
        "train",
        "clock-tiny",
        *on_pairs,
        "--set",
        "model.aligned=false",
        "--steps",
        2,
        "--out",
        tmp_path / "a",
    )
    tune = ["--init", tmp_path / "a", *FROZEN, "--steps", 1, "--out", tmp_path / "b"]
    assert "model.aligned is false" in dlm("train", "clock-tiny", *on_pairs, *tune).stderr
    np.testing.assert_equal(weights_of(tmp_path / "b"), weights_of(tmp_path / "a"))


def test_pairs_go_on_from_plain_text_with_the_same_network(dlm, on_pairs, pairs_file, tmp_path):
    dlm(
        "train",
        "clock-tiny",
        "--data",
        pairs_file,
        "--target",
        "target",
        *SMALL,
        "--steps",
        2,
        "--out",
        tmp_path / "a",
    )
    dlm("train", "clock-tiny", *on_pairs, "--init", tmp_path / "a", "--steps", 1, "--out", tmp_path / "b")
    assert not recipe_of(tmp_path / "b")["model"]["aligned"]


def test_mdlm_starts_bd3lm(dlm, on_pairs, tmp_path):
    dlm("train", "mdlm-tiny", *on_pairs, "--steps", 2, "--out", tmp_path / "a")
    tune = ["--init", tmp_path / "a", *FROZEN[:2], "--steps", 1, "--out", tmp_path / "b"]
    dlm("train", "bd3lm-tiny", *on_pairs, *tune)
    np.testing.assert_equal(weights_of(tmp_path / "b"), weights_of(tmp_path / "a"))


def test_smoothie_keeps_its_table_and_its_positions_in_a_longer_context(dlm, on_pairs, other_pairs, tmp_path):
    old, new = tmp_path / "a", tmp_path / "b"
    lengths = sets("data.context=32 data.source_length=12 data.target_length=12")
    dlm("train", "smoothie-tiny", *on_pairs, *lengths, "--steps", 2, "--out", old)
    dlm(
        "train",
        "--init",
        old,
        "--data",
        other_pairs,
        "--set",
        "data.context=48",
        *FROZEN[:2],
        "--steps",
        1,
        "--out",
        new,
    )
    assert (new / "embeddings.safetensors").read_bytes() == (old / "embeddings.safetensors").read_bytes()
    before, after = weights_of(old), weights_of(new)
    assert all(np.array_equal(after[name][: len(values)], values) for name, values in before.items())
    assert after["positions.weight"][32:].std() > 0


def test_a_steep_schedule_does_not_overflow_the_exact_sum(dlm, build, other_pairs, tmp_path):
    """Its gradient is too large for the fine part of the sum."""
    steep = sets(
        "clock.gamma0=-11 clock.prior_warmup=5000",
        "train.batch=8 train.micro_batch=1 train.beta1=0 train.clip=0",
    )
    data = pairs_in(other_pairs)
    train = ["train", "clock-tiny", *data, *SMALL, *steep, "--steps", 1, "--threads", 1, "--out"]
    dlm(*train, tmp_path / "exact")
    dlm(*train, tmp_path / "fp32", "--set", "train.exact_sum=false")
    exact, fp32 = (
        weights_of(tmp_path / name, "checkpoint")["adam.first.schedule.shape"] for name in ("exact", "fp32")
    )
    assert np.abs(exact).max() > 2**22
    np.testing.assert_allclose(exact, fp32, atol=1e-5 * np.abs(fp32).max())
    skip_without_mpi(build / "dlm")
    run("mpirun", "-n", 3, build / "dlm", *train, tmp_path / "ranks")
    assert outcome(tmp_path / "ranks") == outcome(tmp_path / "exact")


def test_a_network_gradient_past_the_exact_sums_limit_is_named(dlm, other_pairs, tmp_path):
    steep = sets(
        "clock.gamma0=-16 clock.prior_warmup=1000000 clock.guess_weight=0 train.batch=8 train.micro_batch=1",
        "clock.window=8 clock.gamma1=6 model.aligned=false",
    )
    data = pairs_in(other_pairs)
    errors = dlm(
        "train", "clock-tiny", *data, *SMALL, *steep, "--steps", 1, "--out", tmp_path / "a", status=1
    ).stderr
    assert "it began in the sum of the micro-batches" in errors
