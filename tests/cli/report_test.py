"""dlm report: the data in its page, and the page in a browser where there is one."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.jobs import sets

TINY = ["model.layers=1", "model.width=32", "model.heads=2", "data.context=64", "train.batch=4"]
TINY += ["train.log_every=1", "train.valid_every=2", "train.valid_rows=2", "train.samples=0"]
METHODS = {
    "clock": ["clock.window=4", "train.warmup=0", "train.schedule_learning_rate=0.1"],
    "bclock": ["clock.window=4", "clock.joint_weight=0 model.shifted=false"],
    "replaid": ["sample.updates=6", "clock.joint_weight=0 model.shifted=false"],
    "bd3lm": ["masked.block=4", "masked.joint_weight=0 model.shifted=false"],
    "mdlm": ["masked.joint_weight=0 model.shifted=false"],
    "ar": [],
    "smoothie": ["embeddings.width=32", "sample.steps=5"],
    "simplex": ["embeddings.width=32", "sample.steps=5"],
}
MARKUP = "<img src=x onerror=alert(1)><!--<script>'\"&\u202e\x1b"


@pytest.fixture(scope="module")
def runs(dlm, pairs_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, settings in METHODS.items():
        flags = sets(*TINY, *settings)
        flags += ["--data", pairs_file, "--source", "source", "--target", "target", "--threads", 1]
        dlm("train", f"{name}-tiny", *flags, "--steps", 3, "--out", folder / name)
    return folder


@pytest.fixture(scope="module")
def report(dlm):
    def run(*arguments, profile=False, **options):
        flags = ["--out", "-", "--threads", 1, *([] if profile else ["--no-profile"])]
        return dlm("report", *arguments, *flags, **options).stdout

    return run


@pytest.fixture(scope="module")
def data(report, runs):
    return {run["name"]: run for run in runs_in(report(*(runs / name for name in METHODS)))}


@pytest.fixture
def copy(runs, tmp_path):
    return shutil.copytree(runs / "clock", tmp_path / "copy")


def runs_in(page):
    return json.loads(re.search('<script id="data" type="application/json">(.*?)</script>', page)[1])["runs"]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        if self.cdata_elem is None:
            self.texts.append(text)


@pytest.mark.parametrize("name", METHODS)
def test_the_curves_are_the_log_and_the_replays_are_samples(dlm, runs, data, name):
    run, log = data[name], lines((runs / name / "metrics.jsonl").read_text())
    for key, points in run["curves"].items():
        expected = [[line["step"], line[key]] for line in log if key in line]
        assert np.allclose(points, expected, rtol=1e-4)
    assert set(run["curves"]) == {key for line in log for key in line if "seen" not in key} - {"step"}
    assert run["parameters"] == sum(t.size for t in load_file(runs / name / "model.safetensors").values())

    for replay in run["replays"]:
        flags = ["--prompt", replay["lead"][:-1], "--sampler", replay["sampler"], "--json", "--threads", 1]
        sample = json.loads(dlm("sample", runs / name, *flags).stdout)
        last = replay["frames"][-1]
        assert (last["calls"], last["tokens"]) == (sample["nfe"], sample["tokens"])
        if sample["text"].isprintable():
            assert "".join(replay["pieces"]).rstrip("\ufffd") == sample["text"].rstrip("\ufffd")


def test_every_sampler_that_fits_is_replayed(data):
    assert [replay["sampler"] for replay in data["clock"]["replays"]] == [
        "standard",
        "confidence",
        "ssd",
        "ar",
    ]
    assert [replay["sampler"] for replay in data["bclock"]["replays"]] == ["standard", "confidence"]
    assert any(
        guess[0] == "░" for frame in data["mdlm"]["replays"][0]["frames"] for guess in frame["guesses"]
    )


@pytest.mark.parametrize("name", METHODS)
def test_the_mask_and_the_ladder_follow_the_papers(data, name):
    mask, times = data[name]["mask"], np.array(data[name]["ladder"]["times"])
    prompt, clean, length = mask["prompt"], mask["clean"], times.shape[1]
    window = {"clock": 4, "bclock": 4, "bd3lm": 4, "ar": 1}.get(name, length)
    group = [(i - prompt) // window for i in range(clean)] + [i // window for i in range(mask["noisy"])]
    for query, (prefix, begin, end) in enumerate(mask["visible"]):
        for key in range(len(group)):
            if query >= clean:
                sees = group[key] == group[query] if key >= clean else group[key] < group[query]
            elif name in ("clock", "ar") or ["clock.joint_weight", "1"] in data[name]["recipe"]:
                sees = key <= query
            else:
                sees = key < clean and group[key] <= group[query]
            assert (key < prefix or begin <= key < end) == sees

    place = np.arange(length)
    phase = (length - 1 - place) / window if name == "clock" else (length - 1) // window - place // window
    t = np.linspace(1, 0, len(times))[:, None]
    assert np.allclose(times, np.clip((1 + phase.max()) * t - phase, 0, 1), atol=1e-3)


def test_the_schedule_is_the_learned_one(runs, data):
    schedule = data["clock"]["schedule"]
    ends = load_file(runs / "clock/model.safetensors")["schedule.ends"].ravel()
    assert [schedule["initial"][i][1] for i in (0, -1)] == [-2, 7] and abs(ends[0] + 2) > 0.01
    assert [schedule["points"][i][1] for i in (0, -1)] == pytest.approx(ends, rel=1e-4)
    sigmas = [sigma for _, sigma in data["smoothie"]["schedule"]["points"]]
    assert sigmas == sorted(sigmas) and data["ar"]["schedule"] is None


@pytest.mark.parametrize("name", ["clock", "smoothie", "ar"])
def test_the_suggested_command_makes_the_evaluations(build, report, runs, tmp_path, name):
    folder = shutil.copytree(runs / name, tmp_path / "it's a $(run)")
    [run] = runs_in(report(folder, "--no-replay"))
    assert run["evaluations"] == [] and "replays" not in run
    command = f"{build}/{run['evaluate']} --threads 1 --set sample.max_tokens=4 --json"
    printed = subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout
    assert runs_in(report(folder, "--no-replay"))[0]["evaluations"] == lines(printed)
    assert all("nfe" in line and "bleu" in line for line in lines(printed))


def test_a_long_run_stays_small_and_keeps_its_spikes(report, copy):
    with (copy / "metrics.jsonl").open("w") as log:
        for step in range(50, 10**6 + 1, 50):
            log.write(f'{{"step":{step},"loss":{99 if step == 500_050 else 1 + 1 / step},"norm":null}}\n')
    page = report(copy, "--no-replay")
    [run] = runs_in(page)
    steps, means, _, most = zip(*run["curves"]["loss"], strict=True)
    assert len(page) < 100_000 and run["step"] == 10**6 and 200 <= len(steps) <= 400
    assert max(most) == 99 and max(means) < 3 and abs(steps[most.index(99)] - 500_050) < 3200


def test_a_long_replay_is_thinned(report, runs):
    [run] = runs_in(report(runs / "smoothie", *sets("sample.steps=1000")))
    calls = [frame["calls"] for frame in run["replays"][0]["frames"]]
    assert 50 < len(calls) <= 201 and calls[-1] >= 1000 and len(set(np.diff(calls[:-1]))) == 1


def test_an_unfinished_run(report, copy):
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('{"step":4,"lo')
    assert runs_in(report(copy))[0]["step"] == 3
    for path in [*copy.glob("*.safetensors"), copy / "metrics.jsonl"]:
        path.unlink()
    [run] = runs_in(report(copy))
    assert run["step"] == 0 and "no weights" in run["no_replay"] and "points" not in run["schedule"]


def test_a_run_whose_data_is_gone(report, copy, pairs_file):
    recipe = copy / "recipe.toml"
    recipe.write_text(recipe.read_text().replace(str(pairs_file), str(copy / "gone.tsv")))
    [run] = runs_in(report(copy, profile=True))
    assert (
        run["replays"][0]["lead"]
        == json.loads((copy / "held_out.jsonl").read_text().splitlines()[0])["source"] + "\n"
    )
    (copy / "rows.json").unlink()  # as in a run of an earlier version
    [run] = runs_in(report(copy, profile=True))
    assert "--prompt" in run["no_replay"]
    assert "matmul" in [op["op"] for op in run["profile"]["ops"]] and run["profile"]["seconds"] > 0
    assert runs_in(report(copy, "--prompt", "red"))[0]["replays"][0]["lead"] == "red\n"


def test_bad_input_is_named_and_nothing_is_overwritten(dlm, copy, tmp_path):
    def refused(*arguments):
        return dlm("report", *arguments, "--no-profile", status=2, cwd=tmp_path).stderr

    recipe = (copy / "recipe.toml").read_text()
    assert "not a report" in refused(copy, "--out", copy / "recipe.toml")
    assert (copy / "recipe.toml").read_text() == recipe
    assert "only sample.* keys" in refused(copy, "--set", "model.width=8")
    assert "absent: not a run folder" in refused(copy, "absent")
    assert "cannot write" in refused(copy, "--out", "absent/page.html")
    assert list(tmp_path.iterdir()) == [copy]
    for _ in range(2):
        assert "report.html" in dlm("report", copy, "--no-profile", "--threads", 1, cwd=tmp_path).stderr


@pytest.fixture(scope="module")
def hostile_page(report, runs, tmp_path_factory):
    folder = shutil.copytree(runs / "clock", tmp_path_factory.mktemp("hostile") / MARKUP)
    text = "</script>" + MARKUP
    line = {"sampler": text, f"sample.{text}": text, "nfe": 3, "bleu": 20, "tokens_per_second": 9}
    (folder / "evaluations.jsonl").write_text(json.dumps(line) + "\n")
    with (folder / "metrics.jsonl").open("a") as log:
        log.write(json.dumps({"step": 3, text: 1}) + "\n")
    return report(folder, runs / "smoothie", "--prompt", text)


def test_the_page_loads_nothing_and_text_stays_text(report, runs, hostile_page):
    page = Parsed(hostile_page)
    assert page.tags == Parsed(report(runs / "ar")).tags and not page.attributes & {"src", "href"}
    assert "default-src 'none'" in hostile_page
    assert not re.search(r"innerHTML|insertAdjacentHTML|document\.write|url\(|@i[mn]", hostile_page)
    assert runs_in(hostile_page)[0]["name"] == MARKUP[:-2] + r"\u202e\x1b"


USE_EVERYTHING = """<script>
for (const plot of document.querySelectorAll("svg")) plot.dispatchEvent(new PointerEvent("pointermove"));
for (const button of [...document.querySelectorAll("button")].reverse()) button.click();
</script>"""


def drawn(page, folder):
    browser = shutil.which("chromium")
    if browser is None:
        pytest.skip("no chromium")
    (folder / "page.html").write_text(page)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    flags += ["--enable-logging=stderr", f"--user-data-dir={folder}/browser"]
    return subprocess.run(
        [browser, *flags, (folder / "page.html").as_uri()], capture_output=True, text=True, timeout=300
    )


def test_only_like_is_compared_with_like(dlm, report, copy, pairs_file, tmp_path):
    def save(*flags):
        return json.loads(dlm("eval", copy, "--data", pairs_file, "--save", "--json", *flags).stdout)["bleu"]

    released = '{"step":3,"sampler":"standard","nfe":9,"bleu":99.5}\n'
    (copy / "evaluations.jsonl").write_text(released + '{"step":3,"ble')
    short = sets("sample.max_tokens=4")
    model, copied = save("-n", 9, *short), save("-n", 9, "--copy")
    save("-n", 9, "--bleu", "paradetox", *short)
    save("-n", 5, *short)
    page = drawn(report(copy, "--no-replay"), tmp_path).stdout
    best, rest = page.split("<h3>The best saved scores")[1].split("</table>", 1)
    rows = [Parsed(row).texts for row in best.split("<tr>") if ">BLEU<" in row]
    assert [row[1] for row in rows] == [
        "over words, 9 sources",
        "over characters, 9 sources",
        "over words, 5 sources",
    ]
    assert float(rows[0][2].split()[0]) == pytest.approx(model, rel=1e-3) and model < copied
    assert float(rows[0][-1]) == pytest.approx(copied, rel=1e-3) and "seen in training" in rows[0][3]
    assert "99.5" not in best and ">99.5<" in rest


def test_a_browser_draws_every_section(hostile_page, tmp_path):
    result = drawn(hostile_page + USE_EVERYTHING, tmp_path)
    page = Parsed(result.stdout)
    assert "CONSOLE" not in result.stderr and "img" not in page.tags
    assert page.tags.count("section") == 7 and page.tags.count("polyline") > 5 and "rect" in page.tags
    assert sum(MARKUP[:-2] in text for text in page.texts) > 5
    assert not [text for text in page.texts if re.search(r"NaN|undefined|\[object", text)]
