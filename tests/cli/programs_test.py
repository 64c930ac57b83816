"""pass@1: how generated Python is graded, and what it is kept from."""

import json
import os
import socket
import sys

import pytest

from tests.jobs import lines_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs seccomp")

DEF = "def simple_math_problem():\n    "


@pytest.fixture
def run_programs(dlm, tmp_path):
    def run(programs, answers, *flags, **options):
        for name, texts in (("programs.jsonl", programs), ("answers.jsonl", answers)):
            (tmp_path / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        files = "--hyp programs.jsonl --ref answers.jsonl --verdicts verdicts.jsonl".split()
        return dlm("score", "--programs", "--json", *files, *flags, cwd=tmp_path, **options)

    return run


@pytest.fixture
def grade(run_programs, tmp_path):
    """The verdicts on programs whose answer is 2125."""

    def run(programs, *flags, **options):
        result = run_programs(programs, ["So 5 * 425.\n#### 2,125"] * len(programs), *flags, **options)
        verdicts = lines_of(tmp_path / "verdicts.jsonl")
        assert [verdict["program"] for verdict in verdicts] == programs
        share = sum(verdict["verdict"] == "correct" for verdict in verdicts) / len(programs)
        assert json.loads(result.stdout)["pass_at_1"] == pytest.approx(100 * share)
        return verdicts

    return run


def test_verdicts(grade):
    expected = {
        DEF + "return 2125": "correct",
        DEF + "return 2125.0005": "correct",
        DEF + "return 2125.01": "wrong",
        DEF + "return '$2,125 for 3 days'": "correct",
        DEF + "print('3 days cost', 2125)": "correct",
        DEF + "import math\n    return math.ceil(2124.5)": "correct",
        DEF + "return math.floor(2125.5)": "correct",
        DEF + "return 2125\nThat is the answer!": "correct",
        "Sure:\n```python\n" + DEF + "return 2125\n```\nDone.": "correct",
        "from fractions import Fraction\nWe solve it.\n" + DEF + "return Fraction(4250, 2)": "correct",
        "café = 2000  # 🙂\nans = café + 125": "correct",
        "ans = len([0] * 10**6) - 997875": "correct",
        DEF + "return (": "error",
        DEF + "return 1 / 0": "error",
        DEF + "return float('nan')": "error",
        DEF + "return 10**400": "error",
        DEF + "return simple_math_problem()": "error",
        "raise SystemExit(0)": "error",
        "raise ValueError('first\\nvalue 2125')": "error",
        "import os\nos._exit(0)": "error",
        "": "error",
    }
    assert {row["program"]: row["verdict"] for row in grade(list(expected))} == expected


def test_time_and_memory_are_limited(grade):
    programs = ["while True: pass", "ans = 9**9**9", "ans = len(bytearray(200 << 20))", "ans = 2125"]
    loop, power, hog, after = grade(programs, "--program-seconds", 0.2, "--program-memory", 128)
    assert loop["verdict"] == power["verdict"] == "timeout"
    assert hog["detail"] == "MemoryError" and after["verdict"] == "correct"


def test_a_program_cannot_lift_its_limits_or_start_a_process(grade):
    timer, limit, fork = grade(
        [
            "import signal\nsignal.setitimer(signal.ITIMER_PROF, 0)\nans = 2125",
            "import resource as r\nr.setrlimit(r.RLIMIT_AS, r.getrlimit(r.RLIMIT_AS))\nans = 2125",
            "import os\nos.fork()\nans = 2125",
        ]
    )
    assert all("not permitted" in row["detail"] for row in (timer, limit, fork))


def test_files_and_the_network_are_out_of_reach(grade, tmp_path):
    secret, made = tmp_path / "secret", tmp_path / "made"
    secret.write_text("2125")
    with socket.create_server(("127.0.0.1", 0)) as listener, open(secret, "a") as inherited:
        address = (
            bytes([2, 0]) + listener.getsockname()[1].to_bytes(2, "big") + bytes([127, 0, 0, 1] + [0] * 8)
        )
        programs = [
            f"ans = open('{secret}').read()",
            f"open('{made}', 'w')\nans = 2125",
            f"import os\nos.remove('{secret}')\nans = 2125",
            f"import os\nos.write({inherited.fileno()}, b'x')\nans = 2125",
            "import os\nans = os.environ['ANSWER']",
            f"import ctypes\nc = ctypes.CDLL(None)\nans = 2125 + c.connect(c.socket(2, 1, 0), {address}, 16)",
        ]
        verdicts = grade(programs, pass_fds=[inherited.fileno()], env=os.environ | {"ANSWER": "2125"})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert [row["verdict"] for row in verdicts] == ["error"] * 5 + ["wrong"]
    assert secret.read_text() == "2125" and not made.exists()


def test_programs_share_no_state(grade):
    verdicts = grade(["math.pi = 0\nans = 0", "ans = 2122 + int(math.pi)"] * 20)
    assert [row["verdict"] for row in verdicts] == ["wrong", "correct"] * 20


def test_without_a_sandbox_the_user_must_opt_in(run_programs, grade, tmp_path):
    python = tmp_path / "python-without-ctypes"
    python.write_text(
        f"#!/bin/sh\nsource=$4; shift 4\nexec '{sys.executable}' -I -S -c "
        '"import sys; sys.modules[\'ctypes\'] = None; exec(sys.argv.pop(1))" "$source" "$@"\n'
    )
    python.chmod(0o755)
    program = f"open('{tmp_path}/made', 'w')\nans = 2125"
    assert "--allow-unconfined" in run_programs([program], ["1"], "--python", python, status=2).stderr
    assert grade([program], "--allow-unconfined")[0]["verdict"] == "error"  # still confined where possible
    assert not (tmp_path / "made").exists()
    assert grade([program], "--python", python, "--allow-unconfined")[0]["verdict"] == "correct"


def test_a_missing_interpreter_is_named(run_programs, tmp_path):
    result = run_programs(["ans = 1"], ["1"], "--python", tmp_path / "absent", status=2)
    assert "cannot start" in result.stderr and "--python" in result.stderr


def test_recorded_gsm8k_programs_give_their_recorded_results(dlm, real_data, tmp_path):
    rows = dict(enumerate(lines_of(real_data / "gsm8k/test-programs.jsonl"), 1))
    for out_of_time in (856, 1104, 1106):  # not worth waiting for
        assert rows.pop(out_of_time)["executed"] is None
    rows[907]["executed"] = None  # sets `ans` to a pair, of which the record keeps the first
    path, verdicts = tmp_path / "programs.jsonl", tmp_path / "verdicts.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows.values()))
    files = ["--hyp", path, "--hyp-field", "generated", "--ref", path, "--target", "answer"]
    dlm("score", "--programs", *files, "--verdicts", verdicts, "--program-seconds", 30)
    ours = lines_of(verdicts)
    assert [row["result"] for row in ours] == [row["executed"] for row in rows.values()]
    assert sum(row["verdict"] == "correct" for row in ours) == 942
