"""WeightCache."""

import copy
import pickle
from functools import partial

import pytest
import torch
from layers import RECIPES, problem
from torch.distributed import checkpoint as distributed_checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import grouped_fp8 as g8
from grouped_fp8 import _ops


@pytest.fixture
def quantized_weights(monkeypatch):
    """Grows by one for each weight that is quantized. A dispatch mode would not see the cache's."""
    calls = []
    for name in ("quantize_weight", "quantize_trainable", "quantize_transposed"):

        def counting(*args, name=name, operator=getattr(_ops, name)):  # noqa: B008
            calls.extend([name] * (name != "quantize_transposed" or args[7]))
            return operator(*args)

        monkeypatch.setattr(_ops, name, counting)
    return calls


CALLS = {
    "moe": lambda x, up, down, ids, weights, **options: g8.moe(x, up, down, ids, weights, **options),
    "experts": lambda x, up, down, *_, **options: g8.experts(x, up.chunk(2, 1), down, [9, 9, 30, 31, 70], **options),
    "linear": lambda x, up, down, *_, **options: g8.grouped_linear(x, down.mT, [9, 9, 30, 31, 70], **options),
    "dense": lambda x, up, *_, **options: sum(g8.grouped_linear(x, up[index], **options) for index in range(2)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", RECIPES)
def test_weights_are_quantized_once_a_step_to_the_same_bits(device, name, call, quantized_weights):
    inputs = problem(device, dtype=torch.bfloat16)
    leaves = [each.requires_grad_() for each in inputs[:3]]
    cache, optimizer = g8.WeightCache(), torch.optim.SGD(leaves[1:], lr=0.01)

    def micro_batch(cache):
        quantized_weights.clear()
        with torch.inference_mode():
            served = CALLS[call](*inputs, recipe=RECIPES[name], cache=cache)
        y = CALLS[call](*inputs, recipe=RECIPES[name], cache=cache)
        gradients = torch.autograd.grad(y.sum(), leaves, materialize_grads=True)
        return (served, y, *gradients), len(quantized_weights)

    for _ in range(2):
        wanted, _ = micro_batch(None)
        (first, first_count), (second, second_count) = micro_batch(cache), micro_batch(cache)
        assert all(map(torch.equal, first + second, wanted * 2))
        assert first_count == len(cache) > 0 and second_count == 0
        leaves[1].grad, leaves[2].grad = wanted[3:]
        optimizer.step()


def step(call, inputs, run=lambda function, *inputs: function(*inputs), **options):
    """The result and its gradients."""
    y = run(partial(CALLS[call], **options), *inputs)
    return y, *torch.autograd.grad(y.square().sum(), inputs[:3], materialize_grads=True)


def trainable_problem(device, *sizes):
    inputs = problem(device, *sizes, dtype=torch.bfloat16)
    return [each.requires_grad_(each.is_floating_point()) for each in inputs]


def selectively_checkpointed(function, *inputs):
    def save_all_but_aten(context, operator, *args, **kwargs):
        return CheckpointPolicy.PREFER_RECOMPUTE if operator.namespace == "aten" else CheckpointPolicy.MUST_SAVE

    contexts = partial(create_selective_checkpoint_contexts, save_all_but_aten)
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", RECIPES)
def test_selective_checkpointing_keeps_the_bits(device, name, call):
    """With a cache that the first pass fills, that is full already, and that is emptied between the passes."""
    inputs, cache = trainable_problem(device), g8.WeightCache()

    def emptying(*arguments):
        y = selectively_checkpointed(*arguments)
        cache.clear()
        return y

    wanted = step(call, inputs, recipe=RECIPES[name])
    for run in (selectively_checkpointed, selectively_checkpointed, emptying):
        assert all(map(torch.equal, step(call, inputs, run, recipe=RECIPES[name], cache=cache), wanted))
        assert len(cache) > 0


def test_selective_checkpointing_repeats_a_write_into_out(device):
    x, *rest = problem(device)
    gain = torch.ones_like(x, requires_grad=True)

    def frozen_layer(gain):
        return gain * g8.moe(x, *rest, out=torch.zeros_like(x))

    assert torch.equal(*torch.autograd.grad(selectively_checkpointed(frozen_layer, gain).sum(), gain), g8.moe(x, *rest))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("written", [1, 2], ids=["up", "down"])
def test_a_weight_that_is_written_in_place_is_quantized_again(device, call, written):
    inputs, cache = trainable_problem(device), g8.WeightCache()
    step(call, inputs, cache=cache)
    held = len(cache)
    with torch.no_grad():
        inputs[written][:, -1].normal_()
    assert all(map(torch.equal, step(call, inputs, cache=cache), step(call, inputs))) and len(cache) == held


def test_either_half_of_a_pair_may_change(device):
    x, w_up, *rest = problem(device)
    pair, cache = [half.clone() for half in w_up.chunk(2, 1)], g8.WeightCache()
    for half in pair * 2:
        half.normal_()
        results = (g8.moe(x.requires_grad_(), pair, *rest, cache=each) for each in (cache, None))
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


def test_each_recipe_has_its_own_forms(device):
    inputs, cache = trainable_problem(device), g8.WeightCache()
    for recipe in (*RECIPES.values(), g8.Recipe("mxfp8", rounding="floor")):
        assert all(
            map(torch.equal, step("moe", inputs, recipe=recipe, cache=cache), step("moe", inputs, recipe=recipe))
        )


class Projection(torch.nn.Module):
    def __init__(self, cache):
        super().__init__()
        self.weight, self.cache = torch.nn.Parameter(torch.randn(24, 40)), cache

    def forward(self, x):
        return g8.grouped_linear(x, self.weight, cache=self.cache)


def test_lbfgs_sees_its_own_steps():
    x, weights = torch.randn(64, 40), []
    for cache in (g8.WeightCache(), None):
        torch.manual_seed(1)
        layer = Projection(cache)
        optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=5)

        def closure(layer=layer):
            layer.zero_grad()
            loss = layer(x).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
        weights.append(layer.weight)
    assert torch.equal(*weights)


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("in_place", [False, True], ids=["load_state_dict", "distributed_checkpoint"])
@pytest.mark.parametrize("is_sharded", [False, True])
@torch.no_grad()
def test_a_loaded_state_is_seen(one_rank, tmp_path, is_sharded, in_place):
    """FSDP2 gathers the new values into the same storage, at the same version."""
    x, layer, source = torch.randn(8, 40), Projection(g8.WeightCache()), Projection(None)
    for each in (layer, source) if is_sharded else ():
        fully_shard(each, mesh=one_rank)
    layer(x)
    assert len(layer.cache) == 1
    if in_place:
        distributed_checkpoint.save(source.state_dict(), checkpoint_id=tmp_path)
        distributed_checkpoint.load(layer.state_dict(), checkpoint_id=tmp_path)
    else:
        layer.load_state_dict(source.state_dict())
    assert torch.equal(layer(x), source(x))


def test_weights_whose_writes_torch_cannot_count_are_not_kept():
    x, cache = torch.randn(8, 40), g8.WeightCache()
    with torch.inference_mode():
        w = torch.randn(24, 40)
        y = g8.grouped_linear(x, w, cache=cache)
        assert torch.equal(g8.grouped_linear(x, w.mul_(2), cache=cache), 2 * y)


def test_a_trace_holds_the_quantizer():
    x, w, cache = torch.randn(8, 40), torch.randn(24, 40), g8.WeightCache()
    y = g8.grouped_linear(x, w, cache=cache)
    traced = make_fx(lambda x, w: g8.grouped_linear(x, w, cache=cache))(x, w)
    assert torch.equal(traced(x, 2 * w), 2 * y)


def test_clear_follows_a_write_through_data(device):
    x, w, *_ = problem(device)
    cache = g8.WeightCache()
    y = g8.grouped_linear(x, w[0], cache=cache)
    w.data *= 2
    cache.clear()
    assert torch.equal(g8.grouped_linear(x, w[0], cache=cache), 2 * y)


def test_a_cache_holds_nothing_for_a_weight_that_is_gone_and_is_copied_empty():
    x, w, *_ = problem("cpu")
    cache = g8.WeightCache()
    for factor in (1, 2):
        assert torch.equal(g8.grouped_linear(x, w[0] * factor, cache=cache), g8.grouped_linear(x, w[0]) * factor)
    assert len(cache) == 0
    g8.grouped_linear(x, w[0], cache=cache)
    assert (len(cache), len(copy.deepcopy(cache)), len(pickle.loads(pickle.dumps(cache)))) == (1, 0, 0)


def test_a_compiled_optimizer_clears_it():
    x, w, *_ = problem("cpu")
    cache, optimizer = g8.WeightCache(), torch.optim.SGD([w.requires_grad_()], lr=0.1)
    torch.compiler.reset()
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(3):
        g8.grouped_linear(x, w[0], cache=cache).sum().backward()
        assert len(cache) == 1
        step()
        assert len(cache) == 0


@pytest.mark.gpu
def test_a_graph_sees_new_weights():
    x, w_up, *rest = problem("cuda")
    cache, graph = g8.WeightCache(), torch.cuda.CUDAGraph()
    g8.moe(x, w_up, *rest, cache=cache)
    with torch.cuda.graph(graph):
        y = g8.moe(x, w_up, *rest, cache=cache)
    w_up.normal_()
    cache.clear()
    graph.replay()
    assert torch.equal(y, g8.moe(x, w_up, *rest))


@pytest.mark.gpu
def test_an_optimizer_step_in_a_graph_is_seen():
    x, w, *_ = problem("cuda")
    cache, graph, w = g8.WeightCache(), torch.cuda.CUDAGraph(), w[0].clone().requires_grad_()
    optimizer, w.grad = torch.optim.SGD([w], lr=0.1), torch.randn_like(w)
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(2):
        assert torch.equal(g8.grouped_linear(x, w, cache=cache), g8.grouped_linear(x, w))
        graph.replay()
