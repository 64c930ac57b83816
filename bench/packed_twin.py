"""The twin of clock-openwebtext as one would write it for speed: what `torch.compile` is timed on.

All rows have one length, so nothing is gathered. A row's clean tokens and its noisy latents are two tensors,
and only the latents have modulations of their own. The mask is arithmetic, and the vocabulary is padded. The
prior's products are in bf16, which is more rounding than dlm allows itself.

Only `block` and `head` are compiled. They take their weights as tensors, so every layer runs the same code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from tests.twin.layout import Row
from tests.twin.methods import Noised, Twin

Weights = dict[str, Tensor]
Pair = list[Tensor]  # for the clean tokens, then for the latents
VOCABULARY_MULTIPLE = 128


@dataclass
class PackedLayout:
    """Rows whose prompt is their first token. Each of the others has a latent."""

    tokens: Tensor  # [rows, length]
    times: Tensor  # of all the latents, in one axis
    mask: Tensor | flex.BlockMask

    @property
    def targets(self) -> Tensor:
        return self.tokens[:, 1:].flatten()


def mask_for(shifts: Tensor, length: int, window: int, flexible: bool) -> Tensor | flex.BlockMask:
    """Over `length` clean tokens and then as many latents, of which the last is padding."""

    def sees(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        shift = shifts[row]
        first = (query - length + shift) // window * window - shift  # of the query's group
        before = (key < length) & ((key <= first) | (key == 0))
        beside = (key >= length) & (key >= length + first) & (key < length + first + window)
        return torch.where(query < length, key <= query, before | (beside & (key < 2 * length - 1)))

    make = flex.create_block_mask if flexible else flex.create_mask
    return make(sees, len(shifts), None, 2 * length, 2 * length, str(shifts.device))


def linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    bias = weights.get(f"{name}.bias")
    return F.linear(x, weights[f"{name}.weight"], None if bias is None else bias[0])


def norm(x: Tensor, gain: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, gain[0].shape, gain[0]) * (1 + scale) + shift


def block(weights: Weights, xs: Pair, conditions: Pair, turns: Tensor, mask: Any, rate: float) -> Pair:
    modulations = [linear(weights, "modulation", condition).chunk(6, -1) for condition in conditions]

    def normed(name: str, first: int) -> Tensor:
        gain = weights[f"{name}.gain"]
        return torch.cat([norm(xs[i], gain, *modulations[i][first : first + 2]) for i in (0, 1)], 1)

    def added(branch: Tensor, gate: int) -> Pair:
        parts = F.dropout(branch, rate).chunk(2, 1)
        return [xs[i] + modulations[i][gate] * parts[i] for i in (0, 1)]

    def turned(x: Tensor) -> Tensor:
        (a, b), (cos, sin) = x.chunk(2, -1), turns.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)

    qkv = linear(weights, "qkv", normed("attention_norm", 0))
    q, k, v = qkv.unflatten(2, (3, -1, turns.shape[-1])).unbind(2)
    q, k, v = (part.transpose(1, 2) for part in (turned(q), turned(k), v))
    if isinstance(mask, Tensor):
        y = F.scaled_dot_product_attention(q, k, v, mask)
    else:
        y = flex.flex_attention(q, k, v, block_mask=mask)
    xs = added(linear(weights, "out", y.transpose(1, 2).flatten(2)), 2)
    hidden = F.gelu(linear(weights, "up", normed("mlp_norm", 3)), approximate="tanh")
    return added(linear(weights, "down", hidden), 5)


def head(
    weights: Weights, x: Tensor, condition: Tensor, prior: Pair, targets: Tensor | None, cap: float, size: int
) -> tuple[Tensor, Tensor]:
    """Each latent's estimate, and its cross-entropy if there are targets. `size` tokens are real."""
    query, table = prior
    hidden = norm(x, weights["final_norm.gain"], *linear(weights, "final_modulation", condition).chunk(2, -1))
    logits = cap * torch.tanh(linear(weights, "head", hidden).float() / cap) + F.linear(query, table)
    logits = logits.masked_fill(torch.arange(len(table), device=x.device) >= size, -torch.inf)
    losses = x.new_empty(0) if targets is None else F.cross_entropy(logits, targets, reduction="none")
    return (logits.softmax(1) @ table).float(), losses


