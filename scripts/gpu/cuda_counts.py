"""Tabulates what can be counted of each CUDA kernel without a GPU, as built for sm_90. No count is a time.

usage: python3 -m scripts.gpu.cuda_counts PROGRAM [OBJECT...]
PROGRAM is the emulator that counts accesses. The objects are those of `make cuda-report`: with them the
table has registers and occupancy, and instructions too if cuobjdump is on the PATH.
"""

import math
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from scripts.gpu.cuda_report import Kernel, read_kernels

ARCH = 90
KINDS = ("load", "store", "shared")
# Rows are as wide as a full-size model's, and few.
LARGEST = {
    "rows": 64,
    "count": 1 << 15,
    "vocabulary": 512,
    "length": 128,
    "heads": 2,
    "kv_heads": 2,
    "out": 768,
}
MORE_SHAPES = {
    "attention": ["mask=causal,length=1,cached=512,heads=2", "length=128,heads=1,head_size=128"],
    "head": ["rows=16,vocabulary=512,use=draw"],
    "smooth": ["rows=16,vocabulary=1024,state=1"],
}
KNOWN_RATIOS = {
    "strided_words<1>": {"load": 1, "store": 1, "shared": 1},
    "strided_words<2>": {"load": 2, "store": 1, "shared": 2},
    "strided_words<32>": {"load": 8, "store": 1, "shared": 32},
    "strided_vectors<1>": {"load": 1, "store": 1},
    "strided_vectors<2>": {"load": 1, "store": 2},
}


@dataclass
class Counted:
    threads: int = 0
    dynamic_shared: int = 0
    # The sectors or passes that were taken, and the least that would do, by kind and site.
    costs: dict[tuple[str, str], list[int]] = field(default_factory=lambda: defaultdict(lambda: [0, 0]))

    def ratios(self) -> dict[str, float]:
        by_kind = {kind: [cost for key, cost in self.costs.items() if key[0] == kind] for kind in KINDS}
        return {
            kind: sum(c[0] for c in costs) / sum(c[1] for c in costs)
            for kind, costs in by_kind.items()
            if costs
        }


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def signatures(symbols: list[str]) -> list[str]:
    return re.sub(r"(?m)^void |dlm::|\(anonymous namespace\)::", "", output("c++filt", *symbols)).splitlines()


def short(signature: str) -> str:
    return signature[: signature.rindex("(")]


