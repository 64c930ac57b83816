"""The CUDA back end under the emulator. `make test-emulated` builds what these need and runs them."""

import array
import json
import math
import os
import re
import subprocess

import pytest

from tests.jobs import sets

FORWARD = {"DLM_EMULATE_ORDER": "forward", "DLM_EMULATE_SM": "90"}
# sm_120 has the least shared memory of the GPUs that take the tensor-core kernels.
REVERSE = {"DLM_EMULATE_ORDER": "reverse", "DLM_EMULATE_SM": "120"}
T4 = {"DLM_EMULATE_ORDER": "reverse", "DLM_EMULATE_SM": "75"}
MACHINES = pytest.mark.parametrize("machine", [FORWARD, REVERSE, T4], ids=["forward", "reverse", "sm_75"])
COUNTED = {"DLM_EMULATE_STATISTICS": "1"}


@pytest.fixture(scope="session")
def emulate(build):
    def run(program, *arguments, machine=FORWARD, status=0):
        command = [str(build / "emulate" / program), *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | machine)
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result

    return run


def counts_in(errors):
    """What DLM_EMULATE_STATISTICS=1 prints, by name: "kernels", "replayed kernels" and so on."""
    line = next(line for line in errors.splitlines() if line.endswith("bank conflicts"))
    return {name: int(count) for count, name in re.findall(r"(\d+) ([a-z ]+)", line)}


@MACHINES
def test_the_device_and_its_headers(emulate, machine):
    assert "All tests passed" in emulate("unit_tests", machine=machine).stdout


@MACHINES
def test_every_op_agrees_with_its_reference(emulate, machine):
    result = emulate("dlm", "check", "--device", "cuda", "--json", machine=machine, status=None)
    cases = [json.loads(line) for line in result.stdout.splitlines()]
    assert [case for case in cases if case["status"] != "pass"] == []
    assert result.returncode == 0, result.stderr
    assert cases


# Large steps, so that three of them move every weight; a large eps, so that rounding cannot flip an update.
SMALL_RUN = sets(
    "model.layers=1 model.width=64 model.heads=2 data.vocabulary=300 data.context=32"
    " train.batch=4 train.micro_batch=2 train.warmup=1 train.learning_rate=0.02"
    " train.eps=1e-3 train.valid_rows=0 train.samples=0 train.log_every=1"
)
CLOCK = "clock.window=4 clock.prior_warmup=0 clock.self_conditioning=0.25 train.schedule_learning_rate=0.01"
RECIPES = {
    "clock": ["clock-tiny", *sets(CLOCK, "model.condition=16 model.logit_cap=10")],
    "ar": ["ar-tiny", *sets("model.network=qwen3 model.kv_heads=1")],
    "block": [
        "bclock-tiny",
        *sets(CLOCK, "sample.sampler=confidence sample.top_k=20 sample.repetition_penalty=1.2"),
    ],
    "setdlm": ["setdlm-tiny"],
    "bd3lm": ["bd3lm-tiny", *sets("masked.block=4")],
}


@pytest.fixture
def train(emulate, tmp_path):
    pairs = tmp_path / "pairs.tsv"
    pairs.write_text(
        "a\tb\n" + "".join(f"{i} and {i % 7}\t{'x ' * (i % 5)}is {i + i % 7}\n" for i in range(40))
    )

    def run(name, recipe, device, *flags, steps=3, **options):
        data = ["--data", pairs, "--source", "a", "--target", "b"]
        place = ["--out", tmp_path / name, "--device", device, "--threads", 1, "--steps", steps]
        return emulate("dlm", "train", *RECIPES[recipe], *data, *place, *SMALL_RUN, *flags, **options)

    return run


def logged(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if "loss" in line for key in ("loss", "gradient_norm")]


def weights(folder):
    content = (folder / "model.safetensors").read_bytes()
    return array.array("f", content[8 + int.from_bytes(content[:8], "little") :])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("precision", "machine", "tolerance"), [("fp32", T4, 2e-4), ("bf16", FORWARD, 5e-2)], ids=["fp32", "bf16"]
)
def test_training_and_sampling_agree_with_the_cpu(
    emulate, train, tmp_path, recipe, precision, machine, tolerance
):
    samples = {}
    for device in ("cpu", "cuda"):
        train(device, recipe, device, *sets(f"train.precision={precision}"), machine=machine)
        # Both sample from the CPU's weights.
        flags = [
            "--prompt",
            "3 and 4",
            "-n",
            3,
            "--json",
            *sets("sample.min_tokens=3 sample.max_tokens=6 sample.temperature=0.3"),
        ]
        output = emulate(
            "dlm", "sample", tmp_path / "cpu", "--device", device, *flags, machine=machine
        ).stdout
        samples[device] = [json.loads(line)["text"] for line in output.splitlines()]
    assert len(logged(tmp_path / "cpu")) == 6
    assert logged(tmp_path / "cuda") == pytest.approx(logged(tmp_path / "cpu"), rel=tolerance)
    ours, theirs = weights(tmp_path / "cuda"), weights(tmp_path / "cpu")
    assert math.dist(ours, theirs) < tolerance * math.hypot(*theirs)
    assert any(samples["cpu"])
    if precision == "fp32":  # bf16 may tip a close draw
        assert samples["cuda"] == samples["cpu"]


