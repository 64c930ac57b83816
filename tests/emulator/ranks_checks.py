"""The NCCL code on several emulated GPUs. `make test-emulated` runs these."""

import json
import os
import re
import signal

import pytest

from tests.jobs import children_of, finish, outcome, run, sets, skip_without_mpi, started, wait_until

GPUS = {"DLM_EMULATE_GPUS": "3"}
TINY = sets(
    "model.layers=2 model.width=16 model.heads=1 model.tied=false data.vocabulary=270"
    " train.batch=4 train.micro_batch=1 train.warmup=1 train.valid_every=100 train.valid_rows=2"
    " train.samples=0 train.precision=fp32"
)
RECIPES = {
    "ar-tiny": [],
    "clock-tiny": sets("clock.window=2 clock.self_conditioning=0.25 train.schedule_learning_rate=0.01"),
}


@pytest.fixture(scope="module")
def program(build):
    return build / "emulate/dlm"


@pytest.fixture(scope="module")
def training(program, tmp_path_factory):
    text = tmp_path_factory.mktemp("data") / "text.txt"
    text.write_text("".join(f"{i} {i % 7}\n" for i in range(40)))

    def command(folder, gpus=None, recipe="ar-tiny", steps=2):
        place = ["--device", "cuda", "--threads", 1, *(["--gpus", gpus] if gpus else [])]
        model = [recipe, *TINY, *RECIPES[recipe]]
        return [program, "train", *model, "--data", text, "--steps", steps, "--out", folder, *place]

    return command


@pytest.fixture(scope="module")
def alone(training, tmp_path_factory):
    folders = {recipe: tmp_path_factory.mktemp(recipe) for recipe in ("ar-tiny", "clock-tiny")}
    for recipe, folder in folders.items():
        run(*training(folder, recipe=recipe))
    return folders


@pytest.mark.parametrize(
    ("recipe", "gpus", "order"),
    [("ar-tiny", 3, "forward"), ("ar-tiny", 2, "reverse"), ("clock-tiny", 3, "reverse")],
)
def test_no_bit_depends_on_the_gpus(training, alone, tmp_path, recipe, gpus, order):
    run(*training(tmp_path, gpus, recipe), **GPUS, DLM_EMULATE_ORDER=order)
    assert outcome(tmp_path) == outcome(alone[recipe])


def test_mpirun_gives_each_rank_its_own_gpu(program, training, alone, tmp_path):
    skip_without_mpi(program)
    run("mpirun", "-n", 2, *training(tmp_path), **GPUS)
    assert outcome(tmp_path) == outcome(alone["ar-tiny"])


def test_ranks_may_sample_on_one_gpu_but_not_train(program, training, alone, tmp_path):
    skip_without_mpi(program)
    errors = run("mpirun", "-n", 2, *training(tmp_path / "run"), status=2)[1]
    assert errors.count("a GPU of its own, and 2 would share one") == 1 and not (tmp_path / "run").exists()
    flags = ["--device", "cuda", "-n", 2, *sets("sample.max_tokens=2")]
    run("mpirun", "-n", 2, program, "sample", alone["ar-tiny"], *flags)


