"""What the tests of the command line share."""

import os
import sys
from pathlib import Path

import pytest

# dlm starts `hf` for a model's name and `python3` for Parquet: here, those of the tests' environment.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


@pytest.fixture(scope="module")
def alone(dlm, training, tmp_path_factory, request):
    """A run on one rank for each of the module's METHODS, made with its `training` fixture."""
    folders = {method: tmp_path_factory.mktemp(method) for method in request.module.METHODS}
    for method, folder in folders.items():
        dlm(*training(folder, method))
    return folders
