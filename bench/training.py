"""Forward and backward with quantization included, against BF16 and torchao."""

import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

import grouped_fp8 as g8
from grouped_fp8._tools.workload import Operands

from .harness import AddedMemory, Contender, Parser, Queued, Report, Rows, attempt_each, race, recipes, table
from .harness.machine import is_installed
from .harness.records import Record, Row, new_record, save
from .problems import ROUTINGS, Problem

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]
Entry = tuple[Layer, Tensor]  # a layer, and the group ends that it is timed with

SHAPES = [
    Problem("", 4, 16384, 8192, 5120, "main"),
    Problem("", 8, 32768, 2048, 7168, "main"),
    Problem("", 8, 128000, 2048, 7168, "main"),
    Problem("", 16, 32768, 1536, 2048, "main"),
    *(Problem("", groups, rows, 8192, 5120, "more") for groups in (1, 2) for rows in (32768, 128000)),
    *(Problem("", 4, rows, 2048, 7168, "more") for rows in (32768, 128000)),
    Problem("", 128, 32768, 1536, 2048, "more"),
]
RECIPES = recipes("rowwise", "folded", "blockwise", "mxfp8", "wgrad_bf16")
_SIZES = "{G}, {M}, {N}, {K}"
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
    raced = RECIPES | {f"rowwise/{rows}": g8.Recipe("rowwise", alignment=rows) for rows in alignments}
    layers: dict[str, Layer] = {name: partial(g8.grouped_linear, recipe=recipe) for name, recipe in raced.items()}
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

    def checked(self, contender: Contender[Entry]) -> Entry:
        layer, offs = contender.build(self)
        found, expected = self.run(layer, self.aligned_offs), self.run(_bf16, self.aligned_offs)
        for part, result, right in zip(("result", "dgrad", "wgrad"), found, expected, strict=True):
            contender.check(part, result, right)
        return layer, offs

    def megabytes(self, layer: Layer, offs: Tensor) -> tuple[int, int]:
        """What is saved for backward beside the weight, and the peak of a whole step beyond its inputs."""
        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        memory = AddedMemory()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.run(layer, offs)
        saved.pop(self.w.data_ptr(), None)
        return round(sum(saved.values()) / 1e6), round(memory.peak() / 1e6)


def _contender(name: str, layer: Layer, is_ours: bool) -> Contender[Entry]:
    return Contender(name, lambda step: (layer, step.offs if is_ours else step.aligned_offs), _MAX_ERROR, is_ours)


def measure(shape: Problem, routing: str, contenders: list[Contender[Entry]], alignments: list[int]) -> Row:
    step = Step(shape, routing)
    left_out: dict[str, str] = {}
    entries = {each.name: entry for each, entry in attempt_each(contenders, step.checked, left_out).items()}
    forwards = {name: Queued(partial(layer, step.x, step.w, offs)) for name, (layer, offs) in entries.items()}
    return {
        **asdict(shape),
        "routing": routing,
        "forward": race(forwards),
        "step": race({name: Queued(partial(step.run, *entry)) for name, entry in entries.items()}),
        "megabytes": {name: step.megabytes(*entry) for name, entry in entries.items()},
        "added_rows": {str(rows): int((-step.sizes % rows).sum()) for rows in alignments},
        "left_out": left_out,
    }


def _parts(record: Record) -> Iterator[str]:
    steps = Rows(record["training"], "step", _SIZES, {"G, M, N, K": _SIZES, "routing": "{routing}"})
    passes, others = {"forward": replace(steps, times="forward"), "forward and backward": steps}, steps.names[1:]

    def summary(rows: Rows, routing: str, name: str) -> str:
        ratios = [ratio for ratio, _ in rows.where(suite="main", routing=routing).speedups(name, ["bf16"])]
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""

    yield "{gpu}, torch {torch}, ours compiled: {compiled}".format(**record)
    yield "Speed over BF16: the geometric mean of the first four shapes, and the worst"
    cases = product(passes, steps.distinct("routing"))
    lines = ([title, routing, *(summary(passes[title], routing, name) for name in others)] for title, routing in cases)
    yield table(["pass", "routing", *others], lines)
    yield passes["forward"].by_contender("Microseconds, forward", lambda row, name: round(row["forward"][name]))
    yield steps.by_contender("Microseconds, forward and backward", lambda row, name: round(row["step"][name]))
    title = "Megabytes saved for backward / at the peak of a step"
    yield steps.by_contender(title, lambda row, name: "{} / {}".format(*row["megabytes"][name]))
    alignments = list(steps.rows[0]["added_rows"])
    yield steps.by_row("Rows that each alignment adds", alignments, lambda row: row["added_rows"].values())
    yield steps.left_out()


REPORT = Report(_parts)


def main() -> None:
    parser = Parser("bench.training", __doc__, output="-training.json")
    parser.add_argument("--alignment", type=int, nargs="*", default=[32, 128], help="also time rowwise at each")
    parser.add_flag("--compile", "compile our layers too; torchao's always are")
    parser.add_flag("--no-torchao", "saves minutes of compiling")
    parser.add_names("--routing", ROUTINGS)
    arguments = parser.parse_for_gpu()

    record = new_record(torch=torch.__version__, compiled=arguments.compile, training=[])
    with_torchao = not arguments.no_torchao and is_installed("torchao")
    for shape in SHAPES:
        torch.compiler.reset()
        ours = _our_layers(arguments.alignment, arguments.compile)
        peers: dict[str, Layer] = {"bf16": _bf16, **(torchao_layers() if with_torchao else {})}
        contenders = [_contender(name, layer, name in ours) for name, layer in (peers | ours).items()]
        for routing in arguments.routing[: 1 if shape.G == 1 else None]:
            print(routing, shape, file=sys.stderr)
            record["training"].append(measure(shape, routing, contenders, arguments.alignment))
            save(record, arguments.output)
            torch.cuda.empty_cache()
    print(REPORT.write(record, arguments.output))


if __name__ == "__main__":
    main()
