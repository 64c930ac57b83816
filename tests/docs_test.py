"""The manual's links, file names and commands. docs/building.md states the rules."""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from itertools import pairwise
from pathlib import Path

import pytest

from tests.jobs import sets

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def prose(page):
    return re.sub(r"^    .*", "", FENCED.sub("", page.read_text()), flags=re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_anchors_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_named_sources_exist(page):
    folders = "engine|ops|data|models|sample|train|cli|examples|tests|bench|scripts|docs"
    for path, function in re.findall(rf"(?<![\w/.-])((?:{folders})/[\w/.*-]*)(?::(\w+))?", page.read_text()):
        path = path.rstrip("./")
        if re.search(r"NAME|\.(txt|tsv|csv|jsonl?|gz)$|^ops/scale", path):  # placeholders, and users' data
            continue
        assert list(ROOT.glob(path)) or (page.parent / path).exists(), path
        assert not function or f" {function}(" in (ROOT / path).read_text(), f"{path}:{function}"


def test_every_op_has_a_page_in_the_reading_order():
    ops = {path.parent.name for path in ROOT.glob("ops/*/reference.cpp")}
    book = ROOT / "docs/ops"
    assert {page.stem for page in book.glob("*.md")} == {*ops, "README"}
    assert set(re.findall(r"^\| \[(\w+)\]\(\1\.md\)", (book / "README.md").read_text(), re.M)) == ops
    for op in ops:
        backward = {"backward"} if "Backward" in (ROOT / f"ops/{op}/{op}.h").read_text() else set()
        assert anchors(book / f"{op}.md") >= {"forward", *backward, "on-the-cpu", "on-cuda", "cost"}, op


def test_an_ops_folder_names_it_too(dlm):
    def checked(name):
        return {
            json.loads(line)["op"]
            for line in dlm("check", name, "--json", "--threads", 1).stdout.splitlines()
        }

    assert checked("norm") == {"layer_norm", "rms_norm", "normalize_rows"}
    assert (checked("bound"), checked("rms_norm")) == ({"bound_terms"}, {"rms_norm"})


def test_the_recipe_reference_is_current(build):
    current = subprocess.check_output([ROOT / "scripts/recipe_reference", build / "dlm"], text=True)
    assert (ROOT / "docs/recipes.md").read_text() == current, "run make recipe-reference"


# ---- Commands

CALL = re.compile(r"""(?<![\w./-])([\w./]*/)?dlm +([a-z-](?:"[^"]*"|'[^']*'|(?!\d>)[^|<>;&'"()])*)""")
FILTERS = {"dlm", "echo", "printf", "cat", "head", "tail"}
OUTPUT_FLAGS = {"--out", "--outputs", "--verdicts", "--save", "--trace", ">"}
SHORT_TRAINING = "model.layers=1 train.batch=8 train.valid_rows=4 train.samples=0"


def shell_lines(page):
    """Each line of a code block, without its comment, and whether the page lets it be run."""
    text = FENCED.sub(
        lambda block: re.sub(r"(?m)^", "    ", block[2]) if block[1] in {"", "sh", "bash"} else "",
        page.read_text(),
    )
    for marker, block in re.findall(r"(<!-- not run: .+ -->\n)?\n*((?:^    .*\n)+)", text, re.M):
        for line in re.sub(r"\\\n\s*", "", block).splitlines():
            yield re.sub(r"(^|\s)#\s.*", "", line).strip().removeprefix("$ "), not marker


def values_of(flags, words):
    flag = None
    for word in words:
        if word.startswith("-") or word in {">", "<", "|"}:
            flag = word
        elif flag in flags:
            yield word


def with_value(words, flag, value):
    if flag not in words:
        return [*words, flag, value]
    return [value if i == words.index(flag) + 1 else word for i, word in enumerate(words)]


def shortened(words):
    command, is_op = words[0], len(words) > 1 and not re.search(r"-tiny$|\.toml$|^run|/", words[1])
    if command == "train" and "--resume" not in words:
        words = with_value(["--steps" if word == "--minutes" else word for word in words], "--steps", "2")
        words += sets(SHORT_TRAINING)
    if command in {"sample", "eval", "diagnose"}:
        words = with_value(words, "-n", "2") if command != "sample" or "-n" in words else words
        words += sets("sample.max_tokens=6") * (
            command != "diagnose" and not {"--each", "--copy"} & set(words)
        )
    if "--pace" in words:
        words = with_value(words, "--pace", "0")
    if command == "check" and (len(words) == 1 or words[1].startswith("-")):
        words = ["check", "copy", *words[1:]]
    if command == "profile":
        words = with_value(words, "--repeats", "1") + ([] if "--peaks" in words else ["--no-peaks"])
        words = words if is_op or "--data" in words else with_value(words, "--shape", "target=8")
    return words


class Reader:
    """Types a page's commands in a folder of its own."""

    def __init__(self, folder, dlm, build, stock):
        self.folder, self.dlm, self.build, self.stock = folder, dlm, build, stock
        self.never_written = set()

    def type(self, line, may_run):
        for call in CALL.finditer(line):
            starts_command = re.search(r"(^|[|;&])\s*$", line[: call.start()])
            if "$" not in call[2] and (starts_command or call[2].split()[0] in self.stock.commands):
                self.parse(shlex.split(call[2]))
        if not CALL.search(line):
            return
        line = re.sub(r"(?<!\S)(\./)?build/dlm ", "dlm ", line)
        words = shlex.split(line)
        outputs = set(values_of(OUTPUT_FLAGS, words))
        if not may_run or not self.can_run(line, words):
            self.never_written |= {name for name in outputs if not (self.folder / name).exists()}
            return
        self.never_written -= outputs
        for name in outputs:  # a page may show several ways to make one run
            shutil.rmtree(self.folder / name, ignore_errors=True)
        self.provide_inputs(words, outputs)
        short = CALL.sub(
            lambda call: shlex.join([str(self.build / "dlm"), *shortened(shlex.split(call[2]))]) + " ", line
        )
        result = subprocess.run(
            ["bash", "-o", "pipefail", "-c", short],
            cwd=self.folder,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            input="red stone\n",
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode in ({0, 141} if "| head" in line else {0}), f"{short}\n{result.stderr}"

    def parse(self, words):
        """The parser reports unknown flags last, so the words are good if it objects only to ours."""
        if not {"--help", "--version"} & set(words):
            complaint = self.dlm(*words, "--only-parse", status=2).stderr
            assert re.search(r"not expected: --only-parse \(", complaint), f"{words}: {complaint}"
        for assignment in values_of({"--set"}, words):
            assert assignment.partition("=")[0] in self.stock.keys, words

    def can_run(self, line, words):
        starts = {words[0], *(words[i + 1] for i, word in enumerate(words) if word in {"|", "&&"})}
        recipe = next((word for word in words[2:3] if word in self.stock.recipes), "-tiny")
        models = [*values_of({"--tokenizer"}, words), *(b for a, b in pairwise(words) if a == "embed")]
        downloads = [name for name in models if not name.startswith(("run", "-"))]
        return (
            starts <= FILTERS
            and not re.search(r"[$`]|(^|[ =>])[/~]|\.\./", line)  # it stays in its folder
            and not {"--gpus", "--large", "--time", "--peaks"} & set(words)
            and set(values_of({"--device"}, words)) <= self.stock.devices
            and (recipe.endswith("-tiny") or words[1] == "recipes")
            and all((self.folder / name).exists() for name in downloads)
            and not self.never_written & {*words} - set(values_of(OUTPUT_FLAGS, words))
        )

    def provide_inputs(self, words, outputs):
        columns = [part for name in values_of({"--source", "--target"}, words) for part in name.split("+")]
        runs = {*values_of({"--resume", "--init"}, words), *filter(re.compile(r"run$|runs/").match, words)}
        runs |= {after for word, after in pairwise(words) if word in {"sample", "eval", "report", "diagnose"}}
        for name in set(words) - outputs:
            path = self.folder / name
            if path.exists() or "=" in name:
                continue
            if re.search(r"\.(txt|tsv|csv|jsonl)(\.gz)?$", name):
                write_data(path, columns)
            elif name in runs:
                shutil.copytree(
                    self.stock.run("smoothie-tiny" if "diagnose" in words else "clock-tiny"), path
                )
            elif name.endswith("/"):
                write_data(path / "part.txt", columns)


def write_data(path, columns):
    words = "red green blue stone river cloud lamp tiger seven north paper".split()
    texts = [f"{words[n % 11]} {words[n % 7]} {words[n % 5]} #### {n}" for n in range(24)]
    columns = list(dict.fromkeys([*columns, "source", "target", "text"]))
    kind = path.name.removesuffix(".gz").rpartition(".")[2]
    if kind == "jsonl":
        texts = [json.dumps(dict.fromkeys(columns, text)) for text in texts]
    elif kind != "txt":
        rows = [columns, *([text] * len(columns) for text in texts)]
        texts = [("," if kind == "csv" else "\t").join(row) for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.write("\n".join(texts) + "\n")


class Stock:
    """What this build offers, and small runs."""

    def __init__(self, dlm, folder):
        self.dlm, self.folder = dlm, folder
        listing = dlm("--help").stdout.lower().partition("subcommands:")[2]
        self.commands = re.findall(r"^  (\w+)  ", listing, re.M)
        self.recipes = [line.split()[0] for line in dlm("recipes").stdout.splitlines()]
        tables = tomllib.loads(dlm("recipes", "--keys").stdout)
        self.keys = {f"{table}.{key}" for table in tables.keys() - {"format"} for key in tables[table]}
        usable = [
            row["device"]
            for row in map(json.loads, dlm("info", "--json").stdout.splitlines())
            if row["usable"]
        ]
        self.devices = {"cpu", "reference", *(name for name in usable if name.startswith("cpu:"))}

    def run(self, recipe):
        path = self.folder / recipe / "run"
        if not path.exists():
            write_data(path.parent / "pairs.tsv", [])
            command = f"train {recipe} --data pairs.tsv --source source --target target --out run --threads 1"
            self.dlm(*shortened(command.split()), cwd=path.parent)
        return path


@pytest.fixture(scope="module")
def stock(dlm, tmp_path_factory):
    return Stock(dlm, tmp_path_factory.mktemp("stock"))


@pytest.fixture
def reader(tmp_path, dlm, build, stock):
    return Reader(tmp_path, dlm, build, stock)


@each_page
def test_commands_work(page, reader):
    for line, may_run in shell_lines(page):
        reader.type(line, may_run)


def test_every_command_has_help_with_an_example_that_works(dlm, build, stock, tmp_path_factory):
    assert {"train", "sample", "eval"} < set(stock.commands)
    for command in [[], *([name] for name in stock.commands)]:
        example = dlm(*command, "--help").stdout.partition("Example:")[2]
        assert " ".join(["dlm", *command]) in example, command
        reader = Reader(tmp_path_factory.mktemp("help"), dlm, build, stock)
        for line in example.splitlines():
            reader.type(line.strip(), True)
    assert re.fullmatch(r"dlm \d+\.\d+\.\d+\n", dlm("--version").stdout)
    assert "train" in dlm("trian", status=2).stderr


@pytest.mark.parametrize(
    "line",
    [
        "dlm trian",
        "mpirun -n 2 dlm train --minuets 3",
        "dlm train --gpus 2 --set model.layer=1",
        "dlm check nothing",
    ],
)
def test_a_wrong_command_is_noticed(line, reader):
    with pytest.raises(AssertionError):
        reader.type(line, True)


def test_python_opens_a_run_as_the_manual_shows(dlm, stock):
    run = stock.run("clock-tiny")
    code = dict(FENCED.findall((ROOT / "docs/library.md").read_text()))["python"]
    ids, *tensors = subprocess.check_output(
        [sys.executable, "-c", code], cwd=run.parent, text=True
    ).splitlines()
    assert ids == dlm("tokenize", "--tokenizer", run, input="Ken has 9 plums.\n").stdout.strip()
    assert "blocks.0.qkv.weight (384, 128)" in tensors
