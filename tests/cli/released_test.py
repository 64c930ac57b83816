"""--init with MDLM and BD3LM as their authors release them, against numbers from the authors' code.

The numbers are from `BD3LM` in models/hf/modeling_bd3lm.py of kuleshov-group/bd3lms at 1c3e8f4, in fp32
with sdpa, given the weights of `checkpoint`. For MDLM it had `cross_attn` off. The bound is that of `TEXT`,
with dlm's first two draws of masks for seed 5. The texts are greedy: each call reveals the surest mask.
"""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.jobs import recipe_of, sets
from tests.stories import write_lines

WORDS = ["<|endoftext|>", *"abcdefghijklmnopqrstuvw"]
TEXT = "c a b b a g e f i e l d s a"  # with its begin and end, it fills a row
CONFIG = {
    "vocab_size": len(WORDS) + 1,
    "model_length": 16,
    "hidden_dim": 32,
    "cond_dim": 8,
    "n_blocks": 2,
    "n_heads": 2,
    "time_conditioning": False,
}
OWN = {"bd3lm": {"block_size": 4, "cross_attn": True, "var_min": True}, "mdlm": {}}
NATS = {"bd3lm": 4.789409, "mdlm": 4.492409}
AFTER_F_A_C_E_D = {"bd3lm": "d d d d d d d d s s", "mdlm": "d d d d d d s s d q"}
FILLED = "h a h s e d s g"


def checkpoint(folder, method, **changes):
    """Every tensor is random, since adaLN and the head start at zero."""
    layers = {"sigma_map.mlp.0": (8, 256), "sigma_map.mlp.2": (8, 8), "output_layer.linear": (25, 32)}
    layers |= {"output_layer.adaLN_modulation": (64, 8)}
    shapes = {"vocab_embed.embedding": (25, 32), "output_layer.norm_final.weight": (32,)}
    for block in ("blocks.0.", "blocks.1."):
        layers |= {
            block + "adaLN_modulation": (192, 8),
            block + "mlp.0": (128, 32),
            block + "mlp.2": (32, 128),
        }
        shapes |= {block + "attn_qkv.weight": (96, 32), block + "attn_out.weight": (32, 32)}
        shapes |= {block + "norm1.weight": (32,), block + "norm2.weight": (32,)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    draw, tensors = np.random.RandomState(3), {}
    for name, shape in sorted(shapes.items()):
        gain = 4 if "attn" in name or "embed" in name else 1  # or the texts would be one letter throughout
        values = draw.randn(*shape) * (gain * shape[1] ** -0.5 if shape[1:] else 0.2) + ("norm" in name)
        tensors[f"backbone.{name}"] = values.astype(np.float32)
    tensors["backbone.output_layer.linear.bias"][0] = -6  # so that texts go on
    tensors["backbone.rotary_emb.inv_freq"] = 1e4 ** -(np.arange(8, dtype=np.float32) / 8)
    if method == "bd3lm":
        tensors |= {f"sampling_eps_{end}": np.array(0.5, np.float32) for end in ("min", "max")}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": method} | CONFIG | OWN[method] | changes))
    tokenizer = Tokenizer(models.WordPiece({word: i for i, word in enumerate(WORDS)}, unk_token="w"))
    tokenizer.add_special_tokens(WORDS[:1])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def convert(dlm, tmp_path):
    def run(recipe, model, *flags, **options):
        flags = [*flags, "--steps", 0, *sets("train.precision=fp32"), "--out", tmp_path / "run"]
        return dlm("train", recipe, "--init", model, *flags, **options)

    return run


@pytest.mark.parametrize("method", OWN)
def test_the_bound_and_the_texts_are_the_authors(dlm, convert, tmp_path, method):
    convert(f"{method}-tiny", checkpoint(tmp_path / "model", method))
    run, data = tmp_path / "run", write_lines(tmp_path / "text.txt", [TEXT])
    result = json.loads(dlm("eval", run, "--data", data, "--seed", 5, "--error", 1, "--json").stdout)
    assert result["nats"] == pytest.approx(NATS[method], rel=1e-5)
    greedy = ["--eta", 1, *sets("sample.temperature=0")]
    assert (
        dlm("sample", run, "--prompt", "f a c e d", *greedy).stdout
        == f"f a c e d {AFTER_F_A_C_E_D[method]}\n"
    )
    if method == "mdlm":
        assert (
            dlm("sample", run, "--prompt", "_ a _ _ e d _ g", "--gap", "_", *greedy).stdout == FILLED + "\n"
        )


def test_an_mdlm_is_fine_tuned_as_a_bd3lm(dlm, tmp_path):
    data = write_lines(tmp_path / "text.txt", [TEXT, TEXT[2:], TEXT[4:]])
    flags = [
        "--data",
        data,
        "--steps",
        30,
        *sets("masked.block=3 train.log_every=10 train.learning_rate=3e-3"),
    ]
    dlm(
        "train",
        "bd3lm-tiny",
        "--init",
        checkpoint(tmp_path / "model", "mdlm"),
        *flags,
        "--out",
        tmp_path / "run",
    )
    masked = recipe_of(tmp_path / "run")["masked"]
    assert (masked["block"], masked["as_authors"], masked["joint_weight"]) == (3, True, 0)
    assert (
        json.loads(dlm("eval", tmp_path / "run", "--data", data, "--json").stdout)["nats"] < NATS["mdlm"] - 1
    )


@pytest.mark.parametrize(
    "recipe, changes, message",
    [
        ("bd3lm-tiny", {"time_conditioning": True}, "config.json: time_conditioning: true is not supported"),
        ("bd3lm-tiny", {"vocab_size": 24}, "config.json: vocab_size must be 25"),
        ("bd3lm-tiny", {"cond_dim": 4}, "adaLN_modulation.weight is [192, 8]"),
        ("bd3lm-tiny", {"n_blocks": 1}, "has no place in the network"),
        ("clock-tiny", {}, 'its model.method is "bd3lm", not "clock"'),
    ],
)
def test_what_would_compute_otherwise_is_refused(convert, tmp_path, recipe, changes, message):
    assert message in convert(recipe, checkpoint(tmp_path / "model", "bd3lm", **changes), status=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_model_without_a_tokenizer_has_gpt2s(dlm, convert, tmp_path):
    model = checkpoint(tmp_path / "model", "bd3lm", vocab_size=50258)
    (model / "tokenizer.json").unlink()
    tensors = load_file(model / "model.safetensors")
    grown = {name: np.resize(t, (50258, *t.shape[1:])) for name, t in tensors.items() if t.shape[:1] == (25,)}
    save_file(tensors | grown, model / "model.safetensors")
    try:
        dlm("tokenize", "--tokenizer", "openai-community/gpt2", input="")
    except AssertionError:
        pytest.skip("GPT-2's tokenizer cannot be downloaded")
    convert("bd3lm-tiny", model)
    assert dlm("tokenize", "--tokenizer", tmp_path / "run", input="Hello world\n").stdout == "15496 995\n"
