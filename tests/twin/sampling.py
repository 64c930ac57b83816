"""Clock's standard and confidence samplers with no KV cache: every call reads the whole text again."""

import numpy as np
import torch

from tests.twin.layout import Layout, Row
from tests.twin.methods import Twin, alpha_and_sigma
from tests.twin.streams import Purpose, Stream, noise_numbers


@torch.no_grad()
def sample(
    twin: Twin,
    prompt: list[int],
    length: int,
    updates: int,
    temperature: float,
    tau: float,
    seed: int,
    threshold: float = 1,
    greedy_noise: float = 1,
) -> tuple[list[int], int]:
    """`length` tokens, end tokens included, and the number of calls."""
    size, elements, table = twin.window, np.arange(twin.clock["latent"]), twin.table()
    [number] = noise_numbers([prompt])
    gammas = twin.schedule(1 - torch.arange(updates + 1) / updates)[0]

    def noise(ages: np.ndarray, places: np.ndarray) -> torch.Tensor:
        streams = [Stream(seed, Purpose.SAMPLER_NOISE, int(age)) for age in ages]
        rows = [
            stream.normal(number, len(prompt) + i, elements)
            for stream, i in zip(streams, places, strict=True)
        ]
        return torch.tensor(np.array(rows)).float() * (1 if temperature else greedy_noise)

    places = np.arange(min(length + size, twin.room(len(prompt))))
    delays = places if twin.kind == "sliding" else places // size * size
    starts, ages = delays * updates // size, np.zeros_like(places)
    z = noise(ages, places)
    previous, tokens, clock, calls = torch.zeros_like(z), list(prompt), 0, 0
    while (done := len(tokens) - len(prompt)) < length:
        clock = max(clock, starts[done])
        window = places[done : delays[done] + size]
        window = window if threshold < 1 else window[starts[window] <= clock]
        row = Row(
            0,
            tokens,
            len(tokens),
            groups=[0] * len(window),
            clean_block=twin.clean_block,
            first_prompt=len(prompt),
        )
        layout, later = Layout([row], "cpu", False, whole=True), np.minimum(ages[window] + 1, updates)
        gamma_t, gamma_s = gammas[np.minimum(ages[window], updates)], gammas[later]
        _, logits, estimate = twin.denoise(layout, z[window], gamma_t, previous[window], None, 1)
        draws = Stream(seed, Purpose.TOKEN_DRAW).uniform(
            number, len(prompt) + window[:, None], np.arange(len(table))
        )
        chosen = (logits - temperature * (-torch.tensor(draws).log()).log()).argmax(1)

        (alpha_t, _), (alpha_s, sigma_s) = alpha_and_sigma(gamma_t), alpha_and_sigma(gamma_s)
        goal, ratio = estimate if temperature else table[chosen], (gamma_s - gamma_t).exp()[:, None]
        mean = alpha_s * torch.lerp(goal, z[window] / alpha_t, ratio ** (1 / tau))
        moves = starts[window] <= clock
        z[window[moves]] = (mean + (1 - ratio).sqrt() * sigma_s * noise(later, window))[moves]
        ages[window[moves]] += 1
        previous[window] = estimate

        is_confident = (logits.softmax(1).amax(1).numpy() >= threshold) & (threshold < 1)
        eligible = np.cumprod(is_confident | (ages[window] >= updates + (twin.kind == "full")))
        if twin.kind == "sliding" or eligible.all():
            tokens = tokens + chosen[: eligible.sum()].tolist()
        clock, calls = clock + 1, calls + 1
    return tokens[len(prompt) :][:length], calls
