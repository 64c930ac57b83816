"""`dlm score` against the standard packages."""

import csv
import itertools
import json
import math
import random
import re
import warnings
from statistics import mean

import pytest
import sacrebleu
from nltk.stem.porter import PorterStemmer
from nltk.translate.bleu_score import sentence_bleu
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.significance import PairedTest
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from tests.jobs import objects_in
from tests.sample_files import chat, json_lines, table

ROUGES = ["rouge1", "rouge2", "rougeL"]
PIECES = [
    *"the The cat cats running ran relational dying 3.14 1,000 4-5 x-ray it's U.S. ...".split(),
    *"&amp; &lt; &quot; &amp;gt; <skipped> İs \u212a ß naïve 日本語 🙂".split(),
    *".,-()$%/\"'`_7 \t\n\x1c\x85\xa0\u2003\u200b",
    "-\n",
]


def write_samples(path, texts):
    path.write_text("".join(json.dumps({"text": text, "nfe": 1}) + "\n" for text in texts))
    return path


@pytest.fixture
def score(dlm, tmp_path):
    def run(hypotheses, streams, *flags):
        files = [write_samples(tmp_path / f"{i}.jsonl", t) for i, t in enumerate([hypotheses, *streams])]
        references = ["--ref", *files[1:]] if streams else []
        return json.loads(dlm("score", "--hyp", files[0], *references, "--json", *flags).stdout)

    return run


def awkward_corpus(seed, rows=150):
    """Hypotheses and three streams of references, of which the last two have gaps."""
    rng = random.Random(seed)

    def variation(pieces):
        kept = [piece if rng.random() < 0.9 else rng.choice(PIECES) for piece in pieces if rng.random() < 0.9]
        return "".join(piece + rng.choice(["", " ", " "]) for piece in kept)

    bases = [rng.choices(PIECES, k=rng.randrange(25)) for _ in range(rows)]
    first = ["a " + variation(base) for base in bases]
    others = [["a " + variation(base) if rng.random() < 0.6 else "" for base in bases] for _ in range(2)]
    return [variation(base) for base in bases], [first, *others]


def standard_scores(hypotheses, streams, stem):
    gapped = [[text or None for text in stream] for stream in streams]
    scorer = RougeScorer(ROUGES, use_stemmer=stem)
    rows = zip(hypotheses, *streams, strict=True)
    best = [scorer.score_multi([text for text in references if text], ours) for ours, *references in rows]
    scores = {key: 100 * mean(row[key].fmeasure for row in best) for key in ROUGES}
    return scores | {"bleu": sacrebleu.corpus_bleu(hypotheses, gapped).score}


def assert_standard(score, hypotheses, streams, stem=False):
    ours = score(hypotheses, streams, *["--rouge-stem"] * stem)
    expected = standard_scores(hypotheses, streams, stem)
    assert {key: ours[key] for key in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("stem", [False, True])
def test_awkward_text_scores_as_in_the_standard_packages(score, stem):
    assert_standard(score, *awkward_corpus(seed=stem), stem)


@pytest.mark.parametrize("hypothesis", ["", "a b", "a x c y e", "v w x y z", "a b c d", "a a a a a a a"])
def test_smoothing_brevity_and_clipping(score, hypothesis):
    assert_standard(score, [hypothesis], [["a b c d e"], ["a a b"]])


def test_stems_are_nltks(score):
    roots = "a b y sk ty hop fil agre tann fall fizz box relat gener contr ana theo employ syzyg"
    endings = """s sses ies ied eed ed ing y ational tional enci ancy izer bly ally ently ely ously ization
        ator alism iveness fulness ousness ality ivity bility fully logy icate ative alize icity ical ful
        ness ance er ic able ible ant ement ment ent sion tion ion ou ism ate ous ive ize e oll"""
    parts = itertools.product(roots.split(), endings.split(), ["", "s", "ed", "ing", "ly", "ally"])
    words = ["".join(part) for part in parts] + "skies dying news innings outings howe proceed".split()
    stems = list(map(PorterStemmer().stem, words))
    assert_standard(score, words, [stems], stem=True)


def test_real_text_scores_as_in_the_standard_packages(score, real_data):
    with open(real_data / "paradetox/paradetox.tsv", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))[:1000]
    streams = [[row[f"neutral{i}"].strip() for row in rows] for i in (1, 2, 3)]
    assert_standard(score, [row["toxic"] for row in rows], streams, stem=True)


