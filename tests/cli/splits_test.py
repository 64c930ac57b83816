"""What is trained on, what is held out, and what a run knows of both."""

import json
import shutil
import subprocess
import zipfile

import pytest

from tests.jobs import lines_of, outcome, recipe_of, sets

SMALL = sets("model.layers=1 model.width=16 model.heads=2 train.batch=2 train.samples=0 train.valid_rows=2")
COLUMNS = ["--source", "source", "--target", "target"]


def lay_out(folder, names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) + "\n")
    return folder


def zip_of(folder, name, reverse=False):
    with zipfile.ZipFile(folder.parent / name, "w") as archive:
        for path in sorted(folder.rglob("*"), reverse=reverse):
            archive.write(path, path.relative_to(folder.parent))
    return folder.parent / name


def table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{source}\t{target}\n" for source, target in [("source", "target"), *rows]))
    return path


def numbered(first, end):
    return [(f"question {number}", f"answer {number}") for number in range(first, end)]


@pytest.fixture
def texts(dlm):
    return lambda *paths: [
        json.loads(line)["text"] for line in dlm("data", *paths, "--print").stdout.splitlines()
    ]


@pytest.fixture
def train(dlm):
    return lambda *flags, **options: json.loads(
        dlm("train", *flags, "--steps", 2, "--json", **options).stdout
    )


@pytest.mark.parametrize(
    ("trained", "left_out"),
    [
        ("train.jsonl", "valid.jsonl test.jsonl"),
        ("Train.json", "Dev.json TEST.json all.json"),
        (
            "data/train-00000-of-00002.json data/train-00001-of-00002.json",
            "data/validation-00000-of-00001.json",
        ),
        ("train/a.json", "train/qqp_test.json test/train_ride.json dataset_dict.json train/state.json"),
        (
            "training_data/train.json",
            "training_data/test.json training_data/dev/a.json training_data/all.json",
        ),
        ("eval_sets/qqp_train.json", "eval_sets/qqp_test.json"),
        ("test/train.json", "test/test.json"),
        ("training_set_train.json", "training_set_test.json"),
        (" ".join(f"train_{n}.json" for n in range(10)), "test.json"),
        ("_posts/a.json part-0.json", "Thumbs.db desktop.ini _committed_1 _started_1 _SUCCESS .cache/a.json"),
        ("a-001-of-002.json a-002-of-002.json top-3-of-2020.json", ""),
        ("corpus.json latest.json valley.json", "corpus.test.json eval2.json"),
        ("a.json night_train.json", "README.md mine.toml"),
        ("test.json", ""),
    ],
)
def test_names_make_splits(texts, tmp_path, trained, left_out):
    folder = lay_out(tmp_path / "data", [*trained.split(), *left_out.split()])
    assert texts(folder) == trained.split()
    assert texts(zip_of(folder, "data.zip")) == texts(zip_of(folder, "training_data.zip")) == trained.split()


@pytest.mark.parametrize(
    "files",
    [
        "\n  - split: train\n    path: a.json\n  - split: test\n    path: more/*",
        "\n  - path: a.json\n    split: train\n  - path:\n    - more/b.json\n    - '*/t*'\n    split: test",
        ' [{split: train, path: ./a.json}, {"split": "validation", "path": ["**/b.json", "more/t*"]}]',
    ],
)
def test_a_card_names_the_splits(texts, tmp_path, files):
    folder = lay_out(tmp_path / "data", ["a.json", "more/b.json", "more/train.json"])
    (folder / "README.md").write_text(
        f"---\nconfigs:\n- config_name: default\n  data_files:{files}\n---\nHi\n"
    )
    assert texts(folder) == texts(tmp_path) == texts(zip_of(folder, "data.zip", reverse=True)) == ["a.json"]


def test_a_missing_shard_is_named(dlm, texts, tmp_path):
    names = ["train-00000-of-00003.json", "train-00002-of-00003.json"]
    folder = lay_out(tmp_path / "data", names)
    for path in (folder, zip_of(folder, "data.zip")):
        assert "/train-00001-of-00003 is missing" in dlm("data", path, "--print", status=2).stderr
    assert texts(*(folder / name for name in names)) == names


def test_names_from_the_shell_make_splits_too(texts, tmp_path):
    lay_out(tmp_path, ["mine.json", "test/a.json", "train.json", "valid.json"])
    assert texts(*sorted(tmp_path.iterdir())) == ["mine.json", "train.json"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("valid.json test.json", "there is no training split"),
        ("a.json b.json c.json night_train.json test_pilot.json", "most files here have no split's name"),
        ("eval/qqp_train.json eval/qqp_test.json", "named for training, inside a held-out split"),
        ("main/train.json socratic/train.json", "has 2 configurations"),
    ],
)
def test_an_unclear_folder_is_refused(dlm, tmp_path, names, cause):
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: main\n- config_name: socratic\n---\n")
    assert cause in dlm("data", lay_out(tmp_path, names.split()), "--print", status=2).stderr


