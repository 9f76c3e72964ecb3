"""Long calls run in chunks, which bounds their scratch memory and changes no result."""

import math

import pytest
import torch
from cases import relative_error
from draws import spread
from layers import RECIPES, biases, expected, problem

import grouped_fp8 as g8
from grouped_fp8._moe import chunks, twin

BY_ROW = [name for name in RECIPES if name != "tensorwise"]


@pytest.fixture
def shrink(monkeypatch):
    """After this is called, `problem`'s layer takes some 40 rows at a time."""
    return lambda: monkeypatch.setattr(chunks, "MAX_SCRATCH_BYTES", 60_000)


def assert_same(found, wanted, name):
    """The CPU's sums, and exact MXFP8's on a GPU, depend a little on how many rows there are."""
    if found.is_cuda and g8.backend("cuda") == "sm90" and name != "mxfp8":
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    else:
        assert torch.equal(found.isnan(), wanted.isnan())
        assert relative_error(found.nan_to_num(), wanted.nan_to_num()) < (0.015 if found.is_cuda else 2e-3)


@pytest.mark.parametrize("name", BY_ROW)
def test_tokens(device, name, shrink):
    x, w_up, w_down, ids, weights = problem(device)
    options = {"recipe": RECIPES[name], "expert_map": torch.tensor([4, -1, 0, 1, 2], device=device)}

    def results():
        return [
            g8.moe(tokens, up, w_down, ids, weights, weight_input=weight_input, out=out, **options)
            for tokens, out in [(x, None), (g8.quantize(x, RECIPES[name]), x + 0), (x + 0,) * 2]
            for up in (w_up, w_up.chunk(2, 1))
            for weight_input in (False, True)
        ]

    whole = results()
    shrink()
    for pair in zip(results(), whole, strict=True):
        assert_same(*pair, name)


@pytest.mark.parametrize("layout", ["offs", "sizes", "masked", "full"])
@pytest.mark.parametrize("name", BY_ROW)
def test_rows(device, name, layout, shrink):
    sizes = torch.tensor(
        [20, 0, 1, 17, 9] if layout == "masked" else [20] * 5 if layout == "full" else [50, 0, 1, 70, 9]
    )
    rows, w_up, w_down, _, weights = problem(device, int(sizes.sum()), picks=1)
    sizes = sizes.to(device)
    used = torch.arange(190, device=device) < sizes.sum()
    used = torch.arange(20, device=device) < sizes[:, None] if layout in ("masked", "full") else used
    groups = {"offs": sizes.cumsum(0)} if layout == "offs" else {} if layout == "full" else {"sizes": sizes}
    rows, weights = spread(rows, used, math.nan), spread(weights, used, math.nan)[..., 0]
    options = {"recipe": RECIPES[name], "row_weights": weights, **groups, **biases(w_up, w_down)}
    frozen = g8.quantize(rows, RECIPES[name], **groups), *(g8.quantize_weight(w, RECIPES[name]) for w in (w_up, w_down))

    def results():
        return g8.experts(rows, w_up, w_down, **options), g8.experts(*frozen, out=rows + 0, **options)

    whole = results()
    shrink()
    for pair in zip(results(), whole, strict=True):
        assert_same(*pair, name)


