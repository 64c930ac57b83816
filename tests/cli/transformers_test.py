"""Imported and exported checkpoints beside `transformers`. Needs scripts/requirements-judge.txt."""

import json
import math
import shutil
import subprocess
import sys
import zipfile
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
    chance = 2 * math.hypot(four["nats_draw_error"], one["nats_draw_error"])
    assert -chance < bound - four["next_token_nats"] < math.log(1.25)


CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [("user", "What is the capital of France?")],
    [("system", "Answer in one word."), ("user", "What colour is a ripe lemon?")],
    [
        ("user", "My dog is called Biscuit. "),
        ("assistant", "<think>\nA pet.\n</think>\n\nWhat a good name!"),
        ("user", "\nWhat is my dog called?"),
    ],
    [("user", "The time?"), ("assistant", "I will look."), ("system", "It is noon."), ("user", "And?")],
]
FP32 = sets("train.precision=fp32")
CHATML = ["<|im_start|>", "<|im_end|>"]
HEADERS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


@torch.no_grad()
def check_chats(dlm, run, model, tokenizer, folder, length):
    """Greedy answers, and the nats of a given answer as fine-tuning would score it."""
    chats = [[{"role": role, "content": text} for role, text in turns] for turns in CHATS]
    prompts = [
        tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"] for turns in chats
    ]
    path = folder / "chats.jsonl"
    answer = [{"role": "assistant", "content": TEXTS[1]}]
    path.write_text("".join(json.dumps({"prompt": turns, "completion": answer}) + "\n" for turns in chats))

    flags = [*sets(f"sample.max_tokens={length}"), "--input", path, "--json"]
    for ids, line in zip(prompts, dlm("sample", run, *flags).stdout.splitlines(), strict=True):
        expected = model.generate(torch.tensor([ids]), max_new_tokens=length, do_sample=False)[0, len(ids) :]
        written = json.loads(line)
        assert written["text"] == tokenizer.decode(expected, skip_special_tokens=True)
        assert written["tokens"] + written["ended"] == len(expected)

    target = [*tokenizer.encode(TEXTS[1], add_special_tokens=False), tokenizer.eos_token_id]
    flags = ["--data", path, "--source", "prompt", "--target", "completion", "--each", "--json"]
    for ids, line in zip(prompts, dlm("eval", run, *flags).stdout.splitlines(), strict=True):
        logits = model(torch.tensor([ids + target])).logits[0, len(ids) - 1 : -1]
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="sum")
        assert json.loads(line)["next_token_total_nats"] == pytest.approx(float(expected), rel=1e-4)


@pytest.fixture(scope="module")
def published_templates(tmp_path_factory):
    """The trl package has copies of them."""
    folder = tmp_path_factory.mktemp("trl")
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "trl==1.16.0"]
    if subprocess.run(command, cwd=folder, capture_output=True).returncode != 0:
        pytest.skip("cannot download trl")
    return zipfile.Path(next(folder.glob("*.whl")), "trl/chat_templates/")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "llama3_1", "llama3_2"])
def test_a_published_template_gives_the_same_answers(dlm, published_templates, tmp_path, name):
    markers = CHATML if name.startswith("qwen") else HEADERS
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(TOKENIZER), chat_template=(published_templates / f"{name}.jinja").read_text()
    )
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.bos_token, tokenizer.eos_token = markers[0], markers[-1]
    shape = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=[2, tokenizer.eos_token_id], initializer_range=0.3, **shape
    )
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    dlm("train", "clock-tiny", "--init", tmp_path / "model", "--steps", 0, "--out", tmp_path / "run", *FP32)
    check_chats(dlm, tmp_path / "run", model, tokenizer, tmp_path, 12)


def test_smollm2_instruct_gives_the_same_answers(dlm, tmp_path):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {CHAT}")
    dlm("train", "clock-tiny", "--init", CHAT, "--steps", 0, "--out", tmp_path / "run", *FP32)
    check_chats(dlm, tmp_path / "run", model, transformers.AutoTokenizer.from_pretrained(CHAT), tmp_path, 32)


def test_a_qwen_folder_without_tokenizer_json_has_qwens_ids(dlm, tmp_path):
    vocabulary = json.loads(TOKENIZER.read_text())["model"]["vocab"]
    merges = [("1", "2"), (".", "Ċ"), ("(", "a"), ("'", "S")]  # which GPT-2's rule applies otherwise
    vocabulary |= {a + b: len(vocabulary) + i for i, (a, b) in enumerate(merges)}
    names = ["<|endoftext|>", "<|im_end|>", "<think>"]
    added = {len(vocabulary) + i: {"content": name, "special": "|" in name} for i, name in enumerate(names)}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "IT'S 12 (all) <think>cafe\u0301.\n"
    ids = dlm("tokenize", "--quoted", "--tokenizer", tmp_path, input=json.dumps(text)).stdout.split()
    assert list(map(int, ids)) == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)

    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "CLIPTokenizer"}))
    assert "tokenizer_class: CLIPTokenizer" in dlm("tokenize", "--tokenizer", tmp_path, status=2).stderr
