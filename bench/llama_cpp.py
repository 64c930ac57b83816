"""Times decoding at batch 1 beside llama.cpp at its best, on a ClockDLM that started from a Llama model.

python -m bench.llama_cpp RUN SOURCES [--llama-server PROGRAM] [--device cpu:avx2]

RUN was jointly trained on pairs, and SOURCES has one unseen input a line. It needs the `gguf` package, and a
llama.cpp that was built for the instructions that --device may use. That gets the fastest of its types of
weights, its two attentions and its prompt lookups. Both sides' times include the prompts.
"""

import contextlib
import itertools
import json
import math
import subprocess
import tempfile
import time
import tomllib
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from safetensors.numpy import load_file

from bench.harness import (
    Line,
    Options,
    Profile,
    fastest,
    output_of,
    parser_for,
    print_table,
    rounds,
    take_turns,
)

MOST_TOKENS, GUESSES = 48, 6
CONTEXT, LONG_PROMPT = 2048, 1900
THEIR_TYPES = {"bf16": ("F16", "BF16"), "int8": ("Q8_0", "Q4_0")}
TARGETS = {"bf16": 2.2, "int8": 2.8}


class Result(NamedTuple):
    tokens_per_second: float
    calls: float


def write_gguf(run: Path, path: Path, kind: str) -> None:
    model, ours = (
        tomllib.loads((run / "recipe.toml").read_text())["model"],
        load_file(run / "model.safetensors"),
    )
    if model["network"] != "llama" or not model["tied"]:
        raise SystemExit("the run must have a Llama network with a tied head")
    width, head = model["width"], model["width"] // model["heads"]
    theirs = {"token_embd": ours["embedding.weight"], "output_norm": ours["final_norm.gain"][0]}
    for layer in range(model["layers"]):
        block = {name.split(".")[2]: ours[name] for name in ours if name.startswith(f"blocks.{layer}.")}
        q, k, v = np.split(block["qkv"], [width, width + head * model["kv_heads"]])
        # It rotates neighbours, and we rotate a head's two halves.
        q, k = (x.reshape(-1, 2, head // 2, width).swapaxes(1, 2).reshape(x.shape) for x in (q, k))
        gate, up = np.split(block["up"], 2)
        parts = {"attn_q": q, "attn_k": k, "attn_v": v, "attn_output": block["out"]}
        parts |= {"ffn_gate": gate, "ffn_up": up, "ffn_down": block["down"]}
        parts |= {"attn_norm": block["attention_norm"][0], "ffn_norm": block["mlp_norm"][0]}
        theirs |= {f"blk.{layer}.{name}": values for name, values in parts.items()}

    writer, vocabulary = gguf.GGUFWriter(path, "llama"), len(theirs["token_embd"])
    sizes = {"block_count": model["layers"], "context_length": CONTEXT, "embedding_length": width}
    sizes |= {"feed_forward_length": model["hidden"], "vocab_size": vocabulary}
    sizes |= {"attention.head_count": model["heads"], "attention.head_count_kv": model["kv_heads"]}
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(model["norm_eps"])
    writer.add_rope_freq_base(model["rope_base"])
    bpe = json.loads((run / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")  # it is given ids, so only the end token matters
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(bpe["vocab"]["<|endoftext|>"])
    writer.add_eos_token_id(bpe["vocab"]["<|endoftext|>"])
    for name, values in theirs.items():
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def prompts_of(options: Options) -> list[list[int]]:
    end = json.loads((options.run / "tokenizer.json").read_text())["model"]["vocab"]["<|endoftext|>"]
    lines = output_of(options.dlm, "tokenize", options.sources, "--tokenizer", options.run).splitlines()
    return [[end, *map(int, line.split()), end] for line in lines]


@contextlib.contextmanager
def llama_server(options: Options, flags: list[object]) -> Iterator[Callable[..., dict[str, Any]]]:
    """Gives the function that completes a prompt, and returns the server's own timings."""
    address = f"http://127.0.0.1:{options.port}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [options.llama_server, "--port", options.port, "-t", options.threads, "-np", 1, "-c", CONTEXT]
    command += flags

    def complete(prompt: list[int], **settings: object) -> dict[str, Any]:
        request = {
            "prompt": prompt,
            "n_predict": MOST_TOKENS,
            "temperature": 0,
            "top_k": 1,
            "cache_prompt": False,
        }
        with direct.open(f"{address}/completion", json.dumps(request | settings).encode()) as answer:
            return json.load(answer)["timings"]

    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(600):
                if server.poll() is not None:
                    raise SystemExit(f"{' '.join(map(str, command))}: it did not start")
                with contextlib.suppress(urllib.error.URLError), direct.open(f"{address}/health"):
                    break
                time.sleep(0.1)
            yield complete
        finally:
            server.kill()


def least_calls(timing: dict[str, Any]) -> int:
    """It reports no calls, and also counts as accepted the guesses that lie past a text's end."""
    tokens: int = timing["predicted_n"]
    accepted: int = timing.get("draft_n_accepted", 0)
    return max(tokens - accepted, 1 + math.ceil((tokens - 1) / (GUESSES + 1)))


def theirs(options: Options, flags: list[object], prompts: list[list[int]]) -> Result:
    with llama_server(options, flags) as complete:
        complete(prompts[-1])
        timings = [complete(prompt) for prompt in prompts]
    tokens = sum(timing["predicted_n"] for timing in timings)
    seconds = sum(timing["prompt_ms"] + timing["predicted_ms"] for timing in timings) / 1e3
    return Result(tokens / seconds, sum(map(least_calls, timings)))


def their_best(options: Options, models: list[Path], prompts: list[list[int]]) -> tuple[str, list[object]]:
    """The weights and the attention are chosen first, and then the lookup, on a few of the prompts."""

    def flags_of(model: Path, flash: str, length: int) -> list[object]:
        lookup = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", length]
        return [
            "-m",
            model,
            "-fa",
            flash,
            *([*lookup, "--spec-ngram-simple-size-m", GUESSES] if length else []),
        ]

    def speed(*setting: Any) -> float:
        return theirs(options, flags_of(*setting), prompts[:20]).tokens_per_second

    model, flash = max(itertools.product(models, ("on", "off")), key=lambda pair: speed(*pair, 2))
    length = max(range(4), key=partial(speed, model, flash))
    return f"llama.cpp, {model.name}, flash attention {flash}, lookup of {length}", flags_of(
        model, flash, length
    )


def ours(options: Options, precision: str, sampler: str, texts: dict[str, list[str]]) -> Result:
    flags = f"--sampler {sampler} --batch 1 --threads {options.threads} --device {options.device}"
    flags += " --error 1 --json --source 1 --target 1"
    flags += f" --set train.precision={precision} --set sample.max_tokens={MOST_TOKENS}"
    with tempfile.TemporaryDirectory() as scratch:
        pairs, outputs = Path(scratch, "pairs.jsonl"), Path(scratch, "outputs.jsonl")
        pairs.write_text(
            "".join(json.dumps([line]) + "\n" for line in options.sources.read_text().splitlines())
        )
        line = json.loads(
            output_of(options.dlm, "eval", options.run, *flags.split(), "--data", pairs, "--outputs", outputs)
        )
        written = [json.loads(output)["text"] for output in outputs.read_text().splitlines()]
    if texts.setdefault(precision, written) != written:
        raise SystemExit("ssd and ar wrote different texts")
    return Result(line["tokens_per_second"], line["nfe"] * len(written))


def compare(options: Options, precision: str, scratch: Path) -> Iterator[Line]:
    for kind in THEIR_TYPES[precision]:
        write_gguf(options.run, scratch / kind, kind)
    prompts, texts = prompts_of(options), dict[str, list[str]]()
    peer, flags = their_best(options, [scratch / kind for kind in THEIR_TYPES[precision]], prompts)
    contestants = {peer: partial(theirs, options, flags, prompts)}
    for name, sampler in {
        "`ssd`": "ssd",
        "`ar`": "ar",
        "`ssd` with no lookup": "ssd --set sample.lookup=false",
    }.items():
        contestants[name] = partial(ours, options, precision, sampler, texts)
    results = take_turns(rounds(options), dict(contestants))
    speeds = {name: [result.tokens_per_second for result in turns] for name, turns in results.items()}
    ssd = speeds.pop("`ssd`")
    for name, speed in speeds.items():
        target = (1.5 if options.device == "cpu:avx2" else TARGETS[precision]) if name == peer else None
        yield Line(f"`ssd`, {precision}", "tokens/s", ssd, name, speed, at_least=target)
        yield Line(
            f"`ssd`, {precision}", "calls", [results["`ssd`"][0].calls], name, [results[name][0].calls]
        )


def after_a_long_prompt(options: Options, scratch: Path) -> Iterator[Line]:
    """One token at a time, in 16 bits. dlm has random weights of the run's shape, which never end a text."""
    prompt = list(itertools.islice(itertools.cycle(itertools.chain(*prompts_of(options))), LONG_PROMPT))
    names = "reading the prompt", "one token"

    def their_times(*flags: object) -> tuple[float, float]:
        with llama_server(options, list(flags)) as complete:
            timings = complete(prompt, ignore_eos=True)
        return timings["prompt_ms"], timings["predicted_ms"] / (timings["predicted_n"] - 1)

    def our_times() -> tuple[float, float]:
        flags = f"--sample --no-peaks --repeats 1 --precision bf16 --set data.context={CONTEXT}"
        flags += " --set sample.sampler=ar --set sample.temperature=0"
        shapes = [f"prompt={LONG_PROMPT},target={count}" for count in (1, MOST_TOKENS)]
        first, whole = (Profile(options, options.run, *flags.split(), "--shape", shape) for shape in shapes)
        later = (whole["seconds"] - first["seconds"]) / (whole["tokens"] - first["tokens"])
        return 1e3 * first["seconds"], 1e3 * later

    peers: dict[str, Callable[[], tuple[float, float]]] = {
        f"llama.cpp, {kind}, flash attention {flash}": partial(
            their_times, "-m", scratch / kind, "-fa", flash
        )
        for kind, flash in itertools.product(THEIR_TYPES["bf16"], ("on", "off"))
    }
    times = take_turns(rounds(options, slow=True), {"dlm": our_times, **peers})
    for i, (name, tokens, target) in enumerate(zip(names, (LONG_PROMPT, 1), (None, 1.5), strict=True)):
        rates = {who: [1e3 * tokens / turn[i] for turn in turns] for who, turns in times.items()}
        speeds = rates.pop("dlm")
        yield Line(
            f"{name}, with {LONG_PROMPT} of context", "tokens/s", speeds, *fastest(rates), at_least=target
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("sources", type=Path)
    parser.add_argument("--llama-server", default="llama-server", help="llama.cpp's program")
    parser.add_argument("--port", type=int, default=8765, help="on which it listens, on this machine alone")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        races = [compare(options, precision, Path(scratch)) for precision in THEIR_TYPES]
        print_table(itertools.chain(*races, after_a_long_prompt(options, Path(scratch))))


if __name__ == "__main__":
    main()
