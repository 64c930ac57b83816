"""A setting that the user gives, and that can have no effect, is refused."""

import re
import shutil
from pathlib import Path

import pytest

from tests.jobs import sets

STORED = Path(__file__).parents[1] / "stored"
PAIRS = f"--data {STORED}/format1/pairs.tsv --source source --target target"
TEXT = f"--data {STORED}/format1_documents/data"


@pytest.mark.parametrize(
    ("command", "key", "cause"),
    [
        ("train ar-tiny --set embeddings.table=gpt2", "embeddings.table", "the method is ar"),
        ("train ar-tiny --set clock.window=8", "clock.window", "the method is ar"),
        ("train replaid-tiny --set clock.shared_time=1", "clock.shared_time", "clock.kind is full"),
        ("train simplex-tiny --set smoothie.sigma_min=3", "smoothie.sigma_min", "the method is simplex"),
        ("train smoothie-tiny --set sample.temperature=5", "sample.temperature", "the method is smoothie"),
        ("train clock-tiny --set train.least_steps=9", "train.least_steps", "--minutes is not given"),
        (
            "train clock-tiny --minutes 1 --set train.least_steps=9 --set train.batch=8",
            "train.least_steps",
            "--minutes keeps a train.batch",
        ),
        ("train clock-tiny --source a", "data.source", "the data is the built-in task"),
        (f"train clock-tiny {PAIRS} --set data.pack=true", "data.pack", "pairs are never packed"),
        (f"train smoothie-tiny {TEXT} --set sample.repulsion=0.5", "sample.repulsion", "plain text has no"),
        (f"train clock-tiny {TEXT} --set model.aligned=true", "model.aligned", "plain text has no source"),
        (
            f"train clock-tiny {PAIRS} --valid x --set data.valid_share=0.5",
            "data.valid_share",
            "validation has",
        ),
        (
            f"train clock-tiny --data {STORED}/format1_aligned/data --set run.conditional=true",
            "run.conditional",
            "a run writes it",
        ),
        ("data x --tokenizer y --vocabulary 300 --out z", "data.vocabulary", "the tokenizer is named"),
        ("data x --print --valid-share 0.5", "data.valid_share", "no tokenizer or split is made"),
        ("embed x --set embeddings.learner=glove", "embeddings.learner", "the table is named"),
        ("embed x --set model.layers=3", "model.layers", "only training reads it"),
    ],
)
def test_an_idle_setting_is_refused_with_its_cause(dlm, tmp_path, command, key, cause):
    out = ["--out", "run"] if command.startswith("train") else []
    errors = dlm(*command.split(), *out, status=2, cwd=tmp_path).stderr
    assert f"{key} has no effect, since {cause}" in errors and errors.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_recipe_file_is_held_to_the_keys_that_its_writer_chose(dlm, tmp_path):
    path = tmp_path / "mine.toml"

    def plan(text, *flags, status=0):
        path.write_text(text)
        return dlm("train", path, *PAIRS.split(), *flags, "--dry-run", status=status).stderr

    own = 'base = "clock-tiny"\n[clock]\nwindow = 9\n'
    plan(own)
    plan(own + "[train]\nleast_steps = 9\n")
    plan(own, "--minutes", 1, *sets("train.least_steps=9"))
    assert "mine.toml:3: clock.window has no effect" in plan(own, *sets("model.method=ar"), status=2)
    listing = dlm("recipes", "ar-tiny").stdout
    plan(listing.replace("layers = 4", "layers = 2"))
    assert "clock.window has no effect" in plan(listing.replace("window = 4", "window = 9"), status=2)
    plan((STORED / "format1_smoothie/recipe.toml").read_text().replace("temperature = -1", "temperature = 5"))


def test_our_keys_are_marked_and_follow_the_papers(dlm):
    tables = dlm("recipes", "--keys").stdout.split("\n\n")
    marks = [["# ours: " in line for line in table.splitlines()] for table in tables]
    assert all(table == sorted(table) for table in marks)
    ours = set(re.findall(r"^(\w+) = .*# ours: ", "\n".join(tables), re.MULTILINE))
    assert {"aligned", "shared_time", "copying_start", "end_threshold"} <= ours and "sigma_min" not in ours


@pytest.mark.parametrize(("key", "kept"), [("window", 2), ("rare_count", 4)])
def test_a_retired_key_is_refused_unless_a_file_has_its_one_value(dlm, tmp_path, key, kept):
    message = f"embeddings.{key} is retired, and is always {kept}"
    errors = dlm("train", "smoothie-tiny", *sets(f"embeddings.{key}=7"), "--dry-run", status=2).stderr
    assert message in errors and errors.count("\n") == 1
    path = tmp_path / "mine.toml"
    path.write_text(f"[embeddings]\n{key} = 7\n")
    assert f"mine.toml:2: {message}" in dlm("recipes", path, status=2).stderr
    path.write_text(f"[embeddings]\n{key} = {kept}\n")
    assert not dlm("recipes", path).stderr


def test_a_run_stored_with_other_values_of_the_retired_keys_is_whole(dlm, tmp_path):
    same, other = (shutil.copytree(STORED / "format1_smoothie", tmp_path / name) for name in "ab")
    for key, kept in (("window", 2), ("rare_count", 4)):
        for name, form in (("recipe.toml", "\n{} = {}\n"), ("history.jsonl", '"embeddings.{}":"{}"')):
            text = (other / name).read_text()
            assert form.format(key, kept) in text
            (other / name).write_text(text.replace(form.format(key, kept), form.format(key, 7)))
    for run in (same, other):
        assert "retired" not in dlm("train", "--resume", run, "--stop-at", 1202, cwd=run).stderr
        assert dlm("sample", run, "--prompt", "two five").stdout == "dos cinco\n"
    assert (same / "model.safetensors").read_bytes() == (other / "model.safetensors").read_bytes()
