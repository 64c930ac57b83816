"""Starting, watching and reading jobs of several ranks."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

# Open MPI, on loopback and shared memory alone, with any number of ranks and as any user.
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "127.0.0.1/8",
}


def sets(*texts: str) -> list[str]:
    """A --set for each key=value, of which one text may hold several."""
    assignments = [part for text in texts for part in re.split(r" +(?=\w+\.\w+=)", text.strip()) if part]
    return [word for assignment in assignments for word in ("--set", assignment)]


def pairs_in(table: Path) -> list[object]:
    return ["--data", table, "--source", "source", "--target", "target"]


def skip_without_mpi(program: Path) -> None:
    if shutil.which("mpirun") is None:
        pytest.skip("mpirun was not found")
    if "\nmpi " not in subprocess.run([program, "info"], capture_output=True, text=True).stdout:
        pytest.skip("this build has no MPI")


@contextlib.contextmanager
def started(*command: object, **environment: str) -> Iterator["subprocess.Popen[str]"]:
    """Nothing that the command starts outlives the block."""
    pipe = subprocess.PIPE
    words, variables = list(map(str, command)), os.environ | LOCAL_MPI | environment
    # A group of its own: in an orphaned one, the system hangs up on a stopped process.
    with subprocess.Popen(
        words, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=variables, process_group=0
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in children_of(process.pid):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(child, signal.SIGKILL)
                process.kill()


def finish(process: "subprocess.Popen[str]", status: int | None = 0, text: str = "") -> tuple[str, str]:
    """Its standard output and error. A status of None stands for any failure."""
    output, errors = process.communicate(text, timeout=300)
    assert process.returncode != 0 if status is None else process.returncode == status, errors
    return output, errors


def run(*command: object, status: int | None = 0, text: str = "", **environment: str) -> tuple[str, str]:
    with started(*command, **environment) as process:
        return finish(process, status, text)


def children_of(parent: int) -> list[int]:
    table = subprocess.run(["ps", "-A", "-o", "pid=", "-o", "ppid="], capture_output=True, text=True).stdout
    return sorted(int(row.split()[0]) for row in table.splitlines() if int(row.split()[1]) == parent)


def wait_until(condition: Callable[[], object], process: "subprocess.Popen[str]") -> None:
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def objects_in(text: str) -> list[dict[str, object]]:
    return [json.loads(line) for line in text.splitlines()]


def lines_of(path: Path) -> list[dict[str, object]]:
    return objects_in(path.read_text())


def recipe_of(folder: Path) -> dict[str, object]:
    return tomllib.loads((folder / "recipe.toml").read_text())


def outcome(folder: Path) -> tuple[dict[str, bytes], list[dict[str, object]]]:
    """All that a run leaves which may not depend on its ranks."""
    metrics = [line | {"tokens_per_second": 0} for line in lines_of(folder / "metrics.jsonl")]
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}, metrics
