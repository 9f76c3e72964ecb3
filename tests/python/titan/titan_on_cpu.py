"""Lets torchtitan run on the CPU, which it does not support. Import this before torchtitan.

Only its questions about the device and two GPU-only kernels are replaced. The rest is torchtitan's own.
"""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

with mock.patch("torch._utils._get_available_device_type", lambda: "cpu"):
    from torchtitan.models.moe import utils

vars(torch.cpu).update(
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=2**34),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)
utils.generate_permute_indices = partial(utils.generate_permute_indices, use_cpu=True)


def _count_integers(values, bins, min, max):
    """The CPU's histc takes only floats."""
    return (values[:, None] == torch.arange(bins)).sum(0)


torch.histc = _count_integers
