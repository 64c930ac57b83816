"""Follows each address in nvcc's PTX from where it is made to where it is used.

A GPU has separate spaces for global, shared and local memory, and generic addresses that cover all three. An
instruction for one space faults on an address of another, and neither nvcc nor ptxas says so.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SPACES = ("global", "shared", "local")
# What a register may hold: an address in a space, its generic form, or whatever was loaded from memory.
GENERIC_SHARED, GENERIC_LOCAL, UNKNOWN = "generic shared", "generic local", "unknown"
GENERIC = {"global": "global", "shared": GENERIC_SHARED, "local": GENERIC_LOCAL}
ACCESSES = {"ld", "ldu", "st", "atom", "red", "ldmatrix", "stmatrix", "cp", "prefetch", "mbarrier"}
# The operands of each instruction whose address can survive in its result.
CARRIERS = {
    **dict.fromkeys(("mov", "cvt", "sub", "shfl"), slice(1, 2)),
    **dict.fromkeys(("add", "and", "or", "xor", "selp", "min", "max", "bfi", "lop3"), slice(1, None)),
    "mad": slice(3, 4),
}


@dataclass
class Instruction:
    text: str
    parts: list[str]  # of its opcode
    operands: list[str]

    @property
    def spaces(self) -> list[str]:
        return [space for part in self.parts if (space := part.split("::")[0]) in (*SPACES, "param", "const")]


def modules_in(path: Path) -> list[str]:
    """An object holds PTX as plain text if nvcc was told not to compress it."""
    return [text.decode() for text in re.findall(rb"\.version \d+\.\d+\s+\.target [^\0]*", path.read_bytes())]


def names_in(operand: str) -> list[str]:
    return re.findall(r"(?<![\w.])[%$A-Za-z_][\w$]*", operand)


def instructions_of(body: str) -> Iterator[Instruction]:
    scoped: dict[str, str] = {}  # inline PTX declares the same names again and again
    for number, statement in enumerate(re.sub(r"//.*|\.loc\s.*|[$\w]+:(?!:)\s", "", body).split(";")):
        text = " ".join(statement.lstrip("{} \t\n").split())
        if text.startswith(".reg") and "<" not in text:
            scoped.update({name: f"{name}_{number}" for name in names_in(text)})
        elif found := re.fullmatch(r"(?:@\S+ )?([a-z][\w.:]*) (.*)", text):
            renamed = re.sub(r"[%\w]+", lambda name: scoped.get(name[0], name[0]), found[2])
            yield Instruction(text, found[1].split("."), re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", renamed))


class Function:
    def __init__(self, body: str, variables: dict[str, str], is_kernel: bool) -> None:
        self.instructions, self.is_kernel = list(instructions_of(body)), is_kernel
        self.holds = defaultdict(set, {name: {space} for name, space in variables.items()})
        # A register is written on several paths only where they join, so order can be ignored.
        grew = True
        while grew:
            grew = False
            for instruction in self.instructions:
                result = self.result_of(instruction)
                for name in names_in(instruction.operands[0]) if result else []:
                    grew |= not result <= self.holds[name]
                    self.holds[name] |= result

    def held_by(self, *operands: str) -> set[str]:
        return {kind for operand in operands for name in names_in(operand) for kind in self.holds[name]}

    def result_of(self, instruction: Instruction) -> set[str]:
        name, spaces = instruction.parts[0], instruction.spaces
        if name == "cvta":
            return {spaces[0] if "to" in instruction.parts else GENERIC.get(spaces[0], UNKNOWN)}
        if name == "ld" and instruction.parts[-1] in ("u64", "b64"):
            return set() if self.is_kernel and spaces == ["param"] else {UNKNOWN}
        if name == "sub" and self.held_by(instruction.operands[2]) - {UNKNOWN}:
            return set()  # a distance
        return self.held_by(*instruction.operands[CARRIERS.get(name, slice(0))])

    def demands(self, instruction: Instruction) -> Iterator[tuple[str, set[str]]]:
        """Each operand that is an address, and what it may be."""
        name, spaces = instruction.parts[0], instruction.spaces
        if name == "cvta" and spaces[0] in SPACES:
            yield instruction.operands[1], {GENERIC[spaces[0]] if "to" in instruction.parts else spaces[0]}
        if name in ACCESSES:
            addresses = [operand for operand in instruction.operands if operand.startswith("[")]
            for address, space in zip(addresses, spaces or ["generic"], strict=False):
                if space in (*SPACES, "generic"):
                    yield address, set(GENERIC.values()) if space == "generic" else {space}

    def faults(self) -> Iterator[str]:
        for instruction in self.instructions:
            for operand, allowed in self.demands(instruction):
                held = self.held_by(operand)
                # A kernel's arguments can only point to global memory.
                if wrong := (held or {"global"}) - allowed - {UNKNOWN}:
                    yield f"`{instruction.text}` is given a {' or '.join(sorted(wrong))} address"
            if instruction.parts[0] == "st" and GENERIC_SHARED in self.held_by(instruction.operands[1]):
                yield f"`{instruction.text}` stores a shared address, which cannot be followed from there"


def faults_by_function(module: str) -> dict[str, list[str]]:
    declared = re.findall(
        r"(?m)^\s*(?:\.\w+ +)*?\.(global|shared|local) [^;\n]*?([\w$]+)(?:\[\d*\])*\s*[;=]", module
    )
    variables = {name: space for space, name in declared}
    pieces = re.split(r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)", module)[1:]
    return {
        name: list(Function(text.partition("{")[2], variables, kind == "entry").faults())
        for kind, name, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True)
    }
