"""dlm eval's sweeps, and the samplers that they compare, on a run of the built-in task."""

import json
import shutil

import pytest

from tests.jobs import lines_of, objects_in, pairs_in, sets
from tests.stories import train, write_lines


@pytest.fixture(scope="module")
def run(dlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    small = sets("model.layers=1 model.width=32 model.heads=2 train.batch=8 train.learning_rate=0.01")
    quick = sets("train.warmup=5 train.valid_rows=0 train.samples=0 sample.max_tokens=24")
    dlm("train", "clock-tiny", *small, *quick, "--steps", 120, "--threads", 1, "--out", folder)
    return folder


def evaluate(dlm, run, *flags):
    return objects_in(dlm("eval", run, "-n", 12, "--json", *flags).stdout)


def test_each_row_of_a_sweep_is_what_that_setting_gives_alone(dlm, run):
    rows = evaluate(dlm, run, "--sweep", "eta=0.2, 1", "--sweep", "steps=2,8")
    assert [(row["sample.threshold"], row["sample.updates"]) for row in rows] == [
        (0.2, 2),
        (0.2, 8),
        (1, 2),
        (1, 8),
    ]
    assert rows[1]["nfe"] < rows[3]["nfe"] > rows[2]["nfe"]
    (alone,) = evaluate(dlm, run, "--sampler", "confidence", "--eta", 0.2, "--steps", 8)
    for key in ("perplexity", "bits_per_byte", "pass_at_1", "nfe", "sampler"):
        assert rows[1][key] == alone[key]
    assert all(row["tokens_per_second"] > 0 and row["first_token_seconds"] > 0 for row in rows)


def test_outputs_are_each_settings_samples(dlm, run, pairs, pairs_file, tmp_path):
    flags = [
        "--data",
        pairs_file,
        "--source",
        "source",
        "--target",
        "target",
        "--sweep",
        "sampler=ar,standard",
    ]
    evaluate(dlm, run, *flags, "--outputs", tmp_path / "texts")
    sources = "".join(source + "\n" for source, _ in pairs[:12])
    expected = [
        {"text": json.loads(line)["text"], "setting": setting}
        for setting, sampler in enumerate(["ar", "standard"])
        for line in dlm(
            "sample", run, "--input", "-", "--sampler", sampler, "--json", input=sources
        ).stdout.splitlines()
    ]
    known = [{"source": source, "references": [target]} for source, target in pairs[:12]] * 2
    assert lines_of(tmp_path / "texts") == [line | pair for line, pair in zip(expected, known, strict=True)]
    (tmp_path / "same").write_text(
        "".join(json.dumps({"text": line["text"] + " x"}) + "\n" for line in expected[:12])
    )
    score = ["score", "--hyp", tmp_path / "texts", "--ref", tmp_path / "same", "--json"]
    assert dlm(*score).stdout == dlm(*score, "--hyp-field", "text").stdout
    assert "cannot write" in dlm("eval", run, "--outputs", tmp_path / "absent/texts", status=2).stderr


def test_outputs_replace_only_earlier_outputs(dlm, run, tmp_path):
    mine, texts = tmp_path / "mine.jsonl", tmp_path / "texts.jsonl"
    mine.write_text('{"text": "red stone"}\n')
    for _ in range(2):
        evaluate(dlm, run, "--outputs", texts)
    (tmp_path / "link").symlink_to(texts)
    reads = ["--data", texts, "--source", "setting", "--target", "text"]
    for path, flags in [(mine, []), (run / "model.safetensors", []), (tmp_path / "link", reads)]:
        before = path.read_bytes()
        assert "give another name" in dlm("eval", run, *flags, "--outputs", path, status=2).stderr
        assert path.read_bytes() == before
    assert "not a file of verdicts" in dlm("eval", run, "--programs", "--verdicts", texts, status=2).stderr


def test_pairs_are_compared_with_copying_and_with_another_run(dlm, run, pairs_file, tmp_path):
    data = pairs_in(pairs_file)
    other = train(dlm, tmp_path, "ar-tiny", 60, *data, *sets("data.valid_share=0.2"))
    [ours], [theirs] = evaluate(dlm, other, *data, "--baseline", run), evaluate(dlm, run, *data)
    [copied] = evaluate(dlm, other, *data, "--copy")
    for key in ("bleu", "rouge1", "rougeL"):
        assert (ours[f"copy_{key}"], ours[f"baseline_{key}"]) == (copied[key], theirs[key])
        assert ours[f"{key}_over_copy"] == pytest.approx(ours[key] - copied[key])
    assert ours["rouge1_over_copy_high"] < 0 and "copying" in dlm("eval", other).stdout
    assert ours["sources_seen_in_training"] > 0 == ours["baseline_sources_seen_in_training"]
    assert "baseline_perplexity" not in ours  # the tokenizers differ
    assert "its test text is not" in dlm("eval", other, "--baseline", run, status=2).stderr


def test_the_sources_unseen_in_training_are_also_scored_alone(dlm, pairs_file, tmp_path):
    header, *rows = pairs_file.read_text().splitlines()
    fresh = [f"never seen {row}" for row in rows[:6]]
    mixed = write_lines(tmp_path / "mixed.tsv", [header, *rows[:2], *fresh, *rows[2:6]])
    run = train(dlm, tmp_path, "ar-tiny", 30, *pairs_in(pairs_file), *sets("data.valid_share=0"))
    [both], [alone] = (
        evaluate(dlm, run, *pairs_in(data))
        for data in (mixed, write_lines(tmp_path / "fresh.tsv", [header, *fresh]))
    )
    assert (both["sources_seen_in_training"], alone["sources_seen_in_training"]) == (6, 0)
    for key in ("perplexity", "bleu", "rouge1"):
        assert both[f"unseen_{key}"] == pytest.approx(alone[key], rel=1e-4)
    assert both["copy_rouge1"] != both["copy_unseen_rouge1"] == pytest.approx(alone["copy_rouge1"])
    assert "6 of 12 sources unseen" in dlm("eval", run, *pairs_in(mixed)).stdout


def test_a_sweep_prints_a_table_and_saves_its_rows(dlm, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    table = dlm("eval", copy, "-n", 4, "--sweep", "sampler=ssd,ar", "--save").stdout.splitlines()[-3:]
    assert table[0].split() == [
        "sample.sampler",
        "nfe",
        "pass_at_1",
        "tokens_per_second",
        "first_token_seconds",
    ]
    saved = lines_of(copy / "evaluations.jsonl")
    assert [row.split()[:2] for row in table[1:]] == [[row["sampler"], f"{row['nfe']:.2f}"] for row in saved]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("eta", "expected KEY=A,B"),
        ("eta=0.5,", "a value is empty"),
        ("eta=0.5,7", "--sweep sample.threshold=7: sample.threshold must be a number from 0 to 1"),
        ("delta=0.1,1", "sample.delta has no effect"),
        ("greedy_noise=0,1 temperature=1", "sample.greedy_noise has no effect"),
        ("eta=0.5,0.9 sampler=standard,ar", "sample.threshold has no effect"),
        ("model.width=8,16", "only sample.* keys"),
        ("topk=1,2", "the nearest is sample.top_k"),
        ("sampler=ar,ddpm", "the sampler ddpm does not fit the method clock"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_work(dlm, run, sweep, message):
    result = dlm("eval", run, *(f"--sweep={one}" for one in sweep.split()), status=2)
    assert message in result.stderr and result.stdout == ""


def test_on_500_prompts_speculation_writes_the_greedy_text(dlm, run):
    prompts = "".join(
        f"Sam has {i} crates with {i % 23} beads in each. {'How many? ' * (i % 4)}\n" for i in range(500)
    )
    drafted, plain = (
        objects_in(dlm("sample", run, "--json", *flags, input=prompts).stdout)
        for flags in (["--sampler", "ssd", "--batch", 7], ["--sampler", "ar"])
    )
    assert len(plain) == 500
    assert [(row["text"], row["tokens"]) for row in drafted] == [
        (row["text"], row["tokens"]) for row in plain
    ]
    assert sum(row["nfe"] for row in drafted) < sum(row["nfe"] for row in plain)
