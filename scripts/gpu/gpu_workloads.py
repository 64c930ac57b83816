"""The models that `make gpu-check` runs, all on random rows. A rehearsal has a small form of each."""

from dataclasses import dataclass, replace


def settings(text: str) -> list[str]:
    return [word for assignment in text.split() for word in ("--set", assignment)]


@dataclass(frozen=True)
class Workload:
    recipe: str
    vocabulary: int
    keys: str  # over the recipe's
    small: str  # over those, in a rehearsal

    def changed(self, keys: str) -> "Workload":
        return replace(self, keys=f"{self.keys} {keys}")

    def shrunk(self) -> "Workload":
        keys = f"model.width=64 model.hidden=64 train.batch=2 train.micro_batch=1 {self.small}"
        return replace(self.changed(keys), vocabulary=100)

    @property
    def shape(self) -> str:
        return f"vocabulary={self.vocabulary}"

    @property
    def arguments(self) -> list[str]:
        return [self.recipe, "--shape", self.shape, *settings(self.keys)]


SMALL_CLOCK = "model.layers=1 model.heads=1 data.context=16 clock.window=4"
SMALL_SMOOTHIE = "model.layers=2 model.heads=1 smoothie.self_conditioning_layers=1 data.target_length=7"
SMALL_GROUPS = f"{SMALL_CLOCK} model.heads=2 model.kv_heads=1"
# What `dlm train --init` makes of a next-token model.
CONVERTED = (
    "model.shifted=true model.tied=true model.dropout=0 model.logit_cap=0"
    " clock.soft_input=true clock.guess_weight=1"
)
QWEN3 = "model.network=qwen3 model.width=1024 model.hidden=3072"
QWEN3 += " model.heads=16 model.kv_heads=8 model.head_size=128"
LLAMA = (
    "model.network=llama model.layers=16 model.width=2048 model.heads=32 model.kv_heads=8 model.hidden=8192"
)

CLOCK = Workload("clock-openwebtext", 50257, "", SMALL_CLOCK)
SMOOTHIE = Workload("smoothie-rocstories", 28996, "", SMALL_SMOOTHIE)
XSUM = Workload(
    "smoothie-xsum", 28996, "", f"{SMALL_SMOOTHIE} smoothie.encoder_layers=1 data.source_length=9"
)
ONE_BILLION = Workload(CLOCK.recipe, 128256, f"{CONVERTED} {LLAMA} train.micro_batch=8", SMALL_GROUPS)

# Two layers have every shape of the whole. Each step has a large micro-batch, and then a short one.
COMPARED = {
    "Clock": CLOCK.changed("model.layers=2 train.batch=9 train.micro_batch=8"),
    "Smoothie": XSUM.changed("model.layers=2 smoothie.encoder_layers=1 train.batch=65 train.micro_batch=64"),
    "heads of 128": Workload(
        CLOCK.recipe,
        151936,
        f"{CONVERTED} {QWEN3} model.layers=2 train.batch=3 train.micro_batch=2",
        SMALL_GROUPS,
    ),
}
