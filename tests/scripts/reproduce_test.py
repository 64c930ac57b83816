"""scripts/reproduce.py, at the scale of a rehearsal."""

import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.jobs import LOCAL_MPI, lines_of, objects_in, run, sets, skip_without_mpi, started, wait_until

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


@pytest.fixture
def command(build, pairs_file, tmp_path):
    def words(*flags, table="qqp", out=tmp_path):
        data = ["--data", pairs_file, "--source", "source", "--target", "target"]
        script = [sys.executable, SCRIPTS / "reproduce.py", table, "--scale", "rehearsal", *data, *flags]
        return list(map(str, [*script, "--out", out, "--dlm", build / "dlm", "--threads", 1]))

    return words


@pytest.fixture
def reproduce(command):
    def run(*flags, status=0, launcher=(), **options):
        words = [*launcher, *command(*flags, **options)]
        result = subprocess.run(
            words, capture_output=True, text=True, timeout=600, env=os.environ | LOCAL_MPI
        )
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
    for path in [interrupted / "finished", *interrupted.glob("result-*")]:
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


def test_ranks_and_jobs_share_out_the_runs_and_print_one_table(build, reproduce, tmp_path):
    skip_without_mpi(build / "dlm")
    rows = ["--rows", "Smoothie", "Simplex", "AR"]
    alone = reproduce(*rows, out=tmp_path / "alone")
    shared = reproduce(*rows, "--jobs", 2, out=tmp_path / "shared", launcher=["mpirun", "-n", "2"])
    assert shared.stdout == alone.stdout
    assert shared.stderr.count("dlm train ") == 3


def test_tables_share_a_folder_and_a_row_takes_its_share_of_the_budget(reproduce, tmp_path):
    reproduce("--rows", "Smoothie", "--steps", 8)
    other = reproduce("--rows", "Smoothie, 1/4", "Smoothie", "--steps", 8, "--json", table="training-time")
    results = [json.loads(line) for line in other.stdout.splitlines()]
    assert [result["step"] for result in results] == [2, 8] and all(
        result["cpu_minutes"] > 0 for result in results
    )
    assert other.stderr.count("dlm train ") == 1


def test_a_column_holds_only_like_with_like(reproduce, pairs_file, tmp_path):
    flags = ["--rows", "AR", "ClockDLM", "--set", "clock.window=2", f"--eval=--data {pairs_file}"]
    header, _, *rows = reproduce(*flags).stdout.splitlines()
    assert header.startswith("| row | steps | bleu | rougeL | rows_seen_in_training |")
    assert rows[2].startswith("| the source, copied |")
    saved = next(tmp_path.glob("ar-tiny-*/result-*.json"))
    saved.write_text(saved.read_text().replace('"over words', '"over characters'))
    with (saved.parent / "sittings.jsonl").open("a") as log:
        log.write('{"seconds": 1')
    table = reproduce(*flags).stdout
    assert "| bleu (1) | bleu (2) | rougeL |" in table and "\n(2) over characters" in table
    assert "| AR | 2 |  | " in table
    assert "no effect on any row" in reproduce("--set", "masked.block=2", status=2).stderr


