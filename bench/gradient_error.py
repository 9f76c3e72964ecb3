"""Measures the error of each gradient of g8.moe on a real model's tensors, against float64.

The tensors come from one training step of granite on a short text. Capturing them needs transformers and about 8 GB of
memory. The whole run takes a few minutes on one CPU core.
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import grouped_fp8 as g8

from . import reference
from .fold_error import MODEL, TEXT
from .harness import Parser, load, recipes, save, table

Tensors = dict[str, Tensor]  # x, up, down, ids, scores and dy
Errors = dict[str, dict[str, list[float]]]  # by recipe and measure, one for each layer

RECIPES = recipes("tensorwise", "rowwise", "blockwise", "mxfp8", "folded", "kept", "blockwise_kept")
_LEAVES = ("x", "up", "down", "scores")


def capture(layers: list[int]) -> dict[int, Tensors]:
    """What those layers' experts get, forward and backward, as the model learns to predict the text."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, experts_implementation="eager")
    if not all(0 <= layer < len(model.model.layers) for layer in layers):
        raise SystemExit(f"gradient_error: --layers must be from 0 to {len(model.model.layers) - 1}, got {layers}")
    captured: dict[int, Tensors] = {}

    def keep(layer: int, experts: Any, inputs: tuple[Tensor, ...], result: Tensor) -> None:
        x, ids, scores = (each.detach() for each in inputs)
        weights = {"up": experts.gate_up_proj.bfloat16(), "down": experts.down_proj.bfloat16()}
        captured[layer] = {"x": x.bfloat16(), "ids": ids, "scores": scores, **weights}
        result.register_hook(lambda dy: captured[layer].update(dy=dy.bfloat16()))

    for layer in layers:
        model.model.layers[layer].block_sparse_moe.experts.register_forward_hook(partial(keep, layer))
    model.requires_grad_(False).enable_input_require_grads()
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")["input_ids"]
    model(tokens, labels=tokens).loss.backward()
    return captured


def exact_gradients(tensors: Tensors) -> tuple[Tensor, ...]:
    x, up, down, scores = leaves = [tensors[name].double().requires_grad_() for name in _LEAVES]
    result = torch.zeros_like(x)
    for expert, (its_up, its_down) in enumerate(zip(up.unbind(), down.unbind(), strict=True)):
        tokens, picks = torch.where(tensors["ids"] == expert)
        result[tokens] += reference.swiglu(x[tokens] @ its_up.T) @ its_down.T * scores[tokens, picks, None]
    return torch.autograd.grad(result, leaves, tensors["dy"].double())


def gradients(tensors: Tensors, recipe: g8.Recipe, activation: Any) -> tuple[Tensor, ...]:
    x, up, down, scores = leaves = [tensors[name].detach().requires_grad_() for name in _LEAVES]
    result = g8.moe(x, up, down, tensors["ids"], scores, activation=activation, recipe=recipe)
    return torch.autograd.grad(result, leaves, tensors["dy"])


def relative_errors(found: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> dict[str, float]:
    """Of each whole gradient. A few lines hold most of each, so each token's own is measured too.

    So is the error that the worst 1% of a weight's rows, and of its columns, exceed.
    """
    names = ("x", "w_up", "w_down", "router")
    errors = {name: (a - b).norm() / b.norm() for name, a, b in zip(names, found, exact, strict=True)}
    sizes = exact[0].norm(dim=1)
    by_token = ((found[0] - exact[0]).norm(dim=1) / sizes)[sizes > 0]  # the last token predicts nothing
    errors |= {"x, median token": by_token.median(), "x, worst token": by_token.max()}
    for name, ours, wanted in zip(names[1:3], found[1:3], exact[1:3], strict=True):
        for line, dim in (("rows", 2), ("columns", 1)):
            sizes = wanted.norm(dim=dim)
            errors[f"{name}, {line}"] = ((ours - wanted).norm(dim=dim) / sizes)[sizes > 0].quantile(0.99)
    return {name: round(error.item(), 5) for name, error in errors.items()}


def report(errors: Errors, other: Errors) -> str:
    """Means over the layers. Beside each is its ratio to the other run's, and the worst layer's ratio."""

    def cell(recipe: str, measure: str) -> str:
        ours, theirs = errors[recipe][measure], other.get(recipe, {}).get(measure)
        text = f"{statistics.mean(ours):.2%}"
        if theirs:
            worst = max(a / b for a, b in zip(ours, theirs, strict=True))
            text += f" ({sum(ours) / sum(theirs):.2f}x, {worst:.2f}x)"
        return text

    measures = list(next(iter(errors.values())))
    return table(["recipe", *measures], ([recipe, *(cell(recipe, each) for each in measures)] for recipe in errors))


def main() -> None:
    parser = Parser("bench.gradient_error", __doc__)
    add = parser.add_argument
    add("--layers", nargs="+", type=int, default=[0, 8, 16, 23], help="default: %(default)s")
    parser.add_names("--recipes", RECIPES)
    parser.add_flag("--step-by-step", "pass SwiGLU as a callable, so that autograd runs each step apart")
    add("--device", default="cpu")
    add("--tensors", type=Path, help="a folder that keeps the captured tensors for later runs, 100 MB a layer")
    add("--output", type=Path, help="a JSON file for each layer's errors")
    add("--against", type=Path, help="another run's JSON file, to give ratios to")
    arguments = parser.parse_args()
    layers, other = arguments.layers, {}
    if arguments.against:
        saved = load(arguments.against)
        if not set(layers) <= set(saved["layers"]):
            parser.error(f"--against has only layers {saved['layers']}, got --layers {layers}")
        places = [saved["layers"].index(layer) for layer in layers]
        for recipe, measures in saved["errors"].items():
            other[recipe] = {name: [values[place] for place in places] for name, values in measures.items()}

    files = {layer: arguments.tensors / f"layer-{layer}.pt" for layer in layers} if arguments.tensors else {}
    if files and all(file.exists() for file in files.values()):
        captured = {layer: torch.load(file) for layer, file in files.items()}
    else:
        captured = capture(layers)
        for layer, file in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(captured[layer], file)

    errors: Errors = {recipe: {} for recipe in arguments.recipes}
    activation = reference.swiglu if arguments.step_by_step else "swiglu"
    for layer in layers:
        tensors = {name: tensor.to(arguments.device) for name, tensor in captured[layer].items()}
        exact = exact_gradients(tensors)
        for recipe, measures in errors.items():
            for name, error in relative_errors(gradients(tensors, RECIPES[recipe], activation), exact).items():
                measures.setdefault(name, []).append(error)
    if arguments.output:
        save({"model": MODEL, "layers": layers, "errors": errors}, arguments.output)
    print(f"{MODEL}, layers {layers}, {len(captured[layers[0]]['x'])} tokens, {g8.backend(arguments.device)} backend")
    print(report(errors, other))


if __name__ == "__main__":
    main()
