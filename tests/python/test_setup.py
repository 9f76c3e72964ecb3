"""Which GPUs the build compiles for."""

import runpy
from pathlib import Path

import pytest

ALL = "89,90,100,120"


@pytest.mark.parametrize(
    ("nvidia_smi", "requested", "expected"),
    [
        ("echo 9.0; echo 9.0", "", "90"),
        ("echo 12.1; echo 8.9; echo 10.3; echo 8.0", "", "89,100,120"),
        ("echo 8.6", "", ALL),
        ("echo 'No devices were found'; exit 6", "", ALL),
        (None, "", ALL),
        ("echo 9.0", "all", ALL),
        ("echo 9.0", "100", "100"),
    ],
)
def test_architectures(tmp_path, monkeypatch, nvidia_smi, requested, expected):
    monkeypatch.setattr(pytest.importorskip("setuptools"), "setup", lambda **_: None)
    architectures = runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))["architectures"]
    if nvidia_smi:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("G8_ARCHITECTURES", requested)
    assert architectures() == expected
