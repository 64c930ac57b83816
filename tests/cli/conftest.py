"""What the tests of the command line share."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

# dlm starts `hf` for a model's name and `python3` for Parquet: here, those of the tests' environment.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


@pytest.fixture(scope="module")
def alone(
    dlm: Callable[..., object],
    training: Callable[[Path, str], list[object]],
    tmp_path_factory: pytest.TempPathFactory,
    request: pytest.FixtureRequest,
) -> dict[str, Path]:
    """A run on one rank for each of the module's METHODS, made with its `training` fixture."""
    folders = {method: tmp_path_factory.mktemp(method) for method in request.module.METHODS}
    for method, folder in folders.items():
        dlm(*training(folder, method))
    return folders


@pytest.fixture
def write(tmp_path: Path) -> Callable[[str, str | bytes], Path]:
    def write_file(name: str, content: str | bytes) -> Path:
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def read(dlm: Callable[..., Any]) -> Callable[..., tuple[list[Any], str]]:
    """Returns the records that `dlm data --print` finds, with lone texts as strings, and the notices."""

    def read_records(*arguments: object, **options: object) -> tuple[list[Any], str]:
        result = dlm("data", "--print", *arguments, encoding="utf-8", **options)
        records = map(json.loads, result.stdout.split("\n")[:-1])
        return [record.get("text", record) for record in records], result.stderr

    return read_records
