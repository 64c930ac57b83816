"""dlm train, sample and eval as a user runs them."""

import json
import shutil
import signal
import subprocess
import time
import tomllib

import pytest
from safetensors.numpy import load_file

from tests import jobs
from tests.jobs import lines_of, objects_in, pairs_in, sets

NETWORK = ["model.layers=2", "model.width=64", "train.log_every=5"]
SMALL = [*NETWORK, "clock.window=8"]


@pytest.fixture(scope="module")
def on_pairs(pairs_file):
    return ["train", "clock-tiny", *pairs_in(pairs_file), *sets(*SMALL)]


@pytest.fixture(scope="module")
def run(dlm, on_pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    dlm(*on_pairs, "--steps", 20, "--threads", 1, "--out", folder)
    return folder


def stored(folder):
    return [(folder / f"{name}.safetensors").read_bytes() for name in ("model", "checkpoint", "best")]


@pytest.mark.parametrize("threads", [2, 3])
def test_the_same_seed_gives_the_same_bytes_on_any_threads(dlm, on_pairs, run, tmp_path, threads):
    dlm(*on_pairs, "--steps", 20, "--threads", threads, "--out", tmp_path)
    assert stored(tmp_path) == stored(run)


def test_another_seed_gives_other_weights(dlm, on_pairs, run, tmp_path):
    dlm(*on_pairs, "--steps", 20, "--seed", 1, "--out", tmp_path)
    assert stored(tmp_path)[0] != stored(run)[0]


def test_ten_steps_and_ten_more_equal_twenty(dlm, on_pairs, run, tmp_path):
    assert "--resume" in dlm(*on_pairs, "--steps", 20, "--stop-at", 10, "--out", tmp_path).stderr
    with (tmp_path / "metrics.jsonl").open("a") as log:  # what a crash after the checkpoint leaves
        log.write('{"step":11,"lo\n{"step":12,"valid_nats":99}\n{"step":1')
    with (tmp_path / "history.jsonl").open("a") as log:
        log.write('{"ranks":1,"bui')
    dlm("train", "--resume", tmp_path, "--stop-at", 12)
    dlm("train", "--resume", tmp_path, cwd="/")
    assert stored(tmp_path) == stored(run)

    def validations(folder):
        return [line for line in lines_of(folder / "metrics.jsonl") if "valid_nats" in line]

    assert validations(tmp_path) == validations(run)
    assert len(validations(run)) == 10


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_goes_on_to_the_same_bytes(dlm, build, on_pairs, tmp_path, stop):
    timer = sets("train.checkpoint_minutes=0") if stop == signal.SIGKILL else []
    command = [*on_pairs, "--steps", 10**6, "--threads", 1, *timer]
    with subprocess.Popen(map(str, [build / "dlm", *command, "--out", tmp_path / "a"])) as process:
        try:
            awaited = tmp_path / "a" / ("model.safetensors" if timer else "metrics.jsonl")
            while not awaited.exists() and process.poll() is None:
                time.sleep(0.01)
            assert "another dlm" in dlm("train", "--resume", tmp_path / "a", status=2).stderr
            process.send_signal(stop)
            assert process.wait(60) == (130 if stop == signal.SIGINT else -stop)
        finally:
            process.kill()
    step = json.loads(dlm("eval", tmp_path / "a", "--json", *sets("sample.max_tokens=2")).stdout)["step"]
    dlm("train", "--resume", tmp_path / "a", "--stop-at", step + 3)
    dlm(*on_pairs, "--steps", 10**6, "--stop-at", step + 3, "--out", tmp_path / "b")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP])
def test_a_run_is_saved_when_its_log_has_gone(build, on_pairs, tmp_path, stop):
    command = map(str, [build / "dlm", *on_pairs, "--steps", 10**6, "--threads", 1, "--out", tmp_path])

    def as_from_a_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=as_from_a_terminal) as process:
        try:
            next(line for line in process.stderr if line.startswith(b"step 1/"))
            process.stderr.close()
            process.send_signal(stop)
            assert process.wait(60) == 128 + stop
        finally:
            process.kill()
    assert (tmp_path / "checkpoint.safetensors").exists()


