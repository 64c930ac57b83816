"""A program that is built on the library, on the emulator. `make test-emulated` runs it."""

import re
import subprocess

import pytest


def test_the_tiny_diffusion_model_trains_on_a_gpu_as_on_the_cpu(build, tmp_path):
    (tmp_path / "text.txt").write_text("red green blue " * 100)

    def losses(device):
        command = [build / "emulate/tiny_diffusion", tmp_path / "text.txt", "3", device]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        assert output.count(b"\n---\n") == 6
        return [float(loss) for loss in re.findall(rb"(?m)^step +\d+  loss (\S+)$", output)]

    expected = losses("cpu")
    assert len(expected) == 2 and losses("cuda") == pytest.approx(expected, rel=0.01)