def test_each_command_takes_its_split_of_a_folder(dlm, train, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    for name, rows in {"train": numbered(0, 40), "dev": numbered(40, 47), "test": numbered(47, 50)}.items():
        table(data / f"{name}.tsv", rows)
    assert train("ar-tiny", "--data", data, *COLUMNS, *SMALL, "--out", run)["rows_seen_in_training"] == 0
    start = lines_of(run / "history.jsonl")[0]
    assert (start["input.rows"], start["input.valid_rows"]) == ("40", "7")
    shards = json.loads(dlm("data", data, *COLUMNS, "--out", tmp_path / "shards", "--json").stdout)
    assert (shards["train_examples"], shards["valid_examples"]) == (40, 7)

    def scored(*flags):
        return json.loads(dlm("eval", run, *flags, "--copy", "--json").stdout)["bleu"], dlm(
            "eval", run, *flags, "--copy", "--examples", 9
        ).stdout.count("question")

    assert scored() == scored("--data", data / "dev.tsv") != scored("--data", data)
    assert scored("--data", data) == scored("--data", data / "test.tsv")


def test_a_run_in_the_folder_of_its_data_is_not_data(dlm, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(f"the text {name}\nand its second line\n")
    command = ["train", "ar-tiny", "--data", ".", *SMALL, "--steps", 4]
    dlm(*command, "--out", "parts", "--stop-at", 2, cwd=tmp_path)
    dlm(*command, "--out", "runs/whole", cwd=tmp_path)
    dlm("train", "--resume", "parts", cwd=tmp_path)
    assert outcome(tmp_path / "parts")[0] == outcome(tmp_path / "runs/whole")[0]
    dlm("eval", "parts", cwd=tmp_path)
    assert "dlm wrote this folder" in dlm("data", tmp_path / "parts", "--print", status=2).stderr


def test_validation_counts_the_rows_and_sources_that_are_in_training(train, tmp_path):
    data = table(tmp_path / "a.tsv", numbered(0, 40))
    valid = table(tmp_path / "b.tsv", [*numbered(35, 50), ("question 1", "another answer")])
    result = train("ar-tiny", "--data", data, "--valid", valid, *COLUMNS, *SMALL, "--out", tmp_path / "run")
    for line in (result, lines_of(tmp_path / "run/metrics.jsonl")[-1]):
        assert (line["rows_seen_in_training"], line["sources_seen_in_training"]) == (5, 6)


@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS[2:]])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_descendant_holds_out_only_what_no_ancestor_trained_on(dlm, train, tmp_path, columns, sharded):
    a, b, c = (tmp_path / name for name in "abc")
    first, second = table(tmp_path / "1.tsv", numbered(0, 300)), table(tmp_path / "2.tsv", numbered(300, 600))
    every = table(tmp_path / "3.tsv", numbered(0, 900))
    train("ar-tiny", "--data", first, *columns, *SMALL, *sets("data.valid_share=0"), "--out", a)
    train("--init", a, "--data", second, "--out", b)
    # Of all 900 rows, a fresh split takes these from the 300 that are new.
    new = table(tmp_path / "4.tsv", numbered(600, 900))
    expected = json.loads(dlm("data", new, *columns, "--out", tmp_path / "new", "--json").stdout)[
        "valid_examples"
    ]
    first.unlink(), second.unlink(), shutil.rmtree(a)
    share = sets("data.valid_share=0.05")
    if sharded:
        dlm("data", every, *columns, "--tokenizer", b, "--out", tmp_path / "shards")
        every, share = tmp_path / "shards", []
    result = train("--init", b, "--data", every, *share, "--out", c, "--stop-at", 1)
    assert result["rows_seen_in_training"] == 0
    assert int(lines_of(c / "history.jsonl")[0]["input.valid_rows"]) == expected > 5
    shutil.rmtree(b)
    dlm("train", "--resume", c)
    dlm("eval", c, "-n", 2)


def test_the_end_of_a_long_document_stays_held_out_unless_an_ancestor_read_it(train, tmp_path):
    (tmp_path / "novel.txt").write_text(" ".join(f"word{number}" for number in range(3000)))
    for share, is_held in [(0.05, True), (0, False)]:
        parent, child = tmp_path / f"parent{share}", tmp_path / f"child{share}"
        train(
            "ar-tiny",
            "--data",
            tmp_path / "novel.txt",
            *SMALL,
            *sets(f"data.valid_share={share}"),
            "--out",
            parent,
        )
        train("--init", parent, *sets("data.valid_share=0.05"), "--out", child)
        assert (lines_of(child / "history.jsonl")[0]["input.valid_rows"] != "0") == is_held


def test_every_method_scores_the_same_text(dlm, train, tmp_path):
    path = tmp_path / "stories.txt"
    path.write_text("".join(" ".join(map(str, range(first, first + 90))) + "\n" for first in range(20)))
    for method in ("ar", "mdlm", "replaid"):
        assert (
            train(f"{method}-tiny", "--data", path, *SMALL, "--out", tmp_path / method)["tokens_dropped"] == 0
        )
    results = [
        json.loads(dlm("eval", tmp_path / method, "--json").stdout) for method in ("ar", "mdlm", "replaid")
    ]
    assert len({(result["scored_bytes"], result["scored_tokens"]) for result in results}) == 1
    assert results[0]["scored_tokens"] > 128


