"""Model whether FP8 pays for your shapes. Needs no GPU."""

import argparse
import csv
import importlib.util
import statistics
import sys
from itertools import product
from pathlib import Path
from typing import Any

import torch

from .._formats.recipe import Recipe
from .._planning.plan import target_gpu
from .._tensors.tensor import check_packed_columns
from .options import add_recipe_options, add_shape_options, recipe_from, shapes_from
from .roofline_layer import layer_steps
from .roofline_measure import measure
from .roofline_model import CARDS, estimate
from .shapes import TOKENS, Shape, one_line, read_models

Row = dict[str, Any]
_MEASURED = "measured_"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", type=str.upper, choices=CARDS, default="H100")
    add_recipe_options(parser)
    add_shape_options(parser)
    parser.add_argument("--fuse", choices=("relu", "swiglu"), help="an activation before the GEMM, in the quantizer")
    parser.add_argument("--layer", action="store_true", help="each step of a model's expert layer, not single GEMMs")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table here")
    parser.add_argument("--measure", action="store_true", help="add times observed on this machine's GPU")
    parser.add_argument("--plot", type=Path, nargs="?", const=Path("roofline.png"), metavar="FILE", help="an image")


def _with_ratios(times: dict[str, float], prefix: str = "") -> Row:
    ratios = {"speedup": times["bf16_us"] / times["fp8_us"]}
    if "unfused_us" in times:
        ratios["fusion_gain"] = times["unfused_us"] / times["fp8_us"]
    return {prefix + name: round(value, 2 if name in times else 3) for name, value in (times | ratios).items()}


def _modelled(shape: Shape, recipe: Recipe, gpu: str, activation: str | None) -> Row:
    model = estimate(shape, recipe, CARDS[gpu], activation)
    times = {
        "bf16_us": model.bf16,
        "fp8_gemm_us": model.fp8_gemm,
        "quantize_us": model.quantize,
        "fp8_us": model.fp8_gemm + model.quantize,
        **({"unfused_us": model.unfused} if activation else {}),
    }
    sizes = {letter.lower(): getattr(shape, letter) for letter in "MNKG"}
    return {"name": shape.name, **sizes, **_with_ratios(times), "bound": model.bound}


def _layer_rows(arguments: argparse.Namespace, recipe: Recipe) -> list[Row]:
    if arguments.fuse or arguments.measure:
        raise ValueError("--layer takes neither --fuse nor --measure; its activation is always fused")
    models = read_models(arguments.shapes, arguments.tp, arguments.ep) if arguments.shapes else []
    if not models:
        raise ValueError("--layer needs --shapes with a model: a config.json, llama4, deepseek-v3 or qwen3")
    rows = []
    for model, tokens in product(models, arguments.tokens or TOKENS):
        steps, bf16 = layer_steps(model, tokens, recipe, arguments.gpu)
        times = {"bf16_us": bf16, **{f"{step}_us": us for step, us in steps.items()}, "fp8_us": sum(steps.values())}
        rows.append({"name": model.name, "tokens": tokens, **_with_ratios(times)})
    return rows


def median_gaps(rows: list[Row]) -> dict[str, float]:
    """How far each modelled time is from the measured one, as a share of that."""
    names = [name for name in rows[0] if name.endswith("_us") and _MEASURED + name in rows[0]]
    return {name: statistics.median(abs(row[name] / row[_MEASURED + name] - 1) for row in rows) for name in names}


def _print_table(rows: list[Row]) -> None:
    lines = [list(rows[0]), *([one_line(str(value)) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def _write_csv(rows: list[Row], path: Path) -> None:
    """Names stay text in a spreadsheet: an apostrophe goes before a formula, and other separators are quoted."""
    rows = [row | {"name": "'" * row["name"].startswith(tuple("=+-@")) + row["name"]} for row in rows]
    has_separator = any(set(row["name"]) & set(";\t") for row in rows)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(
            file, rows[0], lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC if has_separator else csv.QUOTE_MINIMAL
        )
        writer.writeheader()
        writer.writerows(rows)


def _plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(min(max(7, len(rows) * 0.3), 60), 5), layout="constrained")
    axes = figure.subplots()
    for prefix, style, kind in (("", "_", "modelled"), (_MEASURED, "o", "measured")):
        for column, color, label in (("fp8_us", "C0", "FP8"), ("unfused_us", "C1", "FP8, unfused")):
            if prefix + column in rows[0]:
                speedups = [row[prefix + "bf16_us"] / row[prefix + column] for row in rows]
                axes.plot(speedups, style, color=color, markersize=4 if prefix else 14, label=f"{label}, {kind}")
    axes.axhline(1, color="gray", linewidth=1)
    sizes, axis = ("{tokens}", "tokens") if "tokens" in rows[0] else ("{g} x {m}, {n}, {k}", "G x M, N, K")
    labels = [f"{one_line(row['name']):.30} {sizes.format(**row)}" for row in rows]
    axes.set_xticks(range(len(rows)), labels, rotation=90, fontsize=7, parse_math=False)
    axes.set(title=title, xlabel=axis, ylabel="speed over BF16", ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=100)


def _check_can_finish(arguments: argparse.Namespace) -> None:
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    for path in filter(None, (arguments.csv, arguments.plot)):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if arguments.shapes and path.resolve() == Path(arguments.shapes).resolve():
            raise ValueError(f"{path} holds the shapes, and would be overwritten; write to another file")
    if arguments.measure:
        gpu = target_gpu(None)
        if gpu is None or arguments.gpu not in gpu.name:
            found = gpu.name if gpu else "no GPU that has kernels"
            raise ValueError(f"--measure needs the GPU that --gpu names ({arguments.gpu}), but found {found}")


def run(arguments: argparse.Namespace) -> None:
    recipe, shapes = recipe_from(arguments), shapes_from(arguments)
    for shape in shapes:
        check_packed_columns("roofline", "a weight", (shape.G, shape.N, shape.K), recipe.name)
    _check_can_finish(arguments)
    if arguments.layer:
        rows = _layer_rows(arguments, recipe)
    else:
        rows = [_modelled(shape, recipe, arguments.gpu, arguments.fuse) for shape in shapes]
    for number, (shape, row) in enumerate(zip(shapes, rows, strict=True) if arguments.measure else (), 1):
        print(f"[{number}/{len(rows)}] {shape.label}", file=sys.stderr)
        row |= _with_ratios(measure(shape, recipe, arguments.fuse), _MEASURED)
        torch.cuda.empty_cache()

    if arguments.csv:
        _write_csv(rows, arguments.csv)
    _print_table(rows)
    if arguments.measure:
        print("Median gap between model and measurement:", *(f"{k} {v:.1%}" for k, v in median_gaps(rows).items()))
    elif arguments.gpu != "H100":
        print(f"These assume that the {arguments.gpu} reaches the same shares of its peaks as the H100.")
    if arguments.plot:
        _plot(rows, ", ".join(filter(None, (arguments.gpu, recipe.name, arguments.fuse))), arguments.plot)
