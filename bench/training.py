"""Forward and backward with quantization included, against BF16 and torchao: python -m bench.training"""

import argparse
import importlib.util
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import grouped_fp8 as g8
from grouped_fp8._tools.timing import Queued, race
from grouped_fp8._tools.workload import Operands

from .problems import HERE, ROUTINGS, Problem, require_kernels
from .report import table

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]

SHAPES = [
    Problem("", 4, 16384, 8192, 5120, "main"),
    Problem("", 8, 32768, 2048, 7168, "main"),
    Problem("", 8, 128000, 2048, 7168, "main"),
    Problem("", 16, 32768, 1536, 2048, "main"),
    *(Problem("", groups, rows, 8192, 5120, "more") for groups in (1, 2) for rows in (32768, 128000)),
    *(Problem("", 4, rows, 2048, 7168, "more") for rows in (32768, 128000)),
    Problem("", 128, 32768, 1536, 2048, "more"),
]
RECIPES: dict[str, dict[str, Any]] = {
    "rowwise": {"name": "rowwise"},
    "folded": {"name": "mxfp8", "fold": True},
    "blockwise": {"name": "blockwise"},
    "mxfp8": {"name": "mxfp8"},
    "wgrad_bf16": {"name": "rowwise", "wgrad_bf16": True},
}
_PEER_ALIGNMENT = 32
_MAX_ERROR = 0.06  # against BF16; quantizing both operands costs about 0.038


def _bf16(x: Tensor, w: Tensor, offs: Tensor) -> Tensor:
    return torch._grouped_mm(x, w.mT, offs)


def torchao_layers() -> dict[str, Layer]:
    from torchao.prototype.moe_training.fp8_grouped_mm import _to_fp8_rowwise_then_scaled_grouped_mm
    from torchao.prototype.moe_training.mxfp8_grouped_mm import _to_mxfp8_then_scaled_grouped_mm
    from torchao.quantization.quantize_.common import KernelPreference

    layers = {
        "torchao_rowwise": lambda x, w, offs: _to_fp8_rowwise_then_scaled_grouped_mm(
            x, w.mT, offs, pad_token_groups_for_grouped_mm=False
        ),
        "torchao_mxfp8": lambda x, w, offs: _to_mxfp8_then_scaled_grouped_mm(
            x, w.mT, offs, kernel_preference=KernelPreference.EMULATED
        ),
    }
    return {name: torch.compile(layer, dynamic=False) for name, layer in layers.items()}


def _our_layers(alignments: list[int], compiled: bool) -> dict[str, Layer]:
    recipes = {name: g8.Recipe(**fields) for name, fields in RECIPES.items()}
    recipes |= {f"rowwise/{rows}": g8.Recipe("rowwise", alignment=rows) for rows in alignments}
    layers: dict[str, Layer] = {name: partial(g8.grouped_linear, recipe=recipe) for name, recipe in recipes.items()}
    return {name: torch.compile(layer, fullgraph=True) for name, layer in layers.items()} if compiled else layers


