"""`dlm score` and scripts/judge.py read a spelt line break alike."""

import json

import pytest

from scripts.judge import read_files


@pytest.mark.parametrize(
    ("line", "reference", "expected"),
    [
        (r"a b c\nd e f", "a b c d e f", "a b c\nd e f"),
        (r"a b c\x0dd e f", "a b c d e f", "a b c\rd e f"),
        (r"a \frac b \neq c", "a b c d e f", r"a \frac b \neq c"),
        (r"a b c \neq d e", r"a \frac b c d", r"a b c \neq d e"),
        (r"a \tab c\nd e f", "a \\tab c\nd e f", "a \\tab c\nd e f"),
    ],
)
def test_both_read_the_same_text(dlm, tmp_path, line, reference, expected):
    lines, exact, references = (tmp_path / name for name in ("lines.txt", "exact.jsonl", "references.jsonl"))
    lines.write_text(line + "\n")
    exact.write_text(json.dumps({"text": expected}) + "\n")
    references.write_text(json.dumps({"text": reference}) + "\n")
    assert read_files([str(lines), str(references)])[str(lines)] == {None: [expected]}
    spelt, known = (dlm("score", "--hyp", path, "--ref", references, "--json") for path in (lines, exact))
    assert spelt.stdout == known.stdout and ("line break" in spelt.stderr) == (line != expected)