def test_paradetox_bleu_is_nltks_over_characters(score):
    hypotheses, (references, *_) = awkward_corpus(seed=2)
    pairs = [pair for pair in zip(hypotheses, references, strict=True) if min(map(len, pair)) > 3]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about sentences with no matching 4-gram
        expected = 100 * mean(sentence_bleu([reference], ours) for ours, reference in pairs)
    ours = score(hypotheses, [references], "--bleu", "paradetox")
    assert ours["bleu"] == pytest.approx(expected, abs=1e-9)
    assert f"skipping {len(hypotheses) - len(pairs)} " in ours["bleu_protocol"]


def test_bleu_over_a_tokenizers_tokens(score, tmp_path):
    hypotheses, (references, *_) = awkward_corpus(seed=3)
    byte_symbols = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    symbols = [*byte_symbols, "at"]
    model = {"type": "BPE", "vocab": {symbol: i for i, symbol in enumerate(symbols)}, "merges": ["a t"]}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    end = {"id": len(symbols), "content": "<|endoftext|>", "special": True}
    end |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    description = {
        "version": "1.0",
        "added_tokens": [end],
        "model": model,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))

    def ids(texts):
        return [" ".join(token.hex() for token in re.findall(b"(?s)at|.", text.encode())) for text in texts]

    expected = sacrebleu.corpus_bleu(
        ids(hypotheses), [ids(references)], tokenize="none", smooth_method="none"
    )
    ours = score(hypotheses, [references], "--bleu", "tokens", "--bleu-tokenizer", tmp_path)
    assert ours["bleu"] == pytest.approx(expected.score, abs=1e-9)


def test_diversity_needs_no_references(score):
    texts = awkward_corpus(seed=4)[0] + ["the cat ran and ran"] * 30
    expected = 100
    for n in (2, 3, 4):
        lines = [Tokenizer13a()(text.rstrip()).split() for text in texts]
        ngrams = [tuple(words[i : i + n]) for words in lines for i in range(len(words) - n + 1)]
        expected *= len(set(ngrams)) / len(ngrams)
    ours = score(texts, [])
    assert ours["diversity"] == pytest.approx(expected) and "bleu" not in ours


@pytest.mark.parametrize("texts", [["", "", ""], ["ok"] * 100, ["ok"] * 99 + ["one two three four five"]])
def test_diversity_is_undefined_for_short_texts(dlm, score, texts):
    assert "undefined" in dlm("score", "--hyp", "-", input="\n".join(texts) + "\n", status=2).stderr
    assert "diversity" not in score(texts, [["ok"] * len(texts)])


@pytest.mark.parametrize(
    "text",
    [
        "Кошка сидит на ковре весь день",
        "今天天气很好",
        "コーヒーをください",
        "สวัสดีครับ",
        "좋은 아침입니다",
        "मैं ठीक हूँ",
        "مَرْحَبًا بِكُمْ",
    ],
)
def test_equal_texts_score_100_in_any_script(score, text):
    for texts in ([text], [text, *["the quick brown fox jumps over the lazy dog"] * 50]):
        ours = score(texts, [texts])
        assert [ours[key] for key in ["bleu", *ROUGES]] == pytest.approx([100] * 4)
        assert "any script" in ours["rouge1_protocol"]


def test_other_scripts_score_as_their_transliteration(score):
    rng = random.Random(5)
    rows = [[rng.choices(range(6), k=rng.randint(4, 150)) for _ in range(20)] for _ in range(2)]

    def spelt(letters, gap):
        hypotheses, references = ([gap.join(letters[i] for i in row) for row in side] for side in rows)
        return hypotheses, [references]

    expected = standard_scores(*spelt("abcdef", " "), stem=False)
    for letters, gap in [("абвгде", " "), ("天地玄黄宇宙", "")]:
        ours = score(*spelt(letters, gap))
        assert {key: ours[key] for key in expected} == pytest.approx(expected)


def test_very_long_lines(dlm, score, tmp_path):
    words = [f"w{i % 997}" for i in range(100_000)]
    kept = [word for i, word in enumerate(words) if i % 4]
    assert score([" ".join(kept)], [[" ".join(words)]])["rougeL"] == pytest.approx(100 * 2 * 0.75 / 1.75)
    (tmp_path / "long").write_text("a " * 300_000)
    assert "262144" in dlm("score", "--hyp", "long", "--ref", "long", status=2, cwd=tmp_path).stderr


