"""Compiles the kernels that a call would launch, for a GPU that need not be here."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from grouped_fp8._backends.triton import gemm, kernel, operators, schedule


@contextmanager
def compiling_for(capability):
    """Within the block, GEMMs on CPU tensors compute nothing, and add their compiled kernels to the list."""
    compiled = []

    def compile_only(run, *args, **kwargs):
        compiled.append(run(*args, **kwargs | {"warmup": True}))

    driver = mock.Mock()
    driver.get_current_device.return_value = capability  # which keys Triton's cache
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(operators, "falls_back_on_triton", lambda device: True),
        mock.patch.object(gemm, "_capability", lambda device: capability),
        mock.patch.object(kernel.grouped_gemm, "run", partial(compile_only, kernel.grouped_gemm.run)),
        mock.patch.object(schedule.write_entry, "run", partial(compile_only, schedule.write_entry.run)),
    ):
        yield compiled
