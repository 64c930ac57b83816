"""Smoothie, Embedding and Simplex in plain PyTorch, with whole m×V tensors: the loss and the solvers.

With `own_noise` it draws with PyTorch's generator and not from dlm's streams, as the benchmarks want.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from tests.twin.layout import Row
from tests.twin.run import Run
from tests.twin.smoothie_network import Dropout, Network, Sources, Texts
from tests.twin.smoothing import distance_scores, simplex_scores, smoothed
from tests.twin.streams import Purpose, Stream, noise_numbers

Prompts = tuple[Texts, Tensor] | None  # the sources' layout, and their rows of the table


@dataclass
class Batch:
    """Examples on their canvases, and those of them that get a first prediction."""

    texts: Texts
    entries: Tensor
    weights: Tensor
    times: Tensor
    prompts: Prompts
    noise: Stream
    first: Texts | None
    first_texts: Tensor
    first_rows: Tensor


class SmoothieTwin:
    def __init__(
        self,
        recipe: dict[str, Any],
        weights: dict[str, Tensor],
        table: dict[str, Tensor],
        end: int,
        device: str,
    ) -> None:
        self.weights = {
            name: tensor.to(device).clone().requires_grad_()
            for name, tensor in weights.items()
            if not name.startswith(("adam.", "ema."))
        }
        self.recipe, self.config, self.method = recipe, recipe["smoothie"], recipe["model"]["method"]
        self.network = Network(self.weights, recipe["model"], self.config)
        self.table, self.tokens = table["embeddings"].to(device), table["tokens"].flatten().tolist()
        self.entry = {token: entry for entry, token in enumerate(self.tokens)}
        self.table_and_zeros = F.pad(self.table, (0, 0, 0, 1))  # for entry -1, a token that the table lacks
        self.conditional, self.end, self.device = recipe["run"]["conditional"], end, device
        self.padding = end
        self.own_noise = False

    @classmethod
    def of(cls, run: Run, weights: str = "checkpoint", device: str = "cpu") -> "SmoothieTwin":
        stored, table = (load_file(run.folder / f"{name}.safetensors") for name in (weights, "embeddings"))
        twin = cls(run.recipe, stored, table, run.end, device)
        twin.padding = run.pad if twin.config["as_authors"] else run.end
        return twin

    def schedule(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The factor on the clean value, and ᾱ."""
        t, config = t.double().clamp(0.0005, 0.9995), self.config
        if self.method == "embedding":
            kept = 1 / (1 + (config["schedule_scale"] * torch.tan(math.pi * t / 2)) ** 2)
            return kept.sqrt(), kept
        if self.method == "simplex":
            t = config["simplex_first"] + t * (config["simplex_last"] - config["simplex_first"])
            kept = (torch.cos((t + 1e-4) / 1.0001 * math.pi / 2) / math.cos(1e-4 / 1.0001 * math.pi / 2)) ** 2
            return config["simplex_value"] * kept.sqrt(), kept
        turn = 2 / math.pi * torch.atan((t / (1 - t)).sqrt() / config["schedule_scale"])
        sigma = (config["sigma_max"] - config["sigma_min"]) * turn + config["sigma_min"]
        unit = config["sigma_min"] if config["variance"] == "code" else 1
        return 768 / self.table.shape[1] / sigma**2, (sigma / unit) ** -4

    def deviation(self, t: Tensor) -> Tensor:
        """Of the noise in training and in the rebuild solver, at δ = 1."""
        if self.method == "smoothie" and self.config["variance"] == "paper":
            return torch.ones_like(t)
        return self.noise_unit() * (1 - self.schedule(t)[1]).sqrt()

    def noise_unit(self) -> float:
        return self.config["simplex_value"] if self.method == "simplex" else 1

    def noise(self, stream: Stream, texts: Texts, offset: int = 0) -> Tensor:
        width = self.table.shape[self.method == "embedding"]
        if self.own_noise:
            return torch.randn(len(texts.position), width, device=self.device)
        example, place = texts.example[:, None].numpy(), texts.position[:, None].numpy() + offset
        return torch.from_numpy(stream.normal(example, place, np.arange(width))).float()

    def clean(self, embeddings: Tensor, entries: Tensor | None) -> Tensor:
        if self.method == "simplex":
            assert entries is not None
            return simplex_scores(entries % (len(self.table) + 1), len(self.table) + 1)[:, :-1]
        return embeddings if self.method == "embedding" else distance_scores(embeddings, self.table).float()

    def network_input(self, state: Tensor, t: Tensor) -> Tensor:
        """`t` is a column, or one time for all rows."""
        if self.method == "embedding":
            return state
        h = smoothed(state, self.table).float()
        if self.method == "simplex" or not self.config["rescale_input"]:
            return h
        (size, width), sharpness = self.table.shape, self.schedule(t)[0]
        others = 1 - torch.sigmoid(width * sharpness - math.log(size - 1))
        signal = 1 - others + others * sharpness
        variance = others**2 * torch.expm1((self.config["delta"] * self.deviation(t)) ** 2) / size
        return (h - self.table.mean(0)) * (signal / (signal**2 + variance)).float()

    def canvases(self, prompt: int) -> tuple[int, int]:
        """The first and the longest."""
        data, margin = self.recipe["data"], self.config["canvas_margin"] * self.conditional
        room = data["context"] - (prompt if self.conditional else 1)
        longest = min(room, data["target_length"] + 1) if data["target_length"] else room
        return min(longest, prompt - 1 + margin) if margin else longest, longest

    def entries(self, tokens: list[int]) -> Tensor:
        return torch.tensor([self.entry.get(token, -1) for token in tokens], device=self.device).long()

    def lay_out(self, prompts: list[list[int]], numbers: list[int]) -> Prompts:
        if not self.conditional:
            return None
        sources = [
            prompt[1:-1] if self.config["as_authors"] and prompt[2:] else prompt[1:] for prompt in prompts
        ]
        texts = Texts(numbers, list(map(len, sources)), self.device)
        return texts, self.entries([token for source in sources for token in source])

    def encode(self, prompts: Prompts, dropout: Dropout | None) -> Sources | None:
        return self.network.encode(self.table_and_zeros[prompts[1]], prompts[0], dropout) if prompts else None

    def training_batch(self, rows: list[Row], step: int, seed: int | None = None) -> Batch:
        def stream(purpose: Purpose) -> Stream:
            return Stream(self.recipe["train"]["seed"] if seed is None else seed, purpose, step)

        numbers, lengths, tokens, weights = [row.number for row in rows], [], [], []
        scored = sum(row.target for row in rows)
        for row in rows:
            first, longest = self.canvases(row.prompt)
            overflows = row.target > first
            length = longest if overflows and stream(Purpose.GROUP_SHIFT).below(2, row.number) else first
            lengths.append(length)
            text = [self.padding if token == self.end else token for token in row.tokens[row.prompt :]]
            tokens += (text + [self.padding] * length)[:length]
            weights += [
                (1 + overflows) / (length * len(rows) if self.config["as_authors"] else scored)
            ] * length
        texts, entries = Texts(numbers, lengths, self.device), self.entries(tokens)
        shares = torch.tensor(weights, device=self.device) * (entries >= 0)
        times = torch.tensor(stream(Purpose.TIME).uniform(numbers), device=self.device)
        coins = stream(Purpose.SELF_CONDITIONING).uniform(numbers) < self.config["self_conditioning"]
        some = np.flatnonzero(coins).tolist()
        return Batch(
            texts,
            entries,
            shares,
            times,
            self.lay_out([row.tokens[: row.prompt] for row in rows], numbers),
            stream(Purpose.LATENT_NOISE),
            Texts([numbers[i] for i in some], [lengths[i] for i in some], self.device) if some else None,
            torch.tensor(some, device=self.device).long(),
            torch.tensor(coins, device=self.device)[texts.text].nonzero()[:, 0],
        )

    def estimate(self, output: Tensor) -> Tensor:
        return self.table[output.argmax(1)] if self.method == "simplex" else output

    def nearest(self, output: Tensor) -> Tensor:
        return (output if self.method == "simplex" else distance_scores(output, self.table)).argmax(1)

    def loss(self, batch: Batch, dropout: Dropout | None) -> Tensor:
        texts, truth = batch.texts, self.table_and_zeros[batch.entries]
        t, delta = batch.times[texts.text, None], self.config["delta"] if self.method == "smoothie" else 1
        state = self.schedule(t)[0].float() * self.clean(truth, batch.entries)
        state = state.addcmul_((delta * self.deviation(t)).float(), self.noise(batch.noise, texts))
        noisy, previous = self.network_input(state, t), torch.zeros_like(truth)
        sources = self.encode(batch.prompts, dropout)
        if batch.first:
            with torch.no_grad():
                some, rows, theirs = batch.first_texts, batch.first_rows, None
                if sources:
                    mask = None if sources[1] is None else sources[1][some]
                    theirs = [(k[some], v[some]) for k, v in sources[0]], mask
                inputs = noisy[rows], batch.times[some], previous[rows]
                previous[rows] = self.estimate(self.network.forward(*inputs, theirs, batch.first, None))
        output = self.network.forward(noisy, batch.times, previous, sources, texts, dropout)
        if self.method == "simplex":
            return (
                F.cross_entropy(output, batch.entries, reduction="none", ignore_index=-1) * batch.weights
            ).sum()
        return ((output - truth).square().mean(1) * batch.weights).sum()

    def solve(self, solver: str, state: Tensor, clean: Tensor, t: Tensor, s: Tensor, noise: Tensor) -> Tensor:
        """One step, for a noise that has been multiplied by δ̃."""
        (signal_t, kept_t), (signal_s, kept_s) = self.schedule(t), self.schedule(s)
        if solver == "rebuild":
            return signal_s * clean + self.deviation(s) * noise
        if solver == "ddim":
            return signal_s * clean + (1 - kept_s).sqrt() * (state - signal_t * clean) / (1 - kept_t).sqrt()
        alpha = kept_t / kept_s
        mean = (alpha.sqrt() * (1 - kept_s) * state + signal_s * (1 - alpha) * clean) / (1 - kept_t)
        return mean + self.noise_unit() * ((1 - kept_s) * (1 - alpha) / (1 - kept_t)).sqrt() * noise

    def sharpened(self, output: Tensor) -> Tensor:
        settings, end = self.recipe["sample"], self.table[self.entry[self.padding]]
        if self.method != "simplex" and settings["end_threshold"]:
            share = (output @ end / (end @ end))[:, None]
            output = torch.where(share > settings["end_threshold"], end, output - share * end)
        if self.method == "simplex" and settings["end_probability"]:
            unsure = output.softmax(1)[:, self.entry[self.padding]] <= settings["end_probability"]
            output[unsure, self.entry[self.padding]] = -torch.inf
        if self.method != "simplex" and settings["strength"]:
            output = settings["strength"] * output / output.square().mean(1, keepdim=True).sqrt()
        return output

    def repelled(self, goal: Tensor, prompts: list[list[int]], lengths: list[int]) -> Tensor:
        settings = self.recipe["sample"]
        doubles = [any(a == b for a, b in pairwise(prompt)) for prompt in prompts]
        yields = [
            not double and i + 1 < n for double, n in zip(doubles, lengths, strict=True) for i in range(n)
        ]
        rival = F.normalize(goal.roll(-1, 0), dim=1) * torch.tensor(yields, device=self.device)[:, None]
        goal = goal - settings["repulsion"] * (goal * rival).sum(1, keepdim=True) * rival
        return settings["strength"] * goal / goal.square().mean(1, keepdim=True).sqrt()

    @torch.no_grad()
    def sample(
        self,
        prompts: list[list[int]],
        steps: int,
        solver: str = "rebuild",
        delta: float = 0.1,
        seed: int = 0,
        retried: list[int] | None = None,
    ) -> list[list[int]]:
        """Each text without its prompt and its end token. `retried` numbers a second try's texts."""
        numbers, settings = retried or noise_numbers(prompts), self.recipe["sample"]
        lengths = [self.canvases(len(prompt))[bool(retried)] for prompt in prompts]
        texts, sources = (
            Texts(numbers, lengths, self.device),
            self.encode(self.lay_out(prompts, numbers), None),
        )
        prefixes = [[] if self.conditional else prompt[1:] for prompt in prompts]
        is_given = texts.position < torch.tensor([len(p) for p in prefixes], device=self.device)[texts.text]
        given = self.entries([token for prefix in prefixes for token in prefix])
        times = 1 - torch.arange(steps, dtype=torch.float64, device=self.device) / steps
        goal, entries, rounds = (
            self.table.new_zeros(len(is_given), self.table.shape[1]),
            None,
            settings["estimate"] == "token",
        )
        for step, t in enumerate(times):
            offset = (step + steps * bool(retried)) * self.recipe["data"]["context"]
            noise = self.noise(Stream(seed, Purpose.SAMPLER_NOISE), texts, offset).mul_(delta)
            if step == 0:
                state = self.noise_unit() * noise
            else:
                early = step <= settings["ddpm_share"] * steps
                kind = solver if solver != "hybrid" else "ddpm" if early else "rebuild"
                if step == 1 and self.method == "simplex" and self.config["simplex_last"] < 1:
                    kind = "rebuild"
                state = self.solve(kind, state, self.clean(goal, entries), times[step - 1], t, noise)
            previous = goal if settings["feed_back"] else torch.zeros_like(goal)
            inputs = self.network_input(state, t), t.expand(len(prompts)), previous
            output = self.sharpened(self.network.forward(*inputs, sources, texts, None))
            if rounds or self.method == "simplex" or step == steps - 1:
                entries = self.nearest(output).masked_scatter(is_given, given)
            goal = self.table[entries] if rounds or self.method == "simplex" else output
            if self.conditional and settings["strength"] and not rounds and self.method != "simplex":
                goal = self.repelled(goal, prompts, lengths)
            goal[is_given] = self.table_and_zeros[given]

        assert entries is not None
        canvases = [[self.tokens[entry] for entry in part.tolist()] for part in entries.split(lengths)]
        full = [
            i
            for i, c in enumerate(canvases)
            if not {self.end, self.padding} & {*c} and len(c) < self.canvases(len(prompts[i]))[1]
        ]
        written = [
            [*canvas[len(prefix) :], self.end] for canvas, prefix in zip(canvases, prefixes, strict=True)
        ]
        written = [
            [token for token in text[: text.index(self.end)] if token != self.padding] for text in written
        ]
        second = [prompts[i] for i in full], steps, solver, delta, seed, [numbers[i] for i in full]
        again = self.sample(*second) if full else []
        for i, text in zip(full, again, strict=True):
            written[i] = text
        return written
