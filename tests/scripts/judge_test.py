"""scripts/judge.py with small judges. Needs scripts/requirements-judge.txt and the model hub."""

import argparse
import json
import math
import sys

import pytest

from scripts import judge as tool
from tests.jobs import objects_in

GPT = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"  # class 0 is "negative"
SENTENCES = ["The cat sat on the mat.", "It rained all day, so we stayed at home and read.", "I love this."]


def fetch(name):
    """Skips the test where the model cannot be had."""
    transformers = pytest.importorskip("transformers")
    try:
        return transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    except OSError:
        pytest.skip(f"cannot download {name}")


@pytest.fixture
def judge(tmp_path, monkeypatch, capsys):
    """Runs the tool in this process, to import its packages once. A list of texts becomes a file."""

    def run(*arguments, status=0, row=0):
        words = ["judge.py"]
        for i, argument in enumerate(arguments):
            path = tmp_path / f"{i}.jsonl"
            if isinstance(argument, list):
                path.write_text("".join(json.dumps({"text": text}) + "\n" for text in argument))
            words.append(str(path if isinstance(argument, list) else argument))
        monkeypatch.setattr(sys, "argv", [*words, "--device", "cpu"])
        capsys.readouterr()
        assert tool.main() == status
        output = capsys.readouterr()
        return output.err if status else objects_in(output.out)[row]

    return run


def test_perplexity_is_the_judges_own_loss_without_padding(judge):
    tokenizer, _ = fetch(GPT)
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(GPT)
    rows = [tokenizer(text, return_tensors="pt").input_ids for text in SENTENCES]
    loss = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    expected = math.exp(loss / sum(ids.numel() - 1 for ids in rows))
    result = judge("perplexity", "--hyp", [*SENTENCES, ""], "--judge", GPT)
    assert result["generative_perplexity"] == pytest.approx(expected, rel=1e-4)


def test_a_sweeps_settings_are_judged_apart(judge, tmp_path):
    fetch(GPT)
    settings = [SENTENCES, ["zx qq zx", ""], [""]]
    lines = [{"text": text, "setting": i} for i, texts in enumerate(settings) for text in texts]
    (tmp_path / "outputs").write_text("".join(json.dumps(line) + "\n" for line in lines))
    results = judge("perplexity", "--hyp", tmp_path / "outputs", "--judge", GPT, row=slice(None))
    for i in (0, 1):
        assert results[i] == judge("perplexity", "--hyp", settings[i], "--judge", GPT) | {"setting": i}
    assert results[1]["empty_texts"] == 1 and "generative_perplexity" not in results[2]


def test_mauve_is_the_packages(judge):
    mauve = pytest.importorskip("mauve")
    tokenizer, model = fetch(GPT)
    human = [f"{name} ate {n} pears." for name in ("Ann", "Bo", "The old man") for n in range(2, 10)]
    ours = human[:12] + [f"zx {n} qq" for n in range(12)]

    def features(texts):
        rows = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
        return mauve.utils.featurize_tokens_from_model(model, rows, batch_size=1).numpy()

    expected = 100 * mauve.compute_mauve(p_features=features(ours), q_features=features(human)).mauve
    assert expected < 90
    assert judge("mauve", "--hyp", ours, "--ref", human, "--judge", GPT)["mauve"] == pytest.approx(expected)


def test_generation_is_both_and_reads_its_references_once(judge, tmp_path):
    pytest.importorskip("mauve")
    fetch(GPT)
    human = [f"{name} ate {n} pears." for name in ("The old man", "Ann", "Bo") for n in range(2, 10)]
    flags = ["--hyp", human[:10] + [f"zx {n} qq" for n in range(10)], "--judge", GPT]
    expected = judge("perplexity", *flags) | judge("mauve", *flags, "--ref", human[:20])
    for _ in range(2):
        result = judge("generation", *flags, "--ref", human, "-n", 20, "--cache", tmp_path / "kept")
        for key in ("mauve", "generative_perplexity", "generative_perplexity_error"):
            assert result[key] == pytest.approx(expected[key])
    assert len(list((tmp_path / "kept").iterdir())) == 1


def test_bertscore_is_the_packages(judge, tmp_path, monkeypatch):
    bert_score = pytest.importorskip("bert_score")
    tokenizer, model = fetch(CLASSIFIER)
    tokenizer.model_max_length = int(1e30)  # how transformers marks a tokenizer that states no limit
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "judge")
    monkeypatch.chdir(tmp_path)
    first, second = ["A cat is on a mat.", "Rain.", "Yes."], ["", SENTENCES[1], ""]
    close = bert_score.score(SENTENCES[:1], first[:1], model_type=CLASSIFIER, num_layers=2)[2].item()
    flags = ["--ref", first, second, "--judge", "judge", "--layer", 2]
    result = judge("bertscore", "--hyp", [*SENTENCES[:2], ""], *flags)
    assert result["bertscore"] == pytest.approx(100 * (close + 1 + 0) / 3, abs=1e-3)


def test_j_score_multiplies_its_three_parts(judge, tmp_path):
    sentencepiece, torch = pytest.importorskip("sentencepiece"), pytest.importorskip("torch")
    fetch(CLASSIFIER)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["awful film wonderful"]),
        model_prefix=str(tmp_path / "sim.sp.30k"),
        model_type="word",
        vocab_size=6,
    )
    vocabulary = {"UUUNKKK": 0, "▁awful": 1, "▁film": 2, "▁wonderful": 3}
    weights = {"embedding.weight": torch.eye(4)}
    torch.save(
        {"state_dict": weights, "vocab_words": vocabulary, "args": argparse.Namespace()}, tmp_path / "sim.pt"
    )
    flags = ["--hyp", ["Awful film", "wonderful film"], "--source", ["film", "wonderful film"]]
    flags += ["--similarity", tmp_path, "--toxicity-judge", CLASSIFIER, "--fluency-judge", CLASSIFIER]
    cosine = 100 * math.sqrt(0.5)
    result = judge("j-score", *flags)
    assert [result[key] for key in ("sta", "fl", "sim", "j_score")] == pytest.approx(
        [50, 50, (cosine + 100) / 2, cosine / 2]
    )
    assert judge("j-score", *flags, "--product", "smoothie")["j_score"] == pytest.approx(cosine / 4)


def test_diversity_counts_spacys_tokens(judge):
    pytest.importorskip("spacy")
    result = judge("diversity", "--hyp", ["I don't know", "I don't care"])  # I, do, n't, know
    assert result["diversity"] == pytest.approx(100 * 4 / 6 * 3 / 4)
    assert "undefined" in judge("diversity", "--hyp", ["ok"] * 100, status=2)


def test_bad_input_is_named(judge, tmp_path):
    (tmp_path / "samples").write_text('{"text": "a"}\n{"nfe": 1}\n')
    assert "samples: line 2" in judge("perplexity", "--hyp", tmp_path / "samples", status=2)
    assert "absent" in judge("perplexity", "--hyp", tmp_path / "absent", status=2)
