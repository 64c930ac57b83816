"""dlm starts `hf` for a model's name and `python3` for Parquet: here, those of the tests' environment."""

import os
import sys
from pathlib import Path

os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
