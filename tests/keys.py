"""For tests that share one list of settings among methods or samplers."""

import re
import subprocess
from pathlib import Path

from tests.jobs import sets


def with_effective_keys(build: Path, *words: object, settings: str) -> str:
    """Runs dlm with those of the settings that it does not refuse as idle, and returns its output."""
    assignments = sets(settings)[1::2]
    while True:
        command = [str(word) for word in (build / "dlm", *words, *sets(*assignments))]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        idle = re.findall(r"--set \S+: (\S+) has no effect", result.stderr)
        kept = [one for one in assignments if one.split("=")[0] not in idle]
        if kept == assignments:
            assert result.returncode == 0, result.stderr
            return result.stdout
        assignments = kept
