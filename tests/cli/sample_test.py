"""dlm sample: where its prompts come from, their noise, and how they join their continuations."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.jobs import finish, objects_in, pairs_in, sets, started
from tests.stories import SENTENCES, train, write_lines


@pytest.fixture(scope="module")
def teller(dlm, tmp_path_factory):
    return train(dlm, tmp_path_factory.mktemp("teller"), "ar-tiny", 150)


@pytest.fixture(scope="module")
def rewriter(dlm, pairs_file, tmp_path_factory):
    flags = [*pairs_in(pairs_file), *sets("sample.max_tokens=8")]
    return train(dlm, tmp_path_factory.mktemp("rewriter"), "clock-tiny", 20, *flags)


@pytest.fixture
def sample(dlm):
    def run(*flags, **options):
        output = dlm("sample", *flags, "--json", "--threads", 1, **options).stdout
        return objects_in(output)

    return run


def test_a_final_space_changes_nothing(dlm, sample, teller):
    plain, spaced = (["--prompt", prompt, "-n", 20] for prompt in ("The baker", "The baker "))
    texts = [row["prompt"] + row["text"] for row in sample(teller, *spaced)]
    assert texts == ["The baker" + row["text"] for row in sample(teller, *plain)]
    assert sum(text in SENTENCES for text in texts) >= 18
    assert dlm("sample", teller, *spaced).stdout == "\n\n".join(texts) + "\n"


def test_word_pieces_join_their_prompt(dlm, sample, tmp_path):
    words = {word for text in SENTENCES for word in text[:-1].split()} - {"baker"}
    pieces = ["[UNK]", "[CLS]", "[SEP]", ".", "b", "##aker", *sorted(words)]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    tokenizer.save(str(tmp_path / "pieces.json"))
    run = train(dlm, tmp_path, "ar-tiny", 150, *sets(f"data.tokenizer={tmp_path}/pieces.json"))
    for prompt in ("My aunt sold a", "My aunt sold a ", "The b", ""):
        flags = ["--prompt", prompt, *sets("sample.temperature=0")]
        [row] = sample(run, *flags)
        assert prompt + row["text"] in SENTENCES
        assert dlm("sample", run, *flags).stdout == prompt + row["text"] + "\n"


def test_noise_depends_on_the_prompt_and_not_on_its_place(sample, teller, tmp_path):
    prompts = sorted({" ".join(text.split()[:3]) for text in SENTENCES})
    endings = [sample(teller, "--prompt", prompt)[0]["text"] for prompt in prompts]
    assert len(set(endings)) >= 4
    backwards = sample(teller, "--input", write_lines(tmp_path / "prompts", prompts[::-1]), "--batch", 5)
    assert [row["text"] for row in backwards] == endings[::-1]
    repeated = sample(teller, "--input", "-", input="My aunt\n" * 8)
    assert (
        repeated == sample(teller, "--prompt", "My aunt", "-n", 8)
        and len({row["text"] for row in repeated}) > 3
    )


def test_a_table_gives_its_source_column(dlm, sample, rewriter, pairs, tmp_path):
    pairs = [*pairs[:3], ("", "none"), pairs[3]]
    expected = sample(
        rewriter, "--input", write_lines(tmp_path / "plain.txt", [source for source, _ in pairs])
    )
    assert [row["prompt"] for row in expected] == [source for source, _ in pairs]
    files = {
        "test.tsv": ["target\tsource", *(f"{target}\t{source}" for source, target in pairs)],
        "test.csv": ["source,target", *(f'"{source}",{target}' for source, target in pairs)],
        "test.jsonl": [json.dumps({"target": target, "source": source}) for source, target in pairs],
    }
    for name, lines in files.items():
        assert sample(rewriter, "--input", write_lines(tmp_path / name, lines)) == expected, name
    for name in ("test.tsv", "test.jsonl"):
        assert sample(rewriter, input=(tmp_path / name).read_text()) == expected, name
    other = write_lines(tmp_path / "other.csv", ["question,answer", f"{pairs[0][0]},x"])
    assert "question" in dlm("sample", rewriter, "--input", other, status=2).stderr
    assert sample(rewriter, "--input", other, "--source", "question") == expected[:1]


def test_a_prompt_is_not_taken_for_a_header(sample, rewriter, write):
    def prompts(*flags, **options):
        return [row["prompt"] for row in sample(rewriter, *flags, **options)]

    lines = ["find it, source, and all", "one,two"]
    assert prompts(input="\n".join(lines)) == lines
    assert prompts("--input", write("a.txt", "id,source\n1,two\n")) == ["id,source", "1,two"]
    assert prompts("--input", write("a.txt", "id,source\n1,two\n"), "--source", "source") == ["two"]
    assert prompts("--input", write("a.csv", "prompt\nred\n")) == ["red"]


@pytest.mark.parametrize(("source", "as_read"), [(" red ", "red"), ("  red\n", "  red\n")])
def test_a_prompt_keeps_the_white_space_that_a_source_keeps(dlm, sample, rewriter, source, as_read):
    tokens = dlm("tokenize", "--tokenizer", rewriter, "--quoted", input=json.dumps(as_read)).stdout.split()
    (answer,) = sample(rewriter, "--prompt", source, *sets("data.source_length=1"))
    assert answer["prompt_tokens_cut"] == len(tokens) - 1


def test_a_line_of_a_pipe_that_is_not_utf_8_fails_alone(dlm, rewriter):
    lines = b"caf\xe9\n" + "café\n".encode()
    result = dlm("sample", rewriter, "--json", input=lines.decode("latin-1"), encoding="latin-1", status=2)
    failed, answered = objects_in(result.stdout.encode("latin-1").decode())
    assert "line 1 is not UTF-8" in failed["error"] and failed["error"] in result.stderr
    assert answered["prompt"] == "café"


@pytest.mark.parametrize("flags", [[], ["--json", "-n", "2"]])
def test_each_line_is_answered_as_it_arrives(dlm, build, teller, tmp_path, flags):
    prompts = ["A", "My aunt", "", "My aunt"]
    expected = dlm("sample", teller, "--input", write_lines(tmp_path / "prompts", prompts), *flags).stdout
    answers = ""
    with started("timeout", 60, build / "dlm", "sample", teller, "--input", "-", *flags) as process:
        for prompt in prompts:
            print(prompt, file=process.stdin, flush=True)
            answers += "".join(process.stdout.readline() for _ in range(2 if flags else 1))
        assert (answers, finish(process)[0]) == (expected, "")


def test_8_bit_weights_change_little_and_keep_ssd_exact(dlm, sample, teller, rewriter, tmp_path):
    int8, stories = sets("train.precision=int8"), write_lines(tmp_path / "stories.txt", SENTENCES)
    rounded, exact = (
        objects_in(dlm("eval", teller, "--data", stories, "--json", *flags).stdout)[0]["perplexity"]
        for flags in (int8, sets("train.precision=fp32"))
    )
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.01)
    ar, ssd = (
        [line["text"] for line in sample(rewriter, "--input", stories, "--sampler", sampler, *int8)]
        for sampler in ("ar", "ssd")
    )
    assert ar == ssd and any(ar)
    assert "cannot train" in dlm("train", "ar-tiny", *int8, "--out", tmp_path / "run", status=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_cut_prompt_says_so(sample, rewriter):
    rows = sample(rewriter, input="red\n" + "red " * 3000 + "\n")
    assert rows[0]["prompt_tokens_cut"] == 0 and rows[1]["prompt_tokens_cut"] > 2000


@pytest.mark.parametrize(
    "flags",
    [["--sampler", "standard", "--eta", 0.5], ["--delta", 1], sets("data.pack=true"), ["--source", "x"]],
)
def test_what_has_no_effect_is_refused(dlm, rewriter, flags):
    result = dlm("sample", rewriter, "--prompt", "red", *flags, status=2)
    assert flags[-2] in result.stderr and result.stdout == ""


@pytest.mark.parametrize(
    ("recipe", "limit"), [("ar-tiny", "data.context=16"), ("mdlm-tiny", "data.target_length=8")]
)
def test_a_sample_that_stops_short_of_max_tokens_names_its_limit(dlm, tmp_path, recipe, limit):
    run = train(dlm, tmp_path, recipe, 1, *sets(limit))

    def notices(most):
        return dlm("sample", run, "-n", 3, *sets(f"sample.max_tokens={most} sample.min_tokens={most}")).stderr

    assert notices(500).count(limit.replace("=", " is ")) == 1 and notices(4) == ""
