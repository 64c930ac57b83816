#!/usr/bin/env python3
"""Trains the rows of one of the papers' tables for the same budget, evaluates them, and prints the table.

    %(prog)s qqp --data train.jsonl --source src --target trg --out runs/qqp

The same command goes on after an interruption. Without a table it lists them. See docs/reproducing.md.
"""

import argparse
import fcntl
import hashlib
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tomllib
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from workers import Rank, Workers, refuse

HERE = Path(__file__).resolve().parent
CATALOGUE = tomllib.loads((HERE / "tables.toml").read_text())
LAPTOP_MINUTES = 60
JUDGED_SAMPLES = {"rehearsal": 2, "laptop": 128, "paper": 1000}
REHEARSAL = "model.layers=1 train.batch=2 train.valid_rows=2 train.samples=0 sample.max_tokens=8"
# A table shows these wherever one is above zero.
CAVEATS = [
    "rows_seen_in_training",
    "sources_seen_in_training",
    "sources_cut",
    "targets_cut",
    "records_dropped",
]
Result = dict[str, Any]


@dataclass(frozen=True)
class Training:
    recipe: str
    keys: tuple[str, ...]
    seed: int
    share: float  # of the budget

    def name(self) -> str:
        share = "" if self.share == 1 else f"-share{self.share}"
        return f"{self.recipe}-{short_hash(self.keys)}{share}-seed{self.seed}"


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]


def file_hashes(names: list[str]) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:8]

    return [digest(Path(name)) for name in names if os.path.isfile(name)]


def write_whole(path: Path, text: str) -> None:
    path.with_suffix(".partial").write_text(text, encoding="utf-8")
    path.with_suffix(".partial").replace(path)


def parsed(lines: str) -> list[Result]:
    return [json.loads(line) for line in lines.split("\n") if line]


def whole_lines(path: Path) -> list[Result]:
    """Of a log, in which a torn line costs only itself."""
    lines = []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
        with suppress(ValueError):
            lines.append(json.loads(line[line.rindex("{") :]))
    return lines


def read_plan(path: Path) -> Result:
    plan: Result = {}
    with suppress(ValueError, OSError):
        plan = json.loads(path.read_text())
    if path.exists() and not (isinstance(plan, dict) and {"scale", "budget"} <= plan.keys()):
        refuse(f"{path}: not written by this script; a table needs a new or empty folder")
    return plan


def json_lines(objects: list[Result]) -> str:
    return "".join(json.dumps(value) + "\n" for value in objects)


