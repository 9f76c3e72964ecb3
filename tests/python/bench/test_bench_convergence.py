"""The comparison of each recipe's training with BF16's."""

from functools import partial

import torch
from bench.convergence import RECIPES, fp8_layer, plain_layer, train


def test_it_tells_fp8_from_a_layer_whose_up_weights_do_not_learn():
    rowwise = partial(fp8_layer, RECIPES["rowwise"])

    def stuck(x, w_up, *rest):
        return rowwise(x, w_up.detach(), *rest)

    exact, ours, broken = (
        train(layer, 1, 40, "cpu") for layer in (partial(plain_layer, torch.float32), rowwise, stuck)
    )
    assert exact.as_trained == exact.in_float32 < ours.as_trained
    assert abs(ours.in_float32 / exact.in_float32 - 1) < 0.01
    assert broken.in_float32 > 1.2 * exact.in_float32
