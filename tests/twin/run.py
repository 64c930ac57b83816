"""A run folder, read with the standard packages alone."""

import json
import tomllib
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from tests.twin.layout import Row
from tests.twin.masked import MaskedTwin
from tests.twin.methods import Twin
from tests.twin.streams import scheduled_row


class Run:
    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer  # here, since the benchmarks do without it

        self.folder = folder
        self.recipe = tomllib.loads((folder / "recipe.toml").read_text())
        tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0 on
        added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
        self.begin, self.separator, self.end = (token["id"] for token in added[:3])
        self.pad = next((token["id"] for token in added if token["content"] == "[PAD]"), self.end)

    def twin(self, weights: str = "checkpoint", device: str = "cpu") -> Twin:
        kind = MaskedTwin if self.recipe["model"]["method"] in ("bd3lm", "mdlm") else Twin
        return kind(self.recipe, load_file(self.folder / f"{weights}.safetensors"), device)

    def metrics(self) -> list[dict[str, Any]]:
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if "loss" in line]

    def prompt(self, source: str) -> list[int]:
        return [self.begin, *self.tokenizer.encode(source, add_special_tokens=False).ids, self.separator]

    def rows(self, pairs: list[tuple[str, str]]) -> list[Row]:
        rows = []
        for number, (source, target) in enumerate(pairs):
            prompt, written = self.prompt(source), self.tokenizer.encode(target, add_special_tokens=False).ids
            prompt = prompt if self.recipe["run"]["conditional"] else prompt[:1]
            rows.append(Row(number, [*prompt, *written, self.end], len(prompt)))
        return rows

    def rows_of_step(self, pairs: list[tuple[str, str]], step: int) -> list[Row]:
        seed, batch = self.recipe["train"]["seed"], self.recipe["train"]["batch"]
        return self.rows([pairs[scheduled_row(seed, len(pairs), step * batch + i)] for i in range(batch)])
