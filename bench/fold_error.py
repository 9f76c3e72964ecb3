"""Measures what folding MXFP8 changes on a real model's expert GEMMs: python -m bench.fold_error

Needs transformers and about 8 GB of memory, and runs on the CPU: it multiplies dequantized operands in float64.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

import grouped_fp8 as g8

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = """The harbour master kept two ledgers. One listed every ship by name, tonnage and port of origin; the other,
which nobody had asked for, recorded the weather. By 1893 the second had proved the more valuable, and insurers in
three countries were paying for copies.

Question: A train leaves at 09:40 and covers 212 km at an average of 80 km/h. When does it arrive?
Answer: 212 / 80 = 2.65 hours, or 2 hours 39 minutes, so it arrives at 12:19.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2

Le pont a été fermé pendant trois semaines. Die Brücke war drei Wochen lang gesperrt. Enzymes lower the activation
energy of a reaction without being consumed by it, which is why a small amount can convert a great deal of substrate."""


def _row_errors(result: Tensor, reference: Tensor) -> Tensor:
    return (result - reference).norm(dim=1) / reference.norm(dim=1)


def _compare(x: Tensor, weight: Tensor, errors: dict[str, list[Tensor]]) -> Tensor:
    xq, wq = g8.quantize(x, "mxfp8"), g8.quantize_weight(weight, "mxfp8")
    original = x.double() @ weight.double().T
    exact = xq.dequantize(torch.float64) @ wq.dequantize(torch.float64).T
    folded = xq.fold().dequantize(torch.float64) @ wq.fold().dequantize(torch.float64).T
    errors["folding, against exact MXFP8"].append(_row_errors(folded, exact))
    errors["rounding the output to bfloat16"].append(_row_errors(exact.bfloat16().double(), exact))
    errors["MXFP8 itself, against the unquantized product"].append(_row_errors(exact, original))
    return original.float()


@torch.no_grad()
def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer  # slow, and bench.gradient_error may not need it

    errors: dict[str, list[Tensor]] = defaultdict(list)

    def measure(experts: Any, inputs: tuple[Tensor, ...]) -> None:
        hidden, chosen = inputs[:2]
        for expert in chosen.unique():
            gate, up = _compare(hidden[(chosen == expert).any(1)], experts.gate_up_proj[expert], errors).chunk(2, -1)
            _compare(experts.act_fn(gate) * up, experts.down_proj[expert], errors)

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for layer in model.model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(measure)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
    model(**tokens)

    print(f"{MODEL}, {len(model.model.layers)} layers, {tokens['input_ids'].numel()} tokens")
    for name, parts in errors.items():
        rows = torch.cat(parts)
        print(f"{name}: median {rows.median():.1e}, mean {rows.mean():.1e}, worst {rows.max():.1e} of {len(rows)} rows")


if __name__ == "__main__":
    main()