def test_spelt_line_breaks_are_line_breaks(dlm, score, tmp_path):
    def score_lines(texts, references, *flags):
        lines = "".join(text.replace("\n", "\\n") + "\n" for text in texts)
        path = write_samples(tmp_path / "references.jsonl", references)
        return json.loads(dlm("score", "--hyp", "-", "--ref", path, "--json", *flags, input=lines).stdout)

    poems, others = ["roses are red\nviolets are blue"], ["roses are red\nand violets are blue"]
    assert score_lines(poems, others) == score(poems, [others])
    for texts in (['x = 1\nprint("a\\n", "\\t")'], ["so \\frac a b \\neq c"]):
        assert score_lines(texts, texts)["bleu"] == pytest.approx(100)
    program = 'def simple_math_problem():\n    """It\'s\n    so."""  # it\'s\n    return len("a\\nb")'
    assert score_lines([program], ["3"], "--programs", "--allow-unconfined")["pass_at_1"] == 100


def test_a_sweeps_settings_are_scored_apart(dlm, score, tmp_path):
    hypotheses, (references, others, _) = awkward_corpus(seed=6, rows=20)
    lines = [{"text": text, "setting": i} for i, texts in enumerate([hypotheses, others]) for text in texts]
    (tmp_path / "outputs.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    files = ["--hyp", tmp_path / "outputs.jsonl", "--ref", write_samples(tmp_path / "r.jsonl", references)]
    assert objects_in(dlm("score", *files, "--json").stdout) == [
        score(texts, [references]) | {"setting": i} for i, texts in enumerate([hypotheses, others])
    ]


@pytest.mark.parametrize("errors", [0.2, 0.215, 0.3])
def test_the_paired_bootstrap_is_sacrebleus(score, tmp_path, errors):
    rng = random.Random(7)
    references = [[f"w{rng.randrange(50)}" for _ in range(rng.randint(5, 20))] for _ in range(300)]
    ours, theirs, references = (
        [" ".join("x" if rng.random() < share else word for word in words) for words in references]
        for share in (0.2, errors, 0)
    )
    systems = [("theirs", theirs), ("ours", ours)]
    expected = PairedTest(systems, {"BLEU": sacrebleu.BLEU()}, [references], "bs", 4000)()[1]["BLEU"]
    result = score(ours, [references], "--baseline", write_samples(tmp_path / "theirs.jsonl", theirs))
    assert result["bleu_over_baseline"] == pytest.approx(expected[1].score - expected[0].score)
    assert result["bleu_over_baseline_p_value"] == pytest.approx(expected[1].p_value, abs=0.04)
    assert 1.96 * result["bleu_standard_error"] == pytest.approx(expected[1].ci, rel=0.1)
    width = result["bleu_over_baseline_high"] - result["bleu_over_baseline_low"]
    assert width / 2 == pytest.approx(math.hypot(expected[0].ci, expected[1].ci), rel=0.15)
    same = score(ours, [references], "--baseline", tmp_path / "0.jsonl")
    assert (same["bleu_over_baseline_low"], same["bleu_over_baseline_p_value"]) == (0, 1)


def test_plain_lines_tables_and_standard_input_agree(dlm, score, tmp_path):
    hypotheses, references = (
        ["{ the cat sat down }", "", "a dog ran off"],
        ["the cat sat down", "no", "a dog ran"],
    )
    (tmp_path / "ref.txt").write_text("\r\n".join(references))
    (tmp_path / "ref.csv").write_text("id,Gold\n" + "".join(f"1,{text}\n" for text in references))
    for flags in ([tmp_path / "ref.txt"], [tmp_path / "ref.csv", "--target", "gold"]):
        result = dlm("score", "--hyp", "-", "--json", "--ref", *flags, input="\n".join(hypotheses))
        assert json.loads(result.stdout) == score(hypotheses, [references])


def test_references_are_chosen_as_for_training(dlm, score, write, tmp_path):
    rows = [("the cat", "sat down", "the cat sat down here"), ("a dog", "ran off", "a dog ran far off")]
    sources, references = [f"{a} {b}" for a, b, _ in rows], [row[2] for row in rows]
    write("data/test.csv", table(rows, ["a", "b", "gold"]))
    write("data/train.csv", table(rows[:1], ["a", "b", "gold"]))
    write("chats.jsonl", json_lines({"m": chat(("user", f"{a} {b}"), ("assistant", c))} for a, b, c in rows))
    hypotheses = write("hyp.txt", "".join(text + "\n" for text in references))
    for flags in (
        "data/test.csv --source a+b --target gold",
        "data --source 1+2",
        "chats.jsonl --source user --target assistant",
    ):
        result = dlm("score", "--hyp", hypotheses, "--json", "--ref", *flags.split(), cwd=tmp_path).stdout
        assert json.loads(result)["bleu"] == pytest.approx(100)
        assert json.loads(result)["copy_bleu"] == pytest.approx(score(sources, [references])["bleu"])


@pytest.mark.parametrize("ends", [("\n\n", ""), ("", "\n \n"), ("\n", "\n\n\n")])
def test_blank_lines_at_the_end_count_only_where_they_are_needed(dlm, score, write, ends):
    texts, references = ["the cat sat down", ""], ["the cat sat down", "a dog ran off"]
    files = [write(str(i), "\n".join(lines) + "\n" + ends[i]) for i, lines in enumerate([texts, references])]
    result = json.loads(dlm("score", "--hyp", files[0], "--ref", files[1], "--json").stdout)
    assert (result["count"], result["bleu"]) == (2, score(texts, [references])["bleu"])


def test_several_samples_of_a_prompt_share_its_references(score):
    hypotheses, streams = awkward_corpus(seed=8, rows=30)
    samples = [text for pair in zip(hypotheses, streams[0], strict=True) for text in pair]
    expected = standard_scores(
        samples, [[text for text in stream for _ in range(2)] for stream in streams], False
    )
    ours = score(samples, streams)
    assert {key: ours[key] for key in expected} == pytest.approx(expected) and ours["count"] == 60
    copies = score([text for text in hypotheses for _ in range(8)], streams)  # they add no certainty
    assert copies["rougeL_standard_error"] == pytest.approx(
        score(hypotheses, streams)["rougeL_standard_error"]
    )


@pytest.mark.parametrize("empty", [3, 9])
def test_empty_samples_at_the_end_keep_the_others_with_their_references(dlm, write, empty):
    references = ["red green", "blue stone", "river cloud"]
    texts = [text for text in references for _ in range(4)][:-empty] + [""] * empty
    samples = write("samples.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    result = dlm("score", "--hyp", samples, "--ref", write("ref.txt", "\n".join(references)), "--json")
    assert json.loads(result.stdout)["rouge1"] == pytest.approx(100 * (12 - empty) / 12)


def test_a_chats_one_answer_is_held_to_its_last(dlm, write):
    turns = zip(["user", "assistant"] * 2, ["why", "just so", "and then", "the end"], strict=True)
    chats = write("chats.jsonl", json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}))
    flags = ["--ref", chats, "--source", "user", "--target", "assistant", "--json"]
    assert json.loads(dlm("score", "--hyp", write("hyp.txt", "the end\n"), *flags).stdout)["rouge1"] == 100


