"""Reading and writing the files in a table's folder, so that an interruption loses nothing."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from .workers import refuse

Result = dict[str, Any]


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]


def file_hashes(names: list[str]) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:8]

    return [digest(Path(name)) for name in names if os.path.isfile(name)]


def write_whole(path: Path, text: str) -> None:
    path.with_suffix(".partial").write_text(text, encoding="utf-8")
    path.with_suffix(".partial").replace(path)


def parsed(lines: str) -> list[Result]:
    return [json.loads(line) for line in lines.split("\n") if line]


def whole_lines(path: Path) -> list[Result]:
    """Of a log, in which a torn line costs only itself."""
    lines = []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
        with suppress(ValueError):
            lines.append(json.loads(line[line.rindex("{") :]))
    return lines


def read_plan(path: Path) -> Result:
    plan: Result = {}
    with suppress(ValueError, OSError):
        plan = json.loads(path.read_text())
    if path.exists() and not (isinstance(plan, dict) and {"scale", "budget"} <= plan.keys()):
        refuse(f"{path}: not written by this script; a table needs a new or empty folder")
    return plan


def json_lines(objects: list[Result]) -> str:
    return "".join(json.dumps(value) + "\n" for value in objects)


def aligned_pairs(paths: list[str]) -> list[Result]:
    """From a file of sources and files of references, line for line."""
    columns = []
    for path in paths:
        try:
            columns.append(Path(path).read_text(encoding="utf-8-sig").removesuffix("\n").split("\n"))
        except (OSError, UnicodeError) as error:
            refuse(f"{path}: {error}")
        if len(columns[-1]) != len(columns[0]):
            refuse(f"{path} has {len(columns[-1])} lines but {paths[0]} has {len(columns[0])}")
    names = ["source", *(f"target{i}" for i in range(1, len(paths)))]
    return [dict(zip(names, lines, strict=True)) for lines in zip(*columns, strict=True)]
