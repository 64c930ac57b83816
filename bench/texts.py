"""Times the commands that need no model beside the standard packages, on a few texts and on many.

python -m bench.texts TEXTS

TEXTS has one document a line. It needs the Python of `make test`. The peers have their imports done, and
dlm is a new process.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import sacrebleu
import tokenizers
from rouge_score.rouge_scorer import RougeScorer

from bench.harness import Line, Options, output_of, parser_for, print_table, timed_race

FEW, TOKENIZER = 100, "openai-community/gpt2"


def scoring(options: Options, texts: list[str], scratch: Path) -> Line:
    """Each text has the next as its reference. dlm also gives diversity, and the error of each score."""
    references = texts[1:] + texts[:1]
    (scratch / "references.txt").write_text("\n".join(references) + "\n")

    def theirs() -> None:
        sacrebleu.metrics.BLEU().corpus_score(texts, [references])
        scorer = RougeScorer(["rouge1", "rouge2", "rougeL"])
        for reference, text in zip(references, texts, strict=True):
            scorer.score(reference, text)

    ours = partial(
        output_of, options.dlm, "score", "--hyp", scratch / "texts.txt", "--ref", scratch / "references.txt"
    )
    return timed_race(
        options, f"`dlm score`, {len(texts):,} texts", ours, theirs, "`sacrebleu` and `rouge-score`"
    )


def tokenising(options: Options, count: int, scratch: Path) -> Line:
    """dlm also splits the texts, hashes them and writes their tokens to the disk."""

    def ours() -> None:
        shutil.rmtree(scratch / "shards", ignore_errors=True)
        flags = ["--documents", "line", "--tokenizer", options.tokenizer, "--threads", options.threads]
        output_of(options.dlm, "data", scratch / "texts.txt", "--out", scratch / "shards", *flags)

    def theirs() -> None:
        tokenizer = tokenizers.Tokenizer.from_file(options.tokenizer).compile()
        tokenizer.encode_batch((scratch / "texts.txt").read_text().splitlines(), add_special_tokens=False)

    return timed_race(options, f"`dlm data`, {count:,} texts", ours, theirs, "`tokenizers`")


def lines(options: Options, scratch: Path) -> Iterator[Line]:
    everything = options.texts.read_text().splitlines()
    for texts in (everything[:FEW], everything):
        (scratch / "texts.txt").write_text("\n".join(texts) + "\n")
        yield scoring(options, texts, scratch)
        yield tokenising(options, len(texts), scratch)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("texts", type=Path)
    options = parser.parse_args()
    options.tokenizer = output_of("hf", "download", TOKENIZER, "tokenizer.json", "--quiet").strip()
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(options.threads)
    with tempfile.TemporaryDirectory() as scratch:
        print_table(lines(options, Path(scratch)))


if __name__ == "__main__":
    main()
