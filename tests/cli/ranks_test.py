"""Training, evaluation and sampling under a real mpirun, and what happens when a run goes wrong."""

import contextlib
import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.jobs import (
    children_of,
    finish,
    lines_of,
    outcome,
    pairs_in,
    run,
    sets,
    skip_without_mpi,
    started,
    wait_until,
)

ROOT = Path(__file__).resolve().parents[2]
# Five micro-batches, the last one short, which no count of ranks but one shares evenly.
TINY = sets(
    "model.layers=2 model.width=32 model.heads=2 data.vocabulary=300 data.valid_share=0.3 train.batch=9"
    " train.micro_batch=2 train.warmup=2 train.log_every=1 train.valid_every=4 train.samples=1"
    " sample.max_tokens=4"
)
CLOCK = "clock.self_conditioning=0.25 train.schedule_learning_rate=0.01"
METHODS = {
    "clock": ["clock-tiny", *sets(CLOCK, "model.condition=16 model.tied=false")],
    "ar": ["ar-tiny", *sets("model.network=qwen3 train.precision=fp32")],
    "bd3lm": ["bd3lm-tiny"],
    "setdlm": ["setdlm-tiny"],
}
FOR_EVER = 20_000  # steps: more would only lengthen the search for the largest batch


@pytest.fixture(scope="module")
def on(build):
    """The start of a command line for so many ranks. None stands for no launcher."""

    def launch(ranks):
        if ranks is None:
            return [build / "dlm"]
        skip_without_mpi(build / "dlm")
        return ["mpirun", "-n", ranks, build / "dlm"]

    return launch


@pytest.fixture(scope="module")
def training(pairs_file):
    def arguments(folder, method="clock", steps=8, data=pairs_file):
        length = ["--steps", steps] if steps else []
        columns = pairs_in(data)
        return ["train", *METHODS[method], *columns, *TINY, *length, "--out", folder, "--threads", 1]

    return arguments


