"""Imported and exported checkpoints beside `transformers`. Needs scripts/requirements-judge.txt."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from tests.jobs import objects_in, pairs_in, recipe_of, sets
from tests.stories import train, write_lines

transformers = pytest.importorskip("transformers")

TOKENIZER = Path(__file__).parents[1] / "stored/format1_documents/tokenizer.json"
SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXTS = ["Tom found a red stone by the river, and took it home.", "It rained for 12 days."]
PLAIN = "model.logit_cap=0 train.precision=fp32"
LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
KINDS = {
    "llama": ("llama", torch.float32, {"rms_norm_eps": 1e-2, "num_key_value_heads": 4}),
    "llama 3": (
        "llama",
        torch.bfloat16,
        {"rope_parameters": {"rope_type": "llama3", "factor": 32.0, "rope_theta": 5e4, **LLAMA_3}},
    ),
    "qwen2": ("qwen2", torch.float16, {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", torch.bfloat16, {"head_dim": 24}),
}


@pytest.fixture
def texts(tmp_path):
    path = tmp_path / "texts.txt"
    path.write_text("\n".join(TEXTS) + "\n")
    return path


def convert(dlm, recipe, model, data, out, *settings):
    dlm(
        "train",
        recipe,
        "--init",
        model,
        "--data",
        data,
        "--steps",
        0,
        "--out",
        out,
        *sets("train.precision=fp32", *settings),
    )
    return out


@torch.no_grad()
def check_as_ar(dlm, run, model, texts, begin, end, vocabulary):
    def ids(text):
        return [begin, *map(int, dlm("tokenize", "--tokenizer", run, input=text + "\n").stdout.split())]

    def logits(tokens):
        return model(torch.tensor([tokens])).logits[0, :, :vocabulary]

    scores = dlm("eval", run, "--data", texts, "--each", "--json").stdout.splitlines()
    for text, score in zip(TEXTS, map(json.loads, scores), strict=True):
        targets = torch.tensor([*ids(text)[1:], end])
        expected = torch.nn.functional.cross_entropy(logits(ids(text)), targets, reduction="sum")
        assert score["total_nats"] == pytest.approx(float(expected), rel=1e-5)

    tokens = ids("Tom found a")
    for _ in range(16):
        tokens += [int(logits(tokens)[-1].argmax())] * (tokens[-1] != end)
    greedy = sets("sample.temperature=0 sample.max_tokens=16")
    written = json.loads(dlm("sample", run, "--prompt", "Tom found a", *greedy, "--json").stdout)["text"]
    decoder = transformers.PreTrainedTokenizerFast(tokenizer_file=str(run / "tokenizer.json"))
    assert "Tom found a" + written == decoder.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_random_checkpoint_in_shards_is_the_same_model(dlm, texts, tmp_path, kind):
    model_type, dtype, options = KINDS[kind]
    tokens = json.loads(TOKENIZER.read_text())
    vocabulary = len({*tokens["model"]["vocab"].values(), *(token["id"] for token in tokens["added_tokens"])})
    shape = {"hidden_size": 64, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=vocabulary + 5, **shape | {"num_key_value_heads": 2} | options
    )
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, "norm" in name, 0.25)
    model.to(dtype).save_pretrained(tmp_path / "model", max_shard_size="40KB")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 1
    shutil.copy(TOKENIZER, tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)

    run = convert(dlm, "ar-tiny", tmp_path / "model", texts, tmp_path / "run")
    begin, _, end = (token["id"] for token in tokens["added_tokens"])
    check_as_ar(dlm, run, model, texts, begin, end, vocabulary)

    again, tokenizer = exported(dlm, run)
    tokens = tokenizer(TEXTS[0], return_tensors="pt").input_ids
    assert tokens[0, 0] == begin and type(again) is type(model)
    torch.testing.assert_close(again(tokens).logits, model(tokens).logits[..., :vocabulary])


def exported(dlm, run):
    folder = run.with_name("exported")
    dlm("export", run, "--format", "transformers", "--out", folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def nats_after(model, prompt, target):
    logits = model(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="sum").item()


def check_writing(dlm, run, model, tokenizer, prompt, tokens):
    """Returns whether the text ended."""
    flags = ["--prompt", prompt, *sets("sample.temperature=0 sample.max_tokens=24"), "--json"]
    flags += ["--sampler", "ar"] * (recipe_of(run)["model"]["method"] != "ar")
    ours = json.loads(dlm("sample", run, *flags).stdout)
    theirs = model.generate(torch.tensor([tokens]), max_new_tokens=24)[0, len(tokens) :]
    assert ours["text"] == tokenizer.decode(theirs, skip_special_tokens=True)
    assert len(theirs) == ours["tokens"] + ours["ended"]
    return ours["ended"]


def ranked(dlm, run, question, answers):
    quiz = write_lines(run.with_name("quiz.jsonl"), [json.dumps({"q": question, "a": answers})])
    rows = dlm("eval", run, "--data", quiz, "--source", "q", "--target", "a", "--each", "--json").stdout
    return [row["next_token_total_nats"] for row in objects_in(rows)]


@pytest.mark.parametrize(("recipe", "network"), [("clock-tiny", "qwen2"), ("ar-tiny", "qwen3")])
def test_a_model_of_plain_text_writes_and_ranks_alike_when_exported(dlm, tmp_path, recipe, network):
    run = train(dlm, tmp_path, recipe, 60, *sets(f"model.network={network}", PLAIN))
    model, tokenizer = exported(dlm, run)
    prompt = tokenizer("My aunt").input_ids
    assert check_writing(dlm, run, model, tokenizer, "My aunt", prompt)
    answers = ["sold a red boat.", "kite, in 12 days"]
    targets = [tokenizer(f"My aunt {answer}").input_ids[len(prompt) :] for answer in answers]
    expected = [nats_after(model, prompt, target) for target in targets]
    assert ranked(dlm, run, "My aunt", answers) == pytest.approx(expected, rel=1e-4)


def test_a_model_of_pairs_is_exported_with_its_frame_as_a_template(dlm, pairs_file, tmp_path):
    settings = sets("model.network=llama model.aligned=false", PLAIN)
    run = train(dlm, tmp_path, "clock-tiny", 60, *pairs_in(pairs_file), *settings)
    model, tokenizer = exported(dlm, run)
    chat = [{"role": "user", "content": "red stone"}, {"role": "assistant", "content": "stone red"}]
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    check_writing(dlm, run, model, tokenizer, "red stone", prompt)
    target = tokenizer.apply_chat_template(chat, return_dict=False)[len(prompt) :]
    assert ranked(dlm, run, "red stone", ["stone red"]) == pytest.approx(
        [nats_after(model, prompt, target)], rel=1e-4
    )


@pytest.fixture(scope="module")
def smol():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {SMOL}")


def test_smollm2_is_the_same_model(dlm, smol, texts, tmp_path):
    check_as_ar(dlm, convert(dlm, "ar-tiny", SMOL, texts, tmp_path / "run"), smol, texts, 0, 0, 49152)


def test_smollm2_is_a_clock_model_with_no_training(dlm, smol, real_data, tmp_path):
    stories = [json.loads(line)[0] for line in (real_data / "rocstories/valid.json").read_text().splitlines()]
    (tmp_path / "train.txt").write_text("\n".join(stories[16:]))
    (tmp_path / "test.txt").write_text("\n".join(stories[:16]))

    def evaluated(window):
        run = convert(
            dlm, "clock-tiny", SMOL, tmp_path / "train.txt", tmp_path / window, f"clock.window={window}"
        )
        return json.loads(dlm("eval", run, "--data", tmp_path / "test.txt", "--error", 1, "--json").stdout)

    # Before training, a token is read out alike under any window, and a window of one scores them all.
    four, one = evaluated("4"), evaluated("1")
    bound = four["prior_nats"] + one["reconstruction_nats"] + four["diffusion_nats"]
    assert 0 < bound - four["next_token_nats"] < math.log(1.25)
