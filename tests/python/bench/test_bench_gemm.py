"""The parts of the GEMM benchmarks that need no GPU."""

import copy
import json

import pytest
from bench.cliff_pairs import CLIFFS
from bench.cliffs import check_pair
from bench.compare import compare
from bench.problems import ALL_ROUTINGS, HERE, read_problems

SMALL = {"G": 16, "M": 96, "N": 48, "K": 160, "capacity": 8, "used": 3, "T": 24, "local": 4, "H": 64, "I": 32}


@pytest.mark.parametrize("name", CLIFFS)
def test_both_sides_of_a_cliff_are_checked(name):
    cliff, odd = CLIFFS[name], name in ("unaligned-wgrad", "blockwise-odd-n")
    letters = cliff.dimensions.split(", ")
    assert all(len(sizes) == len(letters) for sizes in cliff.sizes)
    pair = cliff.make(*(SMALL[letter] - (odd and letter in "NK") for letter in letters))
    check_pair(pair)
    for run in filter(None, (pair.ours.run, pair.neighbour.run, pair.allowance)):
        run(pair.calls - 1)
    pair.ours.expected = [1.2 * tensor for tensor in pair.ours.expected]
    with pytest.raises(RuntimeError, match="our call is wrong"):
        check_pair(pair)


def test_routings_place_every_row():
    for problem in read_problems(HERE / "uneven-shapes.csv"):
        sizes = {name: routing(problem, 1) for name, routing in ALL_ROUTINGS.items()}
        assert all(each.shape == (problem.G,) and each.sum() == problem.M for each in sizes.values())
        assert sizes["hot"].max() == problem.M and not sizes["hot"].equal(ALL_ROUTINGS["hot"](problem, 2))


def test_compare_lists_only_the_rows_that_moved():
    before = json.loads((HERE / "results" / "h100.json").read_text())
    after = copy.deepcopy(before)
    after["gemm"][0]["us"]["ours_precise"] *= 1.05
    after["gemm"][1]["us"]["ours_precise"] *= 1.01
    summary, rows, *_ = compare(before, after, 2).split("\n\n")
    assert summary.startswith("1 of ") and rows.splitlines()[2].endswith("| 1.050 |")
    with pytest.raises(ValueError, match="different cards"):
        compare(before, after | {"gpu": "NVIDIA H200"}, 2)
