"""Import this before SGLang. It keeps SGLang on the loopback interface, or skips the tests."""

from importlib.util import find_spec

import pytest
import torch
from bench.engine.settings import SGLANG_OPTIONS

if find_spec("sglang") is None:
    pytest.skip("needs SGLang; `make test-sglang` installs it", allow_module_level=True)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # SGLang has one platform in a process

# For a small engine that starts quickly, on plain PyTorch or Triton.
OPTIONS = SGLANG_OPTIONS | {
    "device": DEVICE,
    "moe_runner_backend": "grouped_fp8",
    "attention_backend": "triton" if DEVICE == "cuda" else "torch_native",
    "context_length": 128,
    "max_total_tokens": 4096,
    "max_running_requests": 4,
    "disable_prefill_cuda_graph": True,
    "disable_decode_cuda_graph": DEVICE == "cpu",
    "cuda_graph_bs_decode": [4],
}