def flags(**values: Any) -> list[str]:
    """--name value…, for those that are given."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in values.items() if value}
    return [word for name, items in lists.items() for word in [f"--{name}", *map(str, items)]]


def aligned_pairs(paths: list[str]) -> list[Result]:
    """From a file of sources and files of references, line for line."""
    columns = []
    for path in paths:
        try:
            columns.append(Path(path).read_text(encoding="utf-8-sig").removesuffix("\n").split("\n"))
        except (OSError, UnicodeError) as error:
            refuse(f"{path}: {error}")
        if len(columns[-1]) != len(columns[0]):
            refuse(f"{path} has {len(columns[-1])} lines but {paths[0]} has {len(columns[0])}")
    names = ["source", *(f"target{i}" for i in range(1, len(paths)))]
    return [dict(zip(names, lines, strict=True)) for lines in zip(*columns, strict=True)]


class Reproduction:
    def __init__(self, options: argparse.Namespace, rank: Rank) -> None:
        self.options, self.rank, self.table = options, rank, CATALOGUE["tables"][options.table]
        self.workers = Workers(options.jobs, options.out / "locks", rank)
        # The first release kept one table in a folder, and named it there.
        started = read_plan(options.out / "table.json")
        self.is_first_format = "table" in started
        self.is_full = options.scale == "paper"
        if self.is_full and "recipe" not in self.table:
            refuse(f"the table {options.table} has no paper scale")
        self.rows = [row for row in self.table["rows"] if not (self.is_full and row.get("small"))]
        self.dlm = [*shlex.split(options.launch), options.dlm]
        self.is_judged = bool(self.table.get("judged") and options.human)
        is_counted = options.scale == "rehearsal" or (self.table.get("judged") and not options.source)
        self.count = options.n or (JUDGED_SAMPLES[options.scale] if is_counted else 0)
        self.test_flags: list[str] = []
        # Every row counts, chosen or not, so that a table filled in parts has one budget.
        runs = sum(run.share for run in {self.training(row, 0) for row in self.rows}) * options.seeds
        self.budget = (
            flags(steps=options.steps, minutes=options.minutes)
            or (self.is_first_format and options.scale == started["scale"] and started["budget"])
            or {
                "rehearsal": ["--steps", "2"],
                "laptop": ["--minutes", f"{LAPTOP_MINUTES / runs:.3g}"],
                "paper": [],
            }[options.scale]
        )
        if unknown := set(options.rows or []) - {row["name"] for row in self.rows}:
            refuse(
                f"no row is called {min(unknown)}; there are {'; '.join(row['name'] for row in self.rows)}"
            )
        self.rows = [row for row in self.rows if not options.rows or row["name"] in options.rows]

    def training(self, row: Result, seed: int) -> Training:
        method = CATALOGUE["methods"][row["method"]]
        recipe = self.table["recipe"] if self.is_full else method["tiny"]

        def with_keys(*keys: str) -> Training:
            words = " ".join([*keys, REHEARSAL if self.options.scale == "rehearsal" else ""]).split()
            return Training(recipe, (*words, *self.options.set), seed, row.get("share", 1))

        if self.is_first_format and not self.is_full:
            usual = f"{method.get('first_set', method.get('set', ''))} {row.get('set', '')}"
            if (self.options.out / (first := with_keys(row.get("first_set", usual))).name()).exists():
                return first
        kinds = ["set", "paper" if self.is_full else "tiny_set"]
        return with_keys(*(part.get(kind, "") for part in (method, row) for kind in kinds))

    def budget_of(self, training: Training) -> list[str]:
        if training.share == 1:
            return self.budget
        flag, amount = self.budget or [
            "--steps",
            tomllib.loads(self.workers.run(self.options.dlm, "recipes", training.recipe))["train"]["steps"],
        ]
        part = float(amount) * training.share
        return [flag, str(max(1, round(part)) if flag == "--steps" else part)]

    def machine(self, worker: int) -> list[str]:
        """The workers on one machine share out its cores and its GPUs."""
        options, sharing = self.options, self.options.jobs * self.rank.local_count
        device, threads = options.device, options.threads
        if sharing > 1 and not threads:
            allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else sys.maxsize
            threads = max(1, min((os.cpu_count() or 1) // sharing, allowed // options.jobs))
        if options.jobs * self.rank.count > 1 and device in (None, "cuda") and not options.launch:
            listed = parsed(self.workers.run(options.dlm, "info", "--json"))
            if gpus := [
                one["device"] for one in listed if one["usable"] and one["device"].startswith("cuda:")
            ]:
                device = gpus[(self.rank.local_number * options.jobs + worker) % len(gpus)]
        return flags(device=device, threads=threads)

    def claim_folder(self, held: ExitStack) -> None:
        """Runs of another budget or other data must not end up in one table. Tables may share a folder."""
        options, path = self.options, self.options.out / "table.json"
        plan = {
            name: getattr(options, name) for name in ("scale", "data", "valid", "source", "target", "set")
        }
        plan["budget"] = self.budget
        plan["data's hashes"] = file_hashes([*(options.data or []), *(options.valid or [])])
        pairs = aligned_pairs(options.test) if options.test else []
        is_used = options.out.is_file() or any(options.out.glob("*"))
        if is_used and not path.exists() and not self.workers.locks.exists():
            refuse(f"{options.out}: not empty; a table needs a new or empty folder")
        with self.workers.lock("folder"):
            with self.workers.lock("users", waits=False) as is_alone:
                is_started = not is_alone or any(options.out.glob("*/recipe.toml"))
            held.enter_context(self.workers.lock("users", kind=fcntl.LOCK_SH))
            if is_started and path.exists():
                started = read_plan(path)
                for name, value in plan.items():
                    if started[name] != value:
                        refuse(f"{options.out}: was started with the {name} {started[name]}, not {value}")
            else:
                write_whole(path, json.dumps(plan))
            if pairs:
                test = options.out / f"test-{short_hash(pairs)}.jsonl"
                write_whole(test, json_lines(pairs))
                self.test_flags = flags(data=test, source="source", target=list(pairs[0])[1:])

    def first_start(self, training: Training, idle: set[str]) -> list[str]:
        options = self.options
        words = [
            training.recipe,
            *flags(data=options.data, valid=options.valid, source=options.source, target=options.target),
        ]
        return words + [
            word for key in training.keys if key.split("=")[0] not in idle for word in ("--set", key)
        ]

    def idle_keys(self, training: Training) -> set[str]:
        """Keys are shared among rows, and dlm refuses one that has no effect on a row's method or data."""
        idle: set[str] = set()
        while True:
            trial = [self.options.dlm, "train", *self.first_start(training, idle), "--dry-run"]
            errors = subprocess.run(trial, capture_output=True, text=True).stderr
            if not (found := set(re.findall(r"--set .*: (\S+) has no effect", errors)) - idle):
                return idle
            idle |= found

    def expect_effect(self) -> None:
        unused = {assignment.split("=")[0] for assignment in self.options.set}
        for row in self.table["rows"]:
            unused = unused and unused & self.idle_keys(self.training(row, 0))
        if unused:
            refuse(f"--set {min(unused)} has no effect on any row")

    def trained(self, training: Training, machine: list[str]) -> Path:
        folder = self.options.out / training.name()
        if (folder / "finished").exists():
            return folder
        if (folder / "recipe.toml").exists():
            start = ["--resume", str(folder)]
        else:
            start = self.first_start(training, self.idle_keys(training))
            start += ["--out", str(folder), "--seed", str(training.seed), *self.budget_of(training)]
        finished = self.workers.attempt(*self.dlm, "train", *start, *machine, "--json")
        if not finished.output:
            sys.exit(finished.status or 1)
        result = json.loads(finished.output)
        log = folder / "sittings.jsonl"
        write_whole(
            log,
            json_lines(
                [*whole_lines(log), {"seconds": result["seconds"], "cpu_seconds": finished.cpu_seconds}]
            ),
        )
        if result["step"] < result["steps"]:
            sys.exit(finished.status or 1)  # a launcher may hide the status of a signal
        write_whole(folder / "finished", json.dumps(result))
        return folder

    def judged(self, texts: Path) -> Result:
        options = self.options
        words = ["--hyp", texts, "--ref", options.human, "--cache", options.out / "judged"]
        words += ["-n", self.count] if self.count else []
        scores: Result = json.loads(
            self.workers.run(
                options.judge_python, HERE / "judge.py", "generation", *words, *flags(judge=options.judge)
            )
        )
        return scores

    def evaluated(self, row: Result, folder: Path, machine: list[str]) -> list[Result]:
        """A result for each setting of the row's sweep. The texts stay beside it."""
        options = self.options
        words = [*f"{self.table.get('eval', '')} {row.get('eval', '')}".split(), *shlex.split(options.eval)]
        words += [*self.test_flags, *(["-n", str(self.count)] if self.count else [])]
        path = folder / f"result-{short_hash([words, *file_hashes(words)])}.json"
        outputs = path.with_suffix(".outputs.jsonl")
        if not path.exists():
            has_pairs = tomllib.loads((folder / "recipe.toml").read_text())["run"]["conditional"]
            kept = ["--outputs", outputs] if has_pairs or {"-n", "--sweep"} & set(words) else []
            output = self.workers.run(*self.dlm, "eval", folder, *words, *kept, *machine, "--json")
            write_whole(path, json.dumps(parsed(output)))
        results: list[Result] = json.loads(path.read_text())
        for setting, result in enumerate(results if self.is_judged and outputs.exists() else []):
            key = short_hash([setting, options.judge, *file_hashes([options.human])])
            if not (scores := path.with_suffix(f".judged-{key}.json")).exists():
                texts = [one for one in parsed(outputs.read_text("utf-8")) if one["setting"] == setting]
                if not any(one["text"].strip() for one in texts):
                    continue
                write_whole(scores.with_suffix(".jsonl"), json_lines(texts))
                write_whole(scores, json.dumps(self.judged(scores.with_suffix(".jsonl"))))
            result |= json.loads(scores.read_text())
        return results

    def results_of(self, row: Result, seed: int, machine: list[str]) -> list[Result]:
        folder = self.trained(self.training(row, seed), machine)
        facts = {"name": row["name"], "seed": seed}
        if sittings := whole_lines(folder / "sittings.jsonl"):
            for prefix in ("", "cpu_"):
                facts[f"{prefix}minutes"] = sum(sitting[f"{prefix}seconds"] for sitting in sittings) / 60
        return [facts | result for result in self.evaluated(row, folder, machine)]

    def results(self) -> list[list[list[Result]]]:
        """By row, then by seed, then by setting. Only the first rank has them."""
        seeds, machines = range(self.options.seeds), [self.machine(i) for i in range(self.options.jobs)]

        def fill(training: Training, worker: int) -> None:
            for row in self.rows:
                if self.training(row, training.seed) == training:
                    self.results_of(row, training.seed, machines[worker])

        def awaited(row: Result, seed: int) -> list[Result]:
            with self.workers.lock(self.training(row, seed).name()):
                return self.results_of(row, seed, machines[0])

        trainings = [self.training(row, seed) for seed in seeds for row in self.rows]
        self.workers.share({training.name(): partial(fill, training) for training in trainings})
        return [[awaited(row, seed) for seed in seeds] for row in self.rows if self.rank.number == 0]

    def markdown(self, results: list[list[list[Result]]]) -> str:
        """A score has a column for each basis that it was measured on."""
        every = [result for by_seed in results for settings in by_seed for result in settings]
        keys = [*self.table["columns"], *(key for key in CAVEATS if any(one.get(key) for one in every))]
        columns = list(dict.fromkeys((key, basis(one, key)) for key in keys for one in every if key in one))
        names: list[str] = []
        notes: list[str] = []
        for key, measured_on in columns:
            is_split = sum(key == other for other, _ in columns) > 1
            notes += [f"({len(notes) + 1}) {measured_on or 'its data was not recorded'}"] * is_split
            names.append(f"{key} ({len(notes)})" if is_split else key)
        lines = [["row", "steps", *names], ["---", *["--:"] * (1 + len(columns))]]
        for row, by_seed in zip(self.rows, results, strict=True):
            for seeds in zip(*by_seed, strict=True):
                swept = [
                    f"{key[7:]} = {str(value).removesuffix('.0')}"
                    for key, value in seeds[0].items()
                    if key.startswith("sample.")
                ]
                cells = [
                    cell(
                        [one.get(key) for one in seeds if basis(one, key) == on],
                        row.get("published", {}).get(key),
                    )
                    for key, on in columns
                ]
                lines.append([", ".join([row["name"], *swept]), str(seeds[0]["step"]), *cells])
        copied = [
            next((one.get(f"copy_{key}") for one in every if basis(one, key) == on), None)
            for key, on in columns
        ]
        if any(value is not None for value in copied) and all(one.get("sampler") != "copy" for one in every):
            lines.append(["the source, copied", "", *(cell([value], None) for value in copied)])
        return "\n\n".join(["\n".join(f"| {' | '.join(line)} |" for line in lines), *notes])