@pytest.mark.parametrize("recipe", ["smoothie-tiny", "mdlm-tiny"])
def test_the_default_lengths_fit_the_pairs_or_the_run_is_refused(dlm, train, tmp_path, recipe):
    def on(length):
        rows = [(f"count {number}", "7" * length) for number in range(40)]  # a digit is a token
        return [recipe, "--data", table(tmp_path / f"{length}.tsv", rows), *COLUMNS, *SMALL, "--out"]

    assert train(*on(300), tmp_path / "fitted")["targets_cut"] == 0
    assert 303 < recipe_of(tmp_path / "fitted")["data"]["context"] < 320
    assert "100% of its pairs do not fit" in dlm("train", *on(2000), tmp_path / "long", status=2).stderr
    chosen = train(*on(2000), tmp_path / "chosen", *sets("data.context=64"))
    assert chosen["targets_cut"] > 30
    again = train(tmp_path / "chosen/recipe.toml", "--out", tmp_path / "again")
    assert again["tokens_dropped"] == chosen["tokens_dropped"]


def test_text_that_the_tokenizer_cannot_spell_is_refused_everywhere(dlm, train, tmp_path):
    vectors, known, unknown = tmp_path / "vectors.txt", tmp_path / "known.txt", tmp_path / "unknown.txt"
    vectors.write_text("red 1 0\ngreen 0 1\nblue 1 1\n")
    known.write_text("red green\nblue red\ngreen blue\n")
    unknown.write_text("red 山 川 海\nblue 海 山 川\ngreen 川 海 山\n")
    named = ["smoothie-tiny", *SMALL, *sets(f"embeddings.table={vectors}")]
    train(*named, "--data", known, "--out", tmp_path / "run")
    for command in (
        ["train", *named, "--data", unknown, "--dry-run"],
        ["train", *named, "--data", known, "--valid", unknown, "--dry-run"],
        ["train", "--init", tmp_path / "run", "--data", unknown, "--dry-run"],
        ["eval", tmp_path / "run", "--data", unknown],
        ["data", unknown, "--tokenizer", tmp_path / "run", "--out", tmp_path / "shards"],
        ["embed", vectors, "--data", unknown],
    ):
        assert "75% of its tokens are unknown" in dlm(*command, status=2).stderr


def test_what_dlm_leaves_in_a_data_folder_is_no_data(dlm, build, tmp_path):
    (tmp_path / "pairs.tsv").write_text("source\ttarget\n" + "".join(f"a {i}\tb {i}\n" for i in range(60)))
    train = [
        "train",
        "ar-tiny",
        "--data",
        ".",
        *COLUMNS,
        *SMALL,
        "--out",
        "run",
        "--steps",
        4,
        "--stop-at",
        2,
    ]
    with open(tmp_path / "errors.txt", "w") as errors:
        errors.write("an earlier line\n")
        errors.flush()
        subprocess.run([build / "dlm", *map(str, train)], cwd=tmp_path, stderr=errors, check=True)
    (tmp_path / "errors.txt").rename(tmp_path / "train.log")
    dlm("eval", "run", "-n", 2, "--outputs", "texts.jsonl", "--set", "sample.max_tokens=3", cwd=tmp_path)
    dlm("report", "run", "--out", "page.html", cwd=tmp_path)
    dlm(
        "profile",
        "copy",
        "--shape",
        "rows=1",
        "--no-peaks",
        "--repeats",
        1,
        "--save",
        "times.jsonl",
        cwd=tmp_path,
    )
    assert "files that dlm wrote skipped: 4" in dlm("data", ".", *COLUMNS, "--print", cwd=tmp_path).stderr


def test_both_ways_trains_on_swapped_pairs_but_not_from_a_held_out_source(dlm, tmp_path):
    def table(name, *pairs):
        (tmp_path / name).write_text("".join(f"{a}\t{b}\n" for a, b in [("source", "target"), *pairs]))
        return tmp_path / name

    data = table("train.tsv", ("red", "green"), ("blue", "stone"))
    flags = ["--source", "source", "--target", "target", "--valid", table("valid.tsv", ("stone", "blue"))]
    keys = sets("data.both_ways=true model.layers=1 train.batch=2 train.samples=0")
    started = dlm("train", "ar-tiny", "--data", data, *flags, *keys, "--steps", 1, "--out", tmp_path / "run")
    assert " 3 rows;" in started.stderr
    swapped = table("test.tsv", ("green", "red"), ("stone", "blue"))
    scored = dlm("eval", tmp_path / "run", "--data", swapped, "--each", "--json").stdout
    assert [json.loads(line)["seen_in_training"] for line in scored.splitlines()] == [True, False]
