"""Rows of clean tokens and noisy latents, packed for the linear layers and padded for attention."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch


@dataclass
class Row:
    number: int
    tokens: list[int]  # the prompt, then the target
    prompt: int
    closed: bool = True
    # The latents, which start after the prompt: the group and the noise time of each.
    groups: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    reconstructs: bool = False
    self_conditioned: bool = True
    clean_block: int = 1  # clean tokens see the rest of their block, and one block starts after the prompt
    first_prompt: int = 0  # when sampling has added to the prompt: its length before that
    lead: int = 0  # the prompt's last tokens, which the first group holds too

    @property
    def target(self) -> int:
        return len(self.tokens) - self.prompt


class Layout:
    """`whole` also feeds each row's last token, as sampling does; training only predicts it."""

    def __init__(self, rows: list[Row], device: str, next_token: bool, whole: bool = False) -> None:
        # For each packed row: its sequence, example, position, token, group, and the prefix that it sees.
        entries: list[tuple[int, ...]] = []
        predicting, next_tokens, targets, before = [], [], [], []
        for sequence, row in enumerate(rows):
            last_of_prompt, start = len(entries) + row.prompt - 1, row.prompt - row.lead
            for position, token in enumerate(row.tokens if whole else row.tokens[:-1]):
                if next_token and position >= row.prompt - 1:
                    predicting.append(len(entries))
                    next_tokens.append((row.tokens + [0])[position + 1])
                seen = position + 1 + (start - position - 1) % row.clean_block
                entries.append((sequence, row.number, position, token, -1, seen))
            for i, group in enumerate(row.groups):
                before.append(last_of_prompt + i if row.groups.index(group) == i else len(entries) - 1)
                entries.append((sequence, row.number, start + i, 0, group, start + row.groups.index(group)))
                targets.append(row.tokens[min(start + i, len(row.tokens) - 1)])

        def longs(values: list[int] | np.ndarray) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        sequence_of, self.example, self.position, self.token, group_of, prefix = longs(np.array(entries)).T
        self.is_noisy = group_of >= 0
        self.separator = longs([(row.first_prompt or row.prompt) - 1 for row in rows])[sequence_of]
        self.noisy = self.is_noisy.nonzero()[:, 0]
        self.condition = self.is_noisy.cumsum(0) * self.is_noisy
        self.outputs = torch.cat([longs(predicting), self.noisy])
        # A shifted network reads each noisy row from the one before it, which joins the outputs if need be.
        places = {row: place for place, row in enumerate(dict.fromkeys(self.outputs.tolist() + before))}
        self.shifted_outputs, self.before = longs(list(places)), longs([places[row] for row in before])
        self.next_tokens, self.targets = longs(next_tokens), longs(targets)
        self.times = torch.tensor([u for row in rows for u in row.times], device=device)

        lengths = torch.bincount(sequence_of)
        starts, columns = lengths.cumsum(0) - lengths, torch.arange(int(lengths.max()), device=device)
        self.is_real = columns < lengths[:, None]
        self.padded = torch.where(self.is_real, starts[:, None] + columns, 0)
        self.packed = self.is_real.flatten().nonzero()[:, 0]
        self.padded_facts = group_of[self.padded], self.position[self.padded], prefix[self.padded]
        batch = torch.arange(len(rows), device=device)[:, None, None]
        self.block_mask: Any = None  # the same for FlexAttention, where that is used
        self.mask = self.sees(batch, batch, columns[:, None], columns)[:, None]

    def sees(
        self, batch: torch.Tensor, _head: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        group, position, prefix = self.padded_facts
        by_position = (group[batch, key] < 0) & (position[batch, key] < prefix[batch, query])
        by_group = (group[batch, key] >= 0) & (group[batch, key] == group[batch, query])
        return (by_position | by_group) & self.is_real[batch, key]
