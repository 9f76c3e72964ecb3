"""Two yardsticks: a kernel that only reads, and a one-pass MXFP8 dequantizer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

import grouped_fp8 as g8

_BLOCK = 4096


@triton.jit
def _read(words: tl.tensor, sink: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sink + tl.program_id(0), tl.sum(tl.load(words + index, mask=index < count, other=0)))


def read_only(words: Tensor) -> None:
    """Reads every element of an int32 tensor."""
    blocks = triton.cdiv(words.numel(), _BLOCK)
    _read[(blocks,)](words, words.new_empty(blocks), words.numel(), _BLOCK)


@triton.jit
def _dequantize(data: tl.tensor, scale: tl.tensor, out: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    index = block * 32 + tl.arange(0, 32)
    factor = (tl.load(scale + block, mask=block < blocks).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    tl.store(out + index, tl.load(data + index, mask=block < blocks).to(tl.float32) * factor, mask=block < blocks)


def dequantize_mx(tensor: g8.QuantizedTensor) -> Tensor:
    """K must be a multiple of 32."""
    scale, rows = tensor.scale.view(torch.uint8).contiguous(), _BLOCK // 32
    out = torch.empty(tensor.shape, dtype=torch.bfloat16, device=tensor.device)
    _dequantize[(triton.cdiv(scale.numel(), rows),)](tensor.data, scale, out, scale.numel(), rows)
    return out
