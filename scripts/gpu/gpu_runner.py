"""Runs the programs of `make gpu-check` against a deadline, and says where their files go."""

import json
import math
import shlex
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts.gpu.gpu_report import OUT_OF_TIME, SKIPPED, Unfinished, verdict
from scripts.gpu.gpu_workloads import Workload

ROOT = Path(__file__).resolve().parents[2]


def without_passes(output: str) -> str:
    return "".join(line for line in output.splitlines(keepends=True) if " pass " not in line)


def objects_in(lines: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines.split("\n") if line]


@dataclass
class Runner:
    dlm: Path
    tests: Path
    one_step: Path
    libraries: list[str]  # goes before each of our own programs, and before no other
    expected: Path  # what the CPU computed beforehand
    files: Path  # what is kept beside the report
    scratch: Path
    gpu: str = ""
    deadline: float = math.inf
    known: dict[object, Any] = field(default_factory=dict)  # what one check leaves for another

    @property
    def rehearsal(self) -> bool:
        return self.gpu.startswith("emulator")

    def sized(self, workload: Workload) -> Workload:
        return workload.shrunk() if self.rehearsal else workload

    def run(self, *command: object) -> str:
        """The command's standard output, if it succeeds in time."""
        words, seconds = [str(word) for word in command], self.deadline - time.monotonic()
        if seconds <= 0:
            raise Unfinished(OUT_OF_TIME, "No time was left to start it.")
        limit = seconds if math.isfinite(seconds) else None
        # Into files, since a pipe would stay open as long as a killed command's children live.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            try:
                status = subprocess.run(words, stdout=out, stderr=err, timeout=limit, cwd=ROOT).returncode
            except subprocess.TimeoutExpired:
                status = None
            out.seek(0)
            err.seek(0)
            output, errors = (file.read().decode(errors="replace") for file in (out, err))
        failure = f"{without_passes(output)}{errors}{shlex.join(words)}"
        if status is None:
            raise Unfinished(OUT_OF_TIME, failure)
        verdict(status == 0, f"{failure}: exit {status}")
        return output

    def ours(self, *arguments: object, program: Path | None = None) -> str:
        return self.run(*self.libraries, program or self.dlm, *arguments)

    def under(self, tool: str, options: list[object], *arguments: object, environment: str = "") -> str:
        """dlm under one of the Toolkit's tools, which cannot watch the emulator."""
        if self.rehearsal:
            return self.ours(*arguments)
        program = shutil.which(tool) or shutil.which(f"/usr/local/cuda/bin/{tool}")
        if program is None:
            raise Unfinished(SKIPPED, f"{tool} was not found.")
        return self.run(*self.libraries, "env", *environment.split(), program, *options, self.dlm, *arguments)
