"""Streams, threads, graphs, memory and size: what only a GPU can get wrong."""

import threading

import pytest
import torch
from cases import K, N, assert_exact, linear32, offsets, ones, random_operands, relative_error, steps
from reference import FP8, product

import grouped_fp8 as g8

pytestmark = pytest.mark.gpu
LONG_KERNEL_CYCLES = 50_000_000


@pytest.mark.slow
@pytest.mark.parametrize("config", g8.configs())
def test_same_bits_every_run(recipe, config):
    sizes = [129] * 64
    x, w = random_operands(sizes, recipe, "cuda", n=512, k=512)
    offs = offsets(sizes, "cuda")
    with g8.override(config):
        first = g8.grouped_linear(x, w, offs)
        differs = torch.zeros_like(first, dtype=torch.bool)
        for _ in range(2000):
            differs |= g8.grouped_linear(x, w, offs) != first
    assert relative_error(first, product(x, w, sizes)) < 4e-3
    assert not differs.any()


@pytest.mark.slow
def test_offsets_written_just_before_each_call(recipe):
    routings = [[64, 64, 64, 64], [256, 0, 0, 0], [0, 1, 127, 3]]
    x, w, _ = steps(routings[0], recipe, "cuda")
    sources = [offsets(sizes, "cuda") for sizes in routings]
    expected = [product(x, w, sizes).bfloat16() for sizes in routings]
    offs, differs = sources[0].clone(), torch.zeros(256, N, dtype=torch.bool, device="cuda")
    for call in range(10_000):
        torch.add(sources[call % 3], 0, out=offs)
        differs |= g8.grouped_linear(x, w, offs) != expected[call % 3]
    assert not differs.any()


def test_a_chain_of_overlapping_launches(recipe):
    """Each kernel reads what the one before wrote, into memory that the allocator has just recycled."""
    x, offs = torch.randn(300, 512, device="cuda").bfloat16(), offsets([100, 0, 200], "cuda")
    w = g8.quantize_weight(torch.randn(3, 512, 512, device="cuda") / 512**0.5, recipe)

    def chain(between):
        y = x
        for _ in range(50):
            y = g8.grouped_linear(y, w, offs)
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(LONG_KERNEL_CYCLES)
    assert torch.equal(chain(lambda: None), expected)


def test_side_streams(recipe):
    x, w, expected = ones([30, 200], "cuda")
    offs, results = offsets([30, 200], "cuda"), []
    torch.cuda.synchronize()
    for factor in (2, 4):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(LONG_KERNEL_CYCLES)
            results.append(g8.grouped_linear(late.copy_(x * factor), w, offs, recipe=recipe))
    torch.cuda.synchronize()
    assert_exact(torch.stack(results), torch.stack([2 * expected, 4 * expected]))


def test_first_use_on_a_new_thread(recipe):
    x, w, expected = steps([30, 200], recipe, "cuda")
    offs, out = offsets([30, 200], "cuda"), torch.zeros(230, N, device="cuda")
    thread = threading.Thread(target=lambda: g8.grouped_linear(x, w, offs, out=out))
    thread.start()
    thread.join()
    assert_exact(out, expected)


@pytest.mark.parametrize("config", [None, *g8.configs()])
def test_graph_replay_with_new_routing(recipe, config):
    x, w, _ = ones([64] * 4, "cuda")
    offs, graph = offsets([64] * 4, "cuda"), torch.cuda.CUDAGraph()
    with g8.override(config), torch.cuda.graph(graph):
        y = g8.grouped_linear(x, w, offs, recipe=recipe)
    for sizes in ([64] * 4, [256, 0, 0, 0], [0, 1, 127, 3], [0, 0, 0, 0]):
        offs.copy_(offsets(sizes, "cuda"))
        graph.replay()
        assert_exact(y, product(x, w, sizes))


