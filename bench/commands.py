"""Times dlm's commands on a published model beside `transformers`, both in the precision that dlm chooses.

python -m bench.commands MODEL TEXTS [ROW ...]

MODEL is a name or a folder, and TEXTS has one document a line. It needs `transformers`, as in the Python of
`make test-judges`. The peer has its imports done and its threads warm, and dlm starts anew each time.
"""

import itertools
import json
import shutil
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
)

NEW_TOKENS, SCORED_TEXTS, PEER_BATCH, TUNING_STEPS, TUNING_BATCH = 64, 128, 8, 6, 16


class Race:
    def __init__(self, options: Options, scratch: Path) -> None:
        self.options, self.scratch, self.run = options, scratch, scratch / "run"
        self.texts = options.texts.read_text().splitlines()
        self.convert(self.run)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.in_bf16 = "avx512_bf16" in output_of(options.dlm, "info") and options.device == "cpu"
        self.model = self.load(torch.bfloat16 if self.in_bf16 else torch.float32)

    def load(self, dtype: torch.dtype) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.options.model, dtype=dtype)

    def command(self, *arguments: object) -> list[str]:
        device = ["--threads", self.options.threads, "--device", self.options.device]
        return list(map(str, [self.options.dlm, *arguments, *device]))

    def file_of(self, texts: list[str]) -> Path:
        (self.scratch / "texts.txt").write_text("".join(f"{text}\n" for text in texts))
        return self.scratch / "texts.txt"

    def convert(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        output_of(
            *self.command("train", "ar-tiny", "--init", self.options.model, "--steps", 0, "--out", folder)
        )

    def line(
        self, what: str, unit: str, ours: Callable[[], float], theirs: Callable[[], float], **target: float
    ) -> Line:
        results = take_turns(rounds(self.options, slow=True), {"ours": ours, "theirs": theirs})
        return Line(what, unit, results["ours"], "`transformers`", results["theirs"], **target)

    def converting(self) -> Iterator[Line]:
        ours = partial(seconds_of, lambda: self.convert(self.scratch / "again"))
        theirs = partial(seconds_of, lambda: self.load(torch.float32).save_pretrained(self.scratch / "saved"))
        yield self.line("converting", "seconds", ours, theirs)

    def writing(self, what: str, prompts: list[str], tokens: int) -> Line:
        """dlm's time includes opening the run."""
        flags = (
            f"--raw --batch {len(prompts)} --json --set sample.temperature=0 --set sample.max_tokens={tokens}"
        )
        batch = self.tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")

        def ours() -> float:
            lines: list[str] = []
            command = self.command("sample", self.run, "--input", self.file_of(prompts), *flags.split())
            seconds = seconds_of(lambda: lines.extend(output_of(*command).splitlines()))
            return sum(json.loads(line)["tokens"] for line in lines) / seconds

        def theirs() -> float:
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            return (
                len(prompts)
                * tokens
                / seconds_of(lambda: self.model.generate(**batch, **lengths, do_sample=False))
            )

        return self.line(what, "tokens/s", ours, theirs)

    def sampling(self) -> Iterator[Line]:
        for count in (1, 4, 16, 64):
            prompts = [" ".join(text.split()[:8]) for text in self.texts[:count]]
            yield self.writing(f"sampling {NEW_TOKENS} tokens, batch {count}", prompts, NEW_TOKENS)
        long = self.tokenizer.decode(self.tokenizer.encode(" ".join(self.texts[:200]))[:1900])
        yield self.writing("the first token after 1,900", [long], 1)

    def batches(self, texts: list[str]) -> Iterator[dict[str, torch.Tensor]]:
        """Texts of like length go together, so that there is little padding."""
        end, ordered = self.tokenizer.eos_token, sorted(texts, key=len)
        for first in range(0, len(texts), PEER_BATCH):
            framed = [end + text + end for text in ordered[first : first + PEER_BATCH]]
            batch = self.tokenizer(framed, return_tensors="pt", padding=True)
            yield {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    def scoring(self) -> Iterator[Line]:
        texts = self.texts[:SCORED_TEXTS]

        @torch.inference_mode()
        def theirs() -> float:
            return seconds_of(
                lambda: [self.model(**batch, use_cache=False).loss for batch in self.batches(texts)]
            )

        def ours() -> float:
            return seconds_of(
                lambda: output_of(*self.command("eval", self.run, "--data", self.file_of(texts)))
            )

        yield self.line(f"scoring {SCORED_TEXTS} texts", "seconds", ours, theirs)

    def tuning(self) -> Iterator[Line]:
        """Both keep fp32 weights and clip, and dlm also averages its weights. No first step counts."""
        model, texts = self.load(torch.float32).train(), iter(self.texts)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

        def step() -> int:
            batches = list(self.batches(list(itertools.islice(texts, TUNING_BATCH))))
            for batch in batches:
                with torch.autocast("cpu", torch.bfloat16, self.in_bf16):
                    loss = model(**batch, use_cache=False).loss
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            return sum(int(batch["attention_mask"][:, 1:].sum()) for batch in batches)

        def theirs() -> float:
            step()
            counts: list[int] = []
            seconds = seconds_of(lambda: counts.extend(step() for _ in range(TUNING_STEPS - 1)))
            return sum(counts) / seconds

        def ours() -> float:
            flags = f"--repeats {TUNING_STEPS - 1} --set train.batch={TUNING_BATCH} --no-peaks"
            return Profile(
                self.options, self.run, "--data", self.options.texts, *flags.split()
            ).tokens_per_second()

        yield self.line("fine-tuning", "tokens/s", ours, theirs, at_least=1.8)


def main() -> None:
    rows = {row.__name__: row for row in (Race.converting, Race.sampling, Race.scoring, Race.tuning)}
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
    with tempfile.TemporaryDirectory() as scratch:
        race = Race(options, Path(scratch))
        print_table(line for row in options.rows or rows for line in rows[row](race))


if __name__ == "__main__":
    main()
