"""dlm sample --gap, and --best-of."""

import json
import re
from collections import Counter

import pytest

from tests.jobs import objects_in, pairs_in, sets
from tests.stories import SENTENCES, train

CANVAS = "data.target_length=9"


@pytest.fixture(scope="module")
def teller(dlm, tmp_path_factory):
    return train(dlm, tmp_path_factory.mktemp("teller"), "mdlm-tiny", 300, *sets(CANVAS))


@pytest.fixture
def sample(dlm):
    return lambda *flags, **options: objects_in(
        dlm("sample", *flags, "--json", "--threads", 1, **options).stdout
    )


def test_a_gap_agrees_with_what_follows_it(sample, teller):
    prompts = ["_ aunt _ a red _.", "The _ lost _ green kite."]
    rows = sample(teller, "--input", "-", "--gap", "_", "-n", 20, input="\n".join(prompts))
    assert sum(row["text"] in SENTENCES for row in rows) >= 34
    assert len({row["text"] for row in rows}) >= 8
    assert [row["nfe"] for row in rows] == [3] * 20 + [2] * 20


@pytest.mark.parametrize("method", ["mdlm", "replaid", "smoothie", "embedding", "simplex"])
def test_known_tokens_stay_and_no_gap_ends_the_text(dlm, sample, tmp_path, method):
    run = train(dlm, tmp_path, f"{method}-tiny", 60, *sets(CANVAS))
    # Training has only ever shown an end token where the last gap is.
    flags = ["--prompt", "A sailor <> a red kite. <>", "--gap", "<>", "-n", 5]
    rows = sample(run, *flags)
    assert rows == sample(run, *flags, "--batch", 2)
    for row in rows:
        assert re.fullmatch(r"A sailor.+ a red kite\..+", row["text"], re.DOTALL) and row["tokens"] == 8
    assert (
        "has 11 tokens, and only 10 fit"
        in dlm("sample", run, "--prompt", "_" * 11, "--gap", "_", status=2).stderr
    )
    assert "a prompt has no _" in dlm("sample", run, "--prompt", "A sailor", "--gap", "_", status=2).stderr


@pytest.mark.parametrize("method", ["ar", "clock", "bclock", "bd3lm", "setdlm"])
def test_a_method_that_writes_from_the_left_refuses_gaps(dlm, tmp_path, method):
    run = train(dlm, tmp_path, f"{method}-tiny", 1)
    assert "needs a whole canvas" in dlm("sample", run, "--prompt", "A _", "--gap", "_", status=2).stderr


def test_the_best_is_the_draw_that_agrees_most(dlm, sample, teller):
    def agreement(one, other):
        return 2 * (one & other).total() / (one.total() + other.total())

    draws, chosen = sample(teller, "-n", 40), sample(teller, "-n", 8, "--best-of", 5, "--batch", 3)
    texts = "".join(json.dumps(row["text"]) + "\n" for row in draws)
    lines = dlm("tokenize", "--tokenizer", teller, "--quoted", input=texts).stdout.splitlines()
    grams = [Counter([*ids, *zip(ids, ids[1:], strict=False)]) for ids in map(str.split, lines)]
    for first, best in zip(range(0, 40, 5), chosen, strict=True):
        own = range(first, first + 5)
        totals = {draws[i]["text"]: sum(agreement(grams[i], grams[j]) for j in own) for i in own}
        assert totals[best["text"]] == pytest.approx(max(totals.values()))
        assert best["nfe"] == sum(draws[i]["nfe"] for i in own)


@pytest.mark.parametrize("method, noise", [("smoothie", "delta"), ("ar", "temperature")])
def test_best_of_chooses_its_noise_unless_that_is_given(dlm, pairs_file, tmp_path, method, noise):
    run = train(dlm, tmp_path, f"{method}-tiny", 2, *pairs_in(pairs_file), *sets("sample.max_tokens=4"))

    def noises(*flags):
        rows = objects_in(dlm("eval", run, "--data", pairs_file, "-n", 2, "--json", *flags).stdout)
        return [float(re.search(rf"\b{noise} ?= ?([\d.]+)", row["sample_settings"])[1]) for row in rows]

    alone, several = noises("--sweep", "best_of=1,3")
    assert alone <= 0.1 < several == noises("--best-of", 3)[0]
    assert noises("--best-of", 3, *sets(f"sample.{noise}=0.25")) == [0.25]
    assert "--gap needs" in dlm("sample", run, "--prompt", "red _", "--gap", "_", status=2).stderr
