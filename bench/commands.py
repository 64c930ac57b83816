"""Times dlm's commands on a published model beside `transformers`, both in the precision that dlm chooses.

python -m bench.commands MODEL TEXTS [ROW ...]

MODEL is a name or a folder, and TEXTS has one document a line. It needs `transformers`, as in the Python of
`make test-judges`. Both sides open the model for each turn, but the peer has its imports done and its
threads warm, and dlm is a new process.
"""

import itertools
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.harness import (
    Line,
    Options,
    Profile,
    keep_freed_memory,
    output_of,
    parser_for,
    print_table,
    rounds,
    seconds_of,
    take_turns,
    timed_race,
)

NEW_TOKENS, SCORED_TEXTS, PEER_BATCH, TUNING_STEPS, TUNING_BATCH = 64, 128, 8, 6, 16
GREEDY: dict[str, float] = {"temperature": 0}
FILTERED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.2}
TURNS = ["Tell me a story about a cat.", "Who else is in it?", "Now one about a dog.", "How does it end?"]


def per_second(work: Callable[[], int]) -> float:
    counts: list[int] = []
    seconds = seconds_of(lambda: counts.append(work()))
    return counts[0] / seconds


def durably(write: Callable[[Path], object], folder: Path) -> None:
    """Fills a new folder, and waits until it is on the disk, as dlm does."""
    shutil.rmtree(folder, ignore_errors=True)
    write(folder)
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