def has_logged(folder):
    return lambda: (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size


@pytest.mark.parametrize(
    ("method", "ranks"),
    [*(("clock", ranks) for ranks in (1, 2, 3, 4)), ("ar", 2), ("ar", 4), ("bd3lm", 3), ("setdlm", 2)],
)
def test_weights_losses_and_validations_ignore_the_ranks(on, training, alone, tmp_path, method, ranks):
    output, errors = run(*on(ranks), *training(tmp_path, method), "--json")
    assert outcome(tmp_path) == outcome(alone[method])
    assert json.loads(output)["step"] == 8 and errors.count("finished 8 steps") == 1


def test_a_run_stopped_on_four_ranks_goes_on_with_two(on, training, alone, tmp_path):
    run(*on(4), *training(tmp_path), "--stop-at", 3)
    run(*on(2), "train", "--resume", tmp_path)
    assert outcome(tmp_path) == outcome(alone["clock"])
    first, second = lines_of(tmp_path / "history.jsonl")
    assert (first["ranks"], second["ranks"]) == (4, 2)
    assert {"build.commit", "build.mpi", "device", "input.fingerprint", "train.seed"} <= first.keys()
    assert first["build.commit"].encode() not in (tmp_path / "model.safetensors").read_bytes()


def test_the_fp32_sum_is_close_to_the_exact_one(on, training, alone, tmp_path):
    run(*on(3), *training(tmp_path, "ar"), *sets("train.exact_sum=false"))
    (weights, metrics), (exact_weights, exact_metrics) = outcome(tmp_path), outcome(alone["ar"])
    assert weights != exact_weights
    assert metrics == [pytest.approx(line, rel=1e-3) for line in exact_metrics]


def test_ranks_agree_on_the_steps_that_fit_in_the_minutes(dlm, on, training, tmp_path):
    run(*on(2), *training(tmp_path / "a", steps=None), "--minutes", 0.01, "--stop-at", 6)
    dlm("train", tmp_path / "a/recipe.toml", "--out", tmp_path / "b", "--stop-at", 6)
    dlm("train", "--resume", tmp_path / "a", "--stop-at", 6)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


@pytest.mark.parametrize(
    "command", ["eval --examples 2", "sample --input - -n 26 --json", "sample --prompt red"]
)
def test_evaluations_and_samples_ignore_the_ranks(on, alone, command):
    name, *flags = command.split()
    words = [name, alone["clock"], *flags, "--batch", 2, "--threads", 1, *sets("sample.temperature=1")]
    outputs = [run(*on(ranks), *words, text="red lamp\n\n" if "-" in flags else "")[0] for ranks in (3, None)]
    shared, single = (re.sub(r"(?m)^\w+_seconds? .*", "", output) for output in outputs)
    assert shared == single != ""


def test_too_many_ranks_are_told_what_to_set(on, training, tmp_path):
    _, errors = run(*on(3), *training(tmp_path / "run"), *sets("train.micro_batch=5"), status=2)
    assert "3 ranks need a micro-batch each" in errors and "train.micro_batch=3" in errors
    assert not (tmp_path / "run").exists()


def test_ranks_with_different_recipes_or_data_are_refused(on, training, pairs_file, tmp_path):
    (tmp_path / "more.tsv").write_text(pairs_file.read_text() + "seven\tred\n")
    other = [*on(1)[1:], *training(tmp_path / "run", data=tmp_path / "more.tsv"), "--seed", 5]
    _, errors = run(*on(1), *training(tmp_path / "run"), ":", *other, status=2)
    assert "rank 1 differs from rank 0" in errors and "train.seed is 5, not 0" in errors
    assert "input.fingerprint" in errors and not (tmp_path / "run").exists()


def test_a_launcher_that_mpi_does_not_know_is_refused(on, training, tmp_path):
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "OMPI_MCA_ess_singleton_isolated": "1"}
    _, errors = run(*on(None), *training(tmp_path), status=2, **slurm)
    assert "MPI sees 1" in errors or "this build has no MPI" in errors
    assert "to run as one process" in errors


def test_gpus_are_not_made_of_cpus(on, training, tmp_path):
    _, errors = run(*on(None), *training(tmp_path), "--device", "cpu", "--gpus", 2, status=2)
    assert "each rank needs a GPU of its own" in errors


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_or_to_mpirun_saves_and_stops_all(dlm, on, training, tmp_path, stop):
    with started(*on(2), *training(tmp_path / "a", steps=FOR_EVER), "--json") as job:
        wait_until(has_logged(tmp_path / "a"), job)
        os.kill(children_of(job.pid)[-1] if stop == signal.SIGTERM else job.pid, stop)
        step = json.loads(finish(job, 128 + stop)[0])["step"]
    dlm(*training(tmp_path / "b", steps=FOR_EVER), "--stop-at", step)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


def is_suspended(process):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(process)], capture_output=True, text=True).stdout
    return state.strip().startswith("T")


@contextlib.contextmanager
def terminated_in_a_long_step(on, training, folder):
    """mpirun has passed SIGTERM on to rank 0, which waits for a rank that is held up."""
    with started(*on(2), *training(folder, steps=FOR_EVER)) as job:
        wait_until(has_logged(folder), job)
        ranks = children_of(job.pid)
        job.terminate()
        while not is_suspended(job.pid):  # mpirun wakes its ranks before it signals them
            assert job.poll() is None
            os.kill(ranks[-1], signal.SIGSTOP)
        yield job, ranks


def test_sigterm_to_mpirun_saves_however_long_the_step_takes(dlm, on, training, tmp_path):
    with terminated_in_a_long_step(on, training, tmp_path / "a") as (job, ranks):
        time.sleep(2)  # twice what mpirun allows
        assert not (tmp_path / "a/checkpoint.safetensors").exists()
        os.kill(ranks[-1], signal.SIGCONT)
        step = re.search(r"saved at step (\d+)", finish(job, None)[1])[1]
    dlm(*training(tmp_path / "b", steps=FOR_EVER), "--stop-at", step)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")


