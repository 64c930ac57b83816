"""dlm sample as it streams and animates, seen through a pipe and through a terminal."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import socket
import struct
import subprocess
import termios
import unicodedata
from contextlib import contextmanager

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.jobs import objects_in, sets

TINY = ["model.layers=1", "model.width=32", "model.heads=2", "data.context=96", "train.valid_rows=0"]
HOSTILE = "\x1b]0;x\x07\x9b2J\u202e\u2066\r"
SPELT = r"\x1b]0;x\x07\u009b2J\u202e\u2066\x0d"
CONTROLS = "\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069"


def spelt(text):
    def spell(match):
        return f"\\x{ord(match[0]):02x}" if match[0] < "\x80" else f"\\u{ord(match[0]):04x}"

    return re.sub(f"[{CONTROLS}]", spell, text)


def barely_trained(dlm, folder, text, *flags):
    """Such a model draws every token, so its texts hold controls and characters that are split or broken."""
    (folder / "text.txt").write_text(text)
    command = ["train", "clock-tiny", "--data", folder / "text.txt", "--steps", 1, "--threads", 1]
    dlm(*command, "--out", folder / "run", *sets(*TINY, "train.samples=0"), *flags)
    return folder / "run"


@pytest.fixture(scope="module")
def bytes_run(dlm, tmp_path_factory):
    text = "".join(f"{i} 日本語 é😀 день\n" for i in range(40))
    return barely_trained(dlm, tmp_path_factory.mktemp("bytes"), text, *sets("data.vocabulary=280"))


@pytest.fixture(scope="module")
def pieces_run(dlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    words = [*special, *"un ##want ##ed . , ? n't 日 ##本 é do not".split()]
    tokenizer = Tokenizer(models.WordPiece({word: id for id, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    text = "".join("unwanted , " * i + "do not .\n" for i in range(1, 9))
    return barely_trained(dlm, folder, text, *sets(f"data.tokenizer={folder / 'tokenizer.json'}"))


@pytest.fixture(scope="module")
def stored_run(request):
    """Trained to translate numbers."""
    return request.config.rootpath / "tests/stored/format1"


class Screen:
    """A terminal that knows only the sequences that the animation should use, and fails on any other."""

    def __init__(self, columns, rows):
        self.columns, self.rows = columns, rows
        self.lines, self.row = [""], 0
        self.hidden, self.wraps, self.returned = False, True, False
        self.pictures = []

    def feed(self, output):
        for part in re.findall(r"\x1b\[[?\d;]*[A-Za-z]|.", output, re.S):
            if part in ("\x1b[?25l", "\x1b[?25h"):
                self.hidden = part[-1] == "l"
            elif part in ("\x1b[?7l", "\x1b[?7h"):
                self.wraps = part[-1] == "h"
            elif part in ("\x1b[J", "\x1b[K"):
                self.put("")
                if part[-1] == "J":
                    del self.lines[self.row + 1 :]
            elif re.fullmatch(r"\x1b\[\d+A", part):
                assert int(part[2:-1]) < self.rows, "the picture is taller than the screen"
                self.row -= int(part[2:-1])
                self.pictures.append(self.lines[self.row :])
            elif part == "\r":
                self.returned = True
            elif part == "\n":
                self.row += 1
                self.lines += [""] * (self.row == len(self.lines))
            elif not re.fullmatch(r"\x1b\[[\d;]*m", part):
                assert not re.search(f"[{CONTROLS}]", part), ascii(part)
                self.put(part)
        return self

    def put(self, text):
        line = self.lines[self.row] = ("" if self.returned else self.lines[self.row]) + text
        self.returned = False
        assert self.wraps or sum(map(self.width, line)) <= self.columns, line

    @staticmethod
    def width(character):
        if unicodedata.category(character) in ("Mn", "Me", "Cf", "Cn"):
            return 0
        return 2 if unicodedata.east_asian_width(character) in "WF" else 1


class Terminal:
    def __init__(self, master, process):
        self.master, self.process, self.output = master, process, b""

    def read(self, until=None):
        """Everything so far: up to a pattern in what is new, or to the end."""
        start = len(self.output)
        while until is None or not re.search(until, self.output[start:], re.S):
            assert select.select([self.master], [], [], 60)[0], self.output
            try:
                self.output += os.read(self.master, 65536)
            except OSError:
                assert until is None, self.output
                break
        return self.output.decode(errors="strict" if until is None else "replace")


@pytest.fixture
def terminal(build):
    @contextmanager
    def start(*arguments, columns=60, rows=20, stdout=None, **variables):
        master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

        def own_the_terminal():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        with subprocess.Popen(
            map(str, [build / "dlm", "sample", *arguments, "--threads", 1]),
            stdin=slave,
            stdout=stdout or slave,
            stderr=slave,
            env={**os.environ, "TERM": "xterm-256color", "NO_COLOR": "", **variables},
            start_new_session=True,
            preexec_fn=own_the_terminal,
        ) as process:
            os.close(slave)
            try:
                yield Terminal(master, process)
            finally:
                process.kill()
                os.close(master)

    return start


def writes_of(build, *arguments):
    """Each write to stdout, which a socket of packets keeps apart."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, subprocess.Popen(map(str, [build / "dlm", *arguments]), stdout=theirs) as process:
        theirs.close()
        writes = list(iter(lambda: ours.recv(65536), b""))
    assert process.returncode == 0
    return [write.decode() for write in writes]  # fails on a split character


