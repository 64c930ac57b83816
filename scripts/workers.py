"""Shares commands among threads, MPI ranks and separate invocations, which meet only through file locks."""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

# A launcher's variables for the rank and the number of ranks, in the job and then on this machine.
LAUNCHERS = [
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"],
]


def refuse(message: str) -> NoReturn:
    print(f"reproduce: {message}", file=sys.stderr)
    sys.exit(2)


@dataclass(frozen=True)
class Rank:
    number: int = 0
    count: int = 1
    local_number: int = 0
    local_count: int = 1

    @staticmethod
    def take_from_environment() -> "Rank":
        """The variables are removed, so that each command that this rank starts is a job of its own."""
        found = [names for names in LAUNCHERS if all(name in os.environ for name in names[:2])]
        if not found or int(os.environ[found[0][1]]) == 1:
            return Rank()
        rank = Rank(*(int(os.environ.get(name, i % 2)) for i, name in enumerate(found[0])))
        for names in found:
            del os.environ[names[0]], os.environ[names[1]]
        return rank


@dataclass(frozen=True)
class Finished:
    output: str
    status: int  # as a shell gives it
    cpu_seconds: float


class Workers:
    def __init__(self, count: int, locks: Path) -> None:
        self.count, self.locks = count, locks
        self.running: set[int] = set()
        self.status = 0  # of the first failure or signal, after which no command starts
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self.stop)

    def stop(self, number: int, _frame: object) -> None:
        """Ctrl-C reaches the commands by itself. Either way they must have the time to save."""
        self.status = self.status or 128 + number
        for process in list(self.running) if number != signal.SIGINT else []:
            os.kill(process, number)

    def attempt(self, *words: object) -> Finished:
        if self.status:
            sys.exit(self.status)
        command = list(map(str, words))
        sys.stderr.write(f"+ {shlex.join(command)}\n")
        try:
            process = subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8")
        except OSError as error:
            refuse(f"{command[0]}: {error.strerror}")
        self.running.add(process.pid)
        assert process.stdout
        with process.stdout:
            output = process.stdout.read()
        self.running.remove(process.pid)
        _, ending, usage = os.wait4(process.pid, 0)
        process.returncode = code = os.waitstatus_to_exitcode(ending)
        return Finished(output, code if code >= 0 else 128 - code, usage.ru_utime + usage.ru_stime)

    def run(self, *words: object) -> str:
        """A failing command has said why, so we only pass its status on."""
        finished = self.attempt(*words)
        if finished.status:
            sys.exit(finished.status)
        return finished.output

    @contextmanager
    def lock(self, name: str, waits: bool = True) -> Iterator[bool]:
        """Whether we have it. A lock ends with its process, so a kill leaves none behind."""
        self.locks.mkdir(parents=True, exist_ok=True)
        with (self.locks / name).open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            except BlockingIOError:
                yield False
            else:
                yield True

    def share(self, tasks: dict[str, Callable[[int], None]]) -> None:
        """Each worker goes through the tasks that nobody else is on. A task is told the worker's number."""

        def work(worker: int) -> None:
            try:
                for name, task in tasks.items():
                    with self.lock(name, waits=False) as is_ours:
                        if is_ours:
                            task(worker)
            except SystemExit as failure:
                self.status = self.status or int(failure.code or 1)

        with ThreadPoolExecutor(self.count) as pool:
            list(pool.map(work, range(self.count)))
        if self.status:
            sys.exit(self.status)