def test_mpirun_goes_on_if_the_ranks_that_suspended_it_are_killed(on, training, tmp_path):
    with terminated_in_a_long_step(on, training, tmp_path) as (job, ranks):
        for rank in ranks:
            os.kill(rank, signal.SIGKILL)
        finish(job, None)


# Like Slurm's, it passes SIGUSR1 on to its tasks, and on SIGTERM it kills them.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
"$@" &
trap 'kill -USR1 $!' USR1
trap 'kill -KILL $!' TERM
wait $! || wait $!
"""


@pytest.mark.parametrize("planted", [False, True], ids=["as printed", "with exec srun"])
def test_the_manuals_slurm_script_saves_on_sigterm(dlm, build, training, tmp_path, planted):
    script = re.search(r"```bash\n(.*?)```", (ROOT / "docs/parallel.md").read_text(), re.S)[1]
    if planted:
        script = re.sub(r"(?m)^(srun .*) &$", r"exec \1", script)
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    folder = tmp_path / "runs/clock"
    dlm(*training(folder, steps=FOR_EVER), "--stop-at", 1)
    before, logged = outcome(folder)[0], (folder / "metrics.jsonl").stat().st_size
    path = f"{tmp_path}:{build}:{os.environ['PATH']}"
    with started("bash", "-c", script, HOME=str(tmp_path), PATH=path, OMP_NUM_THREADS="1") as job:
        wait_until(lambda: (folder / "metrics.jsonl").stat().st_size > logged, job)
        job.terminate()
        finish(job, 128 + (signal.SIGKILL if planted else signal.SIGUSR1))
    assert (outcome(folder)[0] == before) == planted


SLOW_DISK = """
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int rename(const char* from, const char* to) {
  if (strstr(to, "checkpoint")) sleep(6);
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
"""


def test_ranks_wait_for_a_save_that_outlasts_their_timeout(on, training, alone, tmp_path):
    run("c++", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "slow.so", text=SLOW_DISK)
    *launcher, program = on(2)
    slowed = ["env", f"LD_PRELOAD={tmp_path}/slow.so", "ASAN_OPTIONS=verify_asan_link_order=0", program]
    start = time.monotonic()
    run(*launcher, *slowed, *training(tmp_path / "run"), "--rank-timeout", 5)
    assert time.monotonic() - start > 6 and outcome(tmp_path / "run") == outcome(alone["clock"])


def test_a_command_typed_in_sruns_shell_is_one_process(build, training, alone, tmp_path):
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "1"}
    in_terminal = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
    run(sys.executable, "-c", in_terminal, build / "dlm", *training(tmp_path), **slurm)
    assert outcome(tmp_path) == outcome(alone["clock"])


@pytest.mark.parametrize(
    ("fate", "message"), [(signal.SIGKILL, "signal 9"), (signal.SIGSTOP, "waited 5 s for")]
)
def test_a_rank_that_dies_or_hangs_ends_the_job(dlm, on, training, tmp_path, fate, message):
    timeout = ["--rank-timeout", 5] if fate == signal.SIGSTOP else []
    with started(*on(2), *training(tmp_path, steps=FOR_EVER), *timeout) as job:
        wait_until(has_logged(tmp_path), job)
        os.kill(children_of(job.pid)[-1], fate)
        assert message in "".join(finish(job, None))
    dlm("train", "--resume", tmp_path, "--stop-at", 1)  # the lock went with the job


@pytest.mark.parametrize(
    ("ranks", "stop_at", "cause"), [(None, 7, "step 7: the weights are"), (2, 50, "step 8: the loss is")]
)
def test_an_overflow_names_its_step_and_op(dlm, on, training, tmp_path, ranks, stop_at, cause):
    # Each step multiplies the matrices by about a million, so the seventh overflows.
    explosive = sets(
        "train.learning_rate=1000 train.weight_decay=1000 train.muon=1",
        "train.log_every=50 train.valid_every=50",
    )
    dlm(*training(tmp_path, "ar", steps=50), *explosive, "--stop-at", 1)
    before = outcome(tmp_path)[0]
    _, errors = run(*on(ranks), "train", "--resume", tmp_path, "--threads", 1, "--stop-at", stop_at, status=1)
    assert f"{cause} not finite; it began in the optimiser" in errors
    assert outcome(tmp_path)[0] == before


def test_fifty_kills_at_random_moments_change_no_bit(dlm, on, training, tmp_path):
    """Every step saves, so many kills land in a write."""
    saving = sets("train.checkpoint_minutes=0 train.valid_every=7 train.samples=0")
    folder, draw = tmp_path / "killed", random.Random(0)
    fresh = [*training(folder, "ar", steps=FOR_EVER), *saving]
    resume = ["train", "--resume", folder, "--threads", 1]

    def written(name):
        return (folder / name).exists() and (folder / name).stat().st_mtime_ns

    # A kill comes at a random time after the start, or after one of these files has changed.
    for name in [None, "history.jsonl", "metrics.jsonl", "checkpoint.safetensors", "model.safetensors"] * 10:
        before = name and written(name)
        with started(*on(None), *(resume if written("recipe.toml") else fresh)) as job:
            wait_until(lambda name=name, before=before: not name or written(name) != before, job)
            time.sleep(draw.uniform(0, 0.02))
            job.kill()
            finish(job, -signal.SIGKILL)
    last = 2 + (folder / "metrics.jsonl").read_text().count("\n")
    dlm(*resume, "--stop-at", last)
    dlm(*training(tmp_path / "whole", "ar", steps=FOR_EVER), *saving[2:], "--stop-at", last)
    assert outcome(folder) == outcome(tmp_path / "whole")


def test_a_kill_while_the_folder_is_made_does_not_block_the_next_run(dlm, training, alone, tmp_path):
    (tmp_path / ".lock").write_text("tokenizer.json\nrecipe.toml\n")
    for name in ("tokenizer.json", "recipe.toml.partial"):
        (tmp_path / name).write_text("")
    dlm(*training(tmp_path))
    assert outcome(tmp_path) == outcome(alone["clock"])


def test_a_full_disk_leaves_the_last_checkpoint_whole(dlm, build, training, alone, tmp_path):
    dlm(*training(tmp_path), "--stop-at", 5)
    checkpoint = (tmp_path / "checkpoint.safetensors").read_bytes()
    room = (len(checkpoint) // 2,) * 2
    result = subprocess.run(
        [build / "dlm", "train", "--resume", tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, room),
        restore_signals=False,  # so the write fails, as on a full disk
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "checkpoint.safetensors: cannot write" in result.stderr
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == checkpoint
    dlm("train", "--resume", tmp_path)
    assert outcome(tmp_path) == outcome(alone["clock"])


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("recipe.toml", b"\nwarmup = 2\n", b"\nwarmup = 3\n", "train.warmup is 3, not 2"),
        ("checkpoint.safetensors", b'"step":"8"', b'"step":"7"', "checksum"),
        ("checkpoint.safetensors", b'"crc32"', b'"crc33"', "checksum"),
        ("history.jsonl", b"{", b"[", "history.jsonl:1: damaged"),
    ],
)
def test_a_changed_run_is_refused_with_the_cause(dlm, training, tmp_path, name, old, new, cause):
    copy = tmp_path / "run"
    dlm(*training(copy, steps=9), "--stop-at", 8)
    (copy / name).write_bytes((copy / name).read_bytes().replace(old, new))
    assert cause in dlm("train", "--resume", copy, status=2).stderr
