"""Import this before vLLM. It keeps vLLM on the loopback interface with its usage report off, or skips the tests."""

import os
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

if find_spec("vllm") is None:
    pytest.skip("needs vLLM; `make test-vllm` installs it", allow_module_level=True)
import_module("bench.engine.settings")
os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"  # or vLLM rounds block scales to powers of two, unlike the reference
if not torch.cuda.is_available():
    # Its CPU platform insists on Triton, which counts as present with no driver only if the GPUs are hidden.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")

# vLLM's default compilation, mode 3, needs the torch that it asks for. Mode 2 compiles the model in one piece.
COMPILATION_MODE = 3 if torch.__version__ >= "2.14" else 2
