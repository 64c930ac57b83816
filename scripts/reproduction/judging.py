"""The scores that need a pretrained judge, which judge.py gives to the texts of an evaluation."""

import argparse
import json
import shlex
import statistics
import sys
import tomllib
from itertools import zip_longest
from pathlib import Path

from judge import InputError, read_files

from .files import Result, file_hashes, json_lines, parsed, short_hash, write_whole
from .workers import Workers, refuse

JUDGE = Path(__file__).resolve().parents[1] / "judge.py"


class Judges:
    def __init__(self, table: Result, options: argparse.Namespace, workers: Workers, count: int) -> None:
        self.options, self.workers, self.count = options, workers, count
        self.decodes_human = options.protocol == "paper" and table.get("decodes_human", False)
        needs = {"generation": "human", "j-score": "similarity"}
        self.metrics = []
        for metric in table.get("judges", []):
            is_given = metric in needs and getattr(options, needs[metric])
            if is_given or (options.protocol == "paper" and metric not in needs):
                self.metrics.append(metric)
            elif options.protocol == "paper" and not options.dry_run:
                print(f"reproduce: the {metric} columns need --{needs[metric]}", file=sys.stderr)

    def human_texts(self, run: Path) -> Path | str:
        """Smoothie's authors judge against them as the model could write them: tokenised, cut and decoded."""
        human: str = self.options.human
        if not self.decodes_human:
            return human
        path = run / f"human-{short_hash(file_hashes([human]))}.jsonl"
        if not path.exists():
            data = tomllib.loads((run / "recipe.toml").read_text())["data"]
            length, between = data["target_length"] or data["context"] - 1, path.with_suffix(".txt")

            def tokenize(lines: list[str], *flags: str) -> list[str]:
                write_whole(between, "".join(f"{line}\n" for line in lines))
                command = [self.options.dlm, "tokenize", between, "--tokenizer", run, "--quoted", *flags]
                return self.workers.run(*command).splitlines()

            try:
                texts = [text for some in read_files([human])[human].values() for text in some]
            except InputError as error:
                refuse(str(error))
            ids = [" ".join(line.split()[:length]) for line in tokenize(list(map(json.dumps, texts)))]
            write_whole(path, json_lines([{"text": json.loads(line)} for line in tokenize(ids, "--decode")]))
            between.unlink()
        return path

    def words(self, metric: str, run: Path) -> list[str]:
        """The flags that decide a score."""
        options = self.options
        human = str(self.human_texts(run)) if metric == "generation" else ""
        own = {
            "generation": ["--ref", human, *(["-n", str(self.count)] if self.count else [])],
            "j-score": ["--similarity", options.similarity, "--product", "smoothie"],
        }
        named = ["--judge", options.judge] if options.judge and metric in ("generation", "bertscore") else []
        more = shlex.split(options.judge_flags) if metric != "diversity" else []
        return [metric, *own.get(metric, []), *named, *more]

    def inputs(self, metric: str, lines: list[Result], scores: Path) -> list[object]:
        def saved(name: str, texts: list[str]) -> Path:
            path = scores.with_suffix(f".{name}.jsonl")
            write_whole(path, json_lines([{"text": text} for text in texts]))
            return path

        words: list[object] = ["--hyp", saved("texts", [line["text"] for line in lines])]
        if metric == "bertscore":
            columns = zip_longest(*(line["references"] for line in lines), fillvalue="")
            words += ["--ref", *(saved(f"references{i}", list(texts)) for i, texts in enumerate(columns))]
        if metric == "j-score":
            words += ["--source", saved("sources", [line["source"] for line in lines])]
        return words + (["--cache", self.options.out / "judged"] if metric == "generation" else [])

    def add_scores(self, results: list[Result], outputs: Path) -> None:
        """To each setting's result. They are kept beside the texts."""
        every = parsed(outputs.read_text("utf-8")) if self.metrics and outputs.exists() else []
        for setting, result in enumerate(results):
            lines = [line for line in every if line["setting"] == setting]
            is_defined = {
                "generation": any(line["text"].strip() for line in lines),
                "diversity": "diversity" in result,
            }
            for metric in self.metrics:
                if not is_defined.get(metric, lines and "source" in lines[0]):
                    continue
                words = self.words(metric, outputs.parent)
                scores = outputs.with_suffix(f".{short_hash([setting, words, file_hashes(words)])}.json")
                if not scores.exists():
                    inputs = self.inputs(metric, lines, scores)
                    write_whole(scores, self.workers.run(self.options.judge_python, JUDGE, *words, *inputs))
                result |= json.loads(scores.read_text())
                if metric == "diversity":
                    result["diversity_basis"] = f"spaCy's tokens of {len(lines)} texts"


def mean_over_samplings(samplings: tuple[Result, ...], columns: list[str]) -> Result:
    """Each column's mean and values, if every sampling has it. The other fields are the first's."""
    result = dict(samplings[0])
    for key in columns if len(samplings) > 1 else []:
        result.pop(key, None)
        if all(key in one for one in samplings):
            values = [one[key] for one in samplings]
            result |= {key: statistics.mean(values), f"{key}_by_sampling": values}
    return result
