"""Which GPUs the build compiles for, and where its nvcc comes from."""

import runpy
from importlib import metadata
from pathlib import Path

import pytest

ALL = "89,90,100,120"


@pytest.fixture
def run_setup(tmp_path, monkeypatch):
    """Runs setup.py with these shell scripts as the only programs. Gives its names, and what it passed to setup()."""

    def run(programs, **environment):
        arguments = {}
        monkeypatch.setattr(pytest.importorskip("setuptools"), "setup", arguments.update)
        for name, script in programs.items():
            if script:
                (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
                (tmp_path / name).chmod(0o755)
        for name, value in ({"PATH": str(tmp_path), "G8_CUDA": "AUTO", "CUDACXX": ""} | environment).items():
            monkeypatch.setenv(name, value)
        return runpy.run_path(str(Path(__file__).parents[2] / "setup.py")), arguments

    return run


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
def test_architectures(run_setup, nvidia_smi, requested, expected):
    names, _ = run_setup({"nvidia-smi": nvidia_smi}, G8_ARCHITECTURES=requested)
    assert names["architectures"]() == expected


@pytest.mark.parametrize(
    ("gpu", "nvcc", "environment", "is_fetched"),
    [
        ("9.0", None, {}, True),
        ("8.9", "12.4", {}, True),
        ("9.0", "12.8", {}, False),
        ("9.0", "13.0", {}, False),
        ("9.0", None, {"CUDACXX": "/opt/nvcc"}, False),
        ("9.0", None, {"G8_CUDA": "OFF"}, False),
        ("8.0", None, {}, False),
        (None, None, {}, False),
        (None, None, {"G8_CUDA": "ON"}, True),
    ],
)
def test_nvcc_comes_from_pypi_where_kernels_need_one(run_setup, gpu, nvcc, environment, is_fetched):
    programs = {"nvidia-smi": gpu and f"echo {gpu}", "nvcc": nvcc and f"echo Cuda tools, release {nvcc}, V{nvcc}.1"}
    _, arguments = run_setup(programs, **environment)
    assert ("nvidia-cuda-nvcc==13.0.*" in arguments["setup_requires"]) == is_fetched


@pytest.mark.parametrize(("driver", "remedy"), [("570.86.15", "driver 580, not 570"), ("580.65.06", "pip install")])
def test_a_gpu_with_no_usable_nvcc_stops_the_build(run_setup, monkeypatch, driver, remedy):
    names, _ = run_setup({"nvidia-smi": f"case $1 in *driver*) echo {driver};; *) echo 9.0;; esac"})
    monkeypatch.setattr(metadata, "files", lambda name: None)
    with pytest.raises(SystemExit, match=f"found no nvcc 12.8 or later.*{remedy}.*G8_CUDA=OFF"):
        names["pypi_nvcc"]()
