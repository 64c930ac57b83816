"""The DiT and the Llama-style transformers in plain PyTorch, over dlm's own parameter names."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tests.twin.layout import Layout
from tests.twin.streams import Purpose, Stream

Attention = Callable[[Tensor, Tensor, Tensor, Layout], Tensor]
Dropout = Callable[[Tensor, int, Layout, Tensor | slice], Tensor]


def plain_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
    return torch.where(layout.mask, scores, -torch.inf).softmax(-1) @ v


def fused_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, layout.mask)


def same_dropout(rate: float, seed: int, step: int) -> Dropout:
    """Drops the very elements that dlm does."""
    threshold = int(rate * 65536)

    def drop(x: Tensor, site: int, layout: Layout, rows: Tensor | slice) -> Tensor:
        example, place = layout.example[rows, None], (2 * layout.position + layout.is_noisy)[rows, None]
        stream = Stream(seed, Purpose.DROPOUT, step, site)
        draws = stream.sixteen_bits(example.numpy(), place.numpy(), np.arange(x.shape[1]))
        return x * torch.from_numpy(draws >= threshold) * (65536 / (65536 - threshold))

    return drop


class Network:
    def __init__(self, weights: dict[str, Tensor], config: dict[str, Any], conditional: bool) -> None:
        self.weights, self.config = weights, config
        self.is_aligned = conditional and config["aligned"]
        self.is_shifted = "own_row.weight" in weights
        self.attention: Attention = plain_attention
        self.is_dit = config["network"] == "dit"
        self.eps = config.get("norm_eps") or (1e-5 if self.is_dit else 1e-6)
        self.heads, self.key_heads = config["heads"], config["kv_heads"] or config["heads"]
        self.head_size = config["head_size"] or config["width"] // config["heads"]

    def linear(self, name: str, x: Tensor) -> Tensor:
        bias = self.weights.get(f"{name}.bias")
        return F.linear(x, self.weights[f"{name}.weight"], None if bias is None else bias[0])

    def norm(self, name: str, x: Tensor, shift: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        gain = self.weights[f"{name}.gain"][0]
        x = (F.layer_norm if self.is_dit else F.rms_norm)(x, gain.shape, gain, eps=self.eps)
        return x if shift is None or scale is None else x * (1 + scale) + shift

    def modulation(self, name: str, conditions: Tensor | None, which: Tensor, count: int) -> list[Any]:
        if conditions is None:
            return [None] * count
        return list(self.linear(name, conditions).index_select(0, which).chunk(count, 1))

    def project(self, block: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Each row's heads: the rotated queries, the rotated keys, and the values."""
        heads = self.linear(block + "qkv", x).unflatten(1, (-1, self.head_size))
        qk, v = heads.split([self.heads + self.key_heads, self.key_heads], 1)
        if block + "q_norm.gain" in self.weights:
            q_gain, k_gain = (self.weights[f"{block}{part}_norm.gain"] for part in "qk")
            gains = torch.cat([q_gain.expand(self.heads, -1), k_gain.expand(self.key_heads, -1)])
            qk = F.rms_norm(qk, [self.head_size], eps=self.eps) * gains.to(qk.dtype)
        a, b = qk.chunk(2, -1)
        cos, sin = cos.to(a.dtype), sin.to(a.dtype)
        return torch.cat([torch.cat([a * cos - b * sin, a * sin + b * cos], -1), v], 1)

    def attend(self, block: str, x: Tensor, layout: Layout, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.project(block, x, cos, sin)
        padded = qkv.index_select(0, layout.padded.flatten()).unflatten(0, layout.padded.shape)
        q, k, v = padded.transpose(1, 2).split([self.heads, self.key_heads, self.key_heads], 1)
        if self.key_heads < self.heads:
            k, v = (part.repeat_interleave(self.heads // self.key_heads, 1) for part in (k, v))
        y = self.attention(q, k, v, layout)
        return y.transpose(1, 2).flatten(2).flatten(0, 1).index_select(0, layout.packed)

    def forward(
        self, x: Tensor, conditions: Tensor | None, layout: Layout, dropout: Dropout | None
    ) -> Tensor:
        """From every row's input to the output rows' hidden states."""
        exponents = torch.arange(0, self.head_size, 2, dtype=torch.float64, device=x.device) / self.head_size
        position = layout.position
        if self.is_aligned:
            is_target = position >= layout.separator
            position = position - is_target * layout.separator
            x = x + F.embedding(is_target.long(), self.weights["sides.bias"])
        angles = position[:, None, None] * self.config["rope_base"] ** -exponents
        cos, sin = angles.cos().float(), angles.sin().float()
        rows: Tensor | slice = slice(None)

        def branch(h: Tensor, gate: Tensor | None, site: int) -> Tensor:
            h = dropout(h, site, layout, rows) if dropout is not None else h
            return h if gate is None else gate * h

        for layer in range(self.config["layers"]):
            block = f"blocks.{layer}."
            parts = self.modulation(block + "modulation", conditions, layout.condition, 6)
            h = self.attend(block, self.norm(block + "attention_norm", x, *parts[:2]), layout, cos, sin)
            if layer == self.config["layers"] - 1:
                rows = layout.shifted_outputs if self.is_shifted else layout.outputs
                x, h = x.index_select(0, rows), h.index_select(0, rows)
                parts = [None if part is None else part.index_select(0, rows) for part in parts]
            x = x + branch(self.linear(block + "out", h), parts[2], 2 * layer)
            h = self.linear(block + "up", self.norm(block + "mlp_norm", x, *parts[3:5]))
            h = F.gelu(h, approximate="tanh") if self.is_dit else F.silu(h.chunk(2, 1)[0]) * h.chunk(2, 1)[1]
            x = x + branch(self.linear(block + "down", h), parts[5], 2 * layer + 1)
        parts = self.modulation("final_modulation", conditions, layout.condition[rows], 2)
        hidden = self.norm("final_norm", x, *parts)
        if not self.is_shifted:
            return hidden
        clean, own = hidden[: len(layout.outputs)].split([len(layout.next_tokens), len(layout.noisy)])
        return torch.cat([clean, hidden.index_select(0, layout.before) + self.linear("own_row", own)])

    def embed(self, layout: Layout) -> Tensor:
        return F.embedding(layout.token, self.weights["embedding.weight"])

    def logits(self, hidden: Tensor) -> Tensor:
        weight = self.weights["embedding.weight" if self.config["tied"] else "head.weight"]
        h = F.linear(hidden, weight, self.weights["head.bias"][0] if self.is_dit else None).float()
        cap = self.config["logit_cap"]
        return cap * torch.tanh(h / cap) if cap else h
