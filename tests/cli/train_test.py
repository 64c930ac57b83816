"""dlm train, sample and eval as a user runs them."""

import json
import shutil
import signal
import subprocess
import time

import pytest

from tests.jobs import sets

SMALL = ["model.layers=2", "model.width=64", "clock.window=8", "train.log_every=5"]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(scope="module")
def on_pairs(pairs_file):
    columns = ["--source", "source", "--target", "target"]
    return ["train", "clock-tiny", "--data", pairs_file, *columns, *sets(*SMALL)]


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
        log.write('{"step":12,"valid_nats":99}\n{"step":1')
    dlm("train", "--resume", tmp_path, cwd="/")
    assert stored(tmp_path) == stored(run)

    def validations(folder):
        return [line for line in lines((folder / "metrics.jsonl").read_text()) if "valid_nats" in line]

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


def test_damage_and_changed_data_are_refused(dlm, run, pairs_file, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-9] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    assert "checksum" in dlm("sample", copy, "--prompt", "red", status=2).stderr

    (tmp_path / "more.tsv").write_text(pairs_file.read_text() + "red lamp\tlamp lamp\nseven\tred\n")
    recipe = (copy / "recipe.toml").read_text()
    (copy / "recipe.toml").write_text(recipe.replace(str(pairs_file), str(tmp_path / "more.tsv")))
    assert "not what this run started with" in dlm("train", "--resume", copy, status=2).stderr


def test_validation_files_are_enough_to_evaluate(dlm, pairs_file, tmp_path):
    data = ["--data", shutil.copy(pairs_file, tmp_path), "--valid", pairs_file, "--source", 1, "--target", 2]
    settings = sets(*SMALL, "data.header=yes", "sample.max_tokens=2")
    dlm("train", "clock-tiny", *data, *settings, "--steps", 1, "--out", tmp_path / "run")
    (tmp_path / pairs_file.name).unlink()
    logged = lines((tmp_path / "run/metrics.jsonl").read_text())[-1]["valid_nats"]
    assert json.loads(dlm("eval", tmp_path / "run", "--json").stdout)["nats"] == pytest.approx(logged)


# In the second, validation's KV cache is larger than a step's activations.
@pytest.mark.parametrize("settings", [[], ["data.context=4096", "train.batch=2"]])
def test_the_dry_run_predicts_the_peak(dlm, on_pairs, tmp_path, settings):
    command = [*on_pairs, *sets(*settings), "--steps", 20, "--json", "--out", tmp_path / "run"]
    plan = json.loads(dlm(*command, "--dry-run").stdout)
    assert not (tmp_path / "run").exists()
    assert plan["peak_bytes"] == pytest.approx(json.loads(dlm(*command).stdout)["peak_bytes"], rel=0.05)


def test_minutes_fixes_a_step_count_that_repeats_the_run(dlm, on_pairs, tmp_path):
    steps = json.loads(dlm(*on_pairs, "--minutes", 0.02, "--json", "--out", tmp_path / "a").stdout)["steps"]
    assert f"\nsteps = {steps}\n" in (tmp_path / "a/recipe.toml").read_text()
    dlm("train", tmp_path / "a/recipe.toml", "--out", tmp_path / "b")
    assert stored(tmp_path / "a") == stored(tmp_path / "b")


def test_samples_keep_the_order_of_the_input(dlm, run):
    prompts = ["red lamp", "", "tiger tiger stone", "\x1b[31mé"]
    command = ["sample", run, "--input", "-", "-n", 2, *sets("sample.temperature=1", "sample.max_tokens=9")]
    text = "\n".join(prompts)
    samples = lines(dlm(*command, "--json", input=text).stdout)
    assert [sample["prompt"] for sample in samples] == [prompt for prompt in prompts for _ in range(2)]
    assert all(sample["nfe"] == 2 * (sample["tokens"] + sample["ended"] + 7) for sample in samples)
    assert lines(dlm(*command, "--json", "--batch", 3, input=text).stdout) == samples
    assert lines(dlm(*command, "--json", "--seed", 1, input=text).stdout) != samples
    assert dlm(*command, input=text).stdout.count("\n") == 8


def test_weights_can_be_chosen(dlm, run):
    def evaluate(weights):
        return json.loads(
            dlm("eval", run, "--json", "--weights", weights, *sets("sample.max_tokens=5")).stdout
        )

    validations = [line for line in lines((run / "metrics.jsonl").read_text()) if "valid_nats" in line]
    assert evaluate("ema")["nats"] == pytest.approx(validations[-1]["valid_nats"])
    assert evaluate("best")["nats"] == pytest.approx(min(line["valid_nats"] for line in validations))
    assert evaluate("raw")["nats"] != evaluate("ema")["nats"]


def test_programs_are_graded_by_their_results(dlm, tmp_path):
    taught = [{"q": question, "a": f"ans = {answer}"} for question, answer in [("one", 1), ("two", 2)]]
    asked = [{"q": "one", "a": "#### 1"}, {"q": "two", "a": "#### 3"}]
    for name, rows in [("taught", taught), ("asked", asked)]:
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = ["--data", tmp_path / "taught.jsonl", "--source", "q", "--target", "a"]
    settings = sets(*SMALL, "data.valid_share=0", "train.batch=4", "train.warmup=5")
    dlm("train", "ar-tiny", *data, *settings, "--steps", 150, "--out", tmp_path / "run")
    result = dlm("eval", tmp_path / "run", "--data", tmp_path / "asked.jsonl", "--programs", "--json")
    assert json.loads(result.stdout)["pass_at_1"] == 50


@pytest.mark.parametrize("recipe", ["clock-tiny", "ar-tiny"])
def test_plain_text_gets_likelier_as_training_goes_on(dlm, pairs, tmp_path, recipe):
    (tmp_path / "text.txt").write_text("".join(source + "\n" for source, _ in pairs))
    settings = sets(
        *SMALL, "train.warmup=5", "clock.prior_warmup=1", "data.context=8", "data.valid_share=0.2"
    )
    dlm("train", recipe, "--data", tmp_path / "text.txt", *settings, "--steps", 60, "--out", tmp_path / "run")
    first = next(line for line in lines((tmp_path / "run/metrics.jsonl").read_text()) if "valid_nats" in line)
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
        ("sample RUN --prompt a --sampler best", "one of auto, standard, confidence, ssd, ar"),
        ("sample RUN --prompt a --set model.layers=1", "can change after training"),
        ("eval RUN --weights last", "ema, raw or best"),
        ("check softplus", "there are adamw"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(dlm, run, tmp_path, arguments, cause):
    result = dlm(*[run if word == "RUN" else word for word in arguments.split()], status=2, cwd=tmp_path)
    assert cause in result.stderr and result.stderr.count("\n") == 1
    assert not result.stdout and not list(tmp_path.iterdir())