def test_a_folder_of_other_files_is_left_alone(reproduce, tmp_path):
    (tmp_path / "table.json").write_text('{"mine": 1}')
    assert "not written by this script" in reproduce(status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": 1}']


def test_a_test_set_of_aligned_files(reproduce, tmp_path):
    sources, references = tmp_path / "sources.txt", tmp_path / "references.txt"
    sources.write_bytes(b'\xef\xbb\xbf"red" green blue stone\r\nlamp tiger seven north')
    references.write_text('"red" green blue stone\nlamp tiger seven north\n')
    flags = ["--rows", "the source, copied", "--json", "--test", sources, references]
    assert json.loads(reproduce(*flags, out=tmp_path / "table").stdout)["bleu"] == pytest.approx(100)
    references.write_text("one line\n")
    assert "has 1 lines but" in reproduce(*flags, out=tmp_path / "table", status=2).stderr


def test_a_signal_saves_every_run_and_starts_no_other(command, reproduce, tmp_path):
    with started(*command("--steps", 10**6, "--jobs", 2, "--set", "train.log_every=1000000")) as process:
        wait_until(
            lambda: len([path for path in tmp_path.glob("*/metrics.jsonl") if path.stat().st_size]) == 2,
            process,
        )
        assert "was started with" in reproduce("--steps", 5, status=2).stderr
        process.terminate()
        process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGTERM
    runs = [path.parent for path in tmp_path.glob("*/checkpoint.safetensors")]
    assert [len(lines_of(run / "sittings.jsonl")) for run in runs] == [1, 1]
    assert not list(tmp_path.glob("*/finished"))


def test_a_dry_run_adds_up_the_tables_runs(dlm, reproduce, pairs_file, tmp_path):
    flags = ["--rows", "Smoothie", "AR", "the source, copied", "--dry-run", "--device", "cuda", "--ranks", 2]
    smoothie, ar, total = objects_in(reproduce(*flags, "--json").stdout)
    for key in ("tokens", "flops", "disk_bytes", "estimated_seconds"):
        assert total[key] == smoothie[key] + ar[key] > 0
    assert "estimate for 2 × " in reproduce(*flags).stdout and not list(tmp_path.iterdir())
    assert "3 ranks need a micro-batch each" in reproduce(*flags[:-1], 3, status=2).stderr


@pytest.fixture
def counting_judge(tmp_path_factory):
    """Stands for Python with the judges. A score is the size of a file that it is given."""
    path = tmp_path_factory.mktemp("judge") / "python"
    path.write_text(
        f"""#!{sys.executable}
import json, os, sys
key = dict(generation="mauve").get(sys.argv[2], sys.argv[2].replace("-", "_"))
flag = dict(bertscore="--ref", j_score="--source").get(key, "--hyp")
print(json.dumps({{key: os.path.getsize(sys.argv[sys.argv.index(flag) + 1]), "flags": sys.argv[2:]}}))
"""
    )
    path.chmod(0o755)
    return ["--protocol", "paper", "--judge-python", path]


def test_the_papers_protocol_reaches_the_metrics(reproduce, counting_judge, tmp_path):
    flags = [*counting_judge, "--rows", "Smoothie", "--json"]
    xsum = json.loads(reproduce(*flags, table="xsum").stdout)
    assert "stem" in xsum["rouge1_protocol"] and xsum["bertscore"] > 0
    assert "columns need --similarity" in reproduce(*flags, table="paradetox").stderr
    detox = json.loads(reproduce(*flags, "--similarity", tmp_path, table="paradetox").stdout)
    assert "characters" in detox["bleu_protocol"] and detox["j_score"] > 0 and "smoothie" in detox["flags"]
    own = json.loads(reproduce(*flags, "--eval=--bleu words", table="paradetox").stdout)
    assert "words" in own["bleu_protocol"]


def test_mauve_is_the_mean_of_five_samplings(build, counting_judge, pairs, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"{source}\n" for source, _ in pairs))
    words = [SCRIPTS / "reproduce.py", "rocstories", "--scale", "rehearsal", "--rows", "AR", *counting_judge]
    words += ["--data", text, "--human", text, "--out", tmp_path / "table", "--dlm", build / "dlm", "--json"]
    result = json.loads(run(sys.executable, *words, "--threads", 1)[0])
    values = result["mauve_by_sampling"]
    assert len(values) == 5 and len(set(values)) > 1 and result["mauve"] == pytest.approx(sum(values) / 5)


def test_human_texts_are_cut_as_the_models_are(build, counting_judge, pairs, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"{source}\n" for source, _ in pairs))
    words = [SCRIPTS / "reproduce.py", "rocstories", "--scale", "rehearsal", "--rows", "AR", *counting_judge]
    words += ["--data", text, "--human", text, "--out", tmp_path / "table", "--dlm", build / "dlm", "--json"]
    words += [*sets("data.target_length=3"), "--eval=--seed 0", "--threads", 1]
    run(sys.executable, *words)
    human = [line["text"] for line in lines_of(next(tmp_path.glob("table/*/human-*.jsonl")))]
    assert all(source.startswith(cut) for (source, _), cut in zip(pairs, human, strict=True))
    assert max(len(cut.split()) for cut in human) == 3


def test_each_setting_of_a_sweep_has_its_published_figure(reproduce):
    lines = reproduce("--rows", "solver", table="qqp-studies").stdout.splitlines()[2:5]
    assert [line.split("[")[1][:4] for line in lines] == ["60.7", "57.9", "60.9"]


def test_every_row_names_recipes_and_keys_that_exist(dlm):
    catalogue = tomllib.loads((SCRIPTS / "tables.toml").read_text())
    tables, methods = catalogue["tables"].values(), catalogue["methods"]
    recipes = {table.get("recipe", "clock-tiny") for table in tables} | {
        method["tiny"] for method in methods.values()
    }
    assert recipes <= {line.split()[0] for line in dlm("recipes").stdout.splitlines()}
    parts = [part for table in tables for row in table["rows"] for part in (row, methods[row["method"]])]
    keys = sets(*{part.get(kind, "") for part in parts for kind in ("set", "tiny_set", "paper")})
    # Every key is read before the first is found to be another method's.
    assert (
        "has no effect"
        in dlm("train", "clock-tiny", *keys, *sets("model.method=clock"), "--dry-run", status=2).stderr
    )


def test_full_size_recipes_have_their_sources_values(dlm):
    def recipe(name):
        return tomllib.loads(dlm("recipes", name).stdout)

    summaries = recipe("clock-cnndm")
    assert summaries["clock"]["window"] == 32
    assert summaries["train"]["weight_decay"] * summaries["train"]["learning_rate"] == pytest.approx(
        1e-5, rel=0.01
    )
    assert all(
        recipe(f"clock-{task}")["clock"]["stop_gradient"] for task in ("openwebtext", "gsm8k", "cnndm")
    )
    assert recipe("smoothie-qqp")["data"]["both_ways"]
