#!/usr/bin/env python3
"""Scores samples with a pretrained judge, and prints a JSON object for each setting. See docs/metrics.md.

    %(prog)s perplexity --hyp samples.jsonl

It needs the packages in requirements-judge.txt, beside this file. Each metric imports only its own.
"""

import argparse
import functools
import hashlib
import json
import math
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

REQUIREMENTS = Path(__file__).resolve().with_name("requirements-judge.txt")
Settings = dict[Any, list[str]]  # the texts of each
Scores = tuple[dict[str, Any], str]  # values by JSON key, and their protocol


class InputError(Exception):
    pass


class Undefined(InputError):
    """These texts have no score, though another setting's may."""


def parsed_sample(line: str) -> tuple[Any, str] | None:
    """Its setting, if it has one, and its text."""
    try:
        sample = json.loads(line)
        return (sample.get("setting"), sample["text"]) if isinstance(sample["text"], str) else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def read_settings(path: str) -> tuple[Settings, bool]:
    """The texts of `dlm sample --json`, `dlm eval --outputs` or plain lines, and whether they were lines."""
    if Path(path).suffix.lower() in {".csv", ".tsv", ".parquet"}:
        raise InputError(f"{path}: a table; give a text a line, or JSON lines with a field named 'text'")
    try:
        content = (sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()).decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: {error}") from error
    if not content.strip():
        raise InputError(f"{path}: no text to score")
    lines = content.replace("\r\n", "\n").removesuffix("\n").split("\n")
    if parsed_sample(lines[0]) is None and not path.endswith(".jsonl"):
        return {None: lines}, True
    settings: Settings = {}
    for number, line in enumerate(lines, 1):
        if sample := parsed_sample(line):
            settings.setdefault(json.dumps(sample[0]), []).append(sample[1])
        elif line.strip():
            raise InputError(f"{path}: line {number}: not a JSON object with a field named 'text'")
    return settings, False


def with_breaks(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\x0d", "\r")


def read_files(paths: list[str]) -> dict[str, Settings]:
    """Line breaks are restored as by `restore_line_breaks` in eval/saved.cpp, which gives the reasons."""
    files = {path: read_settings(path) for path in dict.fromkeys(paths)}
    texts = [
        (text, is_line) for settings, is_line in files.values() for each in settings.values() for text in each
    ]
    are_spelt = any(is_line and with_breaks(text) != text for text, is_line in texts)
    are_real = any("\n" in text for text, _ in texts)
    has_other_backslashes = any("\\" in with_breaks(text) for text, _ in texts)
    restore = with_breaks if are_spelt and (are_real or not has_other_backslashes) else str
    return {
        path: {setting: list(map(restore, each)) for setting, each in settings.items()}
        for path, (settings, _) in files.items()
    }


def read_texts(path: str, options: argparse.Namespace) -> list[str]:
    settings: Settings = options.files[path]
    texts, *others = settings.values()
    if others:
        raise InputError(f"{path}: holds {1 + len(others)} settings, and only --hyp may hold several")
    return texts


def read_aligned(path: str, texts: list[str], options: argparse.Namespace) -> list[str]:
    others = read_texts(path, options)
    if len(others) != len(texts):
        raise InputError(f"{path} has {len(others)} texts but --hyp has {len(texts)}: they must agree")
    return others


def without_blanks(texts: list[str], flag: str) -> list[str]:
    kept = [text for text in texts if text.strip()]
    if not kept:
        raise (Undefined if flag == "--hyp" else InputError)(f"{flag}: every text is empty")
    return kept


@functools.lru_cache(2)  # for the next setting
def load(name: str, head: str, device: str) -> tuple[Any, Any]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    return tokenizer, getattr(transformers, head).from_pretrained(name).to(device).eval()


def batches(texts: list[str], tokenizer: Any, model: Any, options: argparse.Namespace) -> Iterator[Any]:
    limit = min(tokenizer.model_max_length, model.config.max_position_embeddings)
    options.cut |= {
        text
        for text, ids in zip(texts, tokenizer(texts, verbose=False).input_ids, strict=True)
        if len(ids) > limit
    }
    for start in range(0, len(texts), options.batch):
        part = texts[start : start + options.batch]
        encoded = tokenizer(part, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        yield encoded.to(options.device)


class Reader:
    """One pass of a language model over some texts serves both perplexity and MAUVE."""

    def __init__(self, options: argparse.Namespace, head: str = "AutoModelForCausalLM") -> None:
        self.options = options
        self.tokenizer, self.model = load(options.judge, head, options.device)

    def read(self, texts: list[str], scores: bool = True) -> tuple[Any, list[tuple[float, int]]]:
        """Each text's last state, and if asked its nats and the number of tokens that they are for."""
        import torch
        from torch.nn.functional import cross_entropy

        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))  # for less padding
        states, losses = [], []
        for batch in batches([texts[i] for i in order], self.tokenizer, self.model, self.options):
            lengths = batch.attention_mask.sum(1).tolist()
            if scores:
                output = self.model(**batch, output_hidden_states=True)
                for ids, logits, length in zip(batch.input_ids, output.logits, lengths, strict=True):
                    nats = cross_entropy(logits[: length - 1].float(), ids[1:length], reduction="sum")
                    losses.append((nats.item(), length - 1))
            else:
                output = self.model.base_model(**batch, output_hidden_states=True)
            states += [
                rows[length - 1].float().cpu().clone()
                for rows, length in zip(output.hidden_states[-1], lengths, strict=True)
            ]
        return torch.stack(states)[torch.tensor(order).argsort()].numpy(), losses