class Step:
    """One problem's tensors. Peers get group ends rounded as they need them, and are not charged for that."""

    def __init__(self, shape: Problem, routing: str) -> None:
        operands = Operands(shape)
        self.x, self.w = operands.x.requires_grad_(), operands.w.requires_grad_()
        self.dy = operands.dy
        self.sizes = ROUTINGS[routing](shape, 0)
        self.offs = self.sizes.cumsum(0).int().cuda()
        self.aligned_offs = (self.offs + _PEER_ALIGNMENT // 2) // _PEER_ALIGNMENT * _PEER_ALIGNMENT

    def run(self, layer: Layer, offs: Tensor) -> tuple[Tensor, ...]:
        y = layer(self.x, self.w, offs)
        return y.detach(), *torch.autograd.grad(y, (self.x, self.w), self.dy)

    def is_right(self, layer: Layer) -> bool:
        pairs = zip(self.run(layer, self.aligned_offs), self.run(_bf16, self.aligned_offs), strict=True)
        norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
        return all(norm(result - expected) < _MAX_ERROR * norm(expected) for result, expected in pairs)

    def megabytes(self, layer: Layer, offs: Tensor) -> tuple[int, int]:
        """What is saved for backward beside the weight, and the peak of a whole step beyond its inputs."""
        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.run(layer, offs)
        saved.pop(self.w.data_ptr(), None)
        return round(sum(saved.values()) / 1e6), round((torch.cuda.max_memory_allocated() - before) / 1e6)


def measure(
    shape: Problem, routing: str, ours: dict[str, Layer], peers: dict[str, Layer], alignments: list[int]
) -> dict[str, Any]:
    step = Step(shape, routing)
    entries = {name: (layer, step.aligned_offs) for name, layer in peers.items()}
    entries |= {name: (layer, step.offs) for name, layer in ours.items()}
    for name in [name for name, (layer, _) in entries.items() if not step.is_right(layer)]:
        if name in ours:
            raise RuntimeError(f"{name} is wrong on {shape}")
        print(f"{name} is wrong on {shape}, and is left out", file=sys.stderr)
        del entries[name]
    return {
        **asdict(shape),
        "routing": routing,
        "forward": race(
            {name: Queued(partial(layer, step.x, step.w, offs)) for name, (layer, offs) in entries.items()}
        ),
        "step": race({name: Queued(partial(step.run, *entry)) for name, entry in entries.items()}),
        "megabytes": {name: step.megabytes(*entry) for name, entry in entries.items()},
        "added_rows": {str(rows): int((-step.sizes % rows).sum()) for rows in alignments},
    }


def _sections(rows: list[dict[str, Any]]) -> Iterator[str]:
    names = list(dict.fromkeys(name for row in rows for name in row["step"]))

    def by_shape(header: list[str], cells: Callable[[dict[str, Any]], list[object]]) -> str:
        body = (["{G}, {M}, {N}, {K}".format(**row), row["routing"], *cells(row)] for row in rows)
        return table(["G, M, N, K", "routing", *header], body)

    def times(part: str, row: dict[str, Any]) -> list[object]:
        return [round(row[part][name]) if name in row[part] else "" for name in names]

    def summary(part: str, routing: str, name: str) -> str:
        chosen = [
            row[part] for row in rows if (row["suite"], row["routing"]) == ("main", routing) and name in row[part]
        ]
        ratios = [us["bf16"] / us[name] for us in chosen]
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""

    parts = {"forward": "forward", "step": "forward and backward"}
    routings = dict.fromkeys(row["routing"] for row in rows)
    yield "Speed over BF16: the geometric mean of the first four shapes, and the worst"
    yield table(
        ["pass", "routing", *names[1:]],
        (
            [title, routing, *(summary(part, routing, name) for name in names[1:])]
            for part, title in parts.items()
            for routing in routings
        ),
    )
    for part, title in parts.items():
        yield f"Microseconds, {title}"
        yield by_shape(names, partial(times, part))
    yield "Megabytes saved for backward / at the peak of a step"
    yield by_shape(
        names,
        lambda row: ["{} / {}".format(*row["megabytes"][name]) if name in row["megabytes"] else "" for name in names],
    )
    yield "Rows that each alignment adds"
    yield by_shape(list(rows[0]["added_rows"]), lambda row: list(row["added_rows"].values()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    parser.add_argument(
        "--alignment", type=int, nargs="*", default=[32, 128], help="also time rowwise at each of these"
    )
    parser.add_argument("--compile", action="store_true", help="compile our layers too; torchao's always are")
    parser.add_argument("--no-torchao", action="store_true", help="saves minutes of compiling")
    parser.add_argument("--routing", nargs="+", choices=ROUTINGS, default=list(ROUTINGS))
    parser.add_argument("--output", type=Path, default=HERE / "results" / "h100-training.json")
    arguments = parser.parse_args()
    require_kernels()

    rows = []
    with_torchao = not arguments.no_torchao and importlib.util.find_spec("torchao") is not None
    for shape in SHAPES:
        torch.compiler.reset()
        ours = _our_layers(arguments.alignment, arguments.compile)
        peers: dict[str, Layer] = {"bf16": _bf16, **(torchao_layers() if with_torchao else {})}
        for routing in arguments.routing[: 1 if shape.G == 1 else None]:
            print(routing, shape, file=sys.stderr)
            rows.append(measure(shape, routing, ours, peers, arguments.alignment))
            results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "compiled": arguments.compile}
            arguments.output.write_text(json.dumps(results | {"training": rows}) + "\n")
            torch.cuda.empty_cache()
    text = "\n\n".join(["{gpu}, torch {torch}, ours compiled: {compiled}".format(**results), *_sections(rows)]) + "\n"
    arguments.output.with_suffix(".md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
