"""Command-line options that several commands take."""

import argparse

from .._formats.recipe import NAMES, Recipe
from .shapes import PRESETS, TOKENS, Shape, read_shapes


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def add_shape_options(parser: argparse.ArgumentParser, *aliases: str) -> None:
    group = parser.add_argument_group("shapes")
    group.add_argument(
        "--shapes",
        *aliases,
        metavar="SOURCE",
        help=f"a CSV with columns m, n, k and optionally g; a transformers config.json; or {', '.join(PRESETS)}",
    )
    default = " ".join(map(str, TOKENS))
    group.add_argument("--tokens", type=positive, nargs="+", help=f"a model's tokens on each GPU (default: {default})")
    group.add_argument("--tp", type=positive, default=1, help="GPUs that split each of a model's experts")
    group.add_argument("--ep", type=positive, default=1, help="GPUs that share out a model's experts")
    group.add_argument("--m", "-m", type=positive, nargs="+", help="in place of --shapes: rows of all groups together")
    group.add_argument("--n", "-n", type=positive, help="output features")
    group.add_argument("--k", "-k", type=positive, help="input features")
    group.add_argument("--g", "-g", type=positive, help="groups (default: 1)")


def shapes_from(arguments: argparse.Namespace) -> list[Shape]:
    sizes = (arguments.m, arguments.n, arguments.k)
    if arguments.shapes is not None and not any((*sizes, arguments.g)):
        return read_shapes(arguments.shapes, arguments.tokens, arguments.tp, arguments.ep)
    if arguments.shapes is not None or not all(sizes) or arguments.tokens or arguments.tp * arguments.ep > 1:
        raise ValueError("give either --shapes (with --tokens, --tp or --ep for a model), or --m, --n and --k")
    return [Shape("", arguments.g or 1, rows, arguments.n, arguments.k).checked("the shape") for rows in arguments.m]


def add_recipe_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recipe", type=str.lower, choices=NAMES, default="rowwise")
    parser.add_argument("--fast-accum", action="store_true", help="as Recipe.fast_accum")
    parser.add_argument("--fold", action="store_true", help="as Recipe.fold")


def recipe_from(arguments: argparse.Namespace) -> Recipe:
    return Recipe(arguments.recipe, fast_accum=arguments.fast_accum, fold=arguments.fold)