@pytest.mark.parametrize("run", ["bytes_run", "pieces_run"])
@pytest.mark.parametrize(
    "settings",
    [
        ["sample.updates=8"],
        ["sample.updates=2", "sample.max_tokens=21"],
        ["sample.sampler=ar"],
        ["sample.sampler=confidence", "sample.threshold=0.02", "sample.updates=8"],
    ],
)
def test_the_stream_is_the_finished_texts(build, request, run, settings):
    command = ["sample", request.getfixturevalue(run), "--prompt", "un", "-n", 24, "--threads", 1]
    command += ["--batch", 3, *sets(*settings)]
    samples = [json.loads(line) for line in writes_of(build, *command, "--json")]  # a whole line a write
    assert any(not sample["text"].isascii() for sample in samples)
    assert any(sample["ended"] == (run == "pieces_run") for sample in samples)
    writes = writes_of(build, *command)
    assert "".join(writes) == "\n".join(spelt(f"un{sample['text']}\n") for sample in samples)
    assert len(writes) > 2.5 * len(samples)


def test_a_streamed_text_stays_on_the_line_of_its_input(dlm, bytes_run):
    command = ["sample", bytes_run, "--input", "-", "-n", 40, "--sampler", "ar", "--threads", 1]
    samples = map(json.loads, dlm(*command, "--json", input="a\n\nb\n").stdout.splitlines())
    texts = [sample["prompt"] + sample["text"] for sample in samples]
    assert any("\n" in text for text in texts)
    assert dlm(*command, input="a\n\nb\n").stdout == "".join(
        spelt(t).replace("\n", "\\n") + "\n" for t in texts
    )


def test_bytes_that_are_not_utf8_are_spelt_out(dlm, bytes_run):
    assert dlm("sample", bytes_run, "--prompt", os.fsdecode(b"a\x9b2J\xc2")).stdout.startswith(r"a\x9b2J\xc2")
    # Some of these begin with a byte that would complete the prompt's last character.
    flags = ["--prompt", os.fsdecode(b"a\xc2"), "-n", 40, *sets("sample.max_tokens=1")]
    assert dlm("sample", bytes_run, *flags).stdout.count(r"a\xc2") == 40


@pytest.mark.parametrize("columns, rows", [(200, 50), (30, 4), (5, 2), (12, 1)])
def test_the_picture_fits_and_leaves_only_the_result(dlm, terminal, bytes_run, columns, rows):
    flags = [bytes_run, "--prompt", f"日本語\t😀e\u0301\n{HOSTILE}", "-n", 2]
    with terminal(*flags, "--show", "--pace", 0, columns=columns, rows=rows) as session:
        screen = Screen(columns, rows).feed(session.read())
        assert session.process.wait() == 0
    assert not screen.hidden and screen.wraps
    statuses = [line for line in screen.lines if re.fullmatch(r"\d+ calls, \d+ tokens? \(standard\)", line)]
    samples = objects_in(dlm("sample", *flags, "--json").stdout)
    assert [[*map(int, re.findall(r"\d+", line))] for line in statuses] == [
        [sample["nfe"], sample["tokens"]] for sample in samples
    ]
    left = "\n".join(line for line in screen.lines if line not in statuses)
    assert left == dlm("sample", *flags).stdout and SPELT in left
    assert len(screen.pictures) == (sum(sample["nfe"] for sample in samples) if rows > 1 else 0)


