"""One training step of the full clock, against numbers from Plaid's own program.

They are from `main` and `forward` in train.py of igul222/plaid at e7d5cf8, with its own schedule, model and
optimiser, on the CPU and without DDP. It had width 256, the tensors of `weights`, and no blocks, since those
differ by design. Its tanh units were set to dlm's first curve. It took one step on `TEXTS`, at its full rates
and with the prior half faded in. It spread the times itself, and its random draws were dlm's for `SEED`: the
noise, the times' offset, and the self-conditioned quarter's. Under this seed that quarter is every fourth
example in the order of time, as it always is in Plaid.
"""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.jobs import lines_of, sets
from tests.stories import write_lines

WORDS = ["<|endoftext|>", *"abcdefghijklmnopqrstuvw"]
TEXTS = ["cabbage", "kestrel", "harvest", "lantern", "thimble", "october", "pumpkin", "wedding"]
SEED = 9
KEYS = "model.layers=1 model.width=256 model.heads=4 model.dropout=0 model.logit_cap=0 clock.kind=full"
KEYS += " data.pack=false data.context=9 data.valid_share=0 train.batch=8 train.micro_batch=3"
KEYS += " train.warmup=0 train.clip=0 train.precision=fp32 train.samples=0"
LOSSES = {"diffusion": 4.263804, "reconstruction": 0.6708424, "prior": 0.001260807}
GRADIENT_OF_ENDS = [0.4944813, 0.1538843]
ENDS_AFTER = [-3.007, 5.984]  # from -3 and 6: a thousandth of decay, and Adam's step of 0.01
GRADIENT_NORMS = {
    "table": 3.567311,
    "latent_in.weight": 2.396056,
    "previous_in.weight": 0.1496698,
    "final_norm.gain": 0.6061013,
    "head.weight": 9.596198,
    "head.bias": 0.6040234,
}


def weights():
    """Those that both programs have. dlm's others are zero, so its block does nothing."""
    draw = np.random.RandomState(3)
    shapes = {"table": (24, 16), "latent_in.weight": (256, 16), "previous_in.weight": (256, 16)}
    shapes |= {"final_norm.gain": (1, 256), "head.weight": (24, 256), "head.bias": (1, 24)}
    return {
        name: (draw.randn(*shape) / shape[1] ** 0.5 + ("gain" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }


def test_the_losses_the_gradients_and_the_schedules_update_are_plaids(dlm, tmp_path):
    tokenizer = Tokenizer(models.WordPiece({word: i for i, word in enumerate(WORDS)}, unk_token="w"))
    tokenizer.add_special_tokens(WORDS[:1])
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    data = write_lines(tmp_path / "texts.txt", [" ".join(text) for text in TEXTS])
    flags, start, run = ["--data", data, "--seed", SEED], tmp_path / "start", tmp_path / "run"
    keys = sets(KEYS, f"data.tokenizer={tmp_path / 'tokenizer.json'} train.schedule_learning_rate=0")
    dlm("train", "clock-openwebtext", *flags, *keys, "--steps", 1, "--out", start)
    own = load_file(start / "model.safetensors")
    save_file(
        {name: w * ("schedule" in name) for name, w in own.items()} | weights(), start / "model.safetensors"
    )
    keys = sets("train.schedule_learning_rate=0.01 clock.prior_warmup=2")
    dlm("train", "--init", start, *flags, *keys, "--steps", 1, "--out", run)

    logged, after = lines_of(run / "metrics.jsonl")[0], load_file(run / "checkpoint.safetensors")
    assert {term: logged[f"{term}_loss"] for term in LOSSES} == pytest.approx(LOSSES, rel=2e-5)
    gradients = {name: after[f"adam.first.{name}"] / (1 - 0.9) for name in own}
    assert gradients["schedule.ends"][0] == pytest.approx(GRADIENT_OF_ENDS, rel=1e-4)
    assert {name: np.linalg.norm(gradients[name]) for name in weights()} == pytest.approx(
        GRADIENT_NORMS, rel=2e-5
    )
    assert after["schedule.ends"][0] == pytest.approx(ENDS_AFTER, rel=1e-6)
