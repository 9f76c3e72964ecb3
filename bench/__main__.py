"""Races grouped-fp8 against whichever peers are installed, and writes JSON, tables and a plot."""

import argparse
import json
import sys
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

import grouped_fp8 as g8

from . import report
from .bandwidth import race_bandwidth
from .contenders import CONTENDERS, OUR_RECIPES
from .gemm import race_peers
from .host import time_host
from .problems import ALL_ROUTINGS, HERE, ROUTINGS, read_problems, require_kernels

PARTS = ("gemm", "bandwidth", "host")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--shapes", type=Path, default=HERE / "shapes.csv", help="a file laid out as bench/shapes.csv")
    parser.add_argument("--suites", nargs="+", choices=report.SUITES, default=report.SUITES)
    parser.add_argument("--routing", nargs="+", choices=ALL_ROUTINGS, default=list(ROUTINGS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="contenders to race")
    parser.add_argument(
        "--only-ours", dest="only", action="store_const", const=list(OUR_RECIPES), help="no peers, for bench.compare"
    )
    parser.add_argument("--output", type=Path, help="the JSON file (default: bench/results/<GPU>.json)")
    return parser.parse_args()


def versions(names: list[str]) -> dict[str, str]:
    distributions = metadata.packages_distributions()
    peers = {name for contender in names for name in distributions.get(CONTENDERS[contender].package, [])}
    return {"grouped-fp8": g8.__version__, **{name: metadata.version(name) for name in sorted(peers)}}


def main() -> None:
    arguments = parse_arguments()
    require_kernels()
    names = [name for name in arguments.only if CONTENDERS[name].installed]
    for name in sorted(set(arguments.only) - set(names)):
        print(f"{name} is left out: {CONTENDERS[name].package} is not installed", file=sys.stderr)
    gpu = torch.cuda.get_device_name()
    stem = gpu.split()[1].lower()
    if g8.backend("cuda") == "triton":
        gpu, stem = f"{gpu} on the Triton backend", f"{stem}-triton"
    output = arguments.output or HERE / "results" / f"{stem}.json"
    output.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    results: report.Results = {"gpu": gpu, "versions": versions(names), "gemm": []}
    shapes = [shape for shape in read_problems(arguments.shapes) if shape.suite in arguments.suites]
    for routing in arguments.routing if "gemm" in arguments.parts else []:
        for shape in shapes:
            if shape.G == 1 and routing != arguments.routing[0]:
                continue
            print(routing, shape, file=sys.stderr)
            times = race_peers(shape, routing, names)
            tile = g8.plan(shape.M, shape.N, shape.K, shape.G).name
            results["gemm"].append({**asdict(shape), "routing": routing, "rowwise_tile": tile, "us": times})
            output.write_text(json.dumps(results) + "\n")
            torch.cuda.empty_cache()
    if "bandwidth" in arguments.parts:
        results["bandwidth"] = race_bandwidth()
    if "host" in arguments.parts:
        results["host"] = time_host(names)

    output.write_text(json.dumps(results) + "\n")
    print(report.tables(results))
    output.with_suffix(".md").write_text(report.tables(results))
    if results["gemm"] and "torch_bf16" in names:
        report.plot(results, output.with_suffix(".png"))


if __name__ == "__main__":
    main()