def perplexity_of(losses: list[tuple[float, int]], options: argparse.Namespace) -> Scores:
    count = sum(tokens for _, tokens in losses)
    if count == 0:
        raise Undefined("--hyp: no text has two tokens")
    nats = sum(total for total, _ in losses) / count
    error = math.hypot(*(total - nats * tokens for total, tokens in losses)) / count  # texts are independent
    values = {"generative_perplexity": math.exp(nats)}
    if len(losses) > 1:
        values["generative_perplexity_error"] = math.exp(nats) * error
    return values, f"under {options.judge}, over {count} tokens: all but each text's first"


def mauve_of(ours: Any, theirs: Any, options: argparse.Namespace) -> Scores:
    """From the package's own features, for any judge and device: it accepts only GPT-2 and BERT by name."""
    from mauve import compute_mauve

    protocol = f"under {options.judge}, {len(ours)} samples against {len(theirs)} references"
    return {"mauve": 100 * float(compute_mauve(p_features=ours, q_features=theirs).mauve)}, protocol


def perplexity(texts: list[str], options: argparse.Namespace) -> Scores:
    return perplexity_of(Reader(options).read(without_blanks(texts, "--hyp"))[1], options)


def mauve(texts: list[str], options: argparse.Namespace) -> Scores:
    references = without_blanks(read_texts(options.ref, options), "--ref")
    texts, reader = without_blanks(texts, "--hyp"), Reader(options, "AutoModel")
    return mauve_of(reader.read(texts, False)[0], reader.read(references, False)[0], options)


def generation(texts: list[str], options: argparse.Namespace) -> Scores:
    import numpy

    references = without_blanks(read_texts(options.ref, options), "--ref")[: options.n]
    texts, reader = without_blanks(texts, "--hyp"), Reader(options)
    name = hashlib.sha256(json.dumps([options.judge, references]).encode()).hexdigest()[:16]
    kept = options.cache and options.cache / f"{name}.npy"
    theirs = numpy.load(kept) if kept and kept.exists() else reader.read(references, False)[0]
    if kept and not kept.exists():
        options.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=options.cache, delete=False) as file:
            numpy.save(file, theirs)
        Path(file.name).replace(kept)
    ours, losses = reader.read(texts)
    values, protocol = mauve_of(ours, theirs, options)
    more, other_protocol = perplexity_of(losses, options)
    return values | more | {"generative_perplexity_protocol": other_protocol}, protocol


