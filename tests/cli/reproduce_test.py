"""scripts/reproduce.py, at the scale of a rehearsal."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.jobs import sets

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


@pytest.fixture
def reproduce(build, pairs_file, tmp_path):
    def run(*flags, status=0):
        data = ["--data", pairs_file, "--source", "source", "--target", "target"]
        command = [sys.executable, SCRIPTS / "reproduce.py", "qqp", "--scale", "rehearsal", *data, *flags]
        command += ["--out", tmp_path, "--dlm", build / "dlm", "--threads", 1]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
        assert result.returncode == status, result.stderr
        return result

    return run


def test_a_table_shares_its_runs_and_goes_on_where_it_stopped(dlm, reproduce, tmp_path):
    rows = ["--rows", "Smoothie", "AR", "the source, copied", "--seeds", 2]
    first = reproduce(*rows)
    header, _, smoothie, ar, copied = first.stdout.splitlines()
    assert header == "| row | steps | bleu | rougeL |"
    assert smoothie.endswith("[60.9] |") and " ± " in ar and copied.endswith(" ± 0 |")
    assert first.stderr.count("dlm train ") == 4

    interrupted = next(tmp_path.glob("ar-tiny-*-seed1"))
    for path in [interrupted / "finished", *interrupted.glob("*.safetensors"), *interrupted.glob("result-*")]:
        path.unlink()
    again = reproduce(*rows)
    assert again.stdout == first.stdout
    assert [line.split()[2:4] for line in again.stderr.splitlines() if line.startswith("+ ")] == [
        ["train", "--resume"],
        ["eval", str(interrupted)],
    ]
    alone = json.loads(dlm("eval", interrupted, "-n", 2, "--json").stdout)
    assert (
        json.loads(reproduce("--rows", "AR", "--seeds", 2, "--json").stdout.splitlines()[1])["nats"]
        == alone["nats"]
    )
    assert "was started with the budget" in reproduce("--steps", 3, status=2).stderr


def test_every_row_names_recipes_and_keys_that_exist(dlm):
    catalogue = tomllib.loads((SCRIPTS / "tables.toml").read_text())
    tables, methods = catalogue["tables"].values(), catalogue["methods"]
    recipes = {table.get("recipe", "clock-tiny") for table in tables} | {
        method["tiny"] for method in methods.values()
    }
    assert recipes <= {line.split()[0] for line in dlm("recipes").stdout.splitlines()}
    parts = [part for table in tables for row in table["rows"] for part in (row, methods[row["method"]])]
    keys = sets(*{part.get(kind, "") for part in parts for kind in ("set", "paper")})
    # Keys are read before the data is.
    assert (
        "absent.txt"
        in dlm(
            "train",
            "clock-tiny",
            *keys,
            "--set",
            "model.method=clock",
            "--data",
            "absent.txt",
            "--dry-run",
            status=2,
        ).stderr
    )