def test_texts_without_a_reference_are_counted_and_left_out(dlm, tmp_path):
    (tmp_path / "ref.txt").write_text("\none two three four\n")
    result = dlm("score", "--hyp", "-", "--ref", tmp_path / "ref.txt", input="stray\none two three four\n")
    assert "1 of 2 texts have no reference" in result.stderr
    assert result.stdout.split()[:2] == ["bleu", "100.00"] and "sacrebleu" in result.stdout


@pytest.mark.parametrize(
    ("hypotheses", "flags", "message"),
    [
        ("a\n", [], "ref.txt has 2 references but hyp has 1"),
        ("a\nb\nc\n", [], "ref.txt has 2 references but hyp has 3"),
        ("", [], "hyp: no text"),
        ('{"text": "a"}\n{"text": \n', [], "hyp:2:"),
        ('{"text": "a"}\n{"nfe": 3}\n', [], "hyp:2: this record lacks"),
        ("a\nb\n", ["--bleu", "chars"], "chars not in {words,paradetox,tokens}"),
        ("a\nb\n", ["--bleu-tokenizer", "x"], "needs --bleu tokens"),
        ("a\nb\n", ["--verdicts", "x"], "needs --programs"),
        ("a\nb\n", ["--programs", "--rouge-stem"], "no effect"),
        ("1\n2\n", ["--programs", "--verdicts", "./ref.txt"], "give another name"),
        ("a\nb\n", ["--programs"], "ref.txt: answer 2 is not one number"),
    ],
)
def test_bad_input_is_named(dlm, tmp_path, hypotheses, flags, message):
    (tmp_path / "hyp").write_text(hypotheses)
    (tmp_path / "ref.txt").write_text("1\nb\n")
    result = dlm("score", "--hyp", "hyp", "--ref", "ref.txt", *flags, status=2, cwd=tmp_path)
    assert message in result.stderr and result.stderr.count("\n") == 1
