#!/usr/bin/env python3
"""Trains the rows of one of the papers' tables for the same budget, evaluates them, and prints the table.

    %(prog)s qqp --data train.jsonl --source src --target trg --out runs/qqp

The same command goes on after an interruption. Without a table it lists them. See docs/reproducing.md.
"""

import argparse
import hashlib
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

HERE = Path(__file__).resolve().parent
CATALOGUE = tomllib.loads((HERE / "tables.toml").read_text())
LAPTOP_MINUTES, JUDGED_SAMPLES = 60, 1000
REHEARSAL = "model.layers=1 train.batch=2 train.valid_rows=2 train.samples=0 sample.max_tokens=8"
Result = dict[str, Any]


@dataclass(frozen=True)
class Training:
    recipe: str
    keys: tuple[str, ...]
    seed: int

    def name(self) -> str:
        return f"{self.recipe}-{short_hash(self.keys)}-seed{self.seed}"


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:8]


def refuse(message: str) -> NoReturn:
    print(f"reproduce: {message}", file=sys.stderr)
    sys.exit(2)


def run(*words: object) -> str:
    """A failing command has said why, so we only pass its status on."""
    command = list(map(str, words))
    print("+", shlex.join(command), file=sys.stderr)
    try:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    except OSError as error:
        refuse(f"{command[0]}: {error.strerror}")
    # Ctrl-C reaches the command too, which must have the time to save. Other requests to stop are passed on.
    signal.signal(signal.SIGINT, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda received, _: process.send_signal(received))
    output = process.communicate()[0]
    if process.returncode != 0:
        sys.exit(process.returncode if process.returncode > 0 else 128 - process.returncode)
    return output


def write_whole(path: Path, text: str) -> None:
    path.with_suffix(".partial").write_text(text)
    path.with_suffix(".partial").replace(path)


