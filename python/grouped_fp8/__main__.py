"""The command line: python -m grouped_fp8 info | demo."""

import argparse

import torch

from . import __version__, backend, configs
from ._demo import demo
from ._native import LIBRARY


def info() -> None:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    print(f"grouped-fp8 {__version__}, torch {torch.__version__} ({cuda})")
    if LIBRARY.exists():
        print(f"built:  sm90 kernels ({', '.join(configs())})")
    else:
        print("built:  portable-only, no GPU kernels (reinstall with nvcc on PATH to get them)")
    print(f"cpu:    {backend('cpu')}")
    for index in range(torch.cuda.device_count()):
        try:
            runs = backend(index)
        except RuntimeError as error:
            runs = f"nothing: {error}"
        print(f"cuda:{index}: {runs} ({torch.cuda.get_device_name(index)})")
    if not torch.cuda.is_available():
        print("cuda:   no GPU is visible to torch")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m grouped_fp8")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="say what was built and what will run").set_defaults(run=info)
    commands.add_parser("demo", help="check and time one expert GEMM").set_defaults(run=demo)
    parser.parse_args().run()


if __name__ == "__main__":
    main()
