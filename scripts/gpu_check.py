"""Everything that needs a GPU, from fragment layouts to benchmarks, in one report. It uses no network.

`make gpu-check` runs it. It needs only Python's standard library, and for the comparison PyTorch, NumPy and
safetensors.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

# ruff: noqa: E402
sys.path[0] = str(Path(__file__).resolve().parents[1])

from scripts.gpu.gpu_report import FAIL, OUT_OF_TIME, PASS, Section, attempt, may_replace, report
from scripts.gpu.gpu_runner import ROOT, Runner, objects_in
from scripts.gpu.gpu_speed import missing_packages
from scripts.gpu.gpu_stages import STAGES, Phase, plan_for

SECONDS = 560


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)} (default: all)")
    parser.add_argument(
        "--programs", type=Path, nargs=3, metavar=("DLM", "TESTS", "ONE_STEP"), help="(default: a bundle's)"
    )
    parser.add_argument(
        "--expected", type=Path, default=ROOT / "expected", help="a folder for the CPU's results"
    )
    parser.add_argument("--prepare", action="store_true", help="only compute those, which needs no GPU")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument(
        "--seconds", type=float, default=SECONDS, help="stop whatever still runs after this long"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.exit(2, f"No stage is called {unknown[0]}; there are {', '.join(STAGES)}\n")
    if not may_replace(options.out):
        parser.exit(
            2, f"--out {options.out}: give a new file in a folder that exists, or an earlier report\n"
        )
    if not (options.programs or (ROOT / "programs.tar.xz").exists()):
        parser.exit(2, "This is no bundle: run make gpu-check, or give --programs\n")
    options.stages = options.stages or STAGES
    return options


def unpack_bundle(folder: Path) -> tuple[list[Path], list[str]]:
    """Its programs, and what goes before each. Its libraries would break PyTorch, so nothing else sees them.
    cuBLAS and NCCL may be in a Toolkit, or among PyTorch's wheels."""
    shutil.unpack_archive(ROOT / "programs.tar.xz", folder)
    folders = [
        str(folder / "lib"),
        *os.environ.get("LD_LIBRARY_PATH", "").split(":"),
        "/usr/local/cuda/lib64",
    ]
    folders += [str(lib) for root in sys.path for lib in Path(root).glob("nvidia/*/lib")]
    programs = [folder / name for name in ("dlm", "cuda_tests", "one_step")]
    return programs, ["env", "LD_LIBRARY_PATH=" + ":".join(filter(None, folders))]


def prepare(runner: Runner, plan: list[Phase]) -> bool:
    runner.expected.mkdir(parents=True, exist_ok=True)
    for check in (check for phase in plan for check in phase.checks):
        if check.prepare is not None:
            section = attempt(f"the CPU's side of {check.title}", partial(check.prepare, runner))
            if section.status != PASS:
                print(section.text, file=sys.stderr)
                return False
    return True


def run_plan(runner: Runner, plan: list[Phase], options: argparse.Namespace) -> list[Section]:
    heading = "Rehearsal on the emulator: no GPU ran this" if runner.rehearsal else runner.gpu
    start = time.monotonic()
    sections: dict[str, Section | None] = {check.title: None for phase in plan for check in phase.checks}
    for number, phase in enumerate(plan):
        # A phase may also use whatever time the later ones have no claim to.
        now, end = time.monotonic(), start + options.seconds
        claimed = sum(later.seconds for later in plan[number + 1 :])
        runner.deadline = min(end, max(now + phase.seconds, end - claimed))
        with ThreadPoolExecutor(len(phase.checks) if phase.side_by_side else 1) as pool:
            for done in as_completed(
                pool.submit(attempt, check.title, partial(check.run, runner)) for check in phase.checks
            ):
                sections[done.result().title] = done.result()
                footer = (
                    f"It took {time.monotonic() - start:.0f} s. Its other files are in {runner.files.name}/."
                )
                # A run that is cut off still leaves a report.
                options.out.write_text(report(heading, list(filter(None, sections.values())), footer))
    return list(filter(None, sections.values()))


def check_all(options: argparse.Namespace, scratch: Path) -> int:
    programs, libraries = (options.programs, []) if options.programs else unpack_bundle(scratch)
    dlm, tests, one_step = (program.resolve() for program in programs)
    files = options.out.resolve().with_suffix(".files")
    runner = Runner(dlm, tests, one_step, libraries, options.expected.resolve(), files, scratch)
    info = subprocess.run(["env", *libraries, dlm, "info", "--json"], capture_output=True, text=True)
    gpus = [device for device in objects_in(info.stdout) if device["device"].startswith("cuda")]
    runner.gpu = next((gpu["description"] for gpu in gpus if gpu["usable"]), "")
    if not (runner.gpu or options.prepare):
        reason = gpus[0]["description"] if gpus else info.stderr.strip() or "this build has no CUDA"
        print(f"There is no GPU to check: {reason}", file=sys.stderr)
        return 2
    plan = plan_for(options.stages)
    if not prepare(runner, plan):
        return 1
    if options.prepare:
        return 0
    if "pytorch" in options.stages and (missing := missing_packages()):
        print(
            f"The comparison with PyTorch will be skipped: this Python lacks {', '.join(missing)}", flush=True
        )
    files.mkdir(exist_ok=True)
    # The table and PyTorch's kernels serve a later run of other stages, and the times are this run's.
    for stale in ["times.jsonl", *["tuning.json"] * ("tune" in options.stages)]:
        (files / stale).unlink(missing_ok=True)
    sections = run_plan(runner, plan, options)
    print(f"The report is in {options.out}")
    return int(any(section.status in (FAIL, OUT_OF_TIME) for section in sections))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(check_all(parse_options(), Path(folder)))
