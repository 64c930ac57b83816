"""WordPiece text and references, as Smoothie's authors have them."""

import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.jobs import lines_of, pairs_in, sets
from tests.stories import train, write_lines

# Each text's tokens under bert-base-cased, after `decode` and `clean_up_tokenization` of transformers 5.27.1.
# That is the default in 4.37.0, which ashaba1in/smoothie pins at 2875ad0.
DECODED = {
    "Tom's dog didn't bark .": "Tom's dog didn't bark.",
    "we do n't , I 'm sure": "we don't, I'm sure",
    "the dogs' bark is 'loud'": "the dogs'bark is'loud '",
    "a well-fed dog's '.": "a well - fed dog's '.",
}


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *sorted({*re.findall(r"\w+|\S", " ".join(DECODED))})]
    tokenizer = Tokenizer(models.WordPiece({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(words[:4])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    path = tmp_path_factory.mktemp("pieces") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


def test_text_is_cleaned_up_as_it_streams(dlm, pieces, tmp_path):
    data = write_lines(tmp_path / "texts.txt", list(DECODED) * 8)
    ids = dlm("tokenize", "--tokenizer", pieces, data).stdout
    assert (
        dlm("tokenize", "--tokenizer", pieces, "--decode", input=ids).stdout.splitlines()
        == [*DECODED.values()] * 8
    )
    run = train(
        dlm, tmp_path, "ar-tiny", 100, "--data", data, *sets(f"data.tokenizer={pieces} data.valid_share=0")
    )
    for prompt, whole in zip(["Tom's dog didn'", "we", "the dogs", "a"], DECODED.values(), strict=True):
        flags = ["--prompt", prompt, *sets("sample.temperature=0")]
        assert dlm("sample", run, *flags).stdout == whole + "\n"
        assert prompt + json.loads(dlm("sample", run, *flags, "--json").stdout)["text"] == whole


def test_a_perfect_model_scores_100(dlm, pieces, tmp_path):
    """This one has learned its four pairs by heart, on a canvas of [PAD]."""
    data = write_lines(tmp_path / "pairs.tsv", ["source\ttarget", *(f"{t.split()[0]}\t{t}" for t in DECODED)])
    keys = f"data.tokenizer={pieces} data.valid_share=0 smoothie.as_authors=true smoothie.canvas_margin=0"
    keys += " data.target_length=12 embeddings.width=32"
    run = train(dlm, tmp_path, "smoothie-tiny", 400, *pairs_in(data), *sets(keys))
    flags = ["eval", run, "--data", data, "--bleu", "paradetox", "--json"]
    raw = json.loads(dlm(*flags).stdout)
    decoded = json.loads(dlm(*flags, "--decode-references", "--outputs", tmp_path / "texts.jsonl").stdout)
    assert raw["bleu"] < 90 and decoded["bleu"] == pytest.approx(100) and decoded["unended_samples"] == 0
    same = write_lines(tmp_path / "same.tsv", ["source\ttarget", *(f"{t}\t{t}" for t in DECODED)])
    copied = dlm("eval", run, "--data", same, "--copy", "--decode-references", "--json").stdout
    assert json.loads(copied)["bleu"] == pytest.approx(100)
    assert raw["bleu_basis"] != decoded["bleu_basis"]
    assert [line["references"] for line in lines_of(tmp_path / "texts.jsonl")] == [
        [t] for t in DECODED.values()
    ]
