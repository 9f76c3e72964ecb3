import pytest
import torch
from draws import CONFIGS

import grouped_fp8 as g8
from grouped_fp8._backends.triton import tiles

GPU_BACKEND = g8.backend("cuda") if torch.cuda.is_available() else None
TRITON_TILES = {tile.name: tile for tile in tiles.TILES}


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=300, help="calls that test_property.py draws, on each device")


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        seeds = range(metafunc.config.getoption("draws"))
        batches = [seeds[first : first + 50] for first in seeds[::50]]
        metafunc.parametrize("seeds", batches, ids=lambda batch: f"from{batch[0]}")
    if "target" in metafunc.fixturenames:
        names = TRITON_TILES if GPU_BACKEND == "triton" else CONFIGS
        targets = ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in names)]
        metafunc.parametrize("target", targets, indirect=True)


def _lacks_its_target(item):
    """Some configurations serve only the MX recipes."""
    if "target" not in item.fixturenames:
        return False
    params = item.callspec.params
    target, recipe = params.get("target"), params.get("recipe", getattr(item.module, "TARGET_RECIPE", None))
    own = g8.configs(recipe=recipe if recipe in ("mxfp8", "mxfp4") else "rowwise")
    return target in CONFIGS and target not in own


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _lacks_its_target(item)]
    for item in items:
        if not item.get_closest_marker("gpu"):
            continue
        if GPU_BACKEND is None:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif GPU_BACKEND == "portable" and "device" not in item.fixturenames:
            item.add_marker(pytest.mark.skip(reason="needs a GPU with GEMM kernels"))
        elif GPU_BACKEND != "sm90" and item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.skip(reason="concerns the Hopper kernels"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["tensorwise", "rowwise", "blockwise", "mxfp8"])
def recipe(request):
    return request.param


@pytest.fixture
def target(request, monkeypatch):
    """A device: the CPU, then the GPU with each configuration of the test's `recipe`, or of `TARGET_RECIPE`."""
    if request.param in TRITON_TILES:
        monkeypatch.setattr(tiles, "choose_tile", lambda *_: TRITON_TILES[request.param])
    with g8.override(request.param if request.param in CONFIGS else None):
        yield "cpu" if request.param == "cpu" else "cuda"
