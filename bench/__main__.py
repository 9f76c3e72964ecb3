"""Races grouped-fp8 against whichever peers are installed, and writes JSON, tables and a plot."""

import sys
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

import grouped_fp8 as g8

from .gemm.bandwidth import race_bandwidth
from .gemm.contenders import CONTENDERS
from .gemm.measure import race_peers, time_host
from .gemm.report import REPORT, SUITES
from .harness import Parser, is_installed, new_record, save
from .problems import ALL_ROUTINGS, HERE, ROUTINGS, read_problems

PARTS = ("gemm", "bandwidth", "host")


def main() -> None:
    parser = Parser("bench", __doc__, output=".json")
    parser.add_argument("--shapes", type=Path, default=HERE / "shapes.csv", help="a file laid out as bench/shapes.csv")
    parser.add_names("--suites", SUITES)
    parser.add_names("--routing", ALL_ROUTINGS, default=list(ROUTINGS))
    parser.add_names("--parts", PARTS)
    parser.add_names("--only", CONTENDERS, help="contenders to race")
    parser.add_only_ours(needs_output=False)
    arguments = parser.parse_for_gpu()
    wanted = [name for name in arguments.only if CONTENDERS[name].is_ours or not arguments.only_ours]
    names = [name for name in wanted if is_installed(CONTENDERS[name].module)]
    for name in sorted(set(wanted) - set(names)):
        print(f"{name} is left out: {CONTENDERS[name].module} is not installed", file=sys.stderr)
    distributions = metadata.packages_distributions()
    peers = {peer for name in names for peer in distributions.get(CONTENDERS[name].module, [])}

    torch.manual_seed(0)
    record = new_record(*sorted(peers), gemm=[])
    shapes = [shape for shape in read_problems(arguments.shapes) if shape.suite in arguments.suites]
    for routing in arguments.routing if "gemm" in arguments.parts else []:
        for shape in shapes:
            if shape.G == 1 and routing != arguments.routing[0]:
                continue
            print(routing, shape, file=sys.stderr)
            times = race_peers(shape, routing, names)
            tile = g8.plan(shape.M, shape.N, shape.K, shape.G).name
            record["gemm"].append({**asdict(shape), "routing": routing, "rowwise_tile": tile, "us": times})
            save(record, arguments.output)
            torch.cuda.empty_cache()
    if "bandwidth" in arguments.parts:
        record["bandwidth"] = race_bandwidth()
    if "host" in arguments.parts:
        record["host"] = time_host(names)

    save(record, arguments.output)
    print(REPORT.write(record, arguments.output))


if __name__ == "__main__":
    main()
