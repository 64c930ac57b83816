"""dlm eval's likelihoods, their errors, and the record of what they were measured on."""

import json
import math
import statistics

import pytest

from tests.jobs import objects_in, sets
from tests.stories import SENTENCES, train, write_lines

UNSEEN = ["boat red a sold baker The.", "My aunt sold a nurse."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stories")


@pytest.fixture(scope="module")
def joint(dlm, folder):
    return train(dlm, folder, "clock-tiny", 200, *sets("data.valid_share=0"))


@pytest.fixture(scope="module")
def exact(dlm, folder):
    return train(dlm, folder, "ar-tiny", 200, *sets("data.valid_share=0 data.context=16"))


@pytest.fixture
def evaluate(dlm, tmp_path):
    def run(model, texts, *flags, name="texts.txt"):
        output = dlm(
            "eval", model, "--data", write_lines(tmp_path / name, texts), "--json", "--threads", 1, *flags
        )
        return objects_in(output.stdout)

    return run


def test_a_sentences_bound_agrees_between_seeds_within_its_error(evaluate, joint):
    first, second = (evaluate(joint, SENTENCES[::4], "--each", "--seed", seed) for seed in (1, 2))
    assert all(0 < row["nats_standard_error"] <= 0.05 * row["nats"] for row in first + second)
    gaps = [
        (a["nats"] - b["nats"]) / math.hypot(a["nats_standard_error"], b["nats_standard_error"])
        for a, b in zip(first, second, strict=True)
    ]
    assert 0.6 < statistics.stdev(gaps) < 1.5
    # No model can give all the sentences more than a probability of 1 together.
    (whole,) = evaluate(joint, SENTENCES, "--error", 0.005)
    assert (whole["nats"] + 3 * whole["nats_draw_error"]) * whole["scored_tokens"] / len(
        SENTENCES
    ) > math.log(len(SENTENCES))


def test_a_text_of_many_nats_needs_few_draws_and_keeps_its_error(evaluate, joint):
    texts = [" ".join(reversed(" ".join(SENTENCES[i : i + 3]).split())) for i in range(0, 48, 3)]
    quick, close = (
        evaluate(joint, texts, "--each"),
        evaluate(joint, texts, "--each", "--error", 0.015, "--seed", 1),
    )
    assert (
        statistics.median(row["draws"] for row in quick)
        < 128
        < evaluate(joint, SENTENCES[:1], "--each")[0]["draws"]
    )
    gaps = [(a["nats"] - b["nats"]) / a["nats_standard_error"] for a, b in zip(quick, close, strict=True)]
    assert abs(statistics.mean(gaps)) < 1 and statistics.stdev(gaps) < 1.7


def test_one_row_has_the_error_of_its_draws(evaluate, joint):
    [a], [b] = (evaluate(joint, SENTENCES[:1], "--seed", seed) for seed in (1, 2))
    assert 0 < a["nats_standard_error"] == a["nats_draw_error"] <= 0.02 * a["nats"]
    assert a["nats"] == pytest.approx(b["nats"], abs=4 * math.sqrt(2) * a["nats_draw_error"])
    assert evaluate(joint, SENTENCES[:1], "--error", 0.5)[0]["draws"] < a["draws"]


def test_each_record_is_scored_in_order_whatever_is_beside_it(evaluate, joint):
    texts = [UNSEEN[0], SENTENCES[5], UNSEEN[1]]
    rows = evaluate(joint, texts, "--each")
    assert [(row["record"], row["text"], row["seen_in_training"]) for row in rows] == [
        (1, texts[0], False),
        (2, texts[1], True),
        (3, texts[2], False),
    ]
    for key in ("nats", "next_token_nats"):
        assert rows[1][key] < rows[2][key] < rows[0][key]
    assert evaluate(joint, texts[1:2], "--each", "--batch", 7) == [rows[1] | {"record": 1}]


def test_exact_likelihoods_are_probabilities_and_add_up(evaluate, joint, exact):
    for model, key, flags in [(exact, "nats", []), (joint, "next_token_nats", ["--error", 1])]:
        [whole], each = evaluate(model, SENTENCES, *flags), evaluate(model, SENTENCES, "--each", *flags)
        totals = [row[key] * row["scored_tokens"] for row in each]
        assert sum(totals) == pytest.approx(whole[key] * whole["scored_tokens"])
        assert 0.7 < sum(math.exp(-total) for total in totals) <= 1


def test_a_long_document_is_one_record(evaluate, exact):
    texts = [" ".join(SENTENCES[:9]), SENTENCES[0]]
    rows, [whole] = evaluate(exact, texts, "--each"), evaluate(exact, texts)
    assert [row["text"] for row in rows] == texts and rows[0]["nats_standard_error"] == 0
    assert whole["rows"] > 4 and whole["scored_bytes"] == len("".join(texts))


def test_a_result_says_where_it_came_from(evaluate, joint, exact):
    texts = [*SENTENCES[:9], *UNSEEN]
    [ours] = evaluate(exact, texts, "--seed", 4)
    assert (ours["rows"], ours["rows_seen_in_training"], ours["seed"], ours["weights"]) == (11, 9, 4, "ema")
    [raw] = evaluate(exact, texts, "--weights", "raw", name="renamed.txt")
    assert raw["weights_hash"] != ours["weights_hash"] and raw["perplexity_basis"] == ours["perplexity_basis"]
    assert evaluate(exact, texts[1:])[0]["perplexity_basis"] != ours["perplexity_basis"]
    [compared] = evaluate(joint, texts, "--baseline", exact)
    assert compared["baseline_bits_per_byte"] == ours["bits_per_byte"]
    gain = compared["bits_per_byte"] - ours["bits_per_byte"]
    assert compared["bits_per_byte_over_baseline"] == pytest.approx(gain)
    assert compared["bits_per_byte_over_baseline_low"] < gain < compared["bits_per_byte_over_baseline_high"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--outputs", "out"],
        ["--rouge-stem"],
        ["--python", "python3"],
        ["--error", 0.1],
        ["--each", "--save"],
        ["--set", "sample.temperature=2"],
        ["--sweep", "eta=0.5,0.9"],
    ],
)
def test_what_has_no_effect_is_refused(dlm, exact, folder, flags):
    result = dlm("eval", exact, "--data", folder / "stories.txt", *flags, status=2, cwd=folder)
    assert [flag for flag in flags if str(flag).startswith("--")][-1] in result.stderr and result.stdout == ""


