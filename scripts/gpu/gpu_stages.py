"""The plan of `make gpu-check`. The most basic comes first, since it explains every later failure."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from scripts.gpu import gpu_results as results
from scripts.gpu import gpu_speed as speed
from scripts.gpu.gpu_runner import Runner
from scripts.gpu.gpu_workloads import CLOCK, COMPARED, ONE_BILLION, SMOOTHIE, XSUM, Workload


@dataclass
class Check:
    stage: str  # by which a user asks for it
    title: str
    run: Callable[[Runner], str]
    prepare: Callable[[Runner], object] | None = None  # its work on the CPU


@dataclass
class Phase:
    seconds: int  # of which it is sure
    checks: list[Check]
    side_by_side: bool = False  # never while anything is timed


def tuned_and_timed(name: str, workload: Workload) -> list[Check]:
    return [
        Check("tune", f"tuning {name}", partial(speed.tune, workload)),
        Check("step", f"a step of {name}", partial(speed.step_time, workload)),
    ]


SMALL_CASES = [
    Check("machine", "machine", results.machine),
    Check("fragments", "fragment layouts", partial(results.unit_tests, "[fragments]")),
    Check("ops", "device", results.device_tests),
    *(Check("ops", f"op cases, variant {v}", partial(results.op_cases, v)) for v in range(results.VARIANTS)),
]
FULL_SIZE = [
    Check(
        "agreement",
        f"{model} at full size",
        partial(results.agreement, model),
        partial(results.step_on_the_cpu, model),
    )
    for model in COMPARED
]
TIMINGS = [
    *tuned_and_timed("Clock", CLOCK),
    *tuned_and_timed("Smoothie on ROCStories", SMOOTHIE),
    Check("decoding", "a decoding call", speed.decoding_time),
    Check("decoding", "a step of Smoothie's solver", partial(speed.solver_time, SMOOTHIE)),
    *tuned_and_timed("Smoothie on XSum", XSUM),
    *tuned_and_timed("a converted 1B model", ONE_BILLION),
]
UNTIMED = [
    Check("pytorch", "PyTorch compiles", speed.compile_pytorch),
    Check("agreement", "the variants at full size", results.agreement_of_variants),
    Check("agreement", "determinism", results.determinism),
    *(
        Check("learning", recipe, partial(results.learning, recipe), partial(results.run_on_the_cpu, recipe))
        for recipe in ("clock-tiny", "smoothie-tiny")
    ),
    *(
        Check("sanitizer", f"compute-sanitizer {tool}", partial(results.sanitizer, tool))
        for tool in ("memcheck", "racecheck", "initcheck", "synccheck")
    ),
    Check("sanitizer", "racecheck of the variants", results.races_in_variants),
    Check("ranks", "NCCL with one rank", results.one_rank),
    Check("ranks", "two GPUs", results.two_gpus),
]
PLAN = [
    Phase(15, SMALL_CASES, side_by_side=True),
    Phase(30, FULL_SIZE, side_by_side=True),
    Phase(65, TIMINGS),
    Phase(180, UNTIMED, side_by_side=True),
    Phase(40, [Check("pytorch", "the step beside PyTorch", speed.beside_pytorch)]),
    Phase(45, [Check("steady", "fifteen whole steps", speed.steady)]),
    Phase(60, [Check("counters", "hardware counters", speed.counters)]),
]
STAGES = list(dict.fromkeys(check.stage for phase in PLAN for check in phase.checks))


def plan_for(stages: list[str]) -> list[Phase]:
    chosen = (
        Phase(phase.seconds, [check for check in phase.checks if check.stage in stages], phase.side_by_side)
        for phase in PLAN
    )
    return [phase for phase in chosen if phase.checks]