def random_weights(recipe: dict[str, Any], vocabulary: int) -> Weights:
    """With the names and shapes of dlm's."""
    model, clock = recipe["model"], recipe["clock"]
    width, condition, hidden = model["width"], model["condition"], model["hidden"] or 4 * model["width"]
    biased = {
        "level_in": (condition, clock["level_features"]),
        "level_out": (condition, condition),
        "final_modulation": (2 * width, condition),
        "head": (vocabulary, width),
        "latent_in": (width, clock["latent"]),
    }
    plain = {"embedding": (vocabulary, width), "previous_in": (width, clock["latent"])}
    gains = ["final_norm"]
    for layer in (f"blocks.{number}." for number in range(model["layers"])):
        biased |= {layer + "modulation": (6 * width, condition)}
        biased |= {layer + "up": (hidden, width), layer + "down": (width, hidden)}
        plain |= {layer + "qkv": (3 * width, width), layer + "out": (width, width)}
        gains += [layer + "attention_norm", layer + "mlp_norm"]
    return {
        **{
            f"{name}.weight": torch.randn(shape) / shape[1] ** 0.5 for name, shape in (biased | plain).items()
        },
        **{f"{name}.bias": torch.zeros(1, shape[0]) for name, shape in biased.items()},
        **{f"{name}.gain": torch.ones(1, width) for name in gains},
        "table": torch.randn(vocabulary, clock["latent"]),
        "schedule.ends": torch.tensor([[float(clock["gamma0"]), clock["gamma1"]]]),
        "schedule.shape": torch.zeros(3, 16),
    }


class PackedTwin(Twin):
    def __init__(
        self, recipe: dict[str, Any], weights: Weights, device: str, compiler: Callable[[Any], Any]
    ) -> None:
        self.vocabulary = len(weights["table"])
        more = -self.vocabulary % VOCABULARY_MULTIPLE
        padded = {name: F.pad(weights[name], (0, 0, 0, more)) for name in ("table", "head.weight")}
        super().__init__(
            recipe, weights | padded | {"head.bias": F.pad(weights["head.bias"], (0, more))}, device
        )
        self.block, self.head, self.model = compiler(block), compiler(head), recipe["model"]
        self.layers = [
            {
                name.removeprefix(layer): weight
                for name, weight in self.weights.items()
                if name.startswith(layer)
            }
            for layer in (f"blocks.{number}." for number in range(self.model["layers"]))
        ]
        size, clean = self.network.head_size, torch.arange(self.context, device=device)
        frequencies = self.model["rope_base"] ** -(torch.arange(0, size, 2, device=device) / size)
        angles = torch.cat([clean, clean + 1])[:, None, None] * frequencies
        self.turns = torch.cat([angles.cos(), angles.sin()], -1)

    def packed_layout(self, tokens: Tensor, times: Tensor, shifts: Tensor) -> Any:
        return PackedLayout(tokens, times, mask_for(shifts, self.context, self.window, self.device == "cuda"))

    def random_batch(self, rows: int) -> Noised:
        """As many of its rows are self-conditioned as on average."""
        latents, first = self.context - 1, max(1, round(rows * self.clock["self_conditioning"]))
        with torch.device(self.device):
            tokens, shifts = (
                torch.randint(self.vocabulary, (rows, self.context)),
                torch.randint(self.window, (rows,)),
            )
            reconstructs = (torch.rand(rows) < self.clock["reconstruction_share"]).repeat_interleave(latents)
            times, noise = (
                torch.rand(rows * latents) * ~reconstructs,
                torch.randn(rows * latents, self.clock["latent"]),
            )
            first_latents = torch.arange(first * latents)
        return Noised(
            [Row(number, row, 1) for number, row in enumerate(tokens.tolist())],
            self.packed_layout(tokens, times, shifts),
            noise,
            self.packed_layout(tokens[:first], times[first_latents], shifts[:first]),
            first_latents,
            reconstructs,
            torch.ones_like(reconstructs),
        )

    def first_estimate(self, layout: Any, z: Tensor, gamma: Tensor, fade: float) -> Tensor:
        return self.predict(layout, z, gamma, torch.zeros_like(z), None, fade, None)[2]

    def predict(
        self, layout: Any, z: Tensor, gamma: Tensor, previous: Tensor, dropout: Any, fade: float, stops: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Dropout is PyTorch's own. The pass without gradients has neither it nor a loss."""
        rows, trains = len(layout.tokens), torch.is_grad_enabled()

        def padded(x: Tensor) -> Tensor:
            by_row = x.unflatten(0, (rows, -1))
            return torch.cat([by_row, by_row[:, :1]], 1).flatten(0, 1)

        def unpadded(x: Tensor) -> Tensor:
            return x.unflatten(0, (rows, -1))[:, :-1].flatten(0, 1)

        noisy, levels = self.latent_inputs(padded(z), padded(gamma), padded(previous), fade)
        assert levels is not None
        xs = [
            F.embedding(layout.tokens, self.weights["embedding.weight"]),
            noisy.float().unflatten(0, (rows, -1)),
        ]
        conditions = [levels[:1].clone(), levels[1:].unflatten(0, (rows, -1)).clone()]
        for weights in self.layers:
            xs = self.block(weights, xs, conditions, self.turns, layout.mask, self.model["dropout"] * trains)
        query, table = self.prior_terms(z, gamma, fade, stops)
        estimate, losses = self.head(
            self.weights,
            xs[1].flatten(0, 1),
            conditions[1].flatten(0, 1),
            [padded(query), table],
            padded(layout.targets) if trains else None,
            self.model["logit_cap"],
            self.vocabulary,
        )
        return (
            z.new_empty(0),
            unpadded(losses) if trains else losses,
            self.own_half(unpadded(estimate), stops),
        )