@pytest.mark.parametrize(
    ("recipe", "more"),
    [*((name, "") for name in RECIPES), ("clock", "clock.window=16 clock.soft_input=true")],
)
def test_each_op_of_a_step_of_two_micro_batches_agrees_with_the_cpu(train, recipe, more):
    flags = ["--compare-cpu", *sets("train.schedule_learning_rate=0" if more else "", more)]
    assert "agree" in train("run", recipe, "cuda", *flags, steps=2).stderr


def test_weights_do_not_depend_on_the_order_of_blocks_and_warps(train, tmp_path):
    for order in ("forward", "reverse"):
        train(order, "clock", "cuda", steps=2, machine={"DLM_EMULATE_ORDER": order})
    assert weights(tmp_path / "forward").tobytes() == weights(tmp_path / "reverse").tobytes()


def test_a_step_neither_waits_for_the_device_nor_allocates(train):
    def counts(steps):
        rarely = sets("train.log_every=100 train.valid_every=100")
        result = train(str(steps), "clock", "cuda", *rarely, "--stop-at", steps, steps=5, machine=COUNTED)
        return counts_in(result.stderr)

    short, long = counts(2), counts(4)
    assert long["launches"] > short["launches"]
    for name in ("stalls", "blocking reads", "allocations", "pinned allocations"):
        assert long[name] == short[name]


def test_separate_tensors_are_allocated_one_by_one_and_change_no_bit(train, tmp_path):
    allocations = {}
    for mode in "01":
        result = train(mode, "clock", "cuda", steps=1, machine=COUNTED | {"DLM_SEPARATE_TENSORS": mode})
        allocations[mode] = counts_in(result.stderr)["allocations"]
    assert allocations["0"] < 10 and allocations["1"] > 200
    assert weights(tmp_path / "0").tobytes() == weights(tmp_path / "1").tobytes()


def test_an_old_gpu_is_passed_over(emulate):
    mixed = {"DLM_EMULATE_GPUS": "2", "DLM_EMULATE_SM": "70,86"}
    devices = map(json.loads, emulate("dlm", "info", "--json", machine=mixed).stdout.splitlines())
    assert [device["usable"] for device in devices if "cuda" in device["device"]] == [False, True]
    assert "sm_86" in emulate("dlm", "check", "silu", "--device", "cuda", machine=mixed).stderr
    for name, machine in (("cuda:0", mixed), ("cuda", {"DLM_EMULATE_SM": "70"})):
        errors = emulate("dlm", "check", "silu", "--device", name, machine=machine, status=2).stderr
        assert re.search(r"sm_70.*sm_75 is the oldest.*use --device cpu\n$", errors)


@pytest.mark.parametrize(("precision", "machine"), [("fp32", T4), ("bf16", REVERSE)], ids=["fp32", "bf16"])
def test_every_launch_of_a_large_step_is_within_the_limits(emulate, tmp_path, machine, precision):
    """It has more tokens than a grid's second axis has blocks."""
    text = tmp_path / "text.txt"
    text.write_text("".join(f"line {i}\n" for i in range(4000)))
    large = sets(
        "model.layers=1 model.width=2048 model.heads=16 model.condition=128 data.vocabulary=300"
        f" data.context=1024 data.pack=true train.batch=72 train.precision={precision}"
    )
    flags = ["--data", text, "--device", "cuda", "--dry-run", "--json"]
    plan = json.loads(emulate("dlm", "train", "clock-tiny", *large, *flags, machine=machine).stdout)
    assert plan["peak_bytes"] > 1 << 33


def test_a_model_that_does_not_fit_says_what_to_lower(train):
    wide = sets("model.width=1024 model.heads=8")
    result = train("run", "clock", "cuda", *wide, machine={"DLM_EMULATE_MEMORY_MIB": "64"}, status=2)
    assert re.search(r"out of memory.* \d+ MiB more were needed.*lower model.width", result.stderr)


def test_the_emulator_is_never_taken_for_a_gpu(emulate):
    assert "not a GPU" in emulate("dlm", "check", "silu", "--device", "cuda").stderr
    assert "emulator" not in emulate("dlm", "check", "silu", status=None).stderr


@pytest.mark.parametrize("name", ["DLM_EMULATE_SM", "DLM_EMULATE_ORDER", "DLM_EMULATE_MEMORY_MIB"])
def test_a_bad_setting_is_bad_input(emulate, name):
    result = emulate("dlm", "check", "silu", "--device", "cuda", machine={name: "seven"}, status=2)
    assert re.search(f"{name} is seven: use ", result.stderr)
