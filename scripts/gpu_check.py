"""Everything that needs a GPU, from fragment layouts to benchmarks, in one report. It uses no network.

`make gpu-check` runs it. It needs only Python's standard library, and for the comparison PyTorch, NumPy and
safetensors.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

# ruff: noqa: E402
sys.path[0] = str(Path(__file__).resolve().parents[1])

from scripts.gpu.gpu_report import FAIL, OUT_OF_TIME, Section, attempt, may_replace, report
from scripts.gpu.gpu_stages import ROOT, STAGES, Checks, missing_packages, objects_in

SECONDS = 560


def with_a_bundles_libraries() -> list[str]:
    """Its own are in lib/, and would break PyTorch. cuBLAS may be in a Toolkit, or among PyTorch's wheels."""
    if not (ROOT / "lib").is_dir():
        return []
    folders = [str(ROOT / "lib"), *os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/local/cuda/lib64"]
    folders += [
        str(lib.parent) for root in sys.path for lib in Path(root).glob("nvidia/*/lib/libcublas.so.*")
    ]
    return ["env", "LD_LIBRARY_PATH=" + ":".join(filter(None, folders))]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)} (default: all)")
    parser.add_argument("--dlm", type=Path, default=ROOT / "dlm")
    parser.add_argument("--tests", type=Path, default=ROOT / "cuda_tests")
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
    return options


def run_stages(checks: Checks, options: argparse.Namespace) -> list[Section]:
    stages = [STAGES[name] for name in dict.fromkeys(options.stages or STAGES)]
    heading = "Rehearsal on the emulator: no GPU ran this" if checks.rehearsal else checks.gpu
    start = time.monotonic()
    sections: list[Section] = []
    for number, stage in enumerate(stages):
        # A stage may also use whatever time the later ones have no claim to.
        now, end = time.monotonic(), start + options.seconds
        claimed = sum(later.seconds for later in stages[number + 1 :])
        checks.deadline = min(end, max(now + stage.seconds, end - claimed))
        with ThreadPoolExecutor(len(stage.checks) if stage.side_by_side else 1) as pool:
            sections += pool.map(
                attempt, stage.checks, [partial(check, checks) for check in stage.checks.values()]
            )
        footer = (
            f"It took {time.monotonic() - start:.0f} s, and its runs {checks.most_bytes:,} bytes of disk."
        )
        options.out.write_text(report(heading, sections, footer))  # a run that is cut off still leaves one
    return sections


def main() -> int:
    options = parse_options()
    dlm, libraries = options.dlm.resolve(), with_a_bundles_libraries()
    info = subprocess.run(["env", *libraries, dlm, "info", "--json"], capture_output=True, text=True)
    gpus = [device for device in objects_in(info.stdout) if device["device"].startswith("cuda")]
    if not (usable := [gpu["description"] for gpu in gpus if gpu["usable"]]):
        reason = gpus[0]["description"] if gpus else info.stderr.strip() or "this build has no CUDA"
        print(f"There is no GPU to check: {reason}", file=sys.stderr)
        return 2
    if "pytorch" in (options.stages or STAGES) and (missing := missing_packages()):
        print(
            f"The comparison with PyTorch will be skipped: this Python lacks {', '.join(missing)}", flush=True
        )

    with tempfile.TemporaryDirectory() as scratch:
        sections = run_stages(
            Checks(dlm, options.tests.resolve(), libraries, usable[0], Path(scratch)), options
        )
    print(f"The report is in {options.out}")
    return int(any(section.status in (FAIL, OUT_OF_TIME) for section in sections))


if __name__ == "__main__":
    sys.exit(main())
