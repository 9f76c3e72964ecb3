"""Checks that need a process of their own: `python host_worker.py NAME [ARGUMENT]` prints "ok" or raises."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import grouped_fp8 as g8

ops = torch.ops.grouped_fp8


class Mallinfo2(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keep",
        )
    ]


def heap_bytes():
    mallinfo2 = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo2.restype = Mallinfo2
    info = mallinfo2()
    return info.uordblks + info.hblkhd


def leaked_bytes(call, count):
    """For each call, once the first ones have filled the caches."""
    levels = []
    for calls in (2000, count):
        for _ in range(calls):
            call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        levels.append(heap_bytes())
    return (levels[1] - levels[0]) / count


def layer(tokens, hidden, inner, groups=4, picks=2):
    x, w_up, w_down = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in [(tokens, hidden), (groups, 2 * inner, hidden), (groups, hidden, inner)]
    )
    ids = torch.randint(groups, (tokens, picks), device="cuda")
    offs = torch.arange(1, groups + 1, device="cuda") * tokens // groups
    return x, w_up, w_down, ids, torch.rand(tokens, picks, device="cuda"), offs


def host_memory():
    """A string argument that is never freed costs 48 bytes a call."""
    x, w_up, w_down, ids, weights, offs = layer(4, 128, 128)
    recipe, gate = g8.Recipe("mxfp8", rounding="floor"), g8.Gate("gelu")
    q, up, down = g8.quantize(x, "rowwise"), *(g8.quantize_weight(w, "rowwise") for w in (w_up, w_down))
    gemm, out = (q.data, up.data, q.scale, up.scale, offs, "rowwise"), x.new_empty(4, 256)
    extents = ops._group_extents(x, offs, None, 128)
    transposing = (x, extents, "rowwise", None, False, 128, 512, False, True)
    _, _, columns, scale = ops._quantize_transposed(*transposing)
    calls = {
        "quantize": lambda: g8.quantize(x, recipe, activation=gate),
        "quantize_weight": lambda: ops.quantize_weight(w_up, "mxfp8", "floor"),
        "grouped_gemm": lambda: ops.grouped_gemm(*gemm),
        "grouped_gemm_out": lambda: ops.grouped_gemm_out(out, *gemm),
        "_moe": lambda: g8.moe(x, up, down, ids, weights, activation=gate),
        "_moe_out": lambda: g8.moe(q, up, down, ids, weights, out=x),
        "_dispatch": lambda: ops._dispatch(x, None, ids, None, None, 4, "mxfp8", "floor", False),
        "_quantize_trainable": lambda: ops._quantize_trainable(w_up, "mxfp8", "floor", True),
        "_quantize_transposed": lambda: ops._quantize_transposed(*transposing),
        "_wgrad_gemm": lambda: ops._wgrad_gemm(columns, columns, scale, scale, extents, 4, "rowwise", x.dtype),
    }
    growth = {name: leaked_bytes(call, 20_000) for name, call in calls.items()}
    assert max(growth.values()) < 8, f"bytes a call: {growth}"


def hand_over(library):
    torch.ops.load_library(library)
    w, call = torch.randn(1, 2, 64), torch.ops.hand_over.quantize_weight
    for names in (("mxfp8", "floor"), ("mxfp8", None), ("rowwise", None)):
        for found, wanted in zip(call(w, *names), ops.quantize_weight(w, *names), strict=True):
            assert torch.equal(found.view(torch.uint8), wanted.view(torch.uint8))
    growth = leaked_bytes(lambda: call(w, "mxfp8", "floor"), 4000)
    assert growth < 8, f"bytes a call: {growth}"


def out_of_memory():
    """Each call gets more and more room until it fits, so that one allocation after another is the one to fail."""
    x, w_up, w_down, ids, weights, offs = layer(8192, 2048, 1024)
    strided, out = x.T.contiguous().T, x.new_empty(2048, 8192).T
    calls = {
        "pad_groups": lambda: g8.pad_groups(strided, offs),
        "to_blocked": lambda: g8.to_blocked(x.view(torch.uint8)[:, ::2], offs),
    }
    for name in ("rowwise", "mxfp8"):
        q, w = g8.quantize(x, name), g8.quantize_weight(w_up, name)
        q = g8.QuantizedTensor(q.data.T.contiguous().T, q.scale, name)

        def train(name=name):
            leaves = [each.detach().requires_grad_() for each in (strided, w_up, w_down, weights)]
            g8.moe(*leaves[:3], ids, leaves[3], recipe=name).backward(strided)

        calls |= {
            f"quantize {name}": lambda name=name: g8.quantize(strided, name),
            f"quantize_weight {name}": lambda name=name: g8.quantize_weight(w_up.mT, name),
            f"grouped_linear {name}": lambda q=q, w=w: g8.grouped_linear(q, w, offs, out=out),
            f"moe {name}": lambda q=q, w=w: g8.moe(q, w, w_down, ids, weights, out=out),
            f"experts {name}": lambda w=w: g8.experts(strided, w, w_down, offs),
            f"training {name}": train,
        }
    calls["fold"] = q.fold
    total = torch.cuda.get_device_properties(0).total_memory
    for name, call in calls.items():
        for room in range(0, 2**31, 2**24):
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
            try:
                call()
                break
            except RuntimeError as error:
                assert len(error.args) == 1 and " out of memory." in error.args[0], f"{name}: {error}"
        else:
            raise AssertionError(f"{name} never fitted")
        assert room > 0, f"{name} never ran out of memory"
    torch.cuda.synchronize()


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def green_context():
    x, w, *_, offs = layer(64, 256, 128)
    x, w = g8.quantize(x, "rowwise"), g8.quantize_weight(w, "rowwise")
    wanted = g8.grouped_linear(x, w, offs)
    out, primary, green = torch.zeros_like(wanted), current_context(), torch.cuda.GreenContext.create(64, 0)
    torch.cuda.synchronize()

    def first_call():
        torch.cuda.synchronize()  # makes the primary context current, so that the green one is pushed onto it
        green.set_context()
        before = current_context()
        g8.grouped_linear(x, w, offs, out=out)
        after = current_context()
        green.pop_context()
        torch.cuda.synchronize()
        return before, after

    with ThreadPoolExecutor(1) as thread:
        before, after = thread.submit(first_call).result()
    assert primary != before == after, f"primary {primary}, before {before}, after {after}"
    assert torch.equal(out, wanted)


if __name__ == "__main__":
    {check.__name__: check for check in (host_memory, hand_over, out_of_memory, green_context)}[sys.argv[1]](
        *sys.argv[2:]
    )
    print("ok")