def test_a_run_is_never_overwritten(dlm, on_pairs, run, tmp_path):
    before = stored(run)
    assert "already holds a run" in dlm(*on_pairs, "--out", run, status=2).stderr
    assert "--resume takes" in dlm("train", "--resume", run, "--steps", 30, status=2).stderr
    dlm("train", "--resume", run)
    assert stored(run) == before
    (tmp_path / "notes.txt").write_text("mine")
    assert "not empty" in dlm(*on_pairs, "--out", tmp_path, status=2).stderr


def test_damaged_weights_are_refused(dlm, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-9] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    assert "checksum" in dlm("sample", copy, "--prompt", "red", status=2).stderr
    assert "checksum" in dlm("train", "--resume", copy, status=2).stderr


def test_validation_files_are_enough_to_evaluate(dlm, pairs_file, tmp_path):
    data = ["--data", shutil.copy(pairs_file, tmp_path), "--valid", pairs_file, "--source", 1, "--target", 2]
    settings = sets(*NETWORK, "data.header=yes", "sample.max_tokens=2")
    dlm("train", "ar-tiny", *data, *settings, "--steps", 1, "--out", tmp_path / "run")
    (tmp_path / pairs_file.name).unlink()
    logged = lines_of(tmp_path / "run/metrics.jsonl")[-1]["valid_nats"]
    assert json.loads(dlm("eval", tmp_path / "run", "--json").stdout)["nats"] == pytest.approx(logged)


# In the second, validation's KV cache is larger than a step's activations.
@pytest.mark.parametrize("settings", [[], ["data.context=4096", "train.batch=2"]])
def test_the_dry_run_predicts_the_peak(dlm, on_pairs, tmp_path, settings):
    command = [*on_pairs, *sets(*settings), "--steps", 20, "--json", "--out", tmp_path / "run"]
    plan = json.loads(dlm(*command, "--dry-run").stdout)
    assert not (tmp_path / "run").exists()
    assert plan["peak_bytes"] == pytest.approx(json.loads(dlm(*command).stdout)["peak_bytes"], rel=0.05)


def test_a_dry_run_with_no_data_plans_the_recipes_full_rows(dlm, run, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"line {number} of the text\n" for number in range(2000)))
    small = sets(f"data.tokenizer={run} model.layers=2 train.batch=8 train.steps=4")
    plan = ["train", "clock-openwebtext", *small, "--dry-run", "--json"]
    without, with_data = (
        json.loads(dlm(*plan, *data).stdout) for data in ([], ["--data", tmp_path / "text.txt"])
    )
    for key in ("parameters", "state_bytes", "peak_bytes", "tokens", "flops", "disk_bytes"):
        assert without[key] == pytest.approx(with_data[key], rel=0.02), key


@pytest.mark.parametrize("recipe", ["clock-tiny", "smoothie-tiny"])
def test_the_seed_reaches_every_matrix_that_starts_as_a_copier(dlm, on_pairs, tmp_path, recipe):
    frozen = [*on_pairs[2:8], *sets(*NETWORK, "train.learning_rate=0 train.samples=0"), "--steps", 1]
    for seed in (0, 1):
        dlm("train", recipe, *frozen, "--seed", seed, "--out", tmp_path / str(seed))
    first, second = (load_file(tmp_path / seed / "model.safetensors") for seed in "01")
    matrices = [name for name in first if name.endswith(".weight") and first[name].any()]
    assert len(matrices) > 8 and not [name for name in matrices if (first[name] == second[name]).all()]


@pytest.mark.parametrize(
    "method", "ar bclock bd3lm clock embedding mdlm replaid setdlm simplex smoothie".split()
)
def test_two_ranks_take_each_tiny_recipe_as_it_is(dlm, build, on_pairs, tmp_path, method):
    command = ["train", f"{method}-tiny", *on_pairs[2:8], "--stop-at", 1, "--threads", 1, "--out"]
    dlm(*command, tmp_path / "one")
    jobs.skip_without_mpi(build / "dlm")
    jobs.run("mpirun", "-n", 2, build / "dlm", *command, tmp_path / "two")
    assert jobs.outcome(tmp_path / "two") == jobs.outcome(tmp_path / "one")


