"""Trains and evaluates the runs behind a table's rows, each of them once."""

import argparse
import fcntl
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .files import (
    Result,
    aligned_pairs,
    file_hashes,
    json_lines,
    parsed,
    read_plan,
    short_hash,
    whole_lines,
    write_whole,
)
from .judging import Judges, mean_over_samplings
from .workers import Rank, Workers, refuse

SCRIPTS = Path(__file__).resolve().parents[1]
CATALOGUE = tomllib.loads((SCRIPTS / "tables.toml").read_text())
LAPTOP_MINUTES = 60
JUDGED_SAMPLES = {"rehearsal": 2, "laptop": 128}
REHEARSAL = "model.layers=1 train.batch=2 train.valid_rows=2 train.samples=0 sample.max_tokens=8"


@dataclass(frozen=True)
class Training:
    recipe: str
    keys: tuple[str, ...]
    seed: int
    share: float  # of the budget

    def name(self) -> str:
        share = "" if self.share == 1 else f"-share{self.share}"
        return f"{self.recipe}-{short_hash(self.keys)}{share}-seed{self.seed}"


def flags(**values: Any) -> list[str]:
    """--name value…, for those that are given."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in values.items() if value}
    return [word for name, items in lists.items() for word in [f"--{name}", *map(str, items)]]


def table_named(name: str) -> Result:
    table: Result = CATALOGUE["tables"][name]
    return table_named(table["base"]) | table if "base" in table else table


class Reproduction:
    def __init__(self, options: argparse.Namespace, rank: Rank) -> None:
        self.options, self.rank, self.table = options, rank, table_named(options.table)
        self.workers = Workers(options.jobs, (options.out or Path()) / "locks", rank)
        self.is_full = options.scale == "paper"
        if self.is_full and "recipe" not in self.table:
            refuse(f"the table {options.table} has no paper scale")
        self.rows = [row for row in self.table["rows"] if not (self.is_full and row.get("small"))]
        self.dlm = [*shlex.split(options.launch), options.dlm]
        is_open_ended = "generation" in self.table.get("judges", []) and not options.source
        samples: int = self.table.get("samples", 0) if self.is_full else JUDGED_SAMPLES[options.scale]
        self.count = options.n or (samples if options.scale == "rehearsal" or is_open_ended else 0)
        self.judges = Judges(self.table, options, self.workers, self.count)
        self.test_flags: list[str] = []
        # Every row counts, chosen or not, so that a table filled in parts has one budget.
        runs = sum(run.share for run in {self.training(row, 0) for row in self.rows}) * options.seeds
        usual = {
            "rehearsal": ["--steps", "2"],
            "laptop": ["--minutes", f"{LAPTOP_MINUTES / runs:.3g}"],
            "paper": [],
        }
        self.budget = flags(steps=options.steps, minutes=options.minutes) or usual[options.scale]
        if unknown := set(options.rows or []) - {row["name"] for row in self.rows}:
            refuse(
                f"no row is called {min(unknown)}; there are {'; '.join(row['name'] for row in self.rows)}"
            )
        self.rows = [row for row in self.rows if not options.rows or row["name"] in options.rows]

    def training(self, row: Result, seed: int) -> Training:
        method = CATALOGUE["methods"][row["method"]]
        recipe = self.table["recipe"] if self.is_full else method["tiny"]
        kinds = ["set", "paper" if self.is_full else "tiny_set"]
        keys = [part.get(kind, "") for part in (method, row) for kind in kinds]
        words = " ".join([*keys, REHEARSAL if self.options.scale == "rehearsal" else ""]).split()
        return Training(recipe, (*words, *self.options.set), seed, row.get("share", 1))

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
        read_plan(path)  # before a lock is left in a folder that is not ours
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
            trial = [self.options.dlm, "train", *self.first_start(training, idle), *self.budget, "--dry-run"]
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

    def evaluations(self, row: Result) -> list[list[str]]:
        """The flags of `dlm eval` for each sampling. The user's own take the place of the paper's."""
        own, is_papers = shlex.split(self.options.eval), self.options.protocol == "paper"
        given = {word.split("=")[0] for word in own}
        protocol = [
            flag for flag in self.table.get("protocol", []) if is_papers and flag.split()[0] not in given
        ]
        words = [*" ".join([self.table.get("eval", ""), row.get("eval", ""), *protocol]).split(), *own]
        words += [*self.test_flags, *(["-n", str(self.count)] if self.count else [])]
        samplings = self.table.get("samplings", 1) if is_papers and "--seed" not in given else 1
        return [words + flags(seed=seed) for seed in range(samplings)]

    def evaluated(self, words: list[str], folder: Path, machine: list[str]) -> list[Result]:
        """A result for each setting of the sweep. The texts stay beside it."""
        path = folder / f"result-{short_hash([words, *file_hashes(words)])}.json"
        outputs = path.with_suffix(".outputs.jsonl")
        if not path.exists():
            has_pairs = tomllib.loads((folder / "recipe.toml").read_text())["run"]["conditional"]
            kept = ["--outputs", outputs] if has_pairs or {"-n", "--sweep"} & set(words) else []
            output = self.workers.run(*self.dlm, "eval", folder, *words, *kept, *machine, "--json")
            write_whole(path, json.dumps(parsed(output)))
        results: list[Result] = json.loads(path.read_text())
        self.judges.add_scores(results, outputs)
        return results

    def results_of(self, row: Result, seed: int, machine: list[str]) -> list[Result]:
        folder = self.trained(self.training(row, seed), machine)
        facts = {"name": row["name"], "seed": seed}
        if sittings := whole_lines(folder / "sittings.jsonl"):
            for prefix in ("", "cpu_"):
                facts[f"{prefix}minutes"] = sum(sitting[f"{prefix}seconds"] for sitting in sittings) / 60
        samplings = [self.evaluated(words, folder, machine) for words in self.evaluations(row)]
        columns = self.table["columns"]
        return [facts | mean_over_samplings(setting, columns) for setting in zip(*samplings, strict=True)]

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