def flags(**values: Any) -> list[str]:
    """--name value…, for those that are given."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in values.items() if value}
    return [word for name, items in lists.items() for word in [f"--{name}", *map(str, items)]]


class Reproduction:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.table = options, CATALOGUE["tables"][options.table]
        self.is_full = options.scale == "paper"
        if self.is_full and "recipe" not in self.table:
            refuse(f"the table {options.table} has no paper scale")
        self.rows = [row for row in self.table["rows"] if not (self.is_full and row.get("small"))]
        self.dlm = [*shlex.split(options.launch), options.dlm]
        self.machine = flags(device=options.device, threads=options.threads)
        # Every row counts, chosen or not, so that a table filled in parts has one budget.
        runs = len({self.training(row, 0) for row in self.rows}) * options.seeds
        self.budget = (
            flags(steps=options.steps, minutes=options.minutes)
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
        keys = [part.get(kind, "") for part in (method, row) for kind in ["set", "paper"][: 1 + self.is_full]]
        keys += [REHEARSAL] if self.options.scale == "rehearsal" else []
        recipe = self.table["recipe"] if self.is_full else method["tiny"]
        return Training(recipe, (*" ".join(keys).split(), *self.options.set), seed)

    def claim_folder(self) -> None:
        """Runs of another budget or other data must not end up in one table."""
        options, path = self.options, self.options.out / "table.json"
        plan = {
            name: getattr(options, name)
            for name in ("table", "scale", "data", "valid", "source", "target", "set")
        }
        plan["budget"] = self.budget
        files = [Path(name) for name in [*(options.data or []), *(options.valid or [])]]
        plan["data's hashes"] = [file_hash(file) for file in files if file.is_file()]
        if any(options.out.glob("*/recipe.toml")) and path.exists():
            for name, value in json.loads(path.read_text()).items():
                if plan.get(name) != value:
                    refuse(f"{options.out}: was started with the {name} {value}, not {plan.get(name)}")
            return
        if (
            not path.exists()
            and options.out.exists()
            and (options.out.is_file() or any(options.out.iterdir()))
        ):
            refuse(f"{options.out}: not empty; a table needs a new or empty folder")
        options.out.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(plan))

    def trained(self, training: Training) -> Path:
        options, folder = self.options, self.options.out / training.name()
        if (folder / "finished").exists():
            return folder
        if (folder / "recipe.toml").exists():
            start = ["--resume", str(folder)]
        else:
            start = [training.recipe, "--out", str(folder), "--seed", str(training.seed), *self.budget]
            start += flags(
                data=options.data, valid=options.valid, source=options.source, target=options.target
            )
            start += [word for key in training.keys for word in ("--set", key)]
        result = json.loads(run(*self.dlm, "train", *start, *self.machine, "--json"))
        if result["step"] < result["steps"]:  # a launcher may hide the status of a signal
            sys.exit(1)
        write_whole(folder / "finished", json.dumps(result))
        return folder

    def judged(self, folder: Path, sampling: list[str], count: int, stem: Path) -> Result:
        options, samples = self.options, stem.with_suffix(".samples.jsonl")
        write_whole(
            samples, run(*self.dlm, "sample", folder, *sampling, "-n", count, *self.machine, "--json")
        )
        judge = [options.judge_python, HERE / "judge.py"]
        common = ["--hyp", samples, *flags(judge=options.judge)]
        scores = json.loads(run(*judge, "mauve", *common, "--ref", options.human))
        return {**scores, **json.loads(run(*judge, "perplexity", *common))}

    def evaluated(self, row: Result, seed: int) -> list[Result]:
        options, folder = self.options, self.trained(self.training(row, seed))
        sampling = f"{self.table.get('eval', '')} {row.get('eval', '')}".split()
        is_judged = self.table.get("judged", False)
        count = options.n or (2 if options.scale == "rehearsal" else JUDGED_SAMPLES if is_judged else 0)
        words = [*sampling, *shlex.split(options.eval), *(["-n", str(count)] if count else [])]
        path = folder / f"result-{short_hash([words, options.human, options.judge])}.json"
        if not path.exists():
            output = run(*self.dlm, "eval", folder, *words, *self.machine, "--json")
            results = [json.loads(line) for line in output.splitlines()]
            if is_judged and options.human:
                results[0] |= self.judged(folder, sampling, count, path)
            write_whole(path, json.dumps(results))
        return [{"name": row["name"], "seed": seed, **result} for result in json.loads(path.read_text())]

    def markdown(self, results: list[list[list[Result]]]) -> str:
        """`results` is by row, then by seed, then by setting."""
        first = [result for by_seed in results for result in by_seed[0]]
        columns = [key for key in self.table["columns"] if any(key in result for result in first)]
        lines = [["row", "steps", *columns], ["---", *["--:"] * (1 + len(columns))]]
        for row, by_seed in zip(self.rows, results, strict=True):
            for seeds in zip(*by_seed, strict=True):
                swept = [
                    f"{key[7:]} = {value}" for key, value in seeds[0].items() if key.startswith("sample.")
                ]
                cells = [
                    cell([result.get(key) for result in seeds], row.get("published", {}).get(key))
                    for key in columns
                ]
                lines.append([", ".join([row["name"], *swept]), str(seeds[0]["step"]), *cells])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(values: list[Any], published: float | None) -> str:
    """The mean over seeds, ± their standard deviation, and the paper's figure in brackets."""
    text = "" if None in values else f"{statistics.mean(values):.4g}"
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
    add("-n", type=positive, help="rows or samples to evaluate")
    add("--human", help="human texts, a line each; with it, samples of plain text are judged")
    add("--judge", help="the judge's name or folder (the papers': gpt2-large)")
    add("--judge-python", default=sys.executable, help="a Python that has the judges' packages")
    add("--launch", default="", help="what starts dlm, such as --launch='mpirun -n 8'")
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
    if any(name in os.environ for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")):
        refuse("each run is a job of its own, so give the launcher as --launch='mpirun -n N'")
    if options.human and options.eval:
        refuse("--eval does not reach the judged samples; with --human, give --set sample.KEY=VALUE instead")
    if not options.out:
        refuse("give --out DIR, a folder for the table's runs")
    for path in [*(options.data or []), *(options.valid or []), *([options.human] if options.human else [])]:
        if not Path(path).exists():
            refuse(f"{path}: no such file")
    job = Reproduction(options)
    job.claim_folder()
    results = [[job.evaluated(row, seed) for seed in range(options.seeds)] for row in job.rows]
    if options.json:
        print("\n".join(json.dumps(result) for row in results for seed in row for result in seed))
    else:
        print(job.markdown(results))


if __name__ == "__main__":
    main()
