"""Tabulates what ptxas says of each kernel, reads its PTX, and checks the program where it can see no GPU.

usage: python -m scripts.gpu.cuda_report PROGRAM PLANTED OBJECT...
Beside each object lies ptxas's log. Fails on a register spill, on more static shared memory than every GPU
has, on products that ptxas had to serialise, and on an address of the wrong space, after it has found those
of PLANTED.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from scripts.gpu.ptx_spaces import faults_by_function, modules_in

STATIC_SHARED_LIMIT = 48 << 10


@dataclass
class Kernel:
    symbol: str
    arch: int
    registers: int
    shared: int
    stack: int
    spilled: int
    serialised: bool


def read_kernels(log: str) -> list[Kernel]:
    def total(pattern: str, text: str) -> int:
        return sum(map(int, re.findall(pattern, text)))

    # Such a note comes before the kernel's own lines. Only sm_90a has wgmma.
    serialised = set(re.findall(r"wgmma\S* instructions are serialized.* function '(\w+)'", log))
    pieces = re.split(r"Compiling entry function '(\w+)' for 'sm_(\d+)\w*'", log)[1:]
    return [
        Kernel(
            symbol,
            int(arch),
            registers=total(r"Used (\d+) registers", text),
            shared=total(r"(\d+) bytes smem", text),
            stack=total(r"(\d+) bytes stack frame", text),
            spilled=total(r"(\d+) bytes spill stores", text),
            serialised=symbol in serialised,
        )
        for symbol, arch, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True)
    ]


def readable_names(symbols: list[str]) -> dict[str, str]:
    names = subprocess.run(["c++filt", "-p", *symbols], capture_output=True, text=True, check=True).stdout
    short = re.sub(r"dlm::|\(anonymous namespace\)::", "", names)
    return dict(zip(symbols, short.splitlines(), strict=True))


def kernel_problems(kernels: list[Kernel]) -> list[str]:
    """Prints one row a kernel on the way."""
    archs = sorted({kernel.arch for kernel in kernels})
    names = readable_names(list(dict.fromkeys(kernel.symbol for kernel in kernels)))
    width = max(map(len, names.values()))
    print(f"{'registers':{width}}", *(f"{f'sm_{arch}':>6}" for arch in archs), "shared", " stack")
    problems = []
    for symbol, name in names.items():
        builds = {kernel.arch: kernel for kernel in kernels if kernel.symbol == symbol}
        registers = (f"{builds[arch].registers if arch in builds else '':>6}" for arch in archs)
        shared = max(build.shared for build in builds.values())
        print(f"{name:{width}}", *registers, f"{shared:6}", f"{max(b.stack for b in builds.values()):6}")
        problems += [f"{name} spills {b.spilled} bytes on sm_{b.arch}" for b in builds.values() if b.spilled]
        if any(build.serialised for build in builds.values()):
            problems.append(f"{name} waits for each wgmma, since ptxas has serialised them")
        if shared > STATIC_SHARED_LIMIT:
            problems.append(f"{name} has {shared} bytes of static shared memory")
    return problems


def address_faults(objects: list[Path]) -> dict[str, list[str]]:
    """For each function, over all its architectures."""
    faults: dict[str, list[str]] = {}
    for module in (module for path in objects for module in modules_in(path)):
        for symbol, found in faults_by_function(module).items():
            faults.setdefault(symbol, []).extend(found)
    return faults


def address_problems(objects: list[Path], kernels: list[Kernel]) -> list[str]:
    faults = address_faults(objects)
    faults |= {kernel.symbol: ["its PTX was not found"] for kernel in kernels if kernel.symbol not in faults}
    names = readable_names(list(faults))
    return [f"{names[symbol]}: {found[0]}" for symbol, found in faults.items() if found]


def problems_with_planted(planted: Path) -> list[str]:
    faults = address_faults([planted])
    return [
        f"the report is wrong about the planted {kernel.symbol}"
        for kernel in read_kernels(planted.with_suffix(".log").read_text())
        if bool(faults.get(kernel.symbol)) != kernel.symbol.startswith("faulty")
        or kernel.serialised != kernel.symbol.startswith("serialised")
    ]


def problems_without_a_gpu(program: str) -> list[str]:
    def run(*arguments: str) -> subprocess.CompletedProcess[str]:
        hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run([program, *arguments], capture_output=True, text=True, env=hidden)

    problems = []
    default = run("check", "silu")
    if not default.stderr.startswith("CPU"):
        problems.append(f"with no GPU, the default device is not the CPU: {default.stderr}")
    asked = run("check", "silu", "--device", "cuda")
    if asked.returncode != 2 or "no NVIDIA" not in asked.stderr:
        problems.append(f"with no GPU, --device cuda exits with {asked.returncode}: {asked.stderr}")
    return problems


def main(program: str, planted: str, *files: str) -> int:
    objects = list(map(Path, files))
    kernels = [kernel for path in objects for kernel in read_kernels(path.with_suffix(".log").read_text())]
    if not kernels:
        sys.exit("ptxas reported no kernel")
    problems = kernel_problems(kernels) + problems_with_planted(Path(planted))
    problems += address_problems(objects, kernels) + problems_without_a_gpu(program)
    passed = (
        "No spills, shared memory fits, addresses keep to their spaces, and the program starts with no GPU."
    )
    print("\n".join(problems) or passed)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