@pytest.mark.parametrize("recipe", ["clock-tiny", "ar-tiny", "smoothie-tiny"])
def test_a_run_that_diverges_fails(dlm, tmp_path, recipe):
    settings = sets(*NETWORK, "train.learning_rate=10 train.batch=4 train.samples=0 train.valid_rows=0")
    result = dlm("train", recipe, *settings, "--steps", 20, "--out", tmp_path, status=1)
    assert "train.learning_rate" in result.stderr.splitlines()[-1] and "finished" not in result.stderr


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ("model.width=8192 model.heads=64", "lower model.width (8192)"),
        ("train.batch=16000 model.hidden=4096", "lower train.micro_batch (8000"),
        ("train.batch=1000000", "train.batch is 1000000"),
    ],
)
def test_what_cannot_fit_is_refused_by_its_key(build, on_pairs, tmp_path, settings, key):
    limited = ["sh", "-c", 'ulimit -v 4000000 && exec "$@"', "sh", build / "dlm"]
    if subprocess.run([*limited, "recipes"], capture_output=True).returncode != 0:
        pytest.skip("a sanitised build cannot start under a limit on its addresses")
    _, errors = jobs.run(
        *limited, *on_pairs, *sets(settings), "--threads", 1, "--out", tmp_path / "run", status=2
    )
    assert key in errors and not (tmp_path / "run").exists()


