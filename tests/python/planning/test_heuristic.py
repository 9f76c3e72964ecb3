"""The planner's choices, replayed against the saved times of every tile."""

import math
import statistics

import pytest
from bench.fit import read_sweep
from bench.sweep import sweep_path

import grouped_fp8 as g8


def sweep(gpu, unseen=False):
    return read_sweep(sweep_path(gpu, unseen))


@pytest.mark.parametrize("layout", ["stacked", "wgrad"])
@pytest.mark.parametrize("unseen", [False, True])
def test_models_that_it_was_not_fitted_to(layout, unseen):
    losses = [record.loss("H100") for record in sweep("H100", unseen) if record.is_held_out and record.layout == layout]
    assert len(losses) > 50 and statistics.mean(losses) <= 0.03 and max(losses) <= 0.15


def test_choices_carry_over_to_an_h200():
    losses = [record.loss("H200") for record in sweep("H200")]
    assert len(losses) > 150 and statistics.mean(losses) <= 0.03


def test_every_configuration_wins_somewhere():
    def wins_clearly(config, times):
        own = min((us for (name, _), us in times.items() if name == config), default=math.inf)
        margin = 1.1 if config in g8.configs("H100") else 1.05  # the MX recipes' own tiles lie closer together
        return margin * own < min(us for (name, _), us in times.items() if name != config)

    forward = [record.times for record in sweep("H100") if record.layout == "stacked"]
    for config in {*g8.configs("H100", recipe="mxfp8"), *g8.configs("H100", recipe="mxfp4")}:
        assert any(wins_clearly(config, times) for times in forward), config
