"""Say what was built and what will run."""

import argparse

import torch

from .. import __version__, backend, configs
from .._backends.choice import LIBRARY, capability, triton_obstacle
from .._core import ARCHITECTURES


def run(_: argparse.Namespace) -> None:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    print(f"grouped-fp8 {__version__}, torch {torch.__version__} ({cuda})")
    if LIBRARY.exists():
        print(f"built:  quantizers and routing for {', '.join(f'sm{each}' for each in ARCHITECTURES)}")
        for architecture, gpu in ((90, "H100"), (100, "B200")):
            if architecture in ARCHITECTURES:
                print(f"        sm{architecture} kernels ({', '.join(configs(gpu))})")
    else:
        print("built:  portable-only, no GPU kernels (to get them, reinstall with G8_CUDA=ON)")
    print(f"cpu:    {backend('cpu')}")
    for index in range(torch.cuda.device_count()):
        try:
            runs = backend(index)
        except RuntimeError as error:
            runs = f"nothing: {error}"
        print(f"cuda:{index}: {runs} ({torch.cuda.get_device_name(index)})")
        if runs == "portable" and capability(index) >= 89 and triton_obstacle():
            print(f"        the Triton backend is faster, but {triton_obstacle()}")
        if runs != "sm100" and capability(index) in (100, 103) and 100 in ARCHITECTURES:
            print("        GROUPED_FP8_SM100=1 turns on its own kernels, which have never run on hardware")
    if not torch.cuda.is_available():
        print("cuda:   no GPU is visible to torch")
