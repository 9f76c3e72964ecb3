"""plan, configs, override and backend, with no GPU."""

import contextlib
import itertools
import math
import threading

import pytest
import torch

import grouped_fp8 as g8


def test_tiles_grow_with_the_rows_in_a_group(recipe):
    plans = [g8.plan(rows, 2048, 5120, 16, recipe, gpu="H100") for rows in (1, 512, 65536)]
    assert plans[0].tokens <= 16 and plans[1].tokens >= 48 and plans[2].tokens == 256
    assert all(plan.name in g8.configs(recipe=recipe) and plan.source == "heuristic" for plan in plans)


def test_overrides_nest_reach_other_threads_and_end():
    def plan():
        return g8.plan(4096, 4096, 4096, 4, gpu="H200")

    free, seen = plan(), []
    with pytest.raises(KeyError), g8.override(g8.configs()[0]), g8.override(sm_limit=10):
        thread = threading.Thread(target=lambda: seen.append(plan()))
        thread.start()
        thread.join()
        raise KeyError
    assert (seen[0].name, seen[0].blocks) == (g8.configs()[0], 10)
    assert plan() == free != seen[0]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_overrides_end_in_any_order(order):
    def plan():
        return g8.plan(4096, 4096, 4096, 4, gpu="H200")

    settings = [{"config": g8.configs()[0], "sm_limit": 20}, {"sm_limit": 10}, {"config": g8.configs()[2]}]
    free, expected = plan(), []
    for ended in range(1, 4):
        with contextlib.ExitStack() as stack:
            for index in sorted(order[ended:]):
                stack.enter_context(g8.override(**settings[index]))
            expected.append(plan())
    blocks, seen = [g8.override(**each) for each in settings], []
    for block in blocks:
        block.__enter__()
    for index in order:
        blocks[index].__exit__(None, None, None)
        seen.append(plan())
    assert seen == expected and seen[-1] == free != seen[0]


def test_a_refused_override_changes_nothing():
    with g8.override(g8.configs()[0]):
        with pytest.raises(ValueError, match="config must be one of"), g8.override("fastest", sm_limit=2):
            pass
        with g8.override():
            plan = g8.plan(4096, 4096, 4096, 4, gpu="H100")
    assert plan.name == g8.configs()[0] and plan.blocks > 100


def test_every_configuration_serves_every_recipe_at_the_group_limit(recipe):
    for name in g8.configs():
        with g8.override(name):
            assert g8.plan(8192, 128, 256, 4096, recipe, gpu="H100").name == name


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4"])
def test_mx_recipes_have_further_configurations(recipe):
    names = g8.configs(recipe=recipe)
    assert set(g8.configs()) < set(names)
    assert g8.configs(recipe=g8.Recipe("mxfp8", fold=True)) == g8.configs()
    for name in names:
        with g8.override(name):
            assert g8.plan(8192, 128, 256, 4096, recipe, gpu="H100").name == name


@pytest.mark.parametrize(
    ("sizes", "recipe", "blocks_per_sm"),
    [
        ((64, 5760, 2880, 32), "rowwise", 1),  # rows that start inside a line
        ((64, 5760, 2816, 32), "rowwise", 2),
        ((8, 2880, 2816, 32), "mxfp4", 3),  # about 320 tiles
        ((64, 2880, 2816, 32), "mxfp4", 2),
    ],
)
def test_how_many_small_tiles_share_an_sm(sizes, recipe, blocks_per_sm):
    with g8.override("sm90_64x16"):
        assert math.ceil(g8.plan(*sizes, recipe, gpu="H100").blocks / 132) == blocks_per_sm


def test_devices_without_kernels():
    assert g8.backend("cpu") == g8.backend(torch.device("cpu")) == "portable"
    assert g8.plan(1, 1, 1, 1, "blockwise", gpu="B200").name == "portable"


def test_forced_widths():
    with g8.override("sm90_128x256", tokens=96):
        assert g8.plan(9000, 512, 512, 4, gpu="H100").tokens == 96
        with pytest.raises(ValueError, match="tokens must be a multiple of 64"):
            g8.plan(9000, 512, 512, 4, "blockwise", gpu="H100")
