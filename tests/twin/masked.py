"""BD3LM and MDLM in plain PyTorch: the training loss, the bound, and sampling with no KV cache."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tests.twin.layout import Layout, Row
from tests.twin.methods import Noised, Twin
from tests.twin.network import Dropout
from tests.twin.streams import Purpose, Stream


class MaskedTwin(Twin):
    """A noisy row's `times` hold its weight in the loss, and it is masked if that is above 0."""

    def __init__(self, recipe: dict[str, Any], weights: dict[str, Tensor], device: str = "cpu") -> None:
        super().__init__(recipe, weights, device)
        self.config = recipe["masked"]
        self.kind = "full" if recipe["model"]["method"] == "mdlm" else "block"
        self.window = self.context if self.kind == "full" else self.config["block"]
        self.joint_weight = self.config["joint_weight"]
        self.clean_block = 1 if self.joint_weight > 0 or "own_row.weight" in weights else self.window
        self.has_lead = self.config["as_authors"] and not recipe["run"]["conditional"]

    def blocks(self, example: Row) -> tuple[Row, list[int]]:
        """The row, and how many tokens of each block can be masked."""
        lead = example.prompt % self.window * self.has_lead
        row, _ = self.grouped(replace(example, prompt=example.prompt - lead), 0)
        return replace(row, prompt=example.prompt, lead=lead), np.bincount(row.groups[lead:]).tolist()

    @staticmethod
    def by_count(seed: int, step: int, row: Row, index: int, size: int, count: int = 0) -> np.ndarray:
        count = count or 1 + (
            int(Stream(seed, Purpose.MASKING, step, 1).word(row.number, index)) * size >> 32
        )
        draws = Stream(seed, Purpose.MASKING, step).uniform(row.number, index, np.arange(size))
        return np.where(draws <= np.sort(draws)[count - 1], size / count, 0)

    def training_batch(self, rows: list[Row], step: int) -> Noised:
        seed, examples, tokens = self.train["seed"], self.train["batch"], sum(row.target for row in rows)
        least, most, prepared = self.config["least_rate"], self.config["most_rate"], []
        for row, sizes in map(self.blocks, rows):
            parts = []
            for index, size in enumerate(sizes):
                offset = Stream(seed, Purpose.TIME, step).uniform(row.number, index)
                t = least + (most - least) * ((row.number + index) % examples + offset) / examples
                if self.config["by_count"] and (least, most) == (0.001, 1):
                    count = math.ceil(size * ((row.number + index) % examples + offset) / examples)
                    parts.append(self.by_count(seed, step, row, index, size, count))
                    continue
                draws = Stream(seed, Purpose.MASKING, step).uniform(row.number, index, np.arange(32 * size))
                attempts = draws.reshape(32, size) < t
                fitting = [masks for masks in attempts if least <= masks.mean() <= most]
                masks = attempts[0] if (least, most) == (0.001, 1) else [*fitting, attempts[-1]][0]
                needs_one = not masks.any() and not self.config["weighted"]
                parts.append(self.by_count(seed, step, row, index, size) if needs_one else masks / t)
            weights = np.concatenate([np.zeros(row.lead), *parts])
            if self.config["weighted"]:
                prepared.append(replace(row, times=(weights / tokens).tolist()))
            else:
                prepared.append(replace(row, times=((weights > 0) / (weights > 0).sum() / examples).tolist()))
        return self.noised(prepared, Stream(seed, Purpose.LATENT_NOISE), self.joint_weight > 0)

    def unmask(self, layout: Layout, shown: Tensor, masked: Tensor, dropout: Dropout | None) -> Tensor:
        net = self.network
        noisy = torch.where(
            masked[:, None], self.weights["mask.bias"], self.weights["embedding.weight"][shown]
        )
        conditions = None
        if "level_in.weight" in self.weights:
            time_zero = (torch.arange(256, device=self.device) < 128).float()
            conditions = F.silu(net.linear("level_out", F.silu(net.linear("level_in", time_zero))))
            conditions = conditions.expand(1 + len(noisy), -1)
        x = net.embed(layout).index_copy(0, layout.noisy, noisy)
        return net.logits(net.forward(x, conditions, layout, dropout))

    def scored(self, layout: Layout, dropout: Dropout | None) -> dict[str, Tensor]:
        logits = self.unmask(layout, layout.targets, layout.times > 0, dropout)
        clean, noisy = logits.split([len(layout.next_tokens), len(layout.targets)])
        losses = {"masked": (F.cross_entropy(noisy, layout.targets, reduction="none") * layout.times).sum()}
        if len(clean):
            losses["next_token"] = self.joint_weight * F.cross_entropy(clean, layout.next_tokens)
        return losses

    def losses(self, batch: Noised, step: int, dropout: Dropout | None) -> dict[str, Tensor]:
        return self.scored(batch.layout, dropout)

    @torch.no_grad()
    def bound(self, rows: list[Row], seed: int) -> dict[str, float]:
        prepared = []
        for row, sizes in map(self.blocks, rows):
            parts = [self.by_count(seed, 0, row, index, size) for index, size in enumerate(sizes)]
            prepared.append(replace(row, times=np.concatenate([np.zeros(row.lead), *parts]).tolist()))
        total = self.scored(Layout(prepared, self.device, False), None)["masked"]
        return {"diffusion": float(total) / sum(row.target for row in rows)}

    @torch.no_grad()
    def sample(self, prompt: list[int], length: int, threshold: float) -> tuple[list[int], int]:
        """The confidence sampler's first `length` top tokens, and the number of calls."""
        written, calls = torch.zeros(0, dtype=torch.long), 0
        while len(written) < length:
            size = min(self.window, self.room(len(prompt)) - len(written))
            tokens = prompt + written.tolist()
            row = Row(
                0,
                tokens,
                len(tokens),
                groups=[0] * size,
                clean_block=self.clean_block,
                first_prompt=len(prompt),
            )
            block, masked = torch.zeros(size, dtype=torch.long), torch.ones(size, dtype=torch.bool)
            while masked.any() and (masked[: length - len(written)].any() or length - len(written) > size):
                logits = self.unmask(Layout([row], "cpu", False, whole=True), block, masked, None)
                top, best = (logits.softmax(1) * masked[:, None]).max(1)
                revealed = top >= min(threshold, float(top.max()))
                block, masked, calls = torch.where(revealed, best, block), masked & ~revealed, calls + 1
            written = torch.cat([written, block])
        return written[:length].tolist(), calls
