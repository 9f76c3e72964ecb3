"""Lets torchtitan 0.4 run on the CPU, which it does not support. Import this before torchtitan.

Only its questions about the device, and what the CPU lacks, are replaced: attention, two GEMMs and a collective.
"""

from types import SimpleNamespace
from unittest import mock

import torch

with mock.patch("torch._utils._get_available_device_type", lambda: "cpu"):
    import torchtitan.tools.utils  # noqa: F401
from torchtitan.models.common.attention import FlexInnerAttention

vars(torch.cpu).update(
    device_count=lambda: 2,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=2**34),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)


def _attend(self, q_THK, k_THK, v_THV, *, scale=None, **options):
    heads = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(*heads, is_causal=True, scale=scale, enable_gqa=True).transpose(0, 1).contiguous()


FlexInnerAttention.forward = _attend
FlexInnerAttention.Config.build_attention_metadata = lambda *arguments, **options: None

_KERNELS = torch.library.Library("aten", "IMPL", "CPU")
_KERNELS.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))
_KERNELS.impl("addmm.dtype_out", lambda total, a, b, dtype, *, out: out.copy_(total + a.to(dtype) @ b.to(dtype)))


def _all_to_all(outputs, inputs, group):
    """Gloo exchanges pieces of unequal size only if they lie in one tensor."""
    whole, sizes = torch.cat(outputs), [[len(each) for each in pieces] for pieces in (outputs, inputs)]
    torch.distributed.all_to_all_single(whole, torch.cat(inputs), *sizes, group=group)
    torch._foreach_copy_(list(outputs), whole.split(sizes[0]))


torch.distributed.all_to_all = _all_to_all