def bertscore(texts: list[str], options: argparse.Namespace) -> Scores:
    import bert_score

    rows = zip(texts, *(read_aligned(path, texts, options) for path in options.ref), strict=True)
    pairs = [(text, kept) for text, *row in rows if (kept := [other for other in row if other.strip()])]
    if not pairs:
        raise InputError("--ref: every reference is empty")
    layers = bert_score.utils.model2layers  # which lists older models without their owner's name
    layer = options.layer or layers.get(options.judge) or layers.get(options.judge.split("/")[-1])
    if layer is None:
        raise InputError(f"bert-score has no recommended layer for {options.judge}: give --layer")
    total = 0.0
    if written := [pair for pair in pairs if pair[0].strip()]:  # an empty text scores 0
        scorer = bert_score.BERTScorer(model_type=options.judge, num_layers=layer, device=options.device)
        # The package cuts texts at the tokenizer's limit, and overflows on a tokenizer that states none.
        if scorer._tokenizer.model_max_length > sys.maxsize:
            scorer._tokenizer.model_max_length = scorer._model.config.max_position_embeddings
        ours, theirs = map(list, zip(*written, strict=True))
        total = scorer.score(ours, theirs, batch_size=options.batch)[2].sum().item()
    protocol = (
        f"mean F1 under {options.judge}, layer {layer}, best reference, no idf or rescaling; "
        f"{len(texts) - len(pairs)} texts without a reference left out"
    )
    return {"bertscore": 100 * total / len(pairs)}, protocol


def in_first_class(texts: list[str], name: str, options: argparse.Namespace) -> list[bool]:
    tokenizer, model = load(name, "AutoModelForSequenceClassification", options.device)
    classes = (model(**batch).logits.argmax(1) for batch in batches(texts, tokenizer, model, options))
    return [label == 0 for part in classes for label in part.tolist()]


def wieting_similarities(sources: list[str], texts: list[str], folder: Path) -> list[float]:
    """The cosine of mean subword embeddings (Wieting et al., 2019), from the files that ParaDetox uses."""
    import sentencepiece
    import torch
    from nltk.tokenize import TreebankWordTokenizer

    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(folder / "sim.pt", map_location="cpu", weights_only=True)
    table, vocabulary = saved["state_dict"]["embedding.weight"], saved["vocab_words"]
    pieces = sentencepiece.SentencePieceProcessor(model_proto=(folder / "sim.sp.30k.model").read_bytes())

    def embed(text: str) -> Any:
        words = " ".join(TreebankWordTokenizer().tokenize(text.lower()))
        # The published scorer skips row 0 along with unknown pieces.
        rows = [row for piece in pieces.encode(words, out_type=str) if (row := vocabulary.get(piece.lower()))]
        return table[rows or [vocabulary["UUUNKKK"]]].mean(0)

    return [
        torch.cosine_similarity(embed(a), embed(b), 0).item() for a, b in zip(sources, texts, strict=True)
    ]


def j_score(texts: list[str], options: argparse.Namespace) -> Scores:
    similar = wieting_similarities(read_aligned(options.source, texts, options), texts, options.similarity)
    neutral = in_first_class(texts, options.toxicity_judge, options)
    fluent = in_first_class(texts, options.fluency_judge, options)
    if options.product == "smoothie":
        formula = "mean(STA) * mean(SIM * FL)"
        joint = mean(neutral) * mean(map(math.prod, zip(similar, fluent, strict=True)))
    else:
        formula = "mean(STA * SIM * FL)"
        joint = mean(map(math.prod, zip(neutral, similar, fluent, strict=True)))
    values = {"j_score": joint, "sta": mean(neutral), "sim": mean(similar), "fl": mean(fluent)}
    protocol = f"{formula}; STA by {options.toxicity_judge}, FL by {options.fluency_judge}"
    return {key: 100 * value for key, value in values.items()}, protocol


