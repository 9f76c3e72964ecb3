"""Times every tile on real models' problems, for the cost model."""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from grouped_fp8._tools import shapes
from grouped_fp8._tools.candidates import Trial
from grouped_fp8._tools.shapes import Experts, Shape

from .harness import RESULTS, Parser, gpu_model, recipes
from .problems import ROUTINGS

RECIPES = recipes("rowwise", "fast", "blockwise", "mxfp8", "mxfp4")
# A shared expert is a model's dense case.
FITTED = [
    shapes.LLAMA4_SCOUT.sharded(tp=8),
    shapes.LLAMA4_SCOUT.sharded(tp=2, ep=4),
    shapes.LLAMA4_MAVERICK.sharded(tp=8),
    Experts("llama4-shared", 1, 1, 5120, 8192).sharded(tp=2),
    shapes.DEEPSEEK_V3.sharded(tp=8),
    shapes.DEEPSEEK_V3.sharded(ep=32),
    Experts("deepseek-v3-shared", 1, 1, 7168, 2048).sharded(tp=4),
    shapes.QWEN3_30B,
    shapes.QWEN3_30B.sharded(ep=8),
    shapes.QWEN3_235B.sharded(tp=2, ep=4),
]
_HELD_OUT = [
    Experts("mixtral-8x7b", 8, 2, 4096, 14336).sharded(tp=4),
    Experts("mixtral-8x22b", 8, 2, 6144, 16384).sharded(tp=8),
    Experts("gpt-oss-20b", 32, 4, 2880, 2880),
    Experts("gpt-oss-120b", 128, 4, 2880, 2880).sharded(tp=4),
    Experts("glm-4.5", 160, 8, 5120, 1536).sharded(tp=4, ep=2),
    Experts("glm-4.5-shared", 1, 1, 5120, 1536),
    Experts("glm-4.5-air", 128, 8, 4096, 1408).sharded(ep=8),
]
# Successive models take these in turn, so that together they leave few gaps.
_TOKENS = (
    (1, 6, 24, 96, 256, 768, 2048, 8192, 65536),
    (2, 8, 32, 128, 384, 1024, 3072, 16384),
    (1, 4, 16, 64, 192, 512, 1536, 4096, 32768),
)
# Other shards and sizes of the held-out models, for checking a cost model that is already settled.
_UNSEEN = [
    Experts("gpt-oss-20b", 32, 4, 2880, 2880).sharded(tp=4),
    Experts("glm-4.5", 160, 8, 5120, 1536).sharded(ep=16),
    Experts("mixtral-8x7b", 8, 2, 4096, 14336).sharded(tp=8, ep=2),
    Experts("glm-4.5-air", 128, 8, 4096, 1408).sharded(tp=2, ep=4),
]
_UNSEEN_TOKENS = ((3, 40, 300, 1200, 6000), (1, 12, 160, 640, 2500))
_ROUNDS = 5
_MOST_IDLE_BYTES = 25e9
_LEAST_TRAINING_ROWS = 16  # of a mean group


def sweep_path(gpu: str, unseen: bool = False) -> Path:
    return RESULTS / f"{gpu.lower()}-sweep{'-unseen' * unseen}.csv"


def problems(unseen: bool) -> Iterator[tuple[Shape, str]]:
    models, tokens = (_UNSEEN, _UNSEEN_TOKENS) if unseen else (FITTED + _HELD_OUT, _TOKENS)
    for index, model in enumerate(models):
        for number, shape in enumerate(model.shapes(tokens[index % len(tokens)])):
            yield shape, list(ROUTINGS)[(number // 2 + number + index) % 2 if shape.G > 1 else 0]


def _applies(recipe: str, shape: Shape, layout: str) -> bool:
    if recipe == "mxfp4" and shape.K % 32:
        return False
    return layout != "wgrad" or recipe not in ("fast", "mxfp4")


def _saved_rows(path: Path, recipes: set[str]) -> list[list[str]]:
    with path.open(newline="") as file:
        return [list(row.values()) for row in csv.DictReader(file) if row["recipe"] in recipes]


def main() -> None:
    parser = Parser("bench.sweep", __doc__)
    parser.add_count("--every", 1, "take only each n-th problem")
    parser.add_flag("--unseen", "time the smaller set that checks a settled model")
    parser.add_names("--recipes", RECIPES, default=None, help="time only these, and keep the saved others")
    parser.add_argument("--output", type=Path, help="default: bench/results/<GPU>-sweep.csv")
    arguments = parser.parse_for_gpu()

    output = arguments.output or sweep_path(gpu_model(), arguments.unseen)
    kept = _saved_rows(output, set(RECIPES) - set(arguments.recipes)) if arguments.recipes else []
    with output.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["name", "g", "m", "n", "k", "routing", "layout", "recipe", "microseconds"])
        writer.writerows(kept)
        for shape, routing in list(problems(arguments.unseen))[:: arguments.every]:
            print(routing, shape, file=sys.stderr)
            for layout in ("stacked", "wgrad")[: 2 if shape.M >= _LEAST_TRAINING_ROWS * shape.G else 1]:
                names = [name for name in arguments.recipes or RECIPES if _applies(name, shape, layout)]
                if not names:
                    continue
                trial = Trial(shape, layout, ROUTINGS[routing])
                for name in names:
                    times = trial.times(RECIPES[name], _ROUNDS).items()
                    cell = " ".join(f"{config}/{tokens}={us:.4g}" for (config, tokens), us in times)
                    writer.writerow([shape.name, shape.G, shape.M, shape.N, shape.K, routing, layout, name, cell])
                del trial
            if torch.cuda.memory_reserved() > _MOST_IDLE_BYTES:
                torch.cuda.empty_cache()  # slow, but nothing else frees the finished graphs' memory


if __name__ == "__main__":
    main()