def test_guesses_are_shaded_and_become_the_text(terminal, stored_run):
    with terminal(stored_run, "--prompt", "one", "--show", "--pace", 0) as session:
        output = session.read()
    pictures = Screen(60, 20).feed(output).pictures
    assert [picture[0].split()[0] for picture in pictures] == [str(i + 1) for i in range(len(pictures))]
    assert pictures[-1][1:] == ["one", "uno"] and any("∎" in picture[2] for picture in pictures)
    assert len(set(re.findall(r"38;5;(\d+)m", output))) > 3


def test_drafts_are_accepted_and_rejected(dlm, terminal, stored_run, bytes_run):
    flags = ["--sampler", "ssd", "--show", "--pace", 0, "--prompt", "one"]
    with terminal(stored_run, *flags) as session:
        assert "\x1b[1;32m" in session.read()
    with terminal(bytes_run, *flags, *sets("sample.temperature=0")) as session:
        output = session.read()
    rejected = int(re.findall(r"(\d+) rejected", output)[-1])
    assert rejected > 0 and "\x1b[9;31m" in output
    assert dlm("sample", bytes_run, *flags, *sets("sample.temperature=0")).stderr.count("⟨") == rejected


def test_no_color_keeps_the_animation(terminal, stored_run):
    with terminal(stored_run, "--prompt", "one", "--show", "--pace", 0, NO_COLOR="1") as session:
        output = session.read()
    assert set(re.findall(r"\x1b\[([\d;]*)m", output)) <= {"0"}
    assert all(re.search("⟦.+⟧", picture[2]) for picture in Screen(60, 20).feed(output).pictures[:-1])


def test_a_dumb_terminal_and_a_pipe_get_a_line_for_each_call(dlm, terminal, bytes_run):
    flags = [bytes_run, "--prompt", HOSTILE, *sets("sample.max_tokens=12")]
    piped = dlm("sample", *flags, "--show", "--pace", 60000)  # nobody is watching, so it does not wait
    assert piped.stdout == dlm("sample", *flags).stdout
    *frames, status, _ = piped.stderr.split("\n")
    assert len(frames) == int(status.split()[0]) and frames[0].startswith(f"   1  {SPELT}⟦")
    with terminal(*flags, "--show", "--pace", 0, TERM="dumb") as session:
        output = session.read()
    assert "\x1b" not in output and all(frame in output for frame in frames)


def test_redirected_results_are_plain(terminal, stored_run):
    flags = ["--prompt", "one", "--show", "--pace", 0, "--json"]
    with terminal(stored_run, *flags, stdout=subprocess.PIPE) as session:
        assert Screen(60, 20).feed(session.read()).pictures
        assert json.loads(session.process.stdout.read())["text"] == "uno"


def test_ctrl_c_gives_the_cursor_back(terminal, bytes_run):
    with terminal(bytes_run, "--show", "--pace", 60000) as session:
        assert Screen(60, 20).feed(session.read(until=rb"\x1b\[\d+A")).hidden
        os.write(session.master, b"\x03")
        screen = Screen(60, 20).feed(session.read())
        assert session.process.wait() == -signal.SIGINT
    assert not screen.hidden and screen.wraps and screen.lines[screen.row :] == [""]


@pytest.mark.parametrize("flags", [[], ["--show", "--pace", 0]])
def test_a_conditional_model_asks_for_prompts(terminal, stored_run, flags):
    with terminal(stored_run, *flags) as session:
        for typed in (b"one\n", b" \n", b"two\n", b"\x04"):
            session.read(until=rb"\n> $")
            os.write(session.master, typed)
        lines = Screen(60, 20).feed(session.read()).lines
        assert session.process.wait() == 0
    assert [line for line in lines[1:] if "calls" not in line] == [
        "> one",
        "uno",
        ">  ",
        "> two",
        "dos",
        "> ",
        "",
    ]


def test_flags_that_do_not_go_together(dlm, bytes_run):
    assert "--pace goes with --show" in dlm("sample", bytes_run, "--pace", 5, status=2).stderr
