"""Clock Diffusion and the autoregressive baseline in plain PyTorch: the losses and the bound."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tests.twin.layout import Layout, Row
from tests.twin.network import Dropout, Network
from tests.twin.streams import Purpose, Stream

SPARED = 0.25  # the share of examples that pay no guess loss while the schedule learns


@dataclass
class Noised:
    """A batch with all its random numbers drawn, and the part of it that gets a first estimate."""

    rows: list[Row]
    layout: Layout
    noise: Tensor
    first: Layout | None
    first_latents: Tensor
    reconstructs: Tensor  # these two for each latent
    is_scored: Tensor
    levels: tuple[Tensor, Tensor, Tensor] | None = None  # the schedule at its times, if that is known
    spared: Tensor | None = None  # the latents that pay no guess loss, so that they can train the schedule


def alpha_and_sigma(gamma: Tensor) -> tuple[Tensor, Tensor]:
    return torch.sigmoid(-gamma).sqrt()[:, None], torch.sigmoid(gamma).sqrt()[:, None]


class Twin:
    def __init__(self, recipe: dict[str, Any], weights: dict[str, Tensor], device: str = "cpu") -> None:
        self.weights = {
            name: tensor.to(device).clone().requires_grad_()
            for name, tensor in weights.items()
            if not name.startswith(("adam.", "ema."))
        }
        self.network = Network(self.weights, recipe["model"], recipe["run"]["conditional"])
        self.is_clock = recipe["model"]["method"] == "clock"
        self.recipe, self.clock, self.train, self.device = recipe, recipe["clock"], recipe["train"], device
        self.kind, self.context = self.clock["kind"], recipe["data"]["context"]
        self.longest_target = 0 if recipe["data"]["pack"] else recipe["data"]["target_length"]
        self.window = self.context if self.kind == "full" else self.clock["window"]
        is_causal = self.kind == "sliding" or self.clock["joint_weight"] > 0 or "own_row.weight" in weights
        self.clean_block = 1 if is_causal else self.window

    def room(self, prompt: int) -> int:
        canvas = self.longest_target + 1 if self.kind == "full" and self.longest_target else self.context
        return min(canvas, self.context - prompt)

    def shift(self, row: Row, shifts: Stream) -> int:
        return shifts.below(self.window, row.number) if self.kind == "sliding" else 0

    def grouped(self, row: Row, shift: int) -> tuple[Row, np.ndarray]:
        """The row with its shifted groups, and each latent's rank in its group. A block's all have rank 0."""
        size = self.window
        end = math.ceil((shift + row.target) / size) * size if row.closed else shift + row.target
        places = np.arange(shift, end if self.kind == "sliding" else min(end, self.room(row.prompt)))
        return replace(row, groups=list(places // size), clean_block=self.clean_block), places % self.ranks

    @property
    def ranks(self) -> int:
        return int(self.window) if self.kind == "sliding" else 1

    def noised(self, rows: list[Row], stream: Stream, next_token: bool) -> Noised:
        layout = Layout(rows, self.device, next_token)
        example, position = (t[layout.noisy, None].cpu().numpy() for t in (layout.example, layout.position))
        noise = torch.tensor(stream.normal(example, position, np.arange(self.clock["latent"])))
        chosen = [row for row in rows if row.self_conditioned and row.groups]
        flags = [
            (row.self_conditioned, row.reconstructs, i < row.target)
            for row in rows
            for i in range(len(row.groups))
        ]
        first, reconstructs, is_scored = torch.tensor(flags, device=self.device).reshape(-1, 3).T
        first_layout = Layout(chosen, self.device, False) if chosen else None
        noise = noise.float().to(self.device)
        return Noised(rows, layout, noise, first_layout, first.nonzero()[:, 0], reconstructs, is_scored)

    def training_batch(self, rows: list[Row], step: int) -> Noised:
        def stream(purpose: Purpose) -> Stream:
            return Stream(self.train["seed"], purpose, step)

        share, ranks_in_group = self.clock["reconstruction_share"], np.arange(self.ranks)
        seen = step * self.train["batch"] + np.arange(self.train["batch"])
        moves = np.floor((seen + 1) * share) == np.floor(seen * share)
        prepared = []
        for example in rows if self.is_clock else []:
            row, ranks = self.grouped(example, self.shift(example, stream(Purpose.GROUP_SHIFT)))
            row.reconstructs = not moves[row.number]
            draw = stream(Purpose.SELF_CONDITIONING).uniform(row.number)
            row.self_conditioned = bool(draw < self.clock["self_conditioning"])
            draw_time, groups = stream(Purpose.TIME).uniform, np.array(row.groups)[:, None]
            draws = ranks_in_group * (draw_time(row.number, groups, self.window) >= self.clock["shared_time"])
            times = draw_time(row.number, groups, draws)
            if self.clock["as_plaid"]:
                times = (draw_time(0, groups, draws) + moves[: row.number].sum() / max(moves.sum(), 1)) % 1
            row.times = (np.sort(times)[np.arange(len(ranks)), ranks] * (not row.reconstructs)).tolist()
            if not (row.reconstructs or self.train["schedule_learning_rate"]):
                self.scatter(row, Stream(self.train["seed"], Purpose.TIME, step, 1))
            prepared.append(row)
        next_token = not self.is_clock or self.clock["joint_weight"] > 0
        batch = self.noised(prepared or rows, stream(Purpose.LATENT_NOISE), next_token)
        if self.is_clock and self.clock.get("guess_weight") and self.train["schedule_learning_rate"]:
            coins = Stream(self.train["seed"], Purpose.SELF_CONDITIONING, step, 1)
            spared = [bool(coins.uniform(row.number) < SPARED) for row in prepared for _ in row.groups]
            batch.spared = torch.tensor(spared, device=self.device)
        return batch

    def scatter(self, row: Row, draws: Stream) -> None:
        if not (self.clock.get("scatter") and self.clock["guess_weight"]):
            return
        if self.kind == "sliding":
            assert self.window <= 4, "the twin shows no tokens among a sliding clock's latents"
        else:
            places = np.arange(len(row.groups))
            finished = draws.uniform(row.number, places, 2) < 0.25
            times = np.where(draws.uniform(row.number, places, 3) < np.float32(0.3), 1, row.times)
            row.times = np.where(finished & (places < places[-1]), 0, times).tolist()

    def schedule(self, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """γ, SNR′, and a zero with the gradient of log γ′ at a fixed γ, which alone trains the shape."""
        log_weight, log_sharpness, bias = self.weights["schedule.shape"].double()
        start, end = self.weights["schedule.ends"][0].double()
        centres = (torch.arange(len(bias), device=self.device) + 0.5) / len(bias)
        with torch.enable_grad():
            u = torch.cat([times.double(), times.new_tensor([0, 1])]).requires_grad_()
            f = u + torch.sigmoid(log_sharpness.exp() * (u[:, None] - centres) + bias) @ log_weight.exp()
            (slope,) = torch.autograd.grad(f.sum(), u, create_graph=True)
            (bend,) = torch.autograd.grad(slope.sum(), u, retain_graph=True)
        g, g_slope = (f[:-2] - f[-2]) / (f[-1] - f[-2]), slope[:-2] / (f[-1] - f[-2])
        log_slope = g_slope.log() - (bend[:-2] / slope[:-2] / g_slope).detach() * g
        gamma = start + (end - start) * g.detach()
        snr_slope = -(end - start) * g_slope.detach() * torch.exp(-gamma)
        return gamma.float(), snr_slope.float(), (log_slope - log_slope.detach()).float()

    def table(self) -> Tensor:
        return F.normalize(self.weights["table"])

    def latent_inputs(
        self, z: Tensor, gamma: Tensor, previous: Tensor, fade: float
    ) -> tuple[Tensor, Tensor | None]:
        """Each latent's input to the network, and the conditions: the clean rows', then each latent's."""
        net, width, half = self.network, self.clock["latent"], self.clock["level_features"] // 2
        alpha, sigma = alpha_and_sigma(gamma)
        angles = gamma[:, None] * 2 ** (1 - 6 * torch.arange(half, device=self.device) / half)
        level = torch.cat([angles.cos(), angles.sin()], 1)
        noisy = net.linear("latent_in", z / (alpha**2 / width + sigma**2).sqrt())
        noisy = noisy + net.linear("previous_in", previous * width**0.5)
        if "unigram.bias" in self.weights:
            query = fade * alpha / sigma**2 * z + self.clock.get("soft_feedback", 0) * previous
            scores = torch.addmm(self.weights["unigram.bias"], query, self.table().T)
            noisy = noisy + (scores.softmax(1) @ self.weights["embedding.weight"]).detach()
        if "level_out.weight" not in self.weights:
            return noisy + net.linear("level_in", level), None
        return noisy, F.silu(
            net.linear("level_out", F.silu(net.linear("level_in", F.pad(level, (0, 0, 1, 0)))))
        )

    def prior_terms(
        self, z: Tensor, gamma: Tensor, fade: float, stops: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The prior is query·tableᵀ. Latents that `stops` marks read a second copy, and so train no table."""
        alpha, sigma = alpha_and_sigma(gamma)
        query, table = fade * alpha / sigma**2 * z, self.table()
        if stops is None:
            return query, table
        return torch.cat([query * ~stops[:, None], query * stops[:, None]], 1), torch.cat(
            [table, table.detach()], 1
        )

    @staticmethod
    def own_half(estimate: Tensor, stops: Tensor | None) -> Tensor:
        if stops is None:
            return estimate
        own, copied = estimate.chunk(2, 1)
        return torch.where(stops[:, None], copied, own)

    def denoise(
        self,
        layout: Layout,
        z: Tensor,
        gamma: Tensor,
        previous: Tensor,
        dropout: Dropout | None,
        fade: float,
        stops: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The next-token logits, the logits of x_θ, and e_θ."""
        net = self.network
        noisy, conditions = self.latent_inputs(z, gamma, previous, fade)
        x = net.embed(layout).index_copy(0, layout.noisy, noisy.float())
        logits = net.logits(net.forward(x, conditions, layout, dropout))
        next_token, logits = logits.split([len(layout.next_tokens), len(z)])
        with torch.autocast(self.device, enabled=False):
            query, table = self.prior_terms(z, gamma, fade, stops)
            logits = torch.addmm(logits, query, table.T)
            return next_token, logits, self.own_half(logits.softmax(1) @ table, stops)

    def first_estimate(self, layout: Layout, z: Tensor, gamma: Tensor, fade: float) -> Tensor:
        return self.denoise(layout, z, gamma, torch.zeros_like(z), None, fade)[2]

    def predict(
        self,
        layout: Layout,
        z: Tensor,
        gamma: Tensor,
        previous: Tensor,
        dropout: Dropout | None,
        fade: float,
        stops: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `denoise`, with cross-entropies in place of the logits."""
        next_token, logits, estimate = self.denoise(layout, z, gamma, previous, dropout, fade, stops)
        losses = partial(F.cross_entropy, reduction="none")
        return losses(next_token, layout.next_tokens), losses(logits, layout.targets), estimate

    def terms(self, batch: Noised, dropout: Dropout | None = None, fade: float = 1) -> dict[str, Tensor]:
        """Each term for each token that it applies to."""
        layout = batch.layout
        stops = None
        if self.clock.get("stop_gradient"):
            stops = torch.zeros_like(batch.is_scored).index_fill(0, batch.first_latents, True)

        def stopped(x: Tensor) -> Tensor:
            return (
                x if stops is None else torch.where(stops if x.dim() == 1 else stops[:, None], x.detach(), x)
            )

        gamma, snr_slope, log_slope = map(stopped, batch.levels or self.schedule(layout.times))
        if batch.spared is not None:
            gain = torch.where(batch.reconstructs, 1, batch.spared / SPARED)
            gamma = gamma.detach() + gain * (gamma - gamma.detach())
        e = stopped(F.embedding(layout.targets, self.table()))
        alpha, sigma = alpha_and_sigma(gamma)
        z, previous = alpha * e + sigma * batch.noise, torch.zeros_like(e)
        if batch.first:
            with torch.no_grad():
                some = batch.first_latents
                previous[some] = self.first_estimate(batch.first, z[some], gamma[some], fade)
        next_token, reconstruction, estimate = self.predict(layout, z, gamma, previous, dropout, fade, stops)
        diffusion = -snr_slope * (e - estimate).square().sum(1) / 2
        diffusion = diffusion + diffusion.detach().square() * log_slope
        alpha, sigma = alpha_and_sigma(self.weights["schedule.ends"][:, 1].double())
        prior = ((alpha * e).square() + sigma**2 - 1 - 2 * sigma.log()).sum(1) / 2
        return {
            "diffusion": diffusion,
            "reconstruction": reconstruction,
            "prior": stopped(prior.float()),
            "next_token": next_token,
        }

    def losses(self, batch: Noised, step: int, dropout: Dropout | None) -> dict[str, Tensor]:
        net, layout, tokens = self.network, batch.layout, sum(row.target for row in batch.rows)
        if not self.is_clock:
            logits = net.logits(net.forward(net.embed(layout), None, layout, dropout))
            return {"next_token": F.cross_entropy(logits, layout.next_tokens)}
        terms = self.terms(batch, dropout, min(1, (step + 1) / max(1, self.clock["prior_warmup"])))
        share = self.clock["reconstruction_share"]
        weights = {
            "diffusion": ~batch.reconstructs / (1 - share),
            "reconstruction": batch.reconstructs * batch.is_scored / share,
            "prior": batch.is_scored,
            "next_token": self.clock["joint_weight"],
        }
        if self.clock.get("guess_weight"):
            terms["guess"] = terms["reconstruction"]
            weights["guess"] = self.clock["guess_weight"] * batch.is_scored * weights["diffusion"]
            if batch.spared is not None:
                weights["guess"] = weights["guess"] * ~batch.spared / (1 - SPARED)
        return {name: (term * weights[name]).sum() / tokens for name, term in terms.items() if len(term)}

    @torch.no_grad()
    def bound(self, rows: list[Row], seed: int) -> dict[str, float]:
        """Its three terms, in nats a token."""
        size, noise = self.ranks, Stream(seed, Purpose.LATENT_NOISE)
        completing, moving, all_ranks = [], [], []
        for example in rows:
            row, ranks = self.grouped(example, self.shift(example, Stream(seed, Purpose.GROUP_SHIFT)))
            offsets = Stream(seed, Purpose.TIME).uniform(row.number, row.groups)
            completing.append(replace(row, times=(ranks / size).tolist()))
            moving.append(replace(row, times=((ranks + offsets) / size).tolist()))
            all_ranks += ranks.tolist()
        completed = self.noised(completing, noise, False)
        at_completion = self.terms(completed)["reconstruction"] * completed.is_scored
        drawn = [row.target + row.closed * (size - 1) if size > 1 else len(row.groups) for row in moving]
        terms = self.terms(self.noised(moving, noise, False))
        sums = {
            "reconstruction": size * at_completion[torch.tensor(all_ranks) == 0].sum(),
            "diffusion": terms["diffusion"].sum(),
            "prior": terms["prior"][0] * sum(drawn),
        }
        return {name: float(total) / sum(row.target for row in rows) for name, total in sums.items()}
