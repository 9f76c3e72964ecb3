"""Ways to write plain values, `new`, to a frozen weight. Each would ignore its scales."""

import operator

import torch

PLAIN_WRITES = [
    lambda weight, new: weight.copy_(new),
    lambda weight, new: weight.data.copy_(new),
    lambda weight, new: weight.detach().copy_(new),
    lambda weight, new: weight[1].copy_(new[1]),
    lambda weight, new: weight.data[1, :4].copy_(new[1, :4]),
    lambda weight, new: weight.mT.copy_(new.mT),
    lambda weight, new: weight[0].T.copy_(new[0].T),
    lambda weight, new: weight.narrow(0, 0, 1).copy_(new[:1]),
    lambda weight, new: weight.chunk(2, 1)[1].copy_(new.chunk(2, 1)[1]),
    lambda weight, new: next(iter(weight)).copy_(new[0]),
    lambda weight, new: operator.setitem(weight, 1, new[1]),
    lambda weight, new: operator.setitem(weight.data, 1, 2.0),
    lambda weight, new: setattr(weight, "data", new),
    lambda weight, new: operator.iadd(weight.data, new),
    lambda weight, new: operator.imul(weight, 2),
    lambda weight, new: weight.add_(new, alpha=0.1),
    lambda weight, new: weight.data.lerp_(new, 0.1),
    lambda weight, new: weight.fill_(1),
    lambda weight, new: torch.nn.init.normal_(weight),
]
