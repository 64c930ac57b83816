"""Shares commands among threads, MPI ranks and separate invocations, which meet only through file locks."""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TextIO

# A launcher's variables for the rank and the number of ranks, in the job and then on this machine.
LAUNCHERS = [
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"],
]
POLL_SECONDS = 0.1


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
    def __init__(self, count: int, locks: Path, rank: Rank) -> None:
        self.count, self.locks, self.rank = count, locks, rank
        self.running: set[int] = set()
        self.status = 0  # of the first failure or signal, after which no command starts
        self.is_signalled = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self.stop)

    def stop(self, number: int, _frame: object) -> None:
        """Ctrl-C and a launcher's signals reach the commands by themselves, and a second would kill them."""
        self.status = self.status or 128 + number
        self.is_signalled = True
        if number != signal.SIGINT and self.rank.count == 1:
            for process in list(self.running):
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
    def lock(self, name: str, waits: bool = True, kind: int = fcntl.LOCK_EX) -> Iterator[bool]:
        """Whether we have it. A lock ends with its process, so a kill leaves none behind."""
        self.locks.mkdir(parents=True, exist_ok=True)
        with (self.locks / name).open("a+") as file:
            while not (is_ours := self.try_lock(file, kind)) and waits:
                if self.status:
                    sys.exit(self.status)
                time.sleep(POLL_SECONDS)
            yield is_ours

    def try_lock(self, file: TextIO, kind: int) -> bool:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:  # one worker can do without
            if self.count * self.rank.count > 1:
                refuse(f"{file.name}: several workers need file locks: {error.strerror}")
        return True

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
        if self.is_signalled and self.rank.count > 1:
            # A launcher kills every rank once one has failed, so only the first fails, after all have saved.
            if self.rank.number > 0:
                sys.exit(0)
            status, self.status = self.status, 0
            for name in tasks:
                with self.lock(name):
                    pass
            sys.exit(status)
        if self.status:
            sys.exit(self.status)
