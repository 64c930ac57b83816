"""Rules about the tree itself."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ["engine", "ops", "data", "models", "sample", "eval", "train", "cli"]


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*") if path.suffix in {".h", ".cpp", ".cu", ".cuh"}]


def includes(path):
    return re.findall(r'#include ["<](.+)[">]', path.read_text())


def test_a_folder_includes_only_those_before_it():
    for level, folder in enumerate(LAYERS):
        later = {*LAYERS[level + 1 :], "tests", "bench"}
        for path in sources(folder):
            assert not [name for name in includes(path) if name.split("/")[0] in later], path


def test_the_engine_and_the_ops_need_no_other_library():
    """A header of the C++ library has no suffix and no folder. Any other must be named here."""
    toolkits = r"cuda\w*|cublas\w*|nvtx3/\w+|nccl|mpi|omp|[ix]mmintrin|arm_neon"
    system = r"sys/\w+|unistd|fcntl|dlfcn|sched|sanitizer/\w+"
    for path in sources("engine") + sources("ops"):
        for name in re.findall(r"#\s*include <(.+)>", path.read_text()):
            assert re.fullmatch(rf"\w+|({toolkits}|{system})\.h", name), (path, name)


def test_no_folder_of_the_product_has_more_than_24_entries():
    for top in [*LAYERS, "scripts"]:
        for folder in [ROOT / top, *(ROOT / top).rglob("*/")]:
            entries = [path for path in folder.iterdir() if path.name != "__pycache__"]
            assert folder.name == "__pycache__" or len(entries) <= 24, folder


def test_only_kernels_name_a_device():
    contracts = [
        ROOT / "ops" / op.name / f"{op.name}.{suffix}"
        for op in (ROOT / "ops").iterdir()
        for suffix in ("h", "cpp")
    ]
    for path in contracts + [path for folder in LAYERS[2:] for path in sources(folder)]:
        assert not [
            name for name in includes(path) if re.search(r"engine/cpu/|ops/.*cpu|cuda|cublas", name)
        ], path


def test_training_and_the_command_line_name_no_method():
    """Nor its table, class or header. Help may name a recipe, and "embedding" has other uses too."""
    records = "".join(path.read_text() for path in sources("sample/methods"))
    names = set(re.findall(r'(?:\.name = |record(?:<\S+>)?\()"(\w+)"', records))
    assert names >= {"ar", "bd3lm", "clock", "embedding", "mdlm", "setdlm", "simplex", "smoothie"}
    words = "|".join(names - {"ar", "clock", "embedding"} | {"masked", "autoregressive", "replaid"})
    spelt = rf'(?i:{words})|"({"|".join(names)})[".]|\bClock|models/clock|dynamic_cast<[^>]*Model'
    for path in sources("train") + sources("cli"):
        assert not re.search(spelt, re.sub(r"\w+-tiny|embedding\.weight", "", path.read_text())), path


def test_every_op_has_a_reference_and_kernels_for_both_devices():
    for op in (ROOT / "ops").iterdir():
        if op.name != "check":
            assert (op / "reference.cpp").exists() and (op / "cpu.cpp").exists() and list(op.glob("*.cu")), op


def test_the_public_header_needs_no_other_librarys_headers():
    own, pending = set(), [ROOT / "include/dlm/dlm.h"]
    while pending:
        for name in set(includes(pending.pop())) - own:
            own.add(name)
            if name.split("/")[0] in ("engine", "ops", "data"):
                pending.append(ROOT / name)
            else:
                assert re.fullmatch(r"\w+|omp\.h", name), name
