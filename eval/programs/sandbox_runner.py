"""Runs untrusted programs, each in a confined child process. The build embeds this file in sandbox.cpp.

Arguments: seconds, mebibytes, and a seccomp filter in hexadecimal (empty for none).
Each line of input is a program in hexadecimal, and gets one line of output: "value NUMBER", "error TEXT"
or "timeout TEXT". The expected answers never come here, so a program cannot look them up.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import math
import numbers
import os
import random
import re
import resource
import signal
import sys
from decimal import Decimal
from typing import Any, Callable  # noqa: UP035 (clusters keep old Pythons)

# A confined program cannot read files, so it can import only what is already loaded.
MODULES = """bisect calendar cmath collections copy datetime _strptime fractions functools heapq itertools
    operator statistics string time unicodedata"""
FUNCTION = "simple_math_problem"
NUMBER = re.compile(r"-?\$?\d[\d,]*(?:\.\d+)?")
LONGEST_REPORT = 300
TIMERS = {signal.SIGPROF, signal.SIGALRM}
PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 4, 22, 38, 2


def compile_sample(text: str) -> Any:
    """Drops what a model writes around its function: fences, words before it, a cut-off end."""
    if fenced := re.search(r"```[ \w]*\n(.*?)(?:```|\Z)", text, re.DOTALL):
        text = fenced[1] if fenced[1].strip() else text[: fenced.start()]
    if f"def {FUNCTION}" not in text:
        return compile(text, "program", "exec")
    start = text.index("def ")
    imports = re.findall(r"^(?:import \w|from \w+ import ).*", text[:start], re.MULTILINE)
    lines = imports + text[start:].split("\n")
    try:
        return compile("\n".join(lines), "program", "exec")
    except SyntaxError as error:
        with contextlib.suppress(SyntaxError):
            if error.lineno and error.lineno > len(imports) + 1:
                return compile("\n".join(lines[: error.lineno - 1]), "program", "exec")
        raise


def numbers_in(result: object) -> list[float]:
    if isinstance(result, (numbers.Real, Decimal)):
        return [float(result)]
    found = NUMBER.findall(result) if isinstance(result, str) else []
    return [float(re.sub("[$,]", "", number)) for number in found]


def evaluate(text: str) -> float:
    printed = sys.stdout = io.StringIO()
    sys.stderr = io.StringIO()
    random.seed(0)
    names: dict[str, Any] = {"__name__": "program", "math": math}
    exec(compile_sample(text), names)
    result = names[FUNCTION]() if FUNCTION in names else names.get("ans")
    values = numbers_in(result) or numbers_in(printed.getvalue())[-1:]
    if not values or not math.isfinite(values[0]):
        raise ValueError("the program gave no finite number")
    return values[0]


def filter_installer(instructions: bytes) -> Callable[[], None]:
    """Prepared once, before any fork. What it returns raises unless the filter is in force."""
    if not instructions:
        return lambda: None
    try:
        import ctypes
    except ImportError as error:
        missing = error

        def refuse() -> None:
            raise missing

        return refuse

    class Filter(ctypes.Structure):
        _fields_ = [("count", ctypes.c_ushort), ("instructions", ctypes.c_char_p)]

    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4

    def install() -> None:
        program = Filter(len(instructions) // 8, instructions)
        if (
            prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
            or prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            or prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program), 0, 0)
        ):
            raise OSError(f"seccomp: {os.strerror(ctypes.get_errno())}")

    return install


def limit_resources(seconds: float, mebibytes: int) -> None:
    """The kernel enforces these, even if the runner dies, and the filter stops a program undoing them."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Linux refuses only to raise a lower limit. Some other systems have none.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20, mebibytes << 20))
    # Processor time, so that a busy machine gives the same verdicts. The clock catches a blocked program.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, 10 * seconds + 5)


def checked_report(raw: bytes, status: int, seconds: float) -> str:
    """The child's words are as untrusted as its program."""
    if os.WIFSIGNALED(status):
        if os.WTERMSIG(status) in TIMERS:
            return f"timeout stopped at the limit of {seconds:g} s"
        return f"error ended by signal {os.WTERMSIG(status)}"
    kind, _, rest = " ".join(raw.decode("ascii", "ignore").split()).partition(" ")
    with contextlib.suppress(ValueError):
        if kind == "value" and math.isfinite(float(rest)):
            return f"value {float(rest)!r}"
    return f"error {rest if kind == 'error' else 'ended without a result'}"


def run(text: str, seconds: float, mebibytes: int, install_filter: Callable[[], None]) -> str:
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            try:
                for descriptor in (0, 1, 2, reader):
                    os.close(descriptor)
                limit_resources(seconds, mebibytes)
                install_filter()
                report = f"value {evaluate(text)!r}"
            except BaseException as error:
                report = f"error {type(error).__name__}: {error}".rstrip(": ")
            os.write(writer, report[:LONGEST_REPORT].encode("ascii", "backslashreplace"))
        finally:
            os._exit(0)
    os.close(writer)
    raw = os.read(reader, LONGEST_REPORT)
    os.close(reader)
    return checked_report(raw, os.waitpid(child, 0)[1], seconds)


def main() -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # whatever the caller had open
    for number in (*TIMERS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, TIMERS)
    for name in MODULES.split():
        importlib.import_module(name)
    install_filter = filter_installer(bytes.fromhex(sys.argv[3]))
    for line in sys.stdin:
        text = bytes.fromhex(line).decode("utf-8", "replace")
        print(run(text, float(sys.argv[1]), int(sys.argv[2]), install_filter), flush=True)


if __name__ == "__main__":
    main()
