"""Leaving SMs to the all-to-all kernels under dual-batch overlap."""

from contextlib import AbstractContextManager, nullcontext

import torch
from vllm import envs
from vllm.distributed import get_ep_group
from vllm.v1.worker.ubatching import dbo_enabled

from .. import override


def _reserved_sms(is_expert_parallel: bool) -> int:
    """vLLM tells DeepGEMM alone how many SMs it keeps, so we work it out from the same settings."""
    communicator = get_ep_group().device_communicator if is_expert_parallel else None
    manager = getattr(communicator, "all2all_manager", None)
    most = None if manager is None else manager.max_sms_used()
    return envs.VLLM_DBO_COMM_SMS if most is None else min(most, envs.VLLM_DBO_COMM_SMS)


def sharing_sms(device: torch.device, is_expert_parallel: bool) -> AbstractContextManager[None]:
    if not dbo_enabled() or device.type != "cuda":
        return nullcontext()
    total = torch.cuda.get_device_properties(device).multi_processor_count
    return override(sm_limit=total - _reserved_sms(is_expert_parallel))
