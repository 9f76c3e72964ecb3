"""WeightCache."""

import copy
import pickle

import pytest
import torch
from layers import RECIPES, problem
from torch.utils._python_dispatch import TorchDispatchMode

import grouped_fp8 as g8


class WeightQuantizations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.removesuffix(".default")
        self.count += name in ("quantize_weight", "_quantize_trainable") or (name == "_quantize_transposed" and args[7])
        return operator(*args, **kwargs or {})


CALLS = {
    "moe": lambda x, up, down, ids, weights, **options: g8.moe(x, up, down, ids, weights, **options),
    "experts": lambda x, up, down, *_, **options: g8.experts(x, up.chunk(2, 1), down, [9, 9, 30, 31, 70], **options),
    "linear": lambda x, up, down, *_, **options: g8.grouped_linear(x, down.mT, [9, 9, 30, 31, 70], **options),
    "dense": lambda x, up, *_, **options: sum(g8.grouped_linear(x, up[index], **options) for index in range(2)),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", RECIPES)
def test_weights_are_quantized_once_a_step_to_the_same_bits(device, name, call):
    inputs = problem(device, dtype=torch.bfloat16)
    leaves = [each.requires_grad_() for each in inputs[:3]]
    cache, optimizer = g8.WeightCache(), torch.optim.SGD(leaves[1:], lr=0.01)

    def micro_batch(cache):
        with WeightQuantizations() as counter:
            with torch.inference_mode():
                served = CALLS[call](*inputs, recipe=RECIPES[name], cache=cache)
            y = CALLS[call](*inputs, recipe=RECIPES[name], cache=cache)
            gradients = torch.autograd.grad(y.sum(), leaves, materialize_grads=True)
        return (served, y, *gradients), counter.count

    for _ in range(2):
        wanted, _ = micro_batch(None)
        (first, first_count), (second, second_count) = micro_batch(cache), micro_batch(cache)
        assert all(map(torch.equal, first + second, wanted * 2))
        assert first_count == len(cache) > 0 and second_count == 0
        leaves[1].grad, leaves[2].grad = wanted[3:]
        optimizer.step()


def test_clear_follows_a_change_that_no_optimizer_made(device):
    x, w, *_ = problem(device)
    cache = g8.WeightCache()
    y = g8.grouped_linear(x, w[0], cache=cache)
    w *= 2
    assert torch.equal(g8.grouped_linear(x, w[0], cache=cache), y)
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
