"""Time every tile on your shapes, and add the fastest to a tuning file."""

import argparse
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from .. import _core
from .._formats.recipe import PACKED, Recipe, kernel_recipe
from .._moe.functions import MAX_FEW_TOKENS
from .._moe.gating import BLOCK_RECIPES
from .._planning.plan import problem_for, target_gpu
from .._planning.tuning import Entry, read_entries, save_entries
from .candidates import Choice, GateTrial, Trial, evenly, in_slabs
from .options import add_recipe_options, add_shape_options, recipe_from, shapes_from
from .shapes import TOKENS, Shape, read_models
from .timing import ROUNDS
from .workload import Routing, random_routing


def add_options(parser: argparse.ArgumentParser) -> None:
    add_shape_options(parser, "--csv", "--config")
    add_recipe_options(parser)
    parser.add_argument("--layout", choices=("stacked", "masked", "batched"), default="stacked", help="dense if g is 1")
    parser.add_argument("--training", action="store_true", help="also tune both gradients")
    parser.add_argument("--skew", type=float, default=0.5, help="deviation of the log of the groups' loads; 0 is even")
    parser.add_argument("--fill", type=float, default=0.5, help="the share of a masked layout's rows in use")
    parser.add_argument("--output", "-o", type=Path, default=Path("tuning.json"), help="default: %(default)s")


def _jobs(shapes: list[Shape], layout: str, training: bool) -> list[tuple[Shape, str]]:
    """Each problem once, under the first name that it has."""
    jobs: dict[tuple[Shape, str], Shape] = {}
    for shape in shapes:
        if layout != "stacked" and shape.M % shape.G:
            raise ValueError(f"a {layout} layout needs m to be a multiple of g, got {shape.M} and {shape.G}")
        own = layout if shape.G > 1 else "dense"
        gradients = [(replace(shape, N=shape.K, K=shape.N), own), (shape, "wgrad")] if training else []
        for problem, kind in [(shape, own), *gradients]:
            jobs.setdefault((replace(problem, name=""), kind), problem)
    return [(problem, kind) for (_, kind), problem in jobs.items()]


@dataclass(frozen=True)
class _Job:
    shape: Shape
    layout: str
    recipe: Recipe
    gates: bool = False  # it chooses between the gate in the up GEMM and in a pass of its own


def _layer_jobs(arguments: argparse.Namespace, recipe: Recipe) -> list[_Job]:
    """What else a model's layer runs on Hopper, where its gate writes blocks."""
    if arguments.shapes is None or recipe.name not in BLOCK_RECIPES:
        return []
    jobs = []
    for model in filter(lambda each: each.is_gated, read_models(arguments.shapes, arguments.tp, arguments.ep)):
        layout = arguments.layout if model.count > 1 else "dense"
        for tokens in (count for count in arguments.tokens or TOKENS if count > MAX_FEW_TOKENS):
            up, down = model.shapes([tokens])
            jobs.append(_Job(up, layout, recipe, gates=True))
            jobs += [_Job(down, layout, Recipe("blockwise"))] if recipe.name == "rowwise" else []
    return jobs


def _routing(layout: str, arguments: argparse.Namespace) -> Routing:
    skewed = partial(random_routing, skew=arguments.skew)
    if layout == "masked":
        return in_slabs(skewed, arguments.fill)
    return skewed if layout in ("stacked", "wgrad") else evenly


def _untuned_us(job: _Job, gpu: _core.Gpu, times: dict[Choice, float]) -> float:
    shape = job.shape
    problem = problem_for("tune", shape.M, shape.N, shape.K, shape.G, job.recipe, job.layout)
    problem.gates = job.gates and _core.gates(problem, gpu)
    return times[min(zip(_core.candidate_cycles([problem], gpu), _core.candidates(problem, gpu), strict=True))[1]]


def _tune(job: _Job, routing: Routing, gpu: _core.Gpu) -> tuple[Entry, str]:
    """The fastest choice, and a line that compares it with the heuristic's."""
    shape, layout, recipe = job.shape, job.layout, job.recipe
    times = (GateTrial if job.gates else Trial)(shape, layout, routing).times(recipe, ROUNDS)
    if not times:
        raise ValueError(f"{gpu.name} has no {recipe.name} kernel to tune")
    best, untuned = min(times, key=times.__getitem__), _untuned_us(job, gpu, times)
    entry = {
        "gpu": gpu.name,
        "recipe": kernel_recipe(recipe),
        "fast_accum": recipe.fast_accum and layout != "wgrad",
        "layout": layout,
        **({"gate": True} if job.gates else {}),
        **{letter.lower(): getattr(shape, letter) for letter in "MNKG"},
        "config": best[0],
        "tokens": best[1],
        "us": times[best],
    }
    return entry, f"{best[0]} at {best[1]} tokens, {times[best]:.1f} us, {untuned / times[best]:.2f}x the heuristic"


def run(arguments: argparse.Namespace) -> None:
    recipe, output = recipe_from(arguments), arguments.output
    if arguments.training and recipe.name in PACKED:
        raise ValueError(f"--training needs trainable weights, got {recipe.name}; x's gradient runs as rowwise")
    jobs = [_Job(*each, recipe) for each in _jobs(shapes_from(arguments), arguments.layout, arguments.training)]
    if not (0 <= arguments.skew <= 10 and 0 < arguments.fill <= 1):
        raise ValueError(f"--skew must be from 0 to 10 and --fill up to 1, got {arguments.skew} and {arguments.fill}")
    if output.exists():
        read_entries(output)
    gpu = target_gpu(None)
    if gpu is None:
        raise ValueError("tuning needs a GPU that has kernels; `python -m grouped_fp8 info` says what runs here")
    jobs += _layer_jobs(arguments, recipe) if _core.tile_names(gpu)[0].startswith("sm90") else []
    save_entries(output, [])  # fails now if it is going to

    too_large = 0
    for number, job in enumerate(jobs, 1):
        variant = " with its gate" if job.gates else " on blocks" if job.recipe != recipe else ""
        print(f"[{number}/{len(jobs)}] {job.layout}, {job.shape.label}{variant}: ", end="", flush=True)
        try:
            entry, outcome = _tune(job, _routing(job.layout, arguments), gpu)
            save_entries(output, [entry])
        except KeyboardInterrupt:
            print(f"interrupted. {output} keeps the {number - 1} that finished.")
            sys.exit(130)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            outcome, too_large = "skipped, out of GPU memory", too_large + 1
        print(outcome)
        torch.cuda.empty_cache()
    print(f"Wrote {output}. Use it with GROUPED_FP8_TUNING={output}, or g8.load_tuning().")
    if too_large:
        raise ValueError(f"{too_large} of {len(jobs)} problems did not fit in GPU memory; try fewer tokens, or --ep")
