"""Expert parallelism: all-to-all, one g8.moe call on each rank's experts, all-to-all.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

It uses NCCL if there is a GPU for each process, and gloo on the CPU otherwise. Each rank compares its output and
gradients with those of one process that holds every expert.
"""

import argparse
import os

import torch
from torch import Tensor, distributed
from torch.distributed.nn.functional import all_to_all_single

import grouped_fp8 as g8

EXPERTS, TOP, HIDDEN, INTERMEDIATE, TOKENS = 16, 2, 256, 128, 96


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Differentiable."""
    return all_to_all_single(rows.new_empty(sum(received), *rows.shape[1:]), rows, received, sent)


def parallel_moe(
    x: Tensor, w_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor, recipe: g8.RecipeName
) -> Tensor:
    """The weights are this rank's experts, and `ids` count over all ranks'."""
    local, ranks = len(w_up), torch.arange(distributed.get_world_size(), device=x.device)
    # A token travels once to each rank that holds any of its experts.
    is_wanted = (ids // local == ranks[:, None, None]).any(-1)
    tokens, counts = is_wanted.nonzero()[:, 1], is_wanted.sum(1)
    arriving = torch.empty_like(counts)
    distributed.all_to_all_single(arriving, counts)
    sent, received = counts.tolist(), arriving.tolist()

    their_x, their_ids, their_weights = (exchange(each[tokens], sent, received) for each in (x, ids, weights))
    experts = torch.arange(EXPERTS, device=x.device)
    expert_map = (experts % local).where(experts // local == distributed.get_rank(), -1)  # -1: another rank's
    partial = g8.moe(their_x, w_up, w_down, their_ids, their_weights, recipe=recipe, expert_map=expert_map)
    return torch.zeros_like(x).index_add(0, tokens, exchange(partial, received, sent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", default="rowwise", choices=("rowwise", "blockwise", "mxfp8"))
    recipe = parser.parse_args().recipe
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    distributed.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    rank, world = distributed.get_rank(), distributed.get_world_size()
    if EXPERTS % world:
        raise SystemExit(f"the number of processes must divide {EXPERTS}, got {world}")

    torch.manual_seed(0)  # every rank draws the whole problem, and keeps its share
    weights, ids = torch.randn(world * TOKENS, EXPERTS, device=device).softmax(-1).topk(TOP)
    x, dy = torch.randn(2, world * TOKENS, HIDDEN, device=device)
    w_up = torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN, device=device) / HIDDEN**0.5
    w_down = torch.randn(EXPERTS, HIDDEN, INTERMEDIATE, device=device) / INTERMEDIATE**0.5
    whole = [each.requires_grad_() for each in (x, w_up, w_down, weights)]
    y = g8.moe(x, w_up, w_down, ids, weights, recipe=recipe)
    expected = [each.chunk(world)[rank] for each in (y.detach(), *torch.autograd.grad(y, whole, dy))]

    x, w_up, w_down, weights = own = [each.detach().chunk(world)[rank].requires_grad_() for each in whole]
    y = parallel_moe(x, w_up, w_down, ids.chunk(world)[rank], weights, recipe)
    results = y.detach(), *torch.autograd.grad(y, own, dy.chunk(world)[rank])
    gap = max(((got - wanted).norm() / wanted.norm()).item() for got, wanted in zip(results, expected, strict=True))
    print(f"rank {rank}, {g8.backend(device)} backend: largest relative gap from one process {gap:.1e}\n", end="")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
