"""The installed package, from a fresh process outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from draws import CONFIGS
from torch.torch_version import TorchVersion

import grouped_fp8 as g8
from grouped_fp8._backends.choice import LIBRARY, load_kernels


def python(*arguments, cwd, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=400)


def test_info(tmp_path):
    report = python("-m", "grouped_fp8", "info", cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stdout
    assert ("quantizers and routing for sm" if LIBRARY.exists() else "portable-only") in report
    assert "no GPU is visible" in report


@pytest.mark.skipif(not LIBRARY.exists() or torch.version.cuda is None, reason="needs the kernels and a CUDA torch")
def test_an_older_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0a0+git1234"))
    load_kernels()
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cu128"))
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or later, found 2\.9\.1"):
        load_kernels()


def test_demo(tmp_path):
    report = python("-m", "grouped_fp8", "demo", cwd=tmp_path).stdout
    fields = dict(line.split(":", 1) for line in report.splitlines() if ":" in line)
    backend = g8.backend("cuda" if torch.cuda.is_available() else "cpu")
    assert backend in fields["backend"] and ("portable backend" in report) == (backend == "portable")
    assert float(fields["error"].split()[0]) < 1e-3


def test_readme_example(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    result = python("-c", readme.split("```python\n")[1].split("```")[0], cwd=tmp_path)
    assert result.stdout.strip() == "torch.Size([96, 512]) torch.bfloat16", result.stderr


@pytest.mark.gpu
def test_importing_starts_no_cuda_context(tmp_path):
    assert (
        python("-c", "import grouped_fp8, torch; print(torch.cuda.is_initialized())", cwd=tmp_path).stdout == "False\n"
    )


PORTABLE_ON_GPU = """
import torch, grouped_fp8 as g8
x, w, offs = torch.ones(9, 64).cuda(), torch.ones(2, 8, 64).cuda(), torch.tensor([2, 8]).cuda()
sums = [g8.grouped_linear(x, w, offs, recipe=name).sum().round().item() for name in ("tensorwise", "mxfp8")]
print(g8.backend("cuda"), *sums, g8.grouped_linear(x, w, offs.flip(0)).isnan().all().item())
"""


@pytest.mark.gpu
@pytest.mark.parametrize("scope", ["1", "gemm"])
def test_portable_backend_on_a_gpu_warns_once(tmp_path, scope):
    result = python("-W", "always", "-c", PORTABLE_ON_GPU, cwd=tmp_path, GROUPED_FP8_PORTABLE=scope)
    assert result.stdout == "portable 4096.0 4096.0 True\n", result.stderr
    assert result.stderr.count("running its portable backend") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("scope", "name"), [("1", "portable"), ("gemm", "portable"), ("triton", "triton")])
def test_other_backends_never_wait_for_the_host(tmp_path, scope, name):
    result = python(str(Path(__file__).with_name("sync_worker.py")), cwd=tmp_path, GROUPED_FP8_PORTABLE=scope)
    assert result.stdout == f"{name}\n", result.stderr
    assert ("running its portable backend" in result.stderr) == (name == "portable")


@pytest.mark.gpu
@pytest.mark.parametrize("is_portable", [False, True])
def test_check(tmp_path, is_portable):
    backend, setting = ("portable", {"GROUPED_FP8_PORTABLE": "gemm"}) if is_portable else (g8.backend("cuda"), {})
    result = python("-m", "grouped_fp8", "check", cwd=tmp_path, **setting)
    names = [backend] if backend in ("portable", "triton") else CONFIGS
    assert [line.split()[:2] for line in result.stdout.splitlines()[2:-1]] == [[name, "ok"] for name in names]
    assert result.returncode == 0


@pytest.mark.gpu
@pytest.mark.hopper
def test_missing_kernels_on_hopper_are_an_error(tmp_path):
    (tmp_path / "grouped_fp8").mkdir()
    for entry in LIBRARY.parent.iterdir():
        if entry != LIBRARY:
            (tmp_path / "grouped_fp8" / entry.name).symlink_to(entry)
    assert "built without its kernels" in python("-c", PORTABLE_ON_GPU, cwd=tmp_path).stderr


def test_training_example(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "train_moe.py"
    sizes = ["--steps", "6", "--batch", "128", "--experts", "4", "--top", "2", "--seeds", "1"]
    result = python(str(example), *sizes, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    losses = json.loads(result.stdout)
    assert len(losses) == 6 and (tmp_path / "loss.png").stat().st_size > 0
    for name in losses.keys() - {"BF16"}:
        assert losses[name] != losses["BF16"] and losses[name] == pytest.approx(losses["BF16"], rel=0.02)
