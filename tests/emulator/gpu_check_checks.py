"""A rehearsal of `make gpu-check`, and the build's choices for a GPU machine."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from scripts.gpu.gpu_stages import FULL, RECIPE, ROOT, SMALL, STAGES, made_up_text, two_layers
from scripts.gpu_check import SECONDS
from tests.jobs import run


@pytest.fixture
def gpu_check(build, tmp_path):
    def check(*arguments, root=ROOT, **options):
        programs = ["--dlm", build / "emulate/dlm", "--tests", build / "emulate/unit_tests"]
        command = [sys.executable, root / "scripts/gpu_check.py", *programs, "--out", tmp_path / "report.md"]
        return run(*command, *arguments, OMP_NUM_THREADS="1", **options)

    return check


def parameters(build, size, folder):
    flags = ["--data", made_up_text(size, folder), *two_layers(size), "--dry-run", "--json"]
    return json.loads(run(build / "emulate/dlm", "train", RECIPE, *flags)[0])["parameters"]


def test_the_rehearsal_passes_and_takes_little_disk(build, gpu_check, tmp_path):
    stages = [name for name in STAGES if name != "ops"]  # which checks.py runs
    for lacking in ("tomllib", "tokenizers"):  # as a GPU machine's Python may
        (tmp_path / f"{lacking}.py").write_text("raise ModuleNotFoundError")
    gpu_check(*stages, DLM_EMULATE_GPUS="2", PYTHONPATH=str(tmp_path))
    report = (tmp_path / "report.md").read_text()
    results = dict(re.findall(r"(?m)^\| (.*) \| (.*) \| \d+ \|$", report))
    assert list(results) == [title for name in stages for title in STAGES[name].checks]
    skipped = {title for title, result in results.items() if result != "pass"}
    assert skipped == {*STAGES["sanitizer"].checks, *STAGES["op-times"].checks}
    assert "no GPU ran this" in report and "4 rows in micro-batches of 2" in report
    assert len(re.findall(r"measured .* ms.*\nestimated .* ms", report)) == 2
    assert re.search(r"micro-batches of 2 \| tokens/s .* PyTorch, eager, of 2", report)

    # Its bytes for each parameter, times the parameters of the same runs at full size.
    used = int(re.search(r"([\d,]+) bytes of disk", report)[1].replace(",", ""))
    assert 0 < used / parameters(build, SMALL, tmp_path) * parameters(build, FULL, tmp_path) < 3e9


def test_correctness_and_pytorch_are_sure_of_their_time():
    names = list(STAGES)
    sure = names[: names.index("pytorch") + 1]
    assert {"ops", "agreement", "learning", "step", "decoding"} < set(sure)
    assert sum(STAGES[name].seconds for name in sure) <= SECONDS < 600


def test_it_stops_in_time_and_says_what_was_left(gpu_check, tmp_path):
    output = gpu_check("ops", "step", "--seconds", 0.2, status=1)[0]
    assert output.count("out of time") == 3
    assert "No time was left" in (tmp_path / "report.md").read_text()


def test_bad_input_is_refused_before_any_work(gpu_check, tmp_path):
    assert "there are machine, fragments" in gpu_check("steps", status=2)[1]
    assert "sm_75 is the oldest" in gpu_check(status=2, DLM_EMULATE_SM="70")[1]
    (tmp_path / "report.md").write_text("# My notes\n")
    assert "an earlier report" in gpu_check(status=2)[1]
    (tmp_path / "report.md").unlink()
    for _ in range(2):
        gpu_check("machine")


def stand_in(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_a_bundles_libraries_reach_dlm_and_not_pytorch(build, gpu_check, tmp_path):
    bundle = tmp_path / "bundle"
    shutil.copytree(ROOT / "scripts", bundle / "scripts")
    stand_in(bundle / "lib/dlm", f'echo "dlm has $LD_LIBRARY_PATH" >&2; exec {build}/emulate/dlm "$@"')
    (bundle / "bench").mkdir()
    (bundle / "bench/recipe_step.py").write_text(
        "import os, subprocess, sys\n"
        "print('PyTorch has', os.environ['LD_LIBRARY_PATH'], flush=True)\n"
        "subprocess.run([sys.argv[2], 'info'], stderr=sys.stdout)\n"
    )
    gpu_check("pytorch", "--dlm", bundle / "lib/dlm", root=bundle, LD_LIBRARY_PATH="/mine")
    report = (tmp_path / "report.md").read_text()
    assert "PyTorch has /mine\n" in report and f"dlm has {bundle}/lib:/mine:" in report


def make(folder, *arguments):
    """Reads the makefiles with the stand-ins in `folder`, and builds nothing."""
    clean = {"PATH": f"{folder}:{os.environ['PATH']}"}
    command = ["make", "-n", f"BUILD={folder}", *arguments, folder / "cuda.settings"]
    subprocess.run(command, cwd=ROOT, env=clean, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("gpus", "built"),
    [("9.0 9.0", [90]), ("7.5 8.6", [75, 86]), ("12.0", [90]), ("7.0 8.9", [89]), ("7.0", [80, 90])],
)
def test_a_build_is_for_the_newest_generation_that_nvcc_and_the_gpu_share(tmp_path, gpus, built):
    stand_in(tmp_path / "nvidia-smi", f"printf '%s\\n' {gpus}")
    stand_in(tmp_path / "nvcc", "printf 'compute_%s\\n' 50 70 75 80 86 89 90")
    stand_in(tmp_path / "c++", "")
    make(tmp_path, "CXX=c++", "MPI=0")
    chosen = (tmp_path / "cuda.settings").read_text()
    for code in ("sm", "compute"):
        assert re.findall(rf"code={code}_(\d+)", chosen) == list(map(str, built))


@pytest.mark.parametrize("left_out", ["MPI=0", "NCCL=0", "CUDA=0"])
def test_leaving_a_library_out_links_every_program_again(tmp_path, left_out):
    for tool in ("nvcc", "c++", "mpicc"):
        stand_in(tmp_path / tool, "echo -lsomething" * (tool == "mpicc"))
    make(tmp_path, "CXX=c++")
    programs = [tmp_path / name for name in ("dlm", "unit_tests", "cuda_tests")]
    for change, kept in (([], True), ([left_out], False)):
        for program in programs:
            program.touch()
        make(tmp_path, "CXX=c++", *change)
        assert [program.exists() for program in programs] == [kept] * 3
