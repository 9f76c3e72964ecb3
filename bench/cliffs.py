"""Times awkward calls against easy neighbours that do the same work. Each should come within 15%."""

import sys
import traceback
from functools import partial
from pathlib import Path

import torch

import grouped_fp8 as g8

from .cliff_pairs import CLIFFS, HELD_SMS, NO_CLUSTER, Pair, Side
from .harness import Graph, Parser, Queued, check, describe_run, document, race, table

_ROUNDS = 7
_HEADER = ("call", "sizes", "ours, us", "neighbour", "us", "ratio")


class BesideAnotherStream(Queued):
    """Times work while another stream holds some SMs, as a collective would.

    The holder is a long GEMM of zeros under an SM limit. It waits for nothing, so it cannot hang the GPU.
    """

    def __init__(self, work: Queued) -> None:
        self._out, self._stream = torch.zeros(65536, 4096, dtype=torch.bfloat16, device="cuda"), torch.cuda.Stream()
        self._x, self._weight = g8.quantize(self._out, "rowwise"), g8.quantize_weight(self._out[:4096], "rowwise")
        self._finished, self._released = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.work = work
        super().__init__(self._run_and_mark, work.count)

    def _run_and_mark(self) -> None:
        self.work.run()
        self._finished.record()

    def microseconds(self) -> float:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), g8.override(NO_CLUSTER, sm_limit=HELD_SMS):
            g8.grouped_linear(self._x, self._weight, out=self._out)
            self._released.record()
        microseconds = super().microseconds()
        self._released.synchronize()
        # A round in which the SMs were released early is void. The median drops a few such; more show as inf.
        return microseconds if self._finished.elapsed_time(self._released) > 0 else float("inf")


def check_pair(pair: Pair) -> None:
    for name, side in (("our call", pair.ours), ("the neighbour", pair.neighbour)):
        with side.setting():
            for result, expected in zip(side.checked(side.run(0)), side.expected, strict=True):
                check(name, result, expected, pair.max_error)


def _timer(pair: Pair, side: Side) -> Queued:
    if pair.is_training:
        return Queued(partial(side.run, 0))
    with side.setting():
        graph = Graph([partial(side.run, call) for call in range(pair.calls)])
    return BesideAnotherStream(graph) if pair.holds_sms else graph


def _measure(name: str, sizes: tuple[int, ...]) -> list[str]:
    with torch.device("cuda"):
        pair = CLIFFS[name].make(*sizes)
    check_pair(pair)
    sides = [pair.ours, pair.neighbour, *([Side(pair.allowance, [])] if pair.allowance else [])]
    ours, *theirs = race({place: _timer(pair, side) for place, side in enumerate(sides)}, _ROUNDS).values()
    times = " + ".join(f"{us:.1f}" for us in theirs)
    return [f"{ours:.1f}", CLIFFS[name].neighbour, times, f"{ours / sum(theirs):.2f}"]


def main() -> None:
    parser = Parser("bench.cliffs", __doc__)
    parser.add_names("--only", CLIFFS, metavar="NAME", help="%(choices)s")
    parser.add_argument("--output", "--out", type=Path, metavar="FILE", help="also write the table there")
    arguments = parser.parse_for_gpu()
    torch.manual_seed(0)
    title, rows = describe_run(), []
    for name in arguments.only:
        for sizes in CLIFFS[name].sizes:
            try:
                cells = _measure(name, sizes)
            except (RuntimeError, ValueError, TypeError):
                traceback.print_exc()
                cells = ["failed", "", "", ""]
            rows.append([name, f"{CLIFFS[name].dimensions} = {str(sizes)[1:-1]}", *cells])
            print(*rows[-1], file=sys.stderr)
            if arguments.output:
                arguments.output.write_text(document(title, table(_HEADER, rows)))
            torch.cuda.empty_cache()
    print(document(title, table(_HEADER, rows)))
    if failures := sum("failed" in row for row in rows):
        sys.exit(f"bench: {failures} pairs failed")


if __name__ == "__main__":
    main()
