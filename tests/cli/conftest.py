"""What the tests of the command line share."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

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
