"""Starting from a next-token model: a published checkpoint, or one of our own runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.jobs import outcome, pairs_in, recipe_of, sets

TOKENIZER = Path(__file__).parents[1] / "stored/format1_documents/tokenizer.json"
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
LAYER = {
    "input_layernorm": [32],
    "post_attention_layernorm": [32],
    "self_attn.q_proj": [32, 32],
    "self_attn.k_proj": [16, 32],
    "self_attn.v_proj": [16, 32],
    "self_attn.o_proj": [32, 32],
    "mlp.gate_proj": [24, 32],
    "mlp.up_proj": [24, 32],
    "mlp.down_proj": [32, 24],
}
NORM = "model.norm.weight"


def write_model(folder, config=None, tensors=None):
    """A tensor that is given as None is left out."""
    shapes = {f"model.layers.0.{name}.weight": shape for name, shape in LAYER.items()}
    shapes |= {"model.embed_tokens.weight": [400, 32], NORM: [32]}
    draw = np.random.default_rng(1)
    weights = {name: draw.normal(len(shape) == 1, 0.2, shape).astype("f4") for name, shape in shapes.items()}
    folder.mkdir()
    kept = {name: values for name, values in (weights | (tensors or {})).items() if values is not None}
    save_file(kept, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | (config or {})))
    shutil.copy(TOKENIZER, folder)
    return folder


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def train(dlm, pairs_file, tmp_path):
    def start(out, *words, status=0):
        common = [*pairs_in(pairs_file), "--threads", 1, "--out", tmp_path / out]
        result = dlm("train", *words, *common, status=status)
        return result.stderr if status else tmp_path / out

    return start


def nats(dlm, run):
    return json.loads(dlm("eval", run, "-n", 2, *sets("sample.max_tokens=1"), "--json").stdout)


@pytest.mark.parametrize("source", ["published", "our own"])
def test_a_conversion_is_the_next_token_model_with_a_denoiser_around_it(dlm, train, model, source):
    own = sets("model.layers=2 model.width=32 data.vocabulary=300 train.warmup=2 train.valid_rows=0")
    is_published = source == "published"
    ar = train("ar", "ar-tiny", *(["--init", model, "--steps", 0] if is_published else [*own, "--steps", 30]))
    parent = model if is_published else ar
    clock = train("clock", "clock-tiny", "--init", parent, "--steps", 0)
    assert nats(dlm, clock)["next_token_nats"] == pytest.approx(nats(dlm, ar)["nats"], rel=1e-6)
    greedy = ["--prompt", "red stone", *sets("sample.max_tokens=9")]
    text = dlm("sample", ar, *greedy).stdout
    assert dlm("sample", clock, *greedy, "--sampler", "ssd").stdout == text
    # In a block of one, each mask is read from the clean row before it.
    masked = train("masked", "bd3lm-tiny", "--init", parent, "--steps", 0, *sets("masked.block=1"))
    assert nats(dlm, masked)["nats"] == pytest.approx(nats(dlm, ar)["nats"], rel=1e-5)
    assert dlm("sample", masked, *greedy).stdout == text


@pytest.mark.parametrize("fault", ["is missing", "not finite"])
def test_a_run_with_bad_weights_is_not_converted(train, model, tmp_path, fault):
    path = train("ar", "ar-tiny", "--init", model, "--steps", 0) / "model.safetensors"
    weights = load_file(path)
    embeddings = weights.pop("embedding.weight")
    save_file(weights | ({} if fault == "is missing" else {"embedding.weight": embeddings * np.nan}), path)
    message = train("clock", "clock-tiny", "--init", path.parent, "--steps", 0, status=2)
    assert "embedding.weight" in message and fault in message and not (tmp_path / "clock").exists()


def test_only_a_trained_model_pays_for_noisy_windows(dlm, train, tmp_path, pairs_file):
    shapes = {"gate": (900, 32), "up": (900, 32), "down": (32, 900)}  # beside which the embeddings are cheap
    mlp = {
        f"model.layers.0.mlp.{name}_proj.weight": np.full(shape, 0.1, "f4") for name, shape in shapes.items()
    }
    model = write_model(tmp_path / "model", {"intermediate_size": 900}, mlp)

    def ops(steps):
        run = train(str(steps), "clock-tiny", "--init", model, "--steps", steps)
        keys = sets("sample.temperature=1 sample.max_tokens=9 sample.min_tokens=9")
        lines = dlm(
            "profile", run, "--data", pairs_file, "--sample", "--no-peaks", "--repeats", 1, "--json", *keys
        )
        return {line.get("op") for line in map(json.loads, lines.stdout.splitlines())}

    assert "smooth" in ops(2) - ops(0)


def test_the_new_parameters_come_from_the_embeddings_and_the_data(dlm, train, model, pairs):
    flags = ["--init", model, "--steps", 0, *sets("data.valid_share=0")]
    weights = load_file(train("clock", "clock-tiny", *flags) / "model.safetensors")
    embeddings = weights["embedding.weight"].astype("f8")
    targets = dlm(
        "tokenize", "--tokenizer", model, input="".join(f"{target}\n" for _, target in pairs)
    ).stdout
    end = json.loads(TOKENIZER.read_text())["added_tokens"][-1]["id"]
    counts = 0.1 + np.bincount([*map(int, targets.split()), *[end] * len(pairs)], minlength=len(embeddings))
    unigram = counts / counts.sum()
    np.testing.assert_allclose(np.exp(weights["unigram.bias"][0]), unigram, rtol=1e-5)
    mask = load_file(train("masked", "bd3lm-tiny", *flags) / "model.safetensors")["mask.bias"]
    np.testing.assert_allclose(mask[0], unigram @ embeddings, atol=1e-6)

    def unit(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    directions = unit(embeddings - embeddings.mean(0))
    table = unit(directions @ np.linalg.svd(directions)[2][:16].T)
    np.testing.assert_allclose(weights["table"] @ weights["table"].T, table @ table.T, atol=1e-3)
    assert not any(weights[f"{name}.weight"].any() for name in ("own_row", "latent_in", "level_in"))


def test_settings_suit_the_weights_unless_the_user_chose_them(train, model):
    recipe = recipe_of(train("a", "clock-tiny", "--init", model, "--stop-at", 1, *sets("train.warmup=7")))
    settings = [recipe["train"][key] for key in ("learning_rate", "muon", "steps", "warmup")]
    assert settings == [3e-4, 0, 300, 7] and recipe["run"]["pretrained"] == str(model)
    assert (recipe["model"]["dropout"], recipe["clock"]["prior_warmup"]) == (0, 0)
    assert (recipe["sample"]["updates"], recipe["sample"]["stagger"]) == (0, True)
    assert recipe["clock"]["guess_weight"] == 16


def test_every_way_to_the_same_fine_tuning_gives_the_same_bytes(dlm, train, model, tmp_path):
    short = ["--steps", 3, *sets("train.valid_rows=0 train.samples=0")]
    direct = train("direct", "clock-tiny", "--init", model, *short)
    parts = train("parts", "clock-tiny", "--init", model, *short, "--stop-at", 1)
    dlm("train", direct / "recipe.toml", "--threads", 1, "--out", tmp_path / "again")
    converted = train("converted", "clock-tiny", "--init", model, "--steps", 0)
    shutil.rmtree(model)
    dlm("train", "--resume", parts, "--threads", 1)
    others = [parts, tmp_path / "again", train("b", "--init", converted, *short)]
    for other in [*others, train("c", "clock-tiny", "--init", converted, *short)]:
        assert outcome(other) == outcome(direct), other.name
    profile = dlm("profile", converted, "--shape", "prompt=2,target=4", "--no-peaks", "--repeats", 1).stdout
    assert f"vocabulary={len(load_file(direct / 'model.safetensors')['embedding.weight'])}" in profile


def test_a_published_model_is_not_fine_tuned_on_the_built_in_task(dlm, model, tmp_path):
    assert (
        "--data FILE" in dlm("train", "ar-tiny", "--init", model, "--out", tmp_path / "run", status=2).stderr
    )


def test_other_ways_to_store_a_model_give_the_same_weights(train, model, tmp_path):
    stored = load_file(model / "model.safetensors")
    table, head = stored["model.embed_tokens.weight"], stored["model.embed_tokens.weight"][::-1].copy()

    def converted(name, config, tensors):
        folder = write_model(tmp_path / name, config, tensors)
        run = train(f"{name}-run", "ar-tiny", "--init", folder, "--steps", 0)
        return {name: values.tobytes() for name, values in load_file(run / "model.safetensors").items()}

    tied = converted("tied", {}, {})
    assert converted("head", {}, {"model.embed_tokens.weight": None, "lm_head.weight": table}) == tied
    assert converted("both", {}, {"lm_head.weight": table}) == tied
    compiled = dict.fromkeys(stored) | {f"_orig_mod.{name}": values for name, values in stored.items()}
    assert converted("compiled", {}, compiled) == tied
    untied = converted("untied", {"tie_word_embeddings": False}, {"lm_head.weight": head})
    assert converted("own", {}, {"lm_head.weight": head}) == untied != tied


def test_a_pickled_model_is_refused_with_the_remedy(train, model):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    errors = train("run", "ar-tiny", "--init", model, "--steps", 0, status=2)
    assert "pytorch_model.bin is not read" in errors and "save_pretrained" in errors


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "gpt2"}, {}, "model_type: gpt2 is not supported; llama, qwen2 and qwen3 are"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "LlamaForSequenceClassification is not"),
        ({"hidden_act": "gelu"}, {}, 'hidden_act: "gelu" is not supported'),
        ({"attention_bias": True}, {}, "attention_bias: true is not supported"),
        ({"use_sliding_window": True}, {}, "use_sliding_window: true is not"),
        ({"layer_types": ["sliding_attention"]}, {}, "layer_types: sliding_attention is not"),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config: {"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, {}, "rope_scaling: yarn is not supported"),
        ({"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 2}}, {}, "low_freq_factor: 2 is not"),
        ({"rope_theta": None}, {}, "rope_theta: must be a number"),
        ({"hidden_size": None}, {}, "hidden_size: must be a number"),
        ({"num_hidden_layers": 0}, {}, "num_hidden_layers, as model.layers=0: model.layers must be"),
        ({"num_attention_heads": 5}, {}, "model.heads must divide model.width"),
        ({"num_key_value_heads": 4}, {}, "k_proj.weight is [16, 32], but config.json and the tokenizer need"),
        ({"tie_word_embeddings": False}, {}, "has no tensor lm_head.weight"),
        ({}, {"model.layers.0.mlp.up_proj.bias": np.zeros(24, "f4")}, "up_proj.bias has no place"),
        ({}, {"model.embed_tokens.weight": np.zeros((9, 32), "f4")}, "embed_tokens.weight is [9, 32]"),
        ({}, {NORM: None}, f"has no tensor {NORM}"),
        ({}, {NORM: np.zeros(32, "i1")}, "I8 is not F32, F16 or BF16"),
        ({}, {NORM: np.full(32, np.nan, "f2")}, "not finite"),
    ],
)
def test_another_architecture_or_option_is_refused_by_name(train, tmp_path, config, tensors, message):
    model = write_model(tmp_path / "model", config, tensors)
    errors = train("run", "ar-tiny", "--init", model, "--steps", 0, status=2)
    assert message in errors.splitlines()[-1] and str(model) in errors and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("clock-tiny --init model --set model.layers=4", "whose model.layers is 1, not 4"),
        ("clock-tiny --init model --set data.tokenizer=gpt2", "data.tokenizer has no effect"),
        ("smoothie-tiny --init model", "this method cannot start from a next-token model"),
        ("--init model", "give a recipe too"),
        ("ar-tiny --init .", "it has no recipe.toml or config.json"),
        ("ar-tiny --init model --steps 0 --dry-run", "a conversion has no steps"),
        ("ar-tiny --steps 0", "needs --init"),
    ],
)
def test_a_start_that_cannot_be_made_is_refused(dlm, model, words, message):
    errors = dlm("train", *words.split(), "--out", "run", status=2, cwd=model.parent).stderr
    assert message in errors and errors.count("\n") == 1
