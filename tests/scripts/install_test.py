"""`make install` from this tree, a tarball and a clone. `make test-install` runs these with its variables."""

import os
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
IS_CHECKOUT = (ROOT / ".git").exists()
pytestmark = pytest.mark.skipif("DLM_MAKE" not in os.environ, reason="run by make test-install")


def run(*command, cwd=ROOT, status=0, **variables):
    # Make's job slots are open files.
    options = dict(cwd=cwd, env=os.environ | variables, close_fds=False, capture_output=True, text=True)
    result = subprocess.run(list(map(str, command)), **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout if status == 0 else result.stderr


def make(*arguments, **options):
    return run(os.environ["DLM_MAKE"], *arguments, **options)


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def build_and_run(source, prefix, folder, *arguments):
    flags = run("pkg-config", "--cflags", "--libs", "dlm", PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig"))
    compiler = [*shlex.split(os.environ["DLM_CXX"]), "-std=c++20", "-Wall", "-Werror"]
    run(*compiler, source, *shlex.split(flags), "-o", "program", cwd=folder)
    return run("./program", *arguments, cwd=folder)


def unpack(folder):
    with tarfile.open(ROOT / os.environ["DLM_DIST"]) as archive:
        (top,) = {name.split("/")[0] for name in archive.getnames()}
    run("tar", "-xf", ROOT / os.environ["DLM_DIST"], cwd=folder)
    return folder / top


def clone(folder):
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    return folder / "clone"


@pytest.mark.parametrize("fetch", [unpack, clone] if IS_CHECKOUT else [unpack])
def test_an_installed_copy_works_when_its_sources_are_gone(fetch, tmp_path):
    sources, prefix, work = fetch(tmp_path), tmp_path / "a prefix", tmp_path / "work"
    make("install", f"PREFIX={prefix}", "BUILD=build", cwd=sources)
    commit = run("git", "rev-parse", "HEAD") if IS_CHECKOUT else (sources / ".commit").read_text()
    run("rm", "-rf", sources)
    work.mkdir()

    def dlm(words):
        return run(prefix / "bin/dlm", *shlex.split(words), cwd=work)

    assert dlm("--version").split() == ["dlm", Path(os.environ["DLM_DIST"]).name[4 : -len(".tar.gz")]]
    assert commit.strip() in dlm("info")
    (work / "pairs.tsv").write_text("in\tout\n" + "red stone\tstone red\nblue cloud\tcloud blue\n" * 8)
    dlm(
        "train clock-tiny --data pairs.tsv --source in --target out --out run --steps 150 --threads 1"
        " --set model.layers=1 --set train.batch=8 --set data.valid_share=0"
    )
    assert dlm("sample run --prompt 'blue cloud'").strip() == "cloud blue"

    (work / "programs.jsonl").write_text(
        '{"text": "def simple_math_problem():\\n    return sum(range(4))"}\n'
    )
    (work / "answers.txt").write_text("6\n")
    assert '"pass_at_1":100' in dlm("score --programs --hyp programs.jsonl --ref answers.txt --json")
    # -S hides the judge's packages, so it must say where their list is.
    judge = [sys.executable, "-S", prefix / "bin/dlm-judge", "diversity", "--hyp", "answers.txt"]
    assert Path(shlex.split(run(*judge, cwd=work, status=2))[-1]).is_file()

    example = prefix / "share/doc/dlm/examples/new_op.cpp"
    assert len(example.read_text().splitlines()) < 80
    losses = [float(line.split()[-1]) for line in build_and_run(example, prefix, work).splitlines()]
    assert losses[0] > 0.1 and losses[-1] < 1e-3


def test_the_library_keeps_its_promises(tmp_path):
    make("install", f"PREFIX={tmp_path}")
    assert "CPU, portable" in build_and_run(ROOT / "tests/library/promises.cpp", tmp_path, tmp_path)


def test_the_tiny_diffusion_model_learns_a_text(tmp_path):
    make("install", f"PREFIX={tmp_path}")
    example = tmp_path / "share/doc/dlm/examples/tiny_diffusion.cpp"
    assert len(example.read_text().splitlines()) <= 160
    (tmp_path / "text.txt").write_text("red green blue " * 100)
    output = build_and_run(example, tmp_path, tmp_path, "text.txt", 100)
    losses = [float(line.split()[3]) for line in output.splitlines() if line.startswith("step")]
    assert losses[0] > 4 and losses[-1] < 0.5 and output.count("red green blue red") >= 3
    assert "absent.txt" in run("./program", "absent.txt", cwd=tmp_path, status=2)


def test_a_staged_install_names_its_prefix_and_uninstalls_only_its_own_files(tmp_path):
    place = (f"DESTDIR={tmp_path}", "PREFIX=/opt/dlm")
    others = {"opt/dlm/bin/other", "opt/dlm/share/dlm/notes.txt"}
    for name in others:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    make("install", *place)
    make("install", *place)
    assert {"opt/dlm/bin/dlm", "opt/dlm/lib/libdlm.a", "opt/dlm/include/dlm/dlm.h"} < files_under(tmp_path)
    flags = (tmp_path / "opt/dlm/lib/pkgconfig/dlm.pc").read_text()
    assert flags.startswith("prefix=/opt/dlm\n") and str(tmp_path) not in flags
    make("uninstall", *place)
    assert files_under(tmp_path) == others
    assert "not installed" in make("uninstall", *place, status=2)


def test_an_unpacked_tarball_packs_to_the_same_bytes(tmp_path):
    sources = unpack(tmp_path)
    assert not (sources / ".git").exists()
    make("dist", "BUILD=build", cwd=sources)
    original = ROOT / os.environ["DLM_DIST"]
    assert (sources / "build" / original.name).read_bytes() == original.read_bytes()
