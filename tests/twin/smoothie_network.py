"""Smoothie's denoiser in plain PyTorch, over dlm's own parameter names."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tests.twin.streams import Purpose, Stream


class Texts:
    """Texts laid end to end: packed for the linear layers, and padded for attention."""

    def __init__(self, numbers: list[int], lengths: list[int], device: str = "cpu") -> None:
        self.numbers, self.lengths = numbers, lengths
        counts = torch.tensor(lengths, device=device)
        is_real = torch.arange(max(lengths), device=device) < counts[:, None]
        self.text, self.position = is_real.nonzero().T
        self.example = torch.tensor(numbers, device=device)[self.text]
        self.shape, self.packed = is_real.shape, is_real.flatten().nonzero()[:, 0]
        self.padded = ((is_real.flatten().cumsum(0) - 1) * is_real.flatten()).long()
        self.mask = None if min(lengths) == max(lengths) else is_real[:, None, None]

    def pad(self, heads: Tensor) -> Tensor:
        """From [rows, heads, d] to [texts, heads, positions, d]."""
        rows = heads if self.mask is None else heads.index_select(0, self.padded)
        return rows.unflatten(0, self.shape).transpose(1, 2)

    def pack(self, heads: Tensor) -> Tensor:
        rows = heads.transpose(1, 2).flatten(2).flatten(0, 1)
        return rows if self.mask is None else rows.index_select(0, self.packed)


Dropout = Callable[[Tensor, int, Texts], Tensor]
Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
# Each block's keys and values of the sources, padded, and the mask of their padding.
Sources = tuple[list[tuple[Tensor, Tensor]], Tensor | None]


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
    return (scores if mask is None else torch.where(mask, scores, -torch.inf)).softmax(-1) @ v


def same_dropout(rate: float, seed: int, step: int) -> Dropout:
    """Drops the very elements that dlm does."""
    threshold = int(rate * 65536)

    def drop(x: Tensor, site: int, texts: Texts) -> Tensor:
        example, place = texts.example[:, None].numpy(), texts.position[:, None].numpy()
        draws = Stream(seed, Purpose.DROPOUT, step, site).sixteen_bits(example, place, np.arange(x.shape[1]))
        return x * torch.from_numpy(draws >= threshold) * (65536 / (65536 - threshold))

    return drop


class Network:
    def __init__(self, weights: dict[str, Tensor], model: dict[str, Any], smoothie: dict[str, Any]) -> None:
        self.weights, self.model, self.smoothie = weights, model, smoothie
        self.attention: Attention = plain_attention
        self.heads, self.key_heads = model["heads"], model["kv_heads"] or model["heads"]
        self.head_size = model["head_size"] or model["width"] // model["heads"]
        self.depths = {
            "blocks": model["layers"],
            "previous": smoothie["self_conditioning_layers"] * (smoothie["self_conditioning"] > 0),
            "source": smoothie["encoder_layers"],
        }
        positions = weights["positions.weight"]
        exponents = torch.arange(0, self.head_size, 2, dtype=torch.float64) / self.head_size
        angles = torch.arange(len(positions))[:, None, None] * model["rope_base"] ** -exponents
        self.cos, self.sin = angles.cos().to(positions), angles.sin().to(positions)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"][0])

    def project(self, name: str, x: Tensor) -> Tensor:
        return self.linear(name, x).float() if f"{name}.weight" in self.weights else x

    def norm(self, name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[1:], self.weights[f"{name}.gain"][0], self.weights[f"{name}.bias"][0])

    def split_heads(self, name: str, x: Tensor, counts: list[int]) -> list[Tensor]:
        return list(self.linear(name, x).unflatten(1, (-1, self.head_size)).split(counts, 1))

    def rotated(self, heads: Tensor, texts: Texts) -> Tensor:
        if not self.smoothie["rotary"]:
            return heads
        a, b = heads.chunk(2, -1)
        cos, sin = self.cos[texts.position].to(a.dtype), self.sin[texts.position].to(a.dtype)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def keys(self, k: Tensor, v: Tensor, texts: Texts) -> tuple[Tensor, Tensor]:
        k, v = texts.pad(self.rotated(k, texts)), texts.pad(v)
        sharing = self.heads // self.key_heads
        return (k, v) if sharing == 1 else (k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1))

    def block(
        self,
        stack: str,
        layer: int,
        x: Tensor,
        texts: Texts,
        dropout: Dropout | None,
        sources: Sources | None,
    ) -> Tensor:
        name, earlier = f"{stack}.{layer}.", list(self.depths)[: list(self.depths).index(stack)]
        site = 3 * (layer + sum(self.depths[other] for other in earlier))

        def attend(q: Tensor, keys: tuple[Tensor, Tensor], mask: Tensor | None) -> Tensor:
            return texts.pack(self.attention(texts.pad(self.rotated(q, texts)), *keys, mask))

        def to_itself(h: Tensor) -> Tensor:
            q, k, v = self.split_heads(name + "qkv", h, [self.heads, self.key_heads, self.key_heads])
            return self.linear(name + "out", attend(q, self.keys(k, v, texts), texts.mask))

        def to_source(h: Tensor) -> Tensor:
            assert sources is not None
            (q,) = self.split_heads(name + "cross_query", h, [self.heads])
            return self.linear(name + "cross_out", attend(q, sources[0][layer], sources[1]))

        def mlp(h: Tensor) -> Tensor:
            return self.linear(name + "down", F.gelu(self.linear(name + "up", h), approximate="tanh"))

        branches = {"attention_norm": to_itself, "cross_norm": to_source, "mlp_norm": mlp}
        for number, (norm, branch) in enumerate(branches.items()):
            if norm == "cross_norm" and not sources:
                continue
            h = branch(self.norm(name + norm, x) if self.smoothie["pre_norm"] else x)
            x = x + (dropout(h, site + number, texts) if dropout is not None else h)
            x = x if self.smoothie["pre_norm"] else self.norm(name + norm, x)
        return x

    def enter(self, stack: str, embeddings: Tensor, texts: Texts) -> Tensor:
        places = F.embedding(texts.position, self.weights["positions.weight"])
        return self.project(f"{stack}.input", embeddings) + places

    def leave(self, stack: str, x: Tensor) -> Tensor:
        return self.norm(f"{stack}.final_norm", x) if self.smoothie["pre_norm"] else x

    def encoder(self, stack: str, embeddings: Tensor, texts: Texts, dropout: Dropout | None) -> Tensor:
        x = self.enter(stack, embeddings, texts)
        for layer in range(self.depths[stack]):
            x = self.block(stack, layer, x, texts, dropout, None)
        return self.leave(stack, x)

    def encode(self, embeddings: Tensor, texts: Texts, dropout: Dropout | None) -> Sources:
        encoded = self.encoder("source", embeddings, texts, dropout)
        names = [f"blocks.{layer}.source_keys" for layer in range(self.depths["blocks"])]
        halves = (self.split_heads(name, encoded, [self.key_heads] * 2) for name in names)
        return [self.keys(k, v, texts) for k, v in halves], texts.mask

    def forward(
        self,
        noisy: Tensor,
        times: Tensor,
        previous: Tensor,
        sources: Sources | None,
        texts: Texts,
        dropout: Dropout | None,
    ) -> Tensor:
        half, layers = self.model["width"] // 2, self.depths["blocks"]
        angles = times[:, None] * 10000 ** -(torch.arange(half, device=times.device) / half)
        sinusoids = torch.cat([angles.cos(), angles.sin()], 1).float()
        time = self.linear("time_out", F.silu(self.linear("time_in", sinusoids)))
        remembers = self.smoothie["self_conditioning"] > 0
        remembered = self.encoder("previous", previous, texts, dropout) if remembers else None
        x, inputs = self.enter("blocks", noisy, texts), []
        for layer in range(layers):
            inputs.append(x)
            if layers - 1 - layer < layer:
                x = x + inputs[layers - 1 - layer]
            x = x + self.linear(f"blocks.{layer}.time", time).index_select(0, texts.text)
            if remembered is not None:
                x = x + self.linear(f"blocks.{layer}.previous", remembered)
            x = self.block("blocks", layer, x, texts, dropout, sources)
        x = self.leave("blocks", x)
        return self.linear("head", x).float() if "head.weight" in self.weights else self.project("output", x)
