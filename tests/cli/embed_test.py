"""dlm embed beside numpy and the standard packages, and the tables that runs keep."""

import gzip
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from tests.jobs import objects_in, outcome, pairs_in, run, sets, skip_without_mpi

GLOVE = "the 0.1 0.2 -0.3\ncat 1.5 0 2e-1\ndog 1.25 0.1 0.25\n, -1 0.5 0.5\ncafé 0 -2 1\n"
RAW = sets("embeddings.standardise=none")
WORDS = ["[unused1]", "[unused2]", *(f"w{i}" for i in range(30))]
ROWS = len(WORDS) + 4  # with the unknown token and the three special ones


@pytest.fixture
def embed(dlm, tmp_path):
    """Writes tmp_path/out, and returns its table and tokens."""

    def write(*arguments, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        dlm("embed", *arguments, "--threads", 1, "--out", tmp_path / "out", **options)
        stored = load_file(tmp_path / "out/embeddings.safetensors")
        return stored["embeddings"], stored["tokens"]

    return write


@pytest.fixture
def refusal(dlm):
    def message(*arguments):
        errors = dlm(*arguments, status=2).stderr
        assert errors.count("dlm: ") == 1
        return errors.splitlines()[-1]

    return message


def written(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.fixture(scope="module")
def word_tokenizer(dlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    dlm("embed", "-", "--out", folder, input="".join(f"{word} 1 {i}\n" for i, word in enumerate(WORDS)))
    return folder / "tokenizer.json"


@pytest.fixture
def model(word_tokenizer, tmp_path):
    """A model's folder, and its embeddings: with two spare rows, and [unused] rows far from the others."""
    folder = tmp_path / "model"
    folder.mkdir()
    shutil.copy(word_tokenizer, folder)
    values = torch.randn(ROWS + 2, 12, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 13) + 3
    values[:2] += 100
    values[5, :3] = torch.tensor([1e-6, -0.0, -6e-5])  # subnormal in F16
    save_file(
        {"bert.position_embeddings.weight": -values, "bert.word_embeddings.weight": values},
        folder / "model.safetensors",
    )
    return folder, values


def standardised(table, axis=None, rows=slice(2, None)):
    table = table.astype(np.float64)
    return (table - table[rows].mean(axis)) / table[rows].std(axis)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_models_numbers_are_read_exactly(embed, model, dtype):
    folder, values = model
    save_file({"wte.weight": values.to(dtype)}, folder / "model.safetensors")
    table, tokens = embed(folder, *RAW)
    assert np.array_equal(table, values.to(dtype).float()[:ROWS]) and list(tokens) == list(range(ROWS))


def test_a_sharded_model_is_read_through_its_index(embed, refusal, model):
    folder, values = model
    (folder / "model.safetensors").rename(folder / "part-2.safetensors")
    index = folder / "model.safetensors.index.json"
    parts = {"a.weight": "absent.safetensors", "bert.word_embeddings.weight": "part-2.safetensors"}
    index.write_text(json.dumps({"weight_map": parts}))
    assert np.array_equal(embed(folder, *RAW)[0], values[:ROWS])
    index.write_text(json.dumps({"weight_map": {"wte.weight": "../model/part-2.safetensors"}}))
    assert "must map to a file beside it" in refusal("embed", folder)


@pytest.mark.parametrize(("how", "axis"), [("scalar", None), ("feature", 0)])
def test_standardising_leaves_out_the_unused_rows(embed, model, how, axis):
    table, _ = embed(model[0], "--set", f"embeddings.standardise={how}")
    np.testing.assert_allclose(table, standardised(model[1][:ROWS].numpy(), axis), atol=1e-5)


def test_a_smaller_width_is_the_principal_components(embed, model):
    table, _ = embed(model[0], "--width", 5, *RAW)
    centred = model[1][:ROWS].numpy() - model[1][2:ROWS].numpy().mean(0)
    expected = centred @ np.linalg.svd(centred[2:])[2][:5].T
    np.testing.assert_allclose(table, expected * np.sign((table * expected).sum(0)), atol=2e-3)


def test_a_cut_keeps_the_corpus_tokens_and_the_special_ones(embed, model, tmp_path):
    corpus = written(tmp_path / "corpus.txt", "w7 w3\nw3 w20\n")
    table, tokens = embed(model[0], "--data", corpus, "--cut", *RAW, "--set", "data.valid_share=0")
    assert list(tokens) == [5, 9, 22, ROWS - 3, ROWS - 2, ROWS - 1]
    assert np.array_equal(table, model[1][tokens])


def test_neighbours_are_the_greatest_cosines(dlm, model):
    output = dlm("embed", model[0], "--neighbours", "W4", "-n", 3, "--json").stdout
    found = objects_in(output)
    table = standardised(model[1][:ROWS].numpy())
    cosines = table @ table[6] / np.linalg.norm(table, axis=1) / np.linalg.norm(table[6])
    assert [line["token"] for line in found] == list(np.argsort(-cosines)[1:4])
    for line in found:
        assert line["cosine"] == pytest.approx(cosines[line["token"]], abs=1e-5)
        assert line["squared_distance"] == pytest.approx(((table[line["token"]] - table[6]) ** 2).sum(), 1e-4)


def test_collapsed_rows_are_measured_and_a_random_share_parts_them(dlm, model):
    folder, values = model
    values[10:20] = values[10] + 0.01 * values[20:30]
    save_file({"wte.weight": values}, folder / "model.safetensors")
    result = dlm("embed", folder, "--json")
    table = values[:ROWS].numpy()
    distances = ((table[2:, None] - table) ** 2).sum(2) + 1e9 * np.eye(ROWS)[2:]
    nearest = np.sort(distances.min(1)) / (2 * table[2:].var(0).sum())
    summary = json.loads(result.stdout)
    assert summary["nearest_median"] == pytest.approx(nearest[len(nearest) // 2], 1e-3)
    assert summary["collapsed_share"] == pytest.approx(10 / (ROWS - 2)) and "warning: 29%" in result.stderr
    assert "warning" not in dlm("embed", folder, "--set", "embeddings.random_share=0.5").stderr


def test_a_learned_table_is_the_svd_of_the_positive_pmi(embed, word_tokenizer, tmp_path):
    draw = np.random.default_rng(0)
    lines = [2 + np.cumsum(draw.integers(1, 6, 12)) % 30 for _ in range(300)]
    corpus = written(
        tmp_path / "corpus.txt", "".join(" ".join(WORDS[i] for i in line) + "\n" for line in lines) * 200
    )
    counts = np.zeros((ROWS, ROWS))
    for line in lines:
        row = np.array([ROWS - 3, *line, ROWS - 1])
        for distance in (1, 2):
            np.add.at(counts, (row[distance:], row[:-distance]), 1 / distance)
    counts += counts.T
    totals = counts.sum(1) + 1e-30
    pmi = np.log(np.maximum(counts / totals[:, None] / (totals**0.75 / (totals**0.75).sum()), 1))
    u, sigma, _ = np.linalg.svd(pmi)
    expected = (u * np.sqrt(sigma))[2:32, :20]
    expected -= expected.mean(0)
    plain = sets("embeddings.random_share=0 embeddings.norms=kept data.valid_share=0")
    table = embed("--data", corpus, "--tokenizer", word_tokenizer, "--width", 20, *plain, *RAW)[0][2:32]
    # A token that occurs 24,000 times is turned by about 0.01 at random, and keeps its length.
    np.testing.assert_allclose((table**2).sum(1), (expected**2).sum(1), atol=1e-3)
    np.testing.assert_allclose(table @ table.T, expected @ expected.T, atol=0.05)


@pytest.mark.parametrize("learner", ["ppmi", "glove"])
def test_tokens_that_never_occur_get_rows_of_their_own(embed, pairs_file, learner):
    table, _ = embed(*pairs_in(pairs_file), "--learner", learner)
    products = table @ table.T / 128
    assert (table.mean(), table.std()) == pytest.approx((0, 1), abs=1e-4)
    assert np.allclose(products.diagonal(), 1, atol=0.02) and np.triu(products, 1).max() < 0.7


def test_the_held_out_text_has_no_say(embed, word_tokenizer, tmp_path):
    learn = ["--data", written(tmp_path / "a.txt", "w1 w2 w3\nw3 w2\n"), "--tokenizer", word_tokenizer]
    tables = [
        embed(*learn, "--set", f"data.valid={written(tmp_path / 'b.txt', text)}")[0]
        for text in ("w1 w9", "w2 w3")
    ]
    assert np.array_equal(*tables)


@pytest.mark.parametrize(
    "content",
    [
        GLOVE,
        "5 3\n" + GLOVE.replace("\n", " \n"),
        "\ufeff" + GLOVE.replace("\n", "\r\n") + "\r\n",
        gzip.compress(GLOVE.rstrip().encode(), mtime=0),
        GLOVE.replace(" ", "\t").replace("1.5", "+1.5") + "cat 9 9 9\n",
    ],
    ids=["plain", "word2vec", "windows", "gzip", "tabs and a repeat"],
)
def test_glove_files_in_their_usual_forms(embed, tmp_path, content):
    table, _ = embed(written(tmp_path / "vectors", content), *RAW)
    assert np.array_equal(table[:5], np.float32([line.split()[1:] for line in GLOVE.splitlines()]))
    assert len(table) == 9 and np.allclose(np.linalg.norm(table[5:], axis=1) ** 2, (table[:5] ** 2).sum() / 5)


def test_a_glove_file_gets_a_standard_tokenizer(dlm, embed, refusal, tmp_path):
    table, _ = embed(written(tmp_path / "v.txt", GLOVE + ". . . 1 2 3\nroute 66 0.5 0.5 0.5\n"), *RAW)
    assert table[5:7].tolist() == [[1, 2, 3], [0.5] * 3]
    text = "The cat, cats CAFÉ"
    assert dlm("tokenize", "--tokenizer", tmp_path / "out", input=text).stdout == "0 1 3 7 4\n"
    peer = tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).compile()
    assert list(peer.encode_batch([text], add_special_tokens=False)[0].ids) == [0, 1, 3, 7, 4]
    assert '"dog"' in dlm("embed", tmp_path / "out", "--neighbours", "cat", "route 66", "-n", 1).stdout
    assert "no such row" in refusal("embed", tmp_path / "out", "--neighbours", "cats")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ":1: no word vectors"),
        ("Just some prose.\n", ":1: not word vectors"),
        (GLOVE + "\nowl 1 2\n", ":7: expected a word and 3 numbers"),
        (GLOVE + "owl 0.1 0.2 0.3 0.4\n", ":6: expected a word and 3 numbers"),
        (GLOVE + "owl 1 nan 3\n", ":6: field 3 is not a number"),
        (GLOVE + "owl 1 2 3,5\n", ":6: field 4 is not a number"),
        ("6 3\n" + GLOVE, ":1: the header promises 6 words, but there are 5"),
    ],
)
def test_a_bad_glove_file_is_refused_with_its_line(refusal, tmp_path, content, message):
    path = written(tmp_path / "v.txt", content)
    assert f"{path}{message}" in refusal("embed", path)


def test_bad_models_and_flags_are_refused(refusal, model):
    folder, values = model
    assert "cannot be widened to 13" in refusal("embed", folder, "--width", 13)
    assert "--cut needs --data" in refusal("embed", folder, "--cut")
    assert "not empty" in refusal("embed", folder, "--out", folder)
    for tensors, message in [
        ({"other.weight": values}, "no tensor is a token embedding"),
        ({"wte.weight": values[:9]}, "tokens each need a row"),
        ({"wte.weight": values.int()}, "I32 is not F32"),
        ({"wte.weight": values / (values != values[7, 1])}, "row 7 holds a number"),
    ]:
        save_file(tensors, folder / "model.safetensors")
        assert message in refusal("embed", folder)


def test_a_damaged_or_newer_table_is_refused(embed, refusal, model, tmp_path):
    embed(model[0])
    path = tmp_path / "out/embeddings.safetensors"
    whole = path.read_bytes()
    path.write_bytes(whole[:-200] + bytes([whole[-200] ^ 1]) + whole[-199:])
    assert "damaged" in refusal("embed", path.parent)
    path.write_bytes(whole.replace(b'"dlm_format":"1"', b'"dlm_format":"2"'))
    assert "needs a newer dlm" in refusal("embed", path.parent)


def test_bert_by_name(dlm, embed, tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        weights = load_file(hf_hub_download("bert-base-cased", "model.safetensors"))
    except Exception as error:
        pytest.skip(f"bert-base-cased cannot be downloaded: {type(error).__name__}")
    with_client = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    table, _ = embed("bert-base-cased", env=with_client)
    vocabulary = json.loads((tmp_path / "out/tokenizer.json").read_text())["model"]["vocab"]
    used = [token for word, token in vocabulary.items() if not word.startswith("[unused")]
    assert (
        np.abs(table - standardised(weights["bert.embeddings.word_embeddings.weight"], rows=used)).max()
        < 1e-5
    )
    assert '"queen"' in dlm("embed", tmp_path / "out", "--neighbours", "king", "-n", 3).stdout


@pytest.fixture
def training(pairs_file):
    small = sets(
        "model.layers=2 model.width=32 model.heads=2 train.batch=4 train.micro_batch=2 train.samples=0"
        " train.valid_every=2 train.log_every=1 train.valid_rows=2 data.target_length=24"
    )
    data = pairs_in(pairs_file)
    return ["train", "smoothie-tiny", *data, *small, "--steps", 4, "--threads", 1]


def test_a_run_keeps_its_table_and_its_tokenizer(dlm, embed, refusal, training, model, tmp_path):
    expected, _ = embed(model[0], "--width", 8, *sets("embeddings.norms=equal embeddings.random_share=0.5"))
    assert "100% of its tokens are unknown" in refusal(
        *training, "--set", f"embeddings.table={model[0]}", "--dry-run"
    )
    rows = "".join(f"w{i} w{i + 1}\tw{i + 1} w{i}\n" for i in range(2, 28))
    known = written(tmp_path / "known.tsv", "source\ttarget\n" + rows)
    named = [*training[:3], known, *training[4:], *sets(f"embeddings.table={model[0]} embeddings.width=8")]
    other = written(tmp_path / "other.json", (model[0] / "tokenizer.json").read_text().replace("w29", "x"))
    assert "is not the tokenizer of" in refusal(*named, "--set", f"data.tokenizer={other}", "--dry-run")
    dlm(*named, "--out", tmp_path / "whole")
    dlm(*named, "--out", tmp_path / "parts", "--stop-at", 2)
    shutil.rmtree(model[0])
    dlm("train", "--resume", tmp_path / "parts", "--threads", 1)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert np.array_equal(load_file(tmp_path / "parts/embeddings.safetensors")["embeddings"], expected)
    dlm("sample", tmp_path / "parts", "--prompt", "w1", "--steps", 2)

    embed(tmp_path / "parts", "--set", "embeddings.random_share=0.1")
    shutil.copy(tmp_path / "out/embeddings.safetensors", tmp_path / "parts")
    assert "embeddings.safetensors: not the one" in refusal("train", "--resume", tmp_path / "parts")
    assert "embeddings.safetensors" in refusal("sample", tmp_path / "parts", "--prompt", "w1")


def test_the_tiny_recipe_writes_with_a_table_whose_rows_lie_in_a_narrow_cone(dlm, pairs, training, tmp_path):
    """As a pretrained model's do: the commonest rows are short, and near the end token's."""
    words = sorted({word for source, _ in pairs for word in source.split()})
    draw = np.random.default_rng(0)
    rows = np.concatenate([0.1 * draw.normal(size=(len(words), 32)) + 1, draw.normal(size=(200, 32))])
    names = [*words, *(f"rare{number}" for number in range(200))]
    vectors = written(
        tmp_path / "vectors.txt",
        "".join(f"{name} {' '.join(map(str, row))}\n" for name, row in zip(names, rows, strict=True)),
    )
    named = [
        *training[:8],
        *sets(f"embeddings.table={vectors} model.layers=2 train.valid_rows=0 train.samples=0"),
    ]
    dlm(*named, "--set", "train.warmup=10", "--steps", 100, "--out", tmp_path / "run")
    assert (
        json.loads(dlm("eval", tmp_path / "run", "--data", training[3], "-n", 20, "--json").stdout)["rouge1"]
        > 50
    )

    parting = sets("embeddings.random_share=-1 embeddings.norms=kept")
    assert "lay almost on another" in dlm(*named, *parting, "--steps", 1, "--out", tmp_path / "parted").stderr
    assert json.loads(dlm("embed", tmp_path / "parted", "--json").stdout)["collapsed_share"] == 0


def test_a_learned_table_is_not_mixed_twice(dlm, embed, training, tmp_path):
    learned, _ = embed(*training[2:8], "--width", 64)
    dlm(*training, "--set", f"embeddings.table={tmp_path / 'out'}", "--out", tmp_path / "run")
    used = load_file(tmp_path / "run/embeddings.safetensors")["embeddings"]
    assert np.corrcoef(used.ravel(), learned.ravel())[0, 1] > 0.98


def test_ranks_learn_the_same_table_in_a_folder_that_a_kill_left(dlm, build, training, tmp_path):
    dlm(*training, "--out", tmp_path / "alone")
    (tmp_path / "ranks").mkdir()
    (tmp_path / "ranks/.lock").write_text("tokenizer.json\nembeddings.safetensors\n")
    for name in ("tokenizer.json", "embeddings.safetensors", "embeddings.safetensors.partial"):
        (tmp_path / "ranks" / name).write_text("half")
    skip_without_mpi(build / "dlm")
    run("mpirun", "-n", 2, build / "dlm", *training, "--out", tmp_path / "ranks")
    assert outcome(tmp_path / "ranks") == outcome(tmp_path / "alone")