def test_tensorwise_has_the_same_chunks_with_and_without_autograd(device, shrink):
    x, w_up, w_down, _, weights = inputs = problem(device)
    x *= torch.linspace(0.1, 1, len(x), device=device)[:, None]

    def layers():
        rows = g8.experts(x, w_up, w_down, [9, 9, 30, 31, 66], recipe="tensorwise")
        return g8.moe(*inputs, recipe="tensorwise"), rows

    whole = layers()
    shrink()
    served, leaves = layers(), [each.requires_grad_() for each in (x, w_up, w_down, weights)]
    assert all(map(torch.equal, layers(), served)) and not any(map(torch.equal, served, whole))
    gradients = (torch.autograd.grad(y, leaves, x.to(y.dtype)) for y in (layers()[0], expected(*inputs)))
    assert all(relative_error(*pair) < 0.09 for pair in zip(*gradients, strict=True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(device, dynamic, shrink):
    def layers(x, w_up, w_down, ids, weights, offs):
        q = g8.quantize(x, "rowwise")
        return (
            g8.moe(x, w_up, w_down, ids, weights),
            g8.moe(q, w_up, w_down, ids, weights),
            g8.experts(x, w_up, w_down, offs),
        )

    inputs = (*problem(device), torch.tensor([9, 9, 30, 31, 66], device=device))
    shrink()
    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for pair in zip(compiled(*inputs), layers(*inputs), strict=True):
        assert_same(*pair, "rowwise")


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_bad_groups_make_every_chunk_nan(masked, shrink):
    rows, w_up, w_down, *_ = problem("cuda", 100)
    shrink()
    sizes = torch.tensor([20, 20, 20, 20, 21], device="cuda")
    assert g8.experts(rows.view(5, 20, -1) if masked else rows, w_up, w_down, sizes=sizes).isnan().all()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("call", ["moe", "compiled", "pair", "weight_input", "experts", "a_ranks_share"])
@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp4"])
def test_scratch_stays_under_2_gib(name, call):
    if g8.backend("cuda") == "portable" or (call, name) == ("compiled", "tensorwise"):
        pytest.skip("not promised")
    tokens, picks = (600_000, 1) if call == "experts" else (131_072, 8)
    x, w_up, w_down, ids, weights = problem("cuda", tokens, 16, picks, 2048, 768, dtype=torch.bfloat16)
    up = [g8.quantize_weight(w, name) for w in w_up.chunk(2 if call == "pair" else 1, 1)]
    weights_of = (up if call == "pair" else up[0], g8.quantize_weight(w_down, name))
    x, offs = g8.quantize(x, name) if call == "weight_input" else x, torch.arange(1, 17, device="cuda") * (tokens // 16)

    expert_map = torch.arange(128, device="cuda") if call == "a_ranks_share" else None

    def run(x, ids, weights):
        if call == "experts":
            return g8.experts(x, *weights_of, offs)
        return g8.moe(x, *weights_of, ids, weights, weight_input=call == "weight_input", expert_map=expert_map)

    if call == "compiled":
        torch.compiler.reset()
        for each in (x, ids, weights):
            torch._dynamo.mark_dynamic(each, 0)
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = run(x, ids, weights)
    assert torch.cuda.max_memory_allocated() - before - y.nbytes <= 2 << 30
    if call not in ("experts", "weight_input"):
        assert relative_error(y[-300:], expected(x[-300:], w_up, w_down, ids[-300:], weights[-300:])) < 0.25


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_call_that_just_fits_takes_no_more_memory(monkeypatch):
    x, w_up, w_down, *routing = problem("cuda", 1000, 4, 4, 2048, 512, dtype=torch.bfloat16)
    inputs = x, g8.quantize_weight(w_up, "rowwise"), g8.quantize_weight(w_down, "rowwise"), *routing

    def peak():
        torch.cuda.reset_peak_memory_stats()
        g8.moe(*inputs)
        return torch.cuda.max_memory_allocated()

    with_room = peak()
    monkeypatch.setattr(chunks, "MAX_SCRATCH_BYTES", 4000 * chunks.row_bytes(RECIPES["rowwise"], 2048, 512, x.dtype))
    assert peak() <= with_room


@pytest.mark.sanitized
@pytest.mark.parametrize("is_local", [False, True], ids=["few_local", "all_local"])
@pytest.mark.parametrize("tokens", [70, 1500])
@pytest.mark.parametrize("name", BY_ROW)
def test_a_rank_takes_several_chunks_at_once_if_their_picks_fit(device, name, tokens, is_local, monkeypatch):
    x, w_up, w_down, _, weights = problem(device, tokens, dtype=torch.bfloat16)
    expert_map = torch.full((40,), -1, device=device)
    expert_map[:5] = torch.arange(5)
    ids = torch.randint(5 if is_local else 40, weights.shape, device=device)

    def results():
        options = {"recipe": RECIPES[name], "expert_map": expert_map}
        strided = x.T.contiguous().T
        return [
            g8.moe(each, w_up, w_down, ids, weights, out=out, **options)
            for each, out in [(x, None), (x + 0,) * 2, (strided,) * 2]
        ]

    whole = results()
    monkeypatch.setattr(chunks, "MAX_SCRATCH_BYTES", 900 * tokens)
    if device == "cpu":
        monkeypatch.setattr(twin, "backend", lambda device: "sm90")  # the CPU gives the same, with no memory saved
    for pair in zip(results(), whole, strict=True):
        assert_same(*pair, name)