def test_weights_are_tied_to_their_tokenizer(dlm, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    text = (copy / "tokenizer.json").read_text()
    (copy / "tokenizer.json").write_text(text.replace('"!"', "@@").replace('"#"', '"!"').replace("@@", '"#"'))
    for command in (["sample", copy, "--prompt", "red"], ["eval", copy], ["train", "--resume", copy]):
        assert "tokenizer.json: not the one" in dlm(*command, status=2).stderr
    (copy / "history.jsonl").unlink()
    for command in (["sample", copy, "--prompt", "red"], ["train", "--init", copy, "--dry-run"]):
        assert "trained with another tokenizer.json" in dlm(*command, status=2).stderr


def test_minutes_fixes_a_step_count_that_repeats_the_run(dlm, on_pairs, tmp_path):
    steps = json.loads(dlm(*on_pairs, "--minutes", 0.02, "--json", "--out", tmp_path / "a").stdout)["steps"]
    assert f"\nsteps = {steps}\n" in (tmp_path / "a/recipe.toml").read_text()
    dlm("train", tmp_path / "a/recipe.toml", "--out", tmp_path / "b")
    assert stored(tmp_path / "a") == stored(tmp_path / "b")


def test_minutes_shrink_what_the_user_left_open(dlm, tmp_path):
    def fitted(name, *settings):
        flags = ["--minutes", 1e-6, "--out", tmp_path / name, *sets(*NETWORK, *settings)]
        dlm("train", "clock-tiny", *flags)
        dlm("train", "--resume", tmp_path / name)
        recipe = tomllib.loads((tmp_path / name / "recipe.toml").read_text())
        keys = recipe["train"] | recipe["clock"]
        return keys["steps"], [
            keys[key] for key in ("batch", "warmup", "prior_warmup", "valid_rows", "samples")
        ]

    # The time is up before the data is ready, on any machine.
    assert fitted("open") == (1, [8, 0, 0, 16, 0])
    own = "train.batch=20 train.warmup=30 clock.prior_warmup=40 train.valid_rows=50 train.samples=1"
    assert fitted("chosen", own) == (1, [20, 30, 40, 50, 1])


def test_samples_keep_the_order_of_the_input(dlm, run):
    prompts = ["red lamp", "", "tiger tiger stone", "\x1b[31mé"]
    command = ["sample", run, "--input", "-", "-n", 2, *sets("sample.temperature=1", "sample.max_tokens=9")]
    text = "\n".join(prompts)
    samples = objects_in(dlm(*command, "--json", input=text).stdout)
    assert [sample["prompt"] for sample in samples] == [prompt for prompt in prompts for _ in range(2)]
    assert all(sample["nfe"] == 2 * (sample["tokens"] + sample["ended"] + 7) for sample in samples)
    assert objects_in(dlm(*command, "--json", "--batch", 3, input=text).stdout) == samples
    assert objects_in(dlm(*command, "--json", "--seed", 1, input=text).stdout) != samples
    assert dlm(*command, input=text).stdout.count("\n") == 8


def test_weights_can_be_chosen(dlm, on_pairs, tmp_path):
    """The likelihood is exact, and the model soon overfits."""
    quick = sets(*NETWORK, "train.learning_rate=0.02 train.warmup=1 train.samples=0")
    dlm("train", "ar-tiny", *on_pairs[2:8], *quick, "--steps", 100, "--out", tmp_path)

    def nats(weights):
        return json.loads(dlm("eval", tmp_path, "--json", "--weights", weights).stdout)["nats"]

    logged = [
        line["valid_nats"] for line in jobs.lines_of(tmp_path / "metrics.jsonl") if "valid_nats" in line
    ]
    assert nats("ema") == pytest.approx(logged[-1]) != nats("raw")
    assert nats("best") == pytest.approx(min(logged)) != logged[-1]


def test_programs_are_graded_by_their_results(dlm, tmp_path):
    taught = [{"q": question, "a": f"ans = {answer}"} for question, answer in [("one", 1), ("two", 2)]]
    asked = [{"q": "one", "a": "#### 1"}, {"q": "two", "a": "#### 3"}]
    for name, rows in [("taught", taught), ("asked", asked)]:
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = ["--data", tmp_path / "taught.jsonl", "--source", "q", "--target", "a"]
    settings = sets(*NETWORK, "data.valid_share=0", "train.batch=4", "train.warmup=5")
    dlm("train", "ar-tiny", *data, *settings, "--steps", 150, "--out", tmp_path / "run")
    result = dlm("eval", tmp_path / "run", "--data", tmp_path / "asked.jsonl", "--programs", "--json")
    assert json.loads(result.stdout)["pass_at_1"] == 50


@pytest.mark.parametrize("recipe", ["clock-tiny", "ar-tiny"])
def test_plain_text_gets_likelier_as_training_goes_on(dlm, pairs, tmp_path, recipe):
    (tmp_path / "text.txt").write_text("".join(source + "\n" for source, _ in pairs))
    own = [*SMALL, "clock.prior_warmup=1"] if recipe == "clock-tiny" else NETWORK
    settings = sets(*own, "train.warmup=5", "data.context=8", "data.valid_share=0.2")
    dlm("train", recipe, "--data", tmp_path / "text.txt", *settings, "--steps", 60, "--out", tmp_path / "run")
    first = next(line for line in lines_of(tmp_path / "run/metrics.jsonl") if "valid_nats" in line)
    result = json.loads(dlm("eval", tmp_path / "run", "--json").stdout)
    assert result["perplexity"] < first["valid_perplexity"] / 2
    assert result["perplexity_is_bound"] == (recipe == "clock-tiny")
    assert dlm("sample", tmp_path / "run", "--prompt", "red blue").stdout.startswith("red blue")


def test_the_built_in_task_needs_no_data(dlm, tmp_path):
    dlm("train", "clock-tiny", *sets(*SMALL, "train.valid_rows=8"), "--steps", 2, "--out", tmp_path)
    result = json.loads(dlm("eval", tmp_path, "-n", 4, "--json", *sets("sample.max_tokens=5")).stdout)
    assert result["pass_at_1"] == 0 and result["nfe"] <= 24


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train clock-tyni --out x", "neither a file nor a built-in recipe (there are ar-"),
        ("train clock-tiny", "--out"),
        ("train clock-tiny --out x --set model.layer=2", "the nearest is model.layers"),
        ("train clock-tiny --out x --set train.batch=many", "whole number"),
        ("train clock-tiny --out x --steps 0", "--steps"),
        ("train clock-tiny --out x --minutes -1", "--minutes"),
        ("train clock-tiny --out x --data missing.txt", "missing.txt"),
        ("train clock-tiny --out x --device abacus", "abacus"),
        ("train ar-tiny --out x --set sample.sampler=standard", "does not fit the method ar, which has ar"),
        ("sample nowhere", "not a run folder"),
        ("sample RUN --prompt a --sampler best", "one of auto, ancestral, ar, confidence"),
        ("sample RUN --prompt a --set model.layers=1", "model.layers"),
        ("eval RUN --weights last", "ema, raw or best"),
        ("check softplus", "there are adamw"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(dlm, run, tmp_path, arguments, cause):
    result = dlm(*[run if word == "RUN" else word for word in arguments.split()], status=2, cwd=tmp_path)
    assert cause in result.stderr and result.stderr.count("\n") == 1
    assert not result.stdout and not list(tmp_path.iterdir())
