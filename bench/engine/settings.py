"""Import this before an engine. It keeps both on loopback, with no usage report, and starts them quickly."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from ..harness import is_installed
from ..serving import peers  # noqa: F401

os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_DEEP_GEMM_WARMUP="skip")  # both compile for minutes
os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="spawn", VLLM_ENABLE_V1_MULTIPROCESSING="0")
# Without SGLANG_HOST_IP, it may look for its own address by opening a socket to a public one.
os.environ.update(SGLANG_HOST_IP="127.0.0.1", SGLANG_OPT_SCHEDULER_SHM_SYNC="0")
# Its switches for running without the libraries that are built for a newer torch.
os.environ.update(
    SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
    SGLANG_IS_FLASHINFER_AVAILABLE="0",
    SGLANG_ENABLE_JIT_DEEPGEMM="0",
    SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python",
)

VLLM_OPTIONS: dict[str, Any] = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.03,  # only checked against the free memory, as the KV cache's size is given
    "kernel_config": {"enable_jit_warmup": False},  # it compiles samplers that are not used
}
SGLANG_OPTIONS: dict[str, Any] = {
    "host": "127.0.0.1",
    "skip_tokenizer_init": True,
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "mem_fraction_static": 0.97,  # only a ceiling, as the KV cache's tokens are given
    "disable_radix_cache": True,
    "disable_custom_all_reduce": True,
}


def meet_in_file(path: Path) -> None:
    """For SGLang's ranks, whose own store would listen on every interface."""
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{path}"


def find_flash_attention() -> None:
    """SGLang looks for it in sgl-fa3. The sglang-kernel that loads on torch 2.11 has the same functions itself."""
    if not is_installed("sgl_fa3"):
        sys.modules["sgl_fa3"] = import_module("sgl_kernel.flash_attn")


def spare_vllm_its_samplers() -> None:
    """As it starts, it would run every kind of sampling, whose Triton kernels compile for a minute. We need one."""
    from vllm import SamplingParams

    SamplingParams.for_sampler_warmup = staticmethod(lambda: SamplingParams(temperature=0))


def spare_vllm_a_second_import() -> None:
    """It would inspect the model's class in a new process, in case that touched the GPU."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
