"""A rehearsal of `make gpu-check`, and the build's choices for a GPU machine."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from scripts.gpu.gpu_results import TOLERANCES, largest_error
from scripts.gpu.gpu_runner import ROOT
from scripts.gpu.gpu_speed import COUNTED_OPS
from scripts.gpu.gpu_stages import PLAN
from scripts.gpu.gpu_workloads import CLOCK, COMPARED, ONE_BILLION, SMOOTHIE, XSUM
from scripts.gpu_check import SECONDS
from tests.jobs import lines_of, objects_in, run

CHECKS = [check for phase in PLAN for check in phase.checks]


@pytest.fixture
def gpu_check(build, tmp_path):
    def check(*arguments, root=ROOT, **options):
        programs = ["--programs", *(build / "emulate" / name for name in ("dlm", "unit_tests", "one_step"))]
        places = ["--expected", tmp_path / "expected", "--out", tmp_path / "report.md"]
        command = [
            sys.executable,
            root / "scripts/gpu_check.py",
            *arguments,
            *programs * (root == ROOT),
            *places,
        ]
        return run(*command, OMP_NUM_THREADS="1", **options)

    return check


def test_the_rehearsal_passes(gpu_check, tmp_path):
    gpu_check("--prepare")
    prepared = {path: path.stat().st_mtime_ns for path in (tmp_path / "expected").rglob("*")}
    gpu_check(DLM_EMULATE_GPUS="2")
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "expected").rglob("*")} == prepared
    report = (tmp_path / "report.md").read_text()
    results = dict(re.findall(r"(?m)^\| (.*) \| (.*) \| \d+ \|$", report))
    assert list(results) == [check.title for check in CHECKS]
    skipped = {title for title, result in results.items() if result != "pass"}
    assert skipped == {
        "device",
        *(check.title for check in CHECKS if check.stage in ("sanitizer", "counters")),
    }
    assert "no GPU ran this" in report
    assert len(re.findall(r"measured .* ms.*\nestimated .* ms", report)) == 7
    assert re.search(r"micro-batches of 1 \| tokens/s .* PyTorch, eager, of 1", report)
    assert (tmp_path / "report.files/tuning.json").exists()
    times = lines_of(tmp_path / "report.files/times.jsonl")
    assert set(COUNTED_OPS) <= {line["op"] for line in times if line["kind"] == "shape"}


@pytest.mark.parametrize(
    "workload",
    [*COMPARED.values(), *(one.changed("train.batch=8") for one in (CLOCK, SMOOTHIE, XSUM, ONE_BILLION))],
    ids=lambda workload: f"{workload.recipe}-{workload.vocabulary}",
)
def test_the_full_size_models_exist_and_fit(build, workload):
    flags = ["--dry-run", "--device", "cuda", "--json"]
    peak = objects_in(run(build / "emulate/dlm", "profile", *workload.arguments, *flags)[0])[-1]["peak_bytes"]
    # The compared ones run side by side.
    assert 0 < peak < (12 if workload in COMPARED.values() else 70) * 2**30


def test_a_comparison_notices_one_wrong_gradient(gpu_check, tmp_path):
    gpu_check("agreement", "--prepare")
    path = tmp_path / "expected/Clock.json"
    right, wrong = json.loads(path.read_text()), json.loads(path.read_text())
    assert all(any(sketch) for sketch in right["gradients"].values())  # no gate is shut
    for name, sketch in right["gradients"].items():
        error, where = largest_error(right | {"gradients": right["gradients"] | {name: sketch[::-1]}}, right)
        assert error > TOLERANCES["bf16"] and where == name
    wrong["gradients"]["blocks.0.qkv.weight"] = [1.01 * x for x in right["gradients"]["blocks.0.qkv.weight"]]
    path.write_text(json.dumps(wrong))
    gpu_check("agreement", status=1)
    assert "fp32 beside the CPU: 9.9e-03 in blocks.0.qkv.weight" in (tmp_path / "report.md").read_text()


def test_the_plan_fits_and_times_nothing_beside_other_work():
    assert sum(phase.seconds for phase in PLAN) <= SECONDS < 600
    assert sum(phase.seconds for phase in PLAN[:3]) <= 120
    assert {"agreement", "step"} < {check.stage for phase in PLAN[:3] for check in phase.checks}
    for phase in PLAN:
        timed = {check.stage for check in phase.checks} & {"tune", "step", "decoding", "steady", "counters"}
        assert not (timed and phase.side_by_side)


def test_it_stops_in_time_and_says_what_was_left(gpu_check, tmp_path):
    output = gpu_check("fragments", "decoding", "--seconds", 0.001, status=1)[0]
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
    stand_in(tmp_path / "dlm", f'echo "dlm has $LD_LIBRARY_PATH" >&2; exec {build}/emulate/dlm "$@"')
    shutil.make_archive(bundle / "programs", "xztar", tmp_path, "dlm")
    (bundle / "bench").mkdir()
    (bundle / "bench/recipe_step.py").write_text(
        "import os, subprocess, sys\n"
        "print('PyTorch has', os.environ['LD_LIBRARY_PATH'], flush=True)\n"
        "subprocess.run([sys.argv[2], 'info'], stderr=sys.stdout)\n"
    )
    gpu_check("pytorch", root=bundle, LD_LIBRARY_PATH="/mine")
    report = (tmp_path / "report.md").read_text()
    assert "PyTorch has /mine\n" in report and re.search("dlm has /.*/lib:/mine:", report)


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
