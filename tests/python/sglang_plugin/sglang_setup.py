"""Import this before SGLang. It keeps SGLang on the loopback interface, or skips the tests."""

import os
from importlib.util import find_spec

import pytest
import torch

if find_spec("sglang") is None:
    pytest.skip("needs SGLang; `make test-sglang` installs it", allow_module_level=True)

# Without SGLANG_HOST_IP, it may look for its own address by opening a socket to a public one.
os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.update(DO_NOT_TRACK="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(HF_HUB_OFFLINE="1", SGLANG_OPT_SCHEDULER_SHM_SYNC="0")
# Its switches for running without the libraries that are built for a newer torch.
os.environ.update(
    SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
    SGLANG_IS_FLASHINFER_AVAILABLE="0",
    SGLANG_ENABLE_JIT_DEEPGEMM="0",
    SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python",
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # SGLang has one platform in a process

# For a small engine that starts quickly, on plain PyTorch or Triton.
OPTIONS = {
    "device": DEVICE,
    "host": "127.0.0.1",
    "moe_runner_backend": "grouped_fp8",
    "attention_backend": "triton" if DEVICE == "cuda" else "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "context_length": 128,
    "max_total_tokens": 4096,
    "max_running_requests": 4,
    "mem_fraction_static": 0.9,
    "disable_radix_cache": True,
    "disable_custom_all_reduce": True,
    "disable_prefill_cuda_graph": True,
    "disable_decode_cuda_graph": DEVICE == "cpu",
    "cuda_graph_bs_decode": [4],
}
