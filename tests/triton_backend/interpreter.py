"""Sends the CPU's GEMMs through Triton's interpreter."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from grouped_fp8._backends.triton import operators, schedule

_DTYPES = {tl.float8e4nv: torch.float8_e4m3fn, tl.bfloat16: torch.bfloat16}
_DTYPES |= {tl.float16: torch.float16, tl.float32: torch.float32}
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).flatten()


def _converted(handle, dtype):
    values = torch.from_numpy(np.array(handle.data)).view(_DTYPES[handle.dtype.scalar]).to(_DTYPES[dtype])
    bits = values.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[values.element_size()])
    return interpreter.TensorHandle(bits.numpy().view(interpreter._get_np_dtype(dtype)), dtype)


def _scaled(rows, scale_bytes, format):
    """The values of an operand of `tl.dot_scaled`, with K last."""
    if format == "e2m1":
        values = _E2M1[np.stack([rows & 15, rows >> 4], -1).reshape(len(rows), -1)]
    else:
        values = torch.from_numpy(rows.copy()).view(torch.float8_e4m3fn).double().numpy()
    return values * np.where(scale_bytes == 255, np.nan, 2.0 ** (scale_bytes - 127.0)).repeat(32, -1)


def _dot_scaled(a, a_scale, a_format, b, b_scale, b_format, acc):
    a, b = (
        _scaled(a.handle.data, a_scale.handle.data, a_format),
        _scaled(b.handle.data.T, b_scale.handle.data, b_format),
    )
    return tl.tensor(interpreter.TensorHandle((a @ b.T).astype(np.float32) + acc.handle.data, tl.float32), acc.type)


def _repair_interpreter():
    """Its own conversions truncate and lose NaN, it multiplies bfloat16's bits, and it predates numpy 2.4."""
    builder, patch_tensor = interpreter.InterpreterBuilder, interpreter._patch_lang_tensor

    def dot(_, a, b, acc, *options):
        product = _converted(a, tl.float32).data @ _converted(b, tl.float32).data
        return interpreter.TensorHandle(product + acc.data, tl.float32)

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    for name in ("create_fp_to_fp", "create_fp_ext", "create_fp_trunc"):
        setattr(builder, name, lambda _, source, target, *rounding: _converted(source, target.scalar))
    builder.create_dot, interpreter._patch_lang_tensor = dot, patch_index


def _patch_the_language_once():
    """The interpreter does it again for every call of a Triton function, which takes most of its time."""
    kept = SimpleNamespace(restore=lambda: None)
    for function in (schedule.write_entry, tl.cdiv):
        interpreter._patch_lang(function.fn)
    interpreter._patch_lang = lambda function: kept


@cache
def serve_the_cpu():
    _repair_interpreter()
    _patch_the_language_once()
    tl.dot_scaled = _dot_scaled  # which the interpreter lacks
    np.seterr(all="ignore")
    operators.falls_back_on_triton = lambda device: True