@pytest.mark.parametrize(
    ("shown", "slurm", "message"),
    [
        (["0", "2"], {}, None),
        (["1", "1"], {}, "would share one"),
        (["0,1", "1,0"], {}, "would share one"),
        (["0", "2"], {"SLURM_GPUS_PER_TASK": "1"}, "ask for --gpus-per-node"),
        (["0,1", "0,1"], {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, None),
    ],
)
def test_a_launcher_may_choose_the_gpus(program, training, alone, tmp_path, shown, slurm, message):
    skip_without_mpi(program)
    first, second = (["-n", 1, "env", f"CUDA_VISIBLE_DEVICES={gpus}", *training(tmp_path)] for gpus in shown)
    errors = run("mpirun", *first, ":", *second, status=2 if message else 0, **GPUS, **slurm)[1]
    assert message in errors if message else outcome(tmp_path) == outcome(alone["ar-tiny"])


def test_ranks_pass_over_an_old_gpu(training, alone, tmp_path):
    run(*training(tmp_path, 2), **GPUS, DLM_EMULATE_SM="90,70,90")
    assert outcome(tmp_path) == outcome(alone["ar-tiny"])


def test_the_fp32_sum_is_close_but_does_not_repeat(training, alone, tmp_path):
    for name in "ab":
        run(*training(tmp_path / name, 3), *sets("train.exact_sum=false"), **GPUS)
    (weights, metrics), exact_metrics = outcome(tmp_path / "a"), outcome(alone["ar-tiny"])[1]
    assert weights != outcome(tmp_path / "b")[0]
    assert metrics == [pytest.approx(line, rel=1e-3) for line in exact_metrics]


def test_a_step_on_several_gpus_does_not_wait_for_them(training, tmp_path):
    def stalls(steps):
        command = [*training(tmp_path / str(steps), 2, steps=5), "--stop-at", steps]
        _, errors = run(*command, **GPUS, DLM_EMULATE_STATISTICS="1")
        return sorted(re.findall(r"(\d+) stalls", errors))

    assert stalls(2) == stalls(4) != []


def test_samples_spread_over_gpus(program, alone):
    command = [program, "sample", alone["ar-tiny"], "--device", "cuda", "-n", 3, "--batch", 1, "--json"]
    command += sets("sample.max_tokens=3")
    assert run(*command, "--gpus", 2, **GPUS)[0] == run(*command)[0] != ""


def test_too_few_gpus_are_bad_input(training, tmp_path):
    assert "this machine has 3 for 4" in run(*training(tmp_path, 4), status=2, **GPUS)[1]


@pytest.mark.parametrize(
    ("victim", "fate", "message"),
    [
        (1, signal.SIGKILL, "rank 1 has died of signal 9"),
        (0, signal.SIGKILL, "rank 0 has died"),
        (1, signal.SIGSTOP, "waited 5 s for"),
        (0, signal.SIGSTOP, "waited 5 s for"),
        (0, signal.SIGTERM, "saved at step"),
    ],
)
def test_what_ends_one_rank_ends_the_job(training, tmp_path, victim, fate, message):
    timeout = ["--rank-timeout", 5] if fate == signal.SIGSTOP else []
    with started(*training(tmp_path, 2, steps=10**4), *sets("train.log_every=1"), *timeout, **GPUS) as job:
        wait_until((tmp_path / "metrics.jsonl").exists, job)
        os.kill([job.pid, *children_of(job.pid)][victim], fate)
        assert message in finish(job, None)[1]  # which returns once every rank has closed its output


def test_a_rank_that_fails_alone_says_why(training, tmp_path):
    folder = tmp_path / "run"
    with started(*training(folder, 2, steps=10**4), *sets("train.log_every=1"), **GPUS) as job:
        wait_until((folder / "metrics.jsonl").exists, job)
        folder.rename(tmp_path / "gone")
        errors = finish(job, None)[1]
    assert "metrics.jsonl" in errors and "waited" not in errors


def test_only_several_gpus_need_nccl(training, alone, tmp_path):
    lacking = GPUS | {"DLM_EMULATE_NO_NCCL": "1"}
    assert "libnccl.so.2 did not load" in run(*training(tmp_path, 2), status=2, **lacking)[1]
    run(*training(tmp_path), **lacking)
    assert outcome(tmp_path) == outcome(alone["ar-tiny"])


@pytest.mark.parametrize("recipe", ["clock-openwebtext", "smoothie-openwebtext"])
def test_a_build_with_no_cuda_forecasts_nearly_the_same_time(build, program, recipe):
    if not (build / "dlm").exists():
        pytest.skip("only the emulator's program is built")
    keys = "data.tokenizer= data.vocabulary=30000 " + (
        "embeddings.table=" if "smoothie" in recipe else "train.batch=64"
    )
    plan = ["train", recipe, *sets(keys), "--steps", 1, "--dry-run", "--gpus", 2, "--json"]
    rough, counted = (json.loads(run(one, *plan)[0])["estimated_seconds"] for one in (build / "dlm", program))
    assert rough == pytest.approx(counted, rel=0.1)