class Race:
    def __init__(self, options: Options, scratch: Path) -> None:
        self.options, self.scratch, self.run = options, scratch, scratch / "run"
        self.texts = options.texts.read_text().splitlines()
        self.published = Path(str(transformers.utils.cached_file(options.model, "config.json"))).parent
        self.in_bf16 = "avx512_bf16" in output_of(options.dlm, "info") and options.device == "cpu"
        self.tokenizer = self.open()[1]
        self.times = partial(timed_race, options, peer="`transformers`")
        self.convert(self.run)

    def open(self, dtype: torch.dtype | None = None, folder: Path | None = None) -> tuple[Any, Any]:
        dtype = dtype or (torch.bfloat16 if self.in_bf16 else torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.published)
        tokenizer.pad_token = tokenizer.eos_token
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder or self.published, dtype=dtype
        ), tokenizer

    def command(self, *arguments: object) -> list[str]:
        device = ["--threads", self.options.threads, "--device", self.options.device]
        return list(map(str, [self.options.dlm, *arguments, *device]))

    def dlm(self, *arguments: object) -> str:
        return output_of(*self.command(*arguments))

    def file_of(self, texts: list[str]) -> Path:
        (self.scratch / "texts.txt").write_text("".join(f"{text}\n" for text in texts))
        return self.scratch / "texts.txt"

    def convert(self, folder: Path, recipe: str = "ar-tiny") -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self.dlm("train", recipe, "--init", self.published, "--steps", 0, "--out", folder)

    def rates(
        self,
        what: str,
        ours: Callable[[], int],
        theirs: Callable[[], int],
        peer: str = "`transformers`",
        **target: float,
    ) -> Line:
        turns = {"ours": partial(per_second, ours), "theirs": partial(per_second, theirs)}
        results = take_turns(rounds(self.options, slow=True), dict(turns))
        return Line(what, "tokens/s", results["ours"], peer, results["theirs"], **target)

    def converting(self) -> Iterator[Line]:
        def save(folder: Path) -> None:
            for part in self.open(torch.float32):
                part.save_pretrained(folder)

        out = self.scratch / "out"
        yield self.times("converting", partial(self.convert, out), partial(durably, save, out))

    def exporting(self) -> Iterator[Line]:
        def ours(form: str) -> None:
            shutil.rmtree(out, ignore_errors=True)
            output_of(self.options.dlm, "export", self.run, "--format", form, "--out", out)

        out = self.scratch / "out"
        copy = partial(durably, partial(shutil.copytree, self.run), out)
        for form in ("dlm", "transformers"):
            yield self.times(f"exporting for {form}", partial(ours, form), copy, peer="a plain copy")

    def sample(self, run: Path, prompts: list[str], *flags: object, **keys: object) -> int:
        settings = [word for key, value in keys.items() for word in ("--set", f"sample.{key}={value}")]
        lines = self.dlm("sample", run, "--input", self.file_of(prompts), "--json", *flags, *settings)
        return sum(json.loads(line)["tokens"] for line in lines.splitlines())

    def generate(self, prompts: list[str], tokens: int, **keys: float) -> int:
        model, tokenizer = self.open()
        batch = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
        choice = {"do_sample": True, "top_k": 0, **keys} if keys["temperature"] else {"do_sample": False}
        model.generate(**batch, min_new_tokens=tokens, max_new_tokens=tokens, **choice)
        return len(prompts) * tokens

    def writers(self, prompts: list[str], tokens: int, keys: dict[str, Any]) -> list[Callable[[], int]]:
        flags, lengths = ["--raw", "--batch", len(prompts)], {"min_tokens": tokens, "max_tokens": tokens}
        return [
            partial(self.sample, self.run, prompts, *flags, **lengths, **keys),
            partial(self.generate, prompts, tokens, **keys),
        ]

    def starts(self, count: int) -> list[str]:
        return [" ".join(text.split()[:8]) for text in self.texts[:count]]

    def sampling(self) -> Iterator[Line]:
        for count, keys in [*((count, GREEDY) for count in (1, 4, 16, 64)), (16, FILTERED)]:
            what = f"{NEW_TOKENS} tokens, batch {count}" + ", top-p and a penalty" * (keys is FILTERED)
            ours, theirs = self.writers(self.starts(count), NEW_TOKENS, keys)
            yield self.rates(what, ours, theirs)
        for length in (8, 1900):
            prompt = self.tokenizer.decode(self.tokenizer.encode(" ".join(self.texts[:200]))[:length])
            ours, theirs = self.writers([prompt], 1, GREEDY)
            yield self.times(f"the first token after {length:,}", ours, theirs)

    def guessing(self) -> Iterator[Line]:
        """`ssd` on a conversion that has had no training."""
        self.convert(run := self.scratch / "clock", "clock-tiny")
        repeats = [
            f"{text} Once more: {start}" for text, start in zip(self.texts, self.starts(8), strict=False)
        ]
        for what, prompts, temperature, target in [
            ("open text, drawn", self.starts(8), 1, 1),
            ("open text, greedy", self.starts(8), 0, 1),
            ("a repeat of the prompt", repeats, 0, 1.8),
        ]:
            write = partial(
                self.sample, run, prompts, "--raw", "--batch", 1, temperature=temperature, max_tokens=40
            )
            ssd, ar = (partial(write, "--sampler", name) for name in ("ssd", "ar"))
            yield self.rates(f"`ssd`, {what}", ssd, ar, "`ar`", at_least=target)

    def chatting(self) -> Iterator[Line]:
        """Both keep their cache from turn to turn."""

        def ours() -> int:
            command = self.command("chat", self.run, "--json", "--set", f"sample.max_tokens={NEW_TOKENS}")
            output = subprocess.check_output(command, input="\n".join(TURNS) + "\n", text=True)
            return sum(json.loads(line)["tokens"] for line in output.splitlines())

        def theirs() -> int:
            (model, tokenizer), cache, turns, total = self.open(), transformers.DynamicCache(), [], 0
            for turn in TURNS:
                turns.append({"role": "user", "content": turn})
                asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
                whole = model.generate(**asked, cache=cache, max_new_tokens=NEW_TOKENS, do_sample=False)
                answer = whole[0, asked["input_ids"].shape[1] :]
                turns.append(
                    {"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)}
                )
                total += len(answer)
            return total

        if self.tokenizer.chat_template:
            yield self.rates(f"a chat of {len(TURNS)} turns", ours, theirs)

    def batches(self, texts: list[str]) -> Iterator[dict[str, torch.Tensor]]:
        """Texts of like length go together, so that there is little padding."""
        end, ordered = self.tokenizer.eos_token, sorted(texts, key=len)
        for first in range(0, len(texts), PEER_BATCH):
            framed = [end + text + end for text in ordered[first : first + PEER_BATCH]]
            batch = self.tokenizer(framed, return_tensors="pt", padding=True)
            yield {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    def scoring(self) -> Iterator[Line]:
        @torch.inference_mode()
        def theirs(texts: list[str]) -> None:
            model = self.open()[0]
            for batch in self.batches(texts):
                model(**batch, use_cache=False)

        for count, flags in itertools.product((2, SCORED_TEXTS), ([], ["--each"])):
            texts = self.texts[:count]
            ours = partial(self.dlm, "eval", self.run, "--data", self.file_of(texts), *flags)
            yield self.times(" ".join([f"scoring {count} texts", *flags]), ours, partial(theirs, texts))

    def trainer(self, folder: Path | None = None) -> tuple[Any, torch.optim.Optimizer]:
        model = self.open(torch.float32, folder)[0].train()
        return model, torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

    def step(self, model: Any, optimizer: torch.optim.Optimizer, number: int) -> int:
        batches = list(self.batches(self.texts[number * TUNING_BATCH :][:TUNING_BATCH]))
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16, self.in_bf16):
                loss = model(**batch, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return sum(int(batch["attention_mask"][:, 1:].sum()) for batch in batches)

    def tuning(self) -> Iterator[Line]:
        """Both keep fp32 weights and clip, and dlm also averages its weights. No first step counts."""

        def theirs() -> float:
            step = partial(self.step, *self.trainer())
            step(0)
            return per_second(lambda: sum(map(step, range(1, TUNING_STEPS))))

        def ours() -> float:
            flags = f"--repeats {TUNING_STEPS - 1} --set train.batch={TUNING_BATCH} --no-peaks"
            return Profile(
                self.options, self.run, "--data", self.options.texts, *flags.split()
            ).tokens_per_second()

        rates = take_turns(rounds(self.options, slow=True), {"ours": ours, "theirs": theirs})
        yield Line("fine-tuning", "tokens/s", rates["ours"], "`transformers`", rates["theirs"], at_least=1.8)

    def resuming(self) -> Iterator[Line]:
        """Each loads, takes a step and saves. With its average, dlm writes five copies to three."""
        run, saved, steps = self.scratch / "tuned", self.scratch / "saved", itertools.count(2)

        def theirs() -> None:
            def save(folder: Path) -> None:
                model.save_pretrained(folder)
                torch.save(optimizer.state_dict(), folder / "optimizer.pt")

            model, optimizer = self.trainer(saved if saved.exists() else None)
            if saved.exists():
                optimizer.load_state_dict(torch.load(saved / "optimizer.pt", mmap=True))
            self.step(model, optimizer, 0)
            durably(save, saved)

        self.dlm(
            "train", "ar-tiny", "--init", self.run, "--data", self.options.texts, "--stop-at", 1, "--out", run
        )
        theirs()
        yield self.times(
            "resuming for a step",
            lambda: self.dlm("train", "--resume", run, "--stop-at", next(steps)),
            theirs,
        )


def main() -> None:
    rows = "converting exporting sampling guessing chatting scoring tuning resuming".split()
    parser = parser_for(__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(rows)} (default: all)")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"no row is called {unknown.pop()}")
    keep_freed_memory()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        race = Race(options, Path(scratch))
        print_table(line for row in options.rows or rows for line in getattr(race, row)())


if __name__ == "__main__":
    main()