class Emulator:
    def __init__(self, program: str) -> None:
        self.program = program
        lines = [line.split() for line in output("nm", "--defined-only", program).splitlines()]
        self.symbols = {int(address, 16): symbol for address, _, symbol in lines}
        self.kernels: dict[str, Counted] = defaultdict(Counted)

    def profile(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [self.program, "profile", *arguments, "--device", "cuda", "--repeats", "1", "--no-peaks"]
        machine = os.environ | {"DLM_EMULATE_SM": str(ARCH)}
        return subprocess.run(command, capture_output=True, text=True, env=machine)

    def count(self, op: str, shape: str, precision: str) -> None:
        result = self.profile(op, "--shape", shape, "--precision", precision)
        if result.returncode != 0:
            sys.exit(f"{op} {shape}: {result.stderr}")
        lines = [line.split()[1:] for line in result.stderr.splitlines() if line.startswith("counted ")]
        names = signatures([self.symbols[int(line[0], 16)] for line in lines])
        for name, (_, threads, shared, site, kind, taken, least) in zip(names, lines, strict=True):
            kernel = self.kernels[name]
            kernel.threads, kernel.dynamic_shared = int(threads), int(shared)
            kernel.costs[kind, site][0] += int(taken)
            kernel.costs[kind, site][1] += int(least)

    def check_counter(self) -> None:
        self.count("known_patterns", "", "fp32")
        found = {short(name): kernel.ratios() for name, kernel in self.kernels.items()}
        if found != KNOWN_RATIOS:
            sys.exit(f"the counter is wrong about the known patterns: {found}")
        self.kernels.clear()

    def count_every_op(self) -> None:
        ops = self.profile().stderr.split("the ops ")[1].strip().split(", ")
        for op in sorted(set(ops) - {"known_patterns"}):
            defaults = self.profile(op, "--shape", "none=1").stderr.split("there are ")[1].strip()
            sizes = (size.split("=") for size in defaults.split(","))
            cut = ",".join(f"{key}={min(int(n), LARGEST[key]) if key in LARGEST else n}" for key, n in sizes)
            for shape in [cut, *MORE_SHAPES.get(op, [])]:
                self.count(op, shape, "fp32")
                self.count(op, shape, "auto")

    def worst_line(self, kernel: Counted) -> str:
        """Where the most is wasted, if that is a tenth of its kind's least or more."""

        def waste(key: tuple[str, str]) -> float:
            taken, least = kernel.costs[key]
            return (taken - least) / sum(
                cost[1] for other, cost in kernel.costs.items() if other[0] == key[0]
            )

        kind, site = max(kernel.costs, key=waste)
        if waste((kind, site)) < 0.1:
            return ""
        callers = output("addr2line", "-i", "-e", self.program, hex(int(site, 16) - 1))
        places = re.findall(r"ops/\w+/\w+\.cuh?:\d+", callers) or re.findall(
            r"engine/[\w/]+\.\w+:\d+", callers
        )
        return f"{kind} at {places[0] if places else site}"


def occupancy(build: Kernel, launch: Counted) -> float:
    """The share of a multiprocessor's 64 warps that can be resident."""
    warps = math.ceil(launch.threads / 32)
    by_registers = 4 * (16384 // (256 * math.ceil(build.registers / 8))) // warps
    by_shared = (228 << 10) // (build.shared + launch.dynamic_shared + 1024)
    return min(by_registers, by_shared, 64 // warps, 32) * warps / 64


def machine_code(objects: list[str]) -> dict[str, list[str]]:
    """Each kernel's opcodes, by symbol."""
    if not shutil.which("cuobjdump"):
        return {}
    sass = "".join(output("cuobjdump", "-sass", "-arch", f"sm_{ARCH}", path) for path in objects)
    pieces = re.split(r"Function : (\w+)", sass)[1:]
    opcodes = (re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z0-9]+)", text) for text in pieces[1::2])
    return dict(zip(pieces[::2], opcodes, strict=True))


def main(program: str, *objects: str) -> None:
    emulator = Emulator(program)
    emulator.check_counter()
    emulator.count_every_op()
    logs = {path: read_kernels(Path(path).with_suffix(".log").read_text()) for path in objects}
    logs = {path: [kernel for kernel in kernels if kernel.arch == ARCH] for path, kernels in logs.items()}
    built = [kernel for kernels in logs.values() for kernel in kernels]
    builds = dict(zip(signatures([kernel.symbol for kernel in built]), built, strict=True)) if built else {}
    code = machine_code([path for path, kernels in logs.items() if kernels])

    width = max(len(short(name)) for name in emulator.kernels)
    headings = ["threads", "regs", "occup.", "SASS", "MMA", "fp64", "loads", "stores", "shared"]
    print(f"{'kernel':{width}}", *(f"{heading:>7}" for heading in headings), " most wasted by")
    for name, kernel in emulator.kernels.items():
        cells: list[object] = [kernel.threads, "", "", "", "", ""]
        if build := builds.get(name):
            cells[1:3] = build.registers, f"{occupancy(build, kernel):.0%}"
            if opcodes := code.get(build.symbol):
                fp64 = sum(map(opcodes.count, ("DFMA", "DADD", "DMUL")))
                cells[3:6] = len(opcodes), sum(code.endswith("MMA") for code in opcodes) or "", fp64 or ""
        ratios = kernel.ratios()
        cells += [f"{ratios[kind]:.2f}" if kind in ratios else "" for kind in KINDS]
        line = " ".join(
            [f"{short(name):{width}}", *(f"{cell:>7}" for cell in cells), "", emulator.worst_line(kernel)]
        )
        print(line.rstrip())


if __name__ == "__main__":
    main(*sys.argv[1:])