def diversity(texts: list[str], options: argparse.Namespace) -> Scores:
    import spacy

    lines = [[token.text for token in line] for line in spacy.blank("en").tokenizer.pipe(texts)]
    if 2 * sum(len(words) < 4 for words in lines) > len(lines):
        raise Undefined("--hyp: diversity is undefined, since most texts have under 4 tokens")
    value = 100.0
    for n in (2, 3, 4):
        ngrams = [tuple(words[i : i + n]) for words in lines for i in range(len(words) - n + 1)]
        value *= len(set(ngrams)) / len(ngrams)
    return {"diversity": value}, "product of the distinct shares of 2-, 3- and 4-grams of spaCy's tokens"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    metrics = parser.add_subparsers(required=True, metavar="METRIC")

    def add(metric: Any, summary: str, **judges: str) -> argparse.ArgumentParser:
        command = metrics.add_parser(metric.__name__.replace("_", "-"), help=summary)
        command.set_defaults(metric=metric)
        command.add_argument("--hyp", required=True, help="plain lines, or `dlm sample --json` output")
        command.add_argument("--device", help="a PyTorch device (cuda if there is one)")
        command.add_argument("--batch", type=positive, default=8, help="texts judged at once (8)")
        for flag, name in judges.items():
            command.add_argument("--" + flag.replace("_", "-"), default=name, help=f"name or folder ({name})")
        return command

    add(perplexity, "generative perplexity", judge="openai-community/gpt2-large")
    command = add(mauve, "MAUVE against human text", judge="openai-community/gpt2-large")
    command.add_argument("--ref", required=True, help="human text, about as much as --hyp")
    command = add(generation, "both, in one pass", judge="openai-community/gpt2-large")
    command.add_argument("--ref", required=True, help="human text")
    command.add_argument("-n", type=positive, help="use only the first references")
    command.add_argument("--cache", type=Path, help="a folder that keeps the references' features")
    command = add(bertscore, "BERTScore F1", judge="microsoft/deberta-xlarge-mnli")
    command.add_argument("--ref", required=True, nargs="+", help="references, line for line")
    command.add_argument("--layer", type=positive, help="the judge's layer (bert-score's choice)")
    command = add(
        j_score,
        "ParaDetox's joint score",
        toxicity_judge="s-nlp/roberta_toxicity_classifier",
        fluency_judge="cointegrated/roberta-large-cola-krishna2020",
    )
    command.add_argument("--source", required=True, help="the toxic inputs, line for line")
    command.add_argument("--similarity", required=True, type=Path, help="folder of sim.pt, sim.sp.30k.model")
    command.add_argument("--product", choices=["paradetox", "smoothie"], default="paradetox")
    add(diversity, "diversity over spaCy's tokens, as in Smoothie")
    return parser.parse_args()


def result_of(texts: list[str], options: argparse.Namespace, is_swept: bool) -> dict[str, Any]:
    options.cut = set()  # the texts that are longer than a judge reads
    try:
        values, protocol = options.metric(texts, options)
        values[f"{next(iter(values))}_protocol"] = protocol
    except Undefined as error:
        if not is_swept:
            raise
        values = {"undefined": str(error)}
    counts = {
        "empty_texts": sum(not text.strip() for text in texts),
        "texts_cut": sum(text in options.cut for text in texts),
    }
    return {**values, "count": len(texts), **counts}


def main() -> int:
    options = parse_arguments()
    try:
        others = getattr(options, "ref", getattr(options, "source", []))
        options.files = read_files([options.hyp, *([others] if isinstance(others, str) else others)])
        settings = options.files[options.hyp]
        import torch

        options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
        with torch.no_grad():
            for setting, texts in settings.items():
                name = {"setting": json.loads(setting)} if len(settings) > 1 else {}
                print(json.dumps(name | result_of(texts, options, len(settings) > 1)), flush=True)
    except ModuleNotFoundError as error:
        print(f"judge: {error}: pip install -r {shlex.quote(str(REQUIREMENTS))}", file=sys.stderr)
        return 2
    except (InputError, OSError) as error:  # a model that cannot be found is an OSError
        print(f"judge: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
