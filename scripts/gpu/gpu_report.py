"""The report of `make gpu-check`: a section for each check, with its result."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PASS, FAIL, SKIPPED, OUT_OF_TIME = "pass", "FAIL", "skipped", "out of time"
TABLE_HEAD = "| check | result | seconds |"
LINES_KEPT = 150


class Unfinished(Exception):
    def __init__(self, status: str, text: str):
        self.status, self.text = status, text


def verdict(passes: bool, text: str) -> str:
    if not passes:
        raise Unfinished(FAIL, text)
    return text


@dataclass
class Section:
    title: str
    status: str
    text: str
    seconds: float


def attempt(title: str, check: Callable[[], object]) -> Section:
    start = time.monotonic()
    try:
        status, text = PASS, str(check())
    except Unfinished as unfinished:
        status, text = unfinished.status, unfinished.text
    except Exception:  # the other checks must still get their minutes
        status, text = FAIL, traceback.format_exc()
    print(f"{status:12}{title}\n", end="", flush=True)  # in one piece, among other threads
    return Section(title, status, text, time.monotonic() - start)


def may_replace(path: Path) -> bool:
    if not path.is_file():
        return not path.exists() and path.parent.is_dir()
    with path.open(errors="replace") as file:
        start = file.read(1000)
    return not start or start.splitlines()[2:3] == [TABLE_HEAD]


def report(heading: str, sections: list[Section], footer: str) -> str:
    lines = [f"# {heading}", "", TABLE_HEAD, "|---|---|---|"]
    lines += [f"| {section.title} | {section.status} | {section.seconds:.0f} |" for section in sections]
    lines += ["", footer]
    for section in sections:
        lines += ["", f"## {section.title}", "", "```", *section.text.splitlines()[-LINES_KEPT:], "```"]
    return "\n".join(lines) + "\n"
