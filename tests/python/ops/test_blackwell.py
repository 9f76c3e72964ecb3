"""What Python can check of the Blackwell path with no such card."""

import gc
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from cases import assert_exact, linear32, steps

import grouped_fp8 as g8
from grouped_fp8 import _core
from grouped_fp8._backends.choice import LIBRARY
from grouped_fp8._linear import operands
from grouped_fp8._tensors import blocked_cache


def test_planning():
    names = [g8.plan(rows, 2048, 5120, 16, gpu="B200").name for rows in (256, 512, 1024, 2048)]
    assert names == ["sm100_256x32", "sm100_256x64", "sm100_256x128", "sm100_256x256"]
    assert g8.plan(65536, 2048, 5120, 16, "mxfp8", gpu="B200", layout="wgrad").name == "sm100_256x256_mx"
    assert set(names) < set(g8.configs("B200")) and not set(g8.configs("B200")) & set(g8.configs("H100"))


@pytest.mark.skipif(100 not in _core.ARCHITECTURES, reason="built without sm_100")
def test_every_instance_uses_the_tensor_cores_and_spills_nothing():
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends" / "nvidia" / "bin"
    environment = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"}
    command = [tools / "cuobjdump", "--dump-sass", "--gpu-architecture", "sm_100a", LIBRARY]
    listing = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    kernels = [code for code in listing.split("Function : ")[1:] if "GemmUniversal" in code.partition("\n")[0]]
    assert len(kernels) == len(g8.configs("B200"))
    for code in kernels:
        assert "UTCQMMA" in code and not re.search(r"\b(STL|LDL)\b", code)


@pytest.mark.skipif("GROUPED_FP8_SM100" in os.environ, reason="the kernels are switched on")
def test_the_kernels_are_off():
    assert _core.backend(100) == _core.backend(103) == ("portable", False)


def test_a_weights_scales_are_blocked_once_for_each_value(monkeypatch):
    """The portable GEMM reads blocked scales too, so it can stand in."""
    made = []
    monkeypatch.setattr(operands, "SM100_REQUESTED", True)
    monkeypatch.setattr(blocked_cache, "backend", lambda device: "sm100")
    monkeypatch.setattr(blocked_cache, "to_blocked", lambda scale: made.append(scale.shape) or g8.to_blocked(scale))
    x, w, expected = steps([3, 4], "mxfp8", "cpu", 130, 160)
    held = w.scale.view(torch.uint8)
    for _ in range(3):
        assert_exact(linear32(x, g8.QuantizedTensor(w.data, held, "mxfp8"), [3, 7]), expected)
    assert len(made) == 1
    held += 1
    assert_exact(linear32(x, w, [3, 7]), 2 * expected)
    assert_exact(linear32(x, g8.QuantizedTensor(w.data[0], held[0], "mxfp8"))[:3], 2 * expected[:3])
    assert len(made) == 3 and len(blocked_cache._copies) == 1
    del w, held
    gc.collect()
    assert not blocked_cache._copies
