"""The serving race, apart from its peers."""

import json
import subprocess
import sys

import pytest
import torch
from bench.harness import Kernel, Layer, check
from bench.problems import HERE
from bench.serving.layers import RECIPES, Batch, Weights, our_contenders
from bench.serving.measure import kernel_times
from bench.serving.report import REPORT


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=HERE.parent, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize("layer", [Layer("a", 8, 2, 128, 64), Layer("b", 4, 3, 96, 160, "gpt_oss")])
def test_our_layers_pass_the_check_only_with_their_own_routing(layer):
    batch = Batch(Weights(layer, "cpu"), 20)
    uniform = batch.expected(1)
    batch.route("skewed")
    assert all(len(set(picks)) == len(picks) for picks in batch.ids[1].tolist())
    for contender in our_contenders(list(RECIPES)):
        result = contender.build(batch.weights)(*batch.inputs(1))
        assert 1 / 3 < check(contender.name, result, batch.expected(1), contender.max_error) / contender.max_error < 0.9
        with pytest.raises(RuntimeError, match="is wrong"):
            check(contender.name, result, uniform, contender.max_error)


def test_folded_weights_are_the_mxfp8_weights_folded_before_the_race():
    weights = Weights(Layer("a", 8, 2, 128, 64), "cpu")
    for exact, folded in zip(weights.quantized("mxfp8"), weights.quantized("folded"), strict=True):
        assert (exact.recipe.name, folded.recipe.name) == ("mxfp8", "rowwise")
        torch.testing.assert_close(folded.dequantize(), exact.dequantize(), rtol=0, atol=1e-5)


def test_kernel_times_survive_a_missed_first_event():
    names = ["void g8::(anonymous namespace)::route<4>(int)", "g8::sm90::gemm(g8::Params)", "combine"]
    ends = dict(zip(names, (2, 13, 20), strict=True))
    events = [Kernel(20 * call, 20 * call + end, name) for call in range(4) for name, end in ends.items()]
    assert list(kernel_times(events[1:], 4)) == [("route", 2), ("gemm", 11), ("combine", 7)]


def test_report_takes_the_best_peer_of_each_format(tmp_path):
    def row(layer, **us):
        return {
            "layer": layer,
            "tokens": 1,
            "routing": "uniform",
            "us": us,
            "megabytes": {},
            "left_out": {"x": "a | b"},
        }

    rows = [
        row("a", ours_rowwise=10, triton_rowwise=50, humming_rowwise=40, triton_blockwise=5, ours_blockwise=10),
        row("b", ours_rowwise=10, cutlass_rowwise=10, ours_blockwise=10),
        row("c", ours_mxfp8=20, ours_folded=10, humming_mxfp8=30, humming_mxfp4=5),
    ]
    REPORT.write({"gpu": "H100", "versions": {}, "serving": rows}, tmp_path / "race.json")
    text = (tmp_path / "race.md").read_text()
    assert "| rowwise | rowwise | uniform | 2.00 | 2.00 | 1.00 (b, 1) |" in text
    assert "| blockwise | blockwise | uniform | 0.50 | 0.50 | 0.50 (a, 1) |" in text
    assert "| mxfp8 | mxfp8 | uniform | 1.50 | 1.50 | 1.50 (c, 1) |" in text
    assert "| folded | mxfp8 | uniform | 3.00 | 3.00 | 3.00 (c, 1) |" in text
    assert "| x | a, 1; b, 1; c, 1 | a / b |" in text and (tmp_path / "race.png").stat().st_size > 10_000


@pytest.mark.gpu
@pytest.mark.slow
def test_only_ours(tmp_path):
    words = ["--only-ours", "--profile", "--layers", "a=8,2,256,128", "--tokens", "1", "300"]
    result = run("-m", "bench.serving", *words, "--output", str(tmp_path / "race.json"))
    assert result.returncode == 0, result.stderr
    results = json.loads((tmp_path / "race.json").read_text())
    assert len(results["serving"]) == len(results["kernels"]) == 4 and all(results["kernels"].values())