def test_a_list_is_refused_inside_a_graph():
    x, w, _ = ones([4], "cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="inside a CUDA graph"):
        g8.grouped_linear(x + 1, w, [4])


def test_no_host_sync(recipe):
    x, w, expected = ones([5, 40], "cuda", n=130, k=200)
    offs, sizes = offsets([5, 40], "cuda"), torch.tensor([5, 40], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [
            g8.grouped_linear(x, w, recipe=recipe, **groups)
            for groups in ({"offs": offs}, {"sizes": sizes}, {"offs": [5, 45]})
        ]
        g8.quantize(x, "rowwise", activation="swiglu", amax_limit=x[0, 0])
        g8.unpad_groups(g8.pad_groups(x, offs)[0], offs, 32, 45)
        mx = g8.quantize(x, "mxfp8")
        g8.from_blocked(g8.to_blocked(mx.scale, offs), mx.scale.shape, offs)
        mx.fold().dequantize()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for y in results:
        assert_exact(y, expected)


@pytest.mark.parametrize("config", [None, *g8.configs()])
@pytest.mark.parametrize("sm_limit", [2, 113, 1000])
def test_sm_limit(recipe, config, sm_limit):
    sizes = [300, 0, 7, 600]
    x, w, expected = steps(sizes, recipe, "cuda", n=2304, rows=950)
    with g8.override(config, sm_limit):
        assert_exact(linear32(x, w, offsets(sizes, "cuda")), expected)
        assert g8.plan(950, 2304, K, 4, recipe).blocks <= sm_limit


@pytest.mark.parametrize("rows", [16, 4096])
def test_memory_beyond_the_output(recipe, rows):
    x, w = random_operands([rows // 4] * 4, recipe, "cuda", n=4096, k=2880)
    offs = offsets([rows // 4] * 4, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    y = g8.grouped_linear(x, w, offs)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - y.nbytes
    if g8.backend("cuda") == "triton":
        assert extra <= rows + 16 * 4  # its table of tiles
    else:
        assert extra <= (2 * x.data.numel() if recipe == "mxfp8" else 0)


@pytest.mark.hopper
def test_plan_matches_the_named_gpu():
    if "H100 80GB HBM3" not in torch.cuda.get_device_name():
        pytest.skip("needs an SXM H100")
    for problem in [(1, 2048, 5120, 128), (512, 2048, 5120, 16), (32768, 4096, 7168, 8)]:
        assert g8.plan(*problem) == g8.plan(*problem, gpu="H100")


@pytest.mark.slow
def test_more_than_2_to_the_31_activations(recipe):
    x = torch.ones(524288 + 128, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1] = 2
    w = torch.tensor([1.0, 4.0], device="cuda")[:, None, None].expand(2, 4104, 4096)
    y = g8.grouped_linear(x, w, offsets([524288, 128], "cuda"), recipe=recipe)
    assert y[[0, 524287, 524288, -1]].unique(dim=1).flatten().tolist() == [4096, 4096, 16384, 32768]


@pytest.mark.slow
def test_more_than_2_to_the_31_weights(recipe):
    w = torch.ones(129, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    w[-1] = 2
    w = g8.quantize_weight(w, recipe)
    for config in g8.configs():
        with g8.override(config):
            y = g8.grouped_linear(torch.ones(1, 4096, device="cuda"), w, offsets([0] * 128 + [1], "cuda"))
        assert_exact(y, torch.full_like(y, 8192))


@pytest.mark.slow
def test_more_rows_than_a_grid_dimension(recipe):
    x = torch.ones(8_400_000, 128, dtype=torch.bfloat16, device="cuda")
    x[-1] = 4
    q = g8.quantize(x, recipe)
    last = g8.QuantizedTensor(q.data[-2:], q.scale[-2:] if q.scale.ndim else q.scale, recipe)
    assert_exact(last.dequantize(), x[-2:])
    offs = offsets([1, 8_399_999], "cuda")
    padded, _ = g8.pad_groups(x, offs)
    assert torch.equal(padded[8_400_029:8_400_032, 0].cpu(), torch.tensor([1, 4, 0.0]).bfloat16())
    assert torch.equal(g8.unpad_groups(padded, offs, 32, len(x))[-2:], x[-2:])


def test_mixed_devices_are_named():
    x, w = random_operands([4], "rowwise", "cuda")
    offs = offsets([4], "cuda")
    with pytest.raises(ValueError, match="weight must be on"):
        g8.grouped_linear(x, w.to("cpu"), offs)
    with pytest.raises(ValueError, match="offs must be on"):
        g8.grouped_linear(x, w, offs.cpu())
    with pytest.raises(ValueError, match="scale must be on"):
        g8.QuantizedTensor(torch.zeros(4, K, device="cuda").to(FP8), x.scale.cpu(), "rowwise")
    with pytest.raises(RuntimeError, match="b_scale must be on a's device"):
        torch.ops.grouped_fp8.grouped_gemm(x.data, w.data, x.scale, w.scale.cpu(), offs, "rowwise")
    with pytest.raises(RuntimeError, match="b must be on a's device"):
        torch.ops.grouped_fp8.grouped_gemm(x.data.cpu(), w.data, x.scale, w.scale, offs, "rowwise")
