"""A kernel that takes most of the GPU's SMs and waits, as a collective does."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer, smid

RELEASED, GAVE_UP = tl.constexpr(0), tl.constexpr(1)
PATIENCE_NS = tl.constexpr(20_000_000_000)


@triton.jit(do_not_specialize=["free_sms"])
def _hold(flags, free_sms):
    if smid() >= free_sms:
        deadline = globaltimer() + PATIENCE_NS
        while (tl.atomic_add(flags + RELEASED, 0) == 0) & (tl.atomic_add(flags + GAVE_UP, 0) == 0):
            if tl.reduce(tl.zeros([1024], tl.int64) + globaltimer(), 0, _later) > deadline:
                tl.store(flags + GAVE_UP, 1)


@triton.jit
def _later(a, b):
    return tl.maximum(a, b)


class SmHolder:
    """Holds all but `free_sms`, until the current stream has done the work of the `with` block."""

    def __init__(self, free_sms):
        self.free_sms, self.stream = free_sms, torch.cuda.Stream()
        self.flags = torch.zeros(2, device="cuda", dtype=torch.int32)

    def __enter__(self):
        torch.cuda._sleep(1)  # loading a kernel would wait for the holder
        torch.cuda.synchronize()
        # Two of these blocks have all of an SM's threads. Those that land on a free SM end at once.
        blocks = 16 * torch.cuda.get_device_properties().multi_processor_count
        with torch.cuda.stream(self.stream):
            _hold[(blocks,)](self.flags, self.free_sms, num_warps=32)
        torch.cuda._sleep(10_000_000)
        return self

    def __exit__(self, *_):
        self.flags[RELEASED.value].fill_(1)

    def gave_up(self):
        return bool(self.flags[GAVE_UP.value])
