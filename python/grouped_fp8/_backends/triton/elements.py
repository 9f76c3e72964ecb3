"""Loading a stage of an operand, and widening the elements that the tensor cores cannot multiply as they are."""

import triton
import triton.language as tl

VECTOR_BYTES = tl.constexpr(16)  # rows start on multiples of this, and loads take whole ones
MX_BLOCK = tl.constexpr(32)


@triton.jit
def load_bytes(
    rows: tl.tensor, is_row: tl.tensor, first: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr, IS_RAGGED: tl.constexpr
) -> tl.tensor:
    """WIDTH bytes of each row, which are zero from `end` on. Unless IS_RAGGED, `end` is a whole number of vectors."""
    columns = first + tl.arange(0, WIDTH)[None, :]
    # A mask that changes within a vector would make every load a single byte.
    is_loaded = is_row[:, None] & (columns < tl.cdiv(end, VECTOR_BYTES) * VECTOR_BYTES)
    loaded = tl.load(rows[:, None] + columns, is_loaded, 0.0)
    if IS_RAGGED:
        loaded = tl.where(columns < end, loaded.to(tl.uint8, bitcast=True), 0).to(loaded.dtype, bitcast=True)
    return loaded


@triton.jit
def load_transposed(
    first_column: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """DEPTH rows of a bfloat16 matrix as `[WIDTH, DEPTH]`. Results that come from past `columns` are arbitrary."""
    column, row = tl.arange(0, WIDTH)[None, :], first + tl.arange(0, DEPTH)[:, None]
    is_loaded = (column < tl.cdiv(columns, VECTOR_BYTES // 2) * (VECTOR_BYTES // 2)) & (row < end)
    return tl.load(first_column + row * stride + column, is_loaded, 0.0).T


@triton.jit
def from_e4m3(data: tl.tensor) -> tl.tensor:
    """Where the GPU has no FP8, the data comes as bytes, and becomes float16."""
    if data.dtype == tl.uint8:
        bits = data.to(tl.uint16)
        value = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * 256
        data = tl.where(bits & 0x7F == 0x7F, float("nan"), value).to(tl.float16)
    return data


@triton.jit
def from_e2m1(pairs: tl.tensor) -> tl.tensor:
    """Float16 values, twice as many in each row. The even one is in the low nibble."""
    bits = pairs.to(tl.uint16)
    both = tl.interleave((bits & 0x7) << 9 | (bits & 0x8) << 12, (bits & 0x70) << 5 | (bits & 0x80) << 8)
    return both.to(tl.float16, bitcast=True) * 16384


@triton.jit
def e2m1_as_e4m3(pairs: tl.tensor) -> tl.tensor:
    """The same values, twice as many in each row."""
    return from_e2m1(pairs).to(tl.float8e4nv)


@triton.jit
def load_mx_scales(
    scales: tl.tensor, stride: tl.tensor, is_row: tl.tensor, first: tl.tensor, end: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """The scale bytes of each row's DEPTH columns from `first` on."""
    blocks = first // MX_BLOCK + tl.arange(0, DEPTH // MX_BLOCK)[None, :]
    return tl.load(scales[:, None] + blocks * stride, is_row[:, None] & (blocks * MX_BLOCK < end), 0)


@triton.jit
def times_mx_scales(values: tl.tensor, scale_bytes: tl.tensor) -> tl.tensor:
    """In bfloat16, where an FP8 or FP4 value times a power of two is exact."""
    exponents = scale_bytes.to(tl.int32)
    factors = tl.where(exponents == 255, 0x7FC00000, tl.maximum(exponents << 23, 1 << 22)).to(tl.float32, bitcast=True)
    blocks = values.to(tl.float32).reshape(factors.shape[0], factors.shape[1], MX_BLOCK)
    return (blocks * factors[:, :, None]).to(tl.bfloat16).reshape(values.shape[0], values.shape[1])
