"""A language of 96 equally likely sentences, and quick runs on it."""

import itertools
from collections.abc import Callable
from pathlib import Path

from tests.jobs import sets

PARTS = [
    ["The baker", "My aunt", "A sailor", "The nurse"],
    ["sold", "found", "lost"],
    ["a red", "a green"],
    ["boat.", "lamp.", "kite.", "chair."],
]
SENTENCES = [" ".join(words) for words in itertools.product(*PARTS)]
QUICK = "model.layers=1 model.width=32 model.heads=2 train.batch=16 train.learning_rate=0.01 train.warmup=5"


def write_lines(path: Path, lines: list[str]) -> Path:
    path.write_text("".join(line + "\n" for line in lines))
    return path


def train(dlm: Callable[..., object], folder: Path, recipe: str, steps: int, *flags: object) -> Path:
    if "--data" not in flags:
        flags = ("--data", write_lines(folder / "stories.txt", SENTENCES * 2), *flags)
    settings = sets(QUICK, "train.valid_rows=0 train.samples=0")
    dlm("train", recipe, *settings, *flags, "--steps", steps, "--threads", 1, "--out", folder / recipe)
    return folder / recipe
