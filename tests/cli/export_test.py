"""What `dlm export --format transformers` refuses. transformers_test.py opens what it writes."""

import pytest

from tests.jobs import pairs_in, sets
from tests.stories import train

LLAMA = "model.network=llama model.logit_cap=0"


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("ar-tiny", "model.logit_cap=0", "model.network is dit"),
        ("ar-tiny", "model.network=llama", "model.logit_cap"),
        ("ar-tiny", LLAMA, "model.aligned"),
        ("clock-tiny", f"{LLAMA} clock.joint_weight=0", "not trained to predict the next token"),
        ("smoothie-tiny", "", "this smoothie model"),
    ],
)
def test_a_model_that_would_have_other_logits_is_refused(dlm, pairs_file, tmp_path, recipe, settings, cause):
    run = train(dlm, tmp_path, recipe, 1, *pairs_in(pairs_file), *sets(settings))
    refusal = dlm("export", run, "--format", "transformers", "--out", tmp_path / "out", status=2)
    assert cause in refusal.stderr and not (tmp_path / "out").exists()


def test_an_export_converts_back_to_the_same_weights_and_replaces_nothing(dlm, tmp_path):
    run, out = train(dlm, tmp_path, "ar-tiny", 5, *sets(LLAMA)), tmp_path / "out"
    dlm("export", run, "--format", "transformers", "--out", out)
    dlm("export", run, "--format", "transformers", "--out", out, status=2)
    stories = ["--data", tmp_path / "stories.txt"]
    dlm("train", "ar-tiny", "--init", out, *stories, "--steps", 0, "--out", tmp_path / "back")
    first, second = (
        dlm("eval", model, *stories, "--each", "-n", 3).stdout for model in (run, tmp_path / "back")
    )
    assert first.replace(", seen in training", "") == second.replace(", seen in training", "")