def test_the_texts_unseen_in_training_are_also_scored_alone(evaluate, exact):
    [mixed], [unseen] = evaluate(exact, [UNSEEN[0], *SENTENCES[:5], UNSEEN[1]]), evaluate(exact, UNSEEN)
    for key in ("perplexity", "bits_per_byte"):
        assert mixed[key] < mixed[f"unseen_{key}"] == pytest.approx(unseen[key])
    assert "unseen_perplexity" not in unseen | evaluate(exact, SENTENCES)[0]


def test_a_model_of_plain_text_ranks_answers_in_one_pass(dlm, evaluate, joint, exact, tmp_path):
    first, second, *rest = SENTENCES[0].split()
    right, wrong = " ".join(rest), " ".join(reversed(rest))
    records = [{"q": f"{first} {second}", "a": [wrong, right]}, {"q": first, "a": second}]
    records.append({"q": first, "a": f"{second} {right}"})
    flags = ["--each", "--source", "q", "--target", "a"]
    for model in (joint, exact):
        rows = evaluate(model, map(json.dumps, records), *flags, name="answers.jsonl")
        assert [row["seen_in_training"] for row in rows] == [False, True, False, True]
        assert not any(row["perplexity_is_bound"] or row["cut"] for row in rows)
        bad, good, start, whole = (row["next_token_total_nats"] for row in rows)
        assert good < bad == rows[0]["total_nats"] and whole == pytest.approx(start + good, rel=1e-4)
    assert (
        evaluate(joint, map(json.dumps, records), *flags, "--error", 1, name="answers.jsonl")[0]["draws"] > 0
    )
    long = write_lines(tmp_path / "long.jsonl", [json.dumps({"q": " ".join(SENTENCES[:9]), "a": right})])
    assert "data.context is 16" in dlm("eval", exact, "--data", long, *flags, status=2).stderr
