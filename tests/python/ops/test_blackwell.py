"""What Python can check of the Blackwell path with no such card."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from cases import assert_exact, steps

import grouped_fp8 as g8
from grouped_fp8 import _core
from grouped_fp8._backends.choice import LIBRARY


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


def test_the_operators_take_scales_that_are_blocked_already():
    x, w, expected = steps([3, 4], "mxfp8", "cpu", 130, 160)
    operands = (x.data, w.data, x.scale, g8.to_blocked(w.scale), torch.tensor([3, 7]), "mxfp8")
    assert_exact(torch.ops.grouped_fp8.grouped_gemm(*operands, out_dtype=torch.float32), expected)