def basis(result: Result, key: str) -> str | None:
    return result.get(f"{'perplexity' if key == 'nats_standard_error' else key}_basis")


def cell(values: list[Any], published: float | None) -> str:
    """The mean over seeds, ± their standard deviation, and the paper's figure in brackets."""
    if not values:
        return ""
    text = "" if None in values else f"{statistics.mean(values):.4g}"
    text = text and f"{float(text):g}"  # 14090, not 1.409e+04
    text += f" ± {statistics.stdev(values):.2g}" if text and len(values) > 1 else ""
    return text if published is None else f"{text} [{published}]"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("table", nargs="?", choices=CATALOGUE["tables"])
    add("--out", type=Path, help="the folder for the table's runs")
    add("--scale", choices=["rehearsal", "laptop", "paper"], default="laptop")
    for name in ("--data", "--valid", "--target"):
        add(name, nargs="+", help="as for dlm train")
    add("--source", help="as for dlm train")
    add("--set", action="append", default=[], help="key=value, for every row")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=positive, help="for each run, in place of the scale's budget")
    budget.add_argument("--minutes", type=float, help="the same in time")
    add("--seeds", type=positive, default=1, help="runs of each row (1)")
    add("--rows", nargs="+", help="only the rows with these names")
    add("--eval", default="", help="more flags for dlm eval, such as --eval='--data test.tsv'")
    add("--test", nargs="+", metavar="FILE", help="evaluate on these sources, then references, line for line")
    add("-n", type=positive, help="rows or samples to evaluate")
    add("--human", help="human texts, a line each; with it, samples of plain text are judged")
    add("--judge", help="the judge's name or folder (the papers': gpt2-large)")
    add("--judge-python", default=sys.executable, help="a Python that has the judges' packages")
    add("--launch", default="", help="what starts dlm, such as --launch='mpirun -n 8'")
    add("--jobs", type=positive, default=1, help="runs at once, which share the cores and GPUs (1)")
    add("--dlm", default=str(HERE.parent / "build" / "dlm"))
    add("--device")
    add("--threads")
    add("--json", action="store_true", help="print every result as a JSON object")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    if not options.table:
        print("\n".join(f"{name:17} {table['about']}" for name, table in CATALOGUE["tables"].items()))
        return
    rank = Rank.take_from_environment()
    if rank.count > 1 and options.launch:
        refuse(
            "under mpirun the ranks share out the runs; for several ranks in each run, give --launch alone"
        )
    if options.test and len(options.test) < 2:
        refuse("--test takes a file of sources, then one or more of references")
    if not options.out:
        refuse("give --out DIR, a folder for the table's runs")
    for path in [*(options.data or []), *(options.valid or []), *([options.human] if options.human else [])]:
        if not Path(path).exists():
            refuse(f"{path}: no such file")
    job = Reproduction(options, rank)
    job.expect_effect()
    with ExitStack() as held:
        job.claim_folder(held)
        results = job.results()
    if not results:
        return
    if options.json:
        print(json_lines([result for row in results for seed in row for result in seed]), end="")
    else:
        print(job.markdown(results))


if __name__ == "__main__":
    main()
