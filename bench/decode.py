"""Sampling at batch 1: beside PyTorch with a KV cache, and a window beside one token."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from bench.harness import (
    Line,
    Options,
    Profile,
    Workload,
    fastest,
    full_size,
    rounds,
    seconds_of,
    take_turns,
    tiny,
)
from bench.twins import twin_of, use_attention
from tests.twin.methods import Twin, alpha_and_sigma
from tests.twin.network import Network

TOKENS = 32
FULL_SIZE_STEPS = {"ar": "", "clock": "sample.updates=16", "smoothie": "sample.steps=10"}
SAMPLERS = {
    "ar": "ar",
    "clock": "standard confidence ssd",
    "bclock": "standard confidence",
    "replaid": "standard",
    "mdlm": "first-hitting ancestral confidence",
    "bd3lm": "first-hitting ancestral confidence",
    "setdlm": "ancestral confidence",
    "smoothie": "rebuild ddpm ddim hybrid",
    "embedding": "rebuild",
    "simplex": "rebuild",
}


class CachedNetwork(Network):
    """The twin's DiT, for one text whose earlier keys and values are kept."""

    def __init__(self, twin: Twin, prompt: int, length: int) -> None:
        super().__init__(twin.weights, twin.network.config, twin.recipe["run"]["conditional"])
        self.separator, length = prompt - 1, prompt + length + twin.clock["window"]
        like = self.weights["embedding.weight"]
        shape = (2, 1, self.heads, length, self.head_size)
        self.cache = {
            f"blocks.{layer}.": like.new_zeros(shape).unbind() for layer in range(self.config["layers"])
        }
        self.places = torch.arange(length, device=like.device)
        self.causal = self.places[:, None] >= self.places

    def layout(self, cached: int, clean: Tensor, noisy: int) -> Any:
        """The new clean tokens, then a window that sees everything."""
        first, rows = len(clean), len(clean) + noisy
        mask = self.causal[cached : cached + rows, : cached + rows].clone()
        mask[first:] = True
        outputs = self.places[first if noisy else first - 1 : rows]
        return SimpleNamespace(
            position=self.places[cached : cached + rows],
            token=torch.cat([clean, clean.new_zeros(noisy)]) if noisy else clean,
            condition=(self.places[:rows] - (first - 1)).clamp(min=0),
            noisy=self.places[first:rows],
            separator=self.separator,
            outputs=outputs,
            shifted_outputs=torch.cat([outputs, self.places[first - 1 : first]]) if self.is_shifted else None,
            before=self.places[: noisy + 1].roll(1)[:noisy] if self.is_shifted else None,
            next_tokens=[] if noisy else [None],
            mask=mask,
        )

    def attend(self, block: str, x: Tensor, layout: Any, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.project(block, x, cos, sin).transpose(0, 1).chunk(3)
        keys, values = (half[:, :, : layout.mask.shape[1]] for half in self.cache[block])
        keys[0, :, -len(x) :], values[0, :, -len(x) :] = k, v
        return self.attention(q[None], keys, values, layout)[0].transpose(0, 1).flatten(1)


def write_ar(network: CachedNetwork, prompt: Tensor, length: int) -> list[int]:
    written, clean, cached = [], prompt, 0
    for _ in range(length):
        layout = network.layout(cached, clean, 0)
        cached += len(clean)
        clean = network.logits(network.forward(network.embed(layout), None, layout, None)).argmax(1)
        written.append(int(clean))
    return written


def write_clock(twin: Twin, network: CachedNetwork, prompt: Tensor, length: int) -> list[int]:
    """The standard sampler at temperature 0, as in tests/twin/sampling.py."""
    size, table = twin.clock["window"], twin.table()
    updates, tau, noise = (
        twin.recipe["sample"][key] for key in ("updates", "noise_temperature", "greedy_noise")
    )
    gammas = twin.schedule(1 - torch.arange(updates + 1, device=twin.device) / updates)[0]
    (alpha, sigma), ratio = alpha_and_sigma(gammas), gammas.diff().exp()[:, None]
    kept = ratio ** (1 / tau)
    steps = torch.stack(
        [kept * alpha[1:] / alpha[:-1], (1 - kept) * alpha[1:], noise * (1 - ratio).sqrt() * sigma[1:]]
    )
    starts = network.places[: length + size] * updates // size
    z = noise * torch.randn(length + size, table.shape[1], device=twin.device)
    written: list[int] = []
    previous, clean, cached, call = torch.zeros_like(z), prompt, 0, 0
    while len(written) < length:
        window = slice(len(written), int((starts <= call).sum()))
        ages = call - starts[window]
        layout = network.layout(cached, clean, len(ages))
        _, logits, previous[window] = twin.denoise(layout, z[window], gammas[ages], previous[window], None, 1)
        chosen, (keep, towards, spread) = logits.argmax(1), steps[:, ages]
        z[window] = keep * z[window] + towards * table[chosen] + spread * torch.randn_like(z[window])
        finished, call = chosen[ages == updates - 1], call + 1
        written += finished.tolist()
        if network.is_shifted and not len(finished):  # the window's first latent is read from the last token
            cached, clean = cached + len(clean) - 1, clean[-1:]
        else:
            cached, clean = cached + len(clean), finished
    return written


def pytorch_samplers(workload: Workload, options: Options) -> dict[str, Callable[[], float]]:
    """For each attention, a function that writes one text and gives its tokens a second."""
    twin, prompt = twin_of(workload, options), list(range(workload.prompt))
    is_bf16 = twin.recipe["train"]["precision"] == "bf16"
    for name, weight in twin.weights.items():
        is_linear = (
            name.endswith(".weight") or name.replace(".bias", ".weight") != name and "norm" not in name
        )
        twin.weights[name] = weight.detach().to(torch.bfloat16 if is_bf16 and is_linear else weight.dtype)
    write: Callable[[], object]
    if isinstance(twin, Twin):
        twin.network = network = CachedNetwork(twin, workload.prompt, workload.target)
        text = network, torch.tensor(prompt, device=twin.device), workload.target
        write = partial(write_clock, twin, *text) if twin.is_clock else partial(write_ar, *text)
        if twin.is_clock:
            twin.table = twin.table().detach  # type: ignore[method-assign]
    else:
        write = partial(twin.sample, [prompt], twin.recipe["sample"]["steps"])

    def turn(fused: bool) -> float:
        use_attention(twin, fused)
        with torch.no_grad(), torch.autocast(twin.device, torch.bfloat16, is_bf16):
            return workload.target / seconds_of(write)

    turn(True)
    return {f"PyTorch, {kind} attention": partial(turn, kind == "fused") for kind in ("plain", "fused")}


def our_text(workload: Workload, options: Options, repeats: int = 1) -> Profile:
    return workload.profile(options, "--sample", "--repeats", repeats, "--no-peaks")


def for_sampling(workload: Workload) -> Workload:
    """Random weights seldom end a text, so it gets its full length. Smoothie's is its canvas."""
    return workload if workload.is_smoothie else workload.changed("sample.temperature=0", target=TOKENS)


def beside_pytorch(workload: Workload, options: Options, is_full_size: bool) -> Line:
    workload, repeats = for_sampling(workload), 1 if is_full_size else 8

    def mean_of(turn: Callable[[], float]) -> float:
        return repeats / sum(1 / turn() for _ in range(repeats))

    def ours() -> float:
        profile = our_text(workload, options, repeats)
        return (workload.target if workload.is_smoothie else profile["tokens"]) / profile["seconds"]

    peers: dict[str, Callable[[], float]] = {
        name: partial(mean_of, turn) for name, turn in pytorch_samplers(workload, options).items()
    }
    rates = take_turns(rounds(options, is_full_size), {"dlm": ours, **peers})
    what, speeds = f"sampling at batch 1, {workload.name}", rates.pop("dlm")
    return Line(what, "tokens/s", speeds, *fastest(rates), at_least=2 if is_full_size else 5)


def tiny_sampling(options: Options) -> Iterator[Line]:
    return (beside_pytorch(tiny(method), options, False) for method in ("ar", "clock", "smoothie"))


def full_sampling(options: Options) -> Iterator[Line]:
    return (
        beside_pytorch(full_size(method, options).changed(steps), options, True)
        for method, steps in FULL_SIZE_STEPS.items()
    )


def every_sampler(options: Options) -> Iterator[Line]:
    """Beside its floor, which is the time that its ops would take at the machine's peaks."""
    for method, samplers in SAMPLERS.items():
        for sampler, batch in product(samplers.split(), (1, 32)):
            workload = Workload(method, f"{method}-tiny", 18, TOKENS - 1, 2048, f"sample.sampler={sampler}")
            run = partial(workload.profile, options, "--sample", "--batch", batch, "--repeats", 32 // batch)
            results = take_turns(rounds(options, slow=True), {"dlm": run})["dlm"]
            floors = [
                1e3 * sum(op["roofline"] * op["seconds"] for op in result.all("op")) for result in results
            ]
            times = [1e3 * result["seconds"] for result in results]
            yield Line(f"{method}-tiny with `{sampler}`, batch {batch}", "ms", times, "its floor", floors)


def one_token_and_a_window(options: Options) -> Iterator[Line]:
    """With 16-bit weights. A block clock gives every call a window of 16."""
    token = for_sampling(full_size("ar", options)).changed("train.precision=bf16")
    window = for_sampling(full_size("clock", options)).changed(
        "train.precision=bf16 clock.kind=block sample.updates=8"
    )
    what = f"one-token decoding, {token.name}, 16 bits"
    contestants: dict[str, Callable[[], Any]] = {
        "peaks": partial(Profile, options, "--peaks"),
        "window": partial(our_text, window, options),
        "token": partial(our_text, token, options),
        **pytorch_samplers(token, options),
    }
    results = take_turns(rounds(options), contestants)
    speeds = [result.tokens_per_second() for result in results["token"]]
    rates = {name: turns for name, turns in results.items() if name.startswith("PyTorch")}
    yield Line(what, "tokens/s", speeds, *fastest(rates))
    traffic = [1e-9 * result.total("bytes") / result["seconds"] for result in results["token"]]
    yield Line(
        what, "GB/s", traffic, "a plain copy", [peaks["memory_gbps"] for peaks in results["peaks"]], 0.7
    )
    one, sixteen = (
        [1e3 * result["seconds"] / result.total("calls", "head") for result in results[name]]
        for name in ("token", "window")
    )
    what = f"a call on a window of 16, {window.name}, 16 bits"
    yield Line(what, "ms", sixteen, "one token", one, at_most=2)
    peaks = [
        max(line.get("bf16_gflops", 0), line["fp32_gflops"])
        for turn in results["peaks"]
        for line in turn.all("peaks")
    ]
    yield Line(
        what,
        "GFLOP/s",
        [1e-9 * result.total("flops") / result["seconds"] for result in results["window"]],
        "peak",
        peaks,
    )
