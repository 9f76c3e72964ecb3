import pytest
import torch

import grouped_fp8 as g8


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=300, help="calls that test_property.py draws, on each device")


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        seeds = range(metafunc.config.getoption("draws"))
        batches = [seeds[first : first + 50] for first in seeds[::50]]
        metafunc.parametrize("seeds", batches, ids=lambda batch: f"from{batch[0]}")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        reason = "needs a GPU"
    elif g8.backend("cuda") == "portable":
        reason = "needs a Hopper GPU and its kernels"
    else:
        return
    for item in items:
        # Tests that take any device still run on another GPU, where they cover the portable backend.
        runs_anywhere = torch.cuda.is_available() and "device" in item.fixturenames
        if item.get_closest_marker("gpu") and not runs_anywhere:
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["tensorwise", "rowwise", "blockwise", "mxfp8"])
def recipe(request):
    return request.param


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in g8.configs())])
def target(request):
    """A device: the CPU, then the GPU with each configuration forced."""
    with g8.override(None if request.param == "cpu" else request.param):
        yield "cpu" if request.param == "cpu" else "cuda"
