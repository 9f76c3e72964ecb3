"""The race of a training layer, apart from SonicMoE."""

import json
import subprocess
import sys
from dataclasses import asdict

import pytest
from bench.harness import Kernel, Layer
from bench.problems import HERE
from bench.training_layer import measure
from bench.training_layer.contenders import CONTENDERS, OURS, Bf16
from bench.training_layer.layers import Batch
from bench.training_layer.report import REPORT

SMALL = Layer("a", 4, 2, 128, 64, tokens=96)


@pytest.mark.parametrize("name", ["bf16", *(name for name in OURS if name != "compiled")])
def test_a_contender_passes_the_check_only_with_its_own_routing(name):
    batch = Batch(SMALL, "cpu")
    uniform = batch.expected()
    batch.route("skewed")
    layer = Bf16(batch, compiled=False) if name == "bf16" else CONTENDERS[name].build(batch)
    errors = measure.errors(CONTENDERS[name], layer, batch.expected())
    assert list(errors) == ["result", "x", "up", "down", "scores"]
    assert (min(errors.values()) > 0.03) == (name != "bf16")
    with pytest.raises(RuntimeError, match="result is wrong"):
        measure.errors(CONTENDERS[name], layer, uniform)


def test_a_wrong_gradient_fails_the_check():
    batch = Batch(SMALL, "cpu")
    expected = batch.expected()
    with pytest.raises(RuntimeError, match="bf16's down is wrong"):
        measure.errors(CONTENDERS["bf16"], Bf16(batch, compiled=False), expected._replace(down=expected.down * 1.05))


def test_kernel_time_counts_overlaps_once_and_gaps_never():
    marker = "at::cuda::(anonymous namespace)::spin_kernel(long)"
    first = [Kernel(0, 10, "void g8::gemm<1>(int)"), Kernel(6, 14, "b"), Kernel(7, 9, "c"), Kernel(50, 53, "d")]
    steps = measure.split_steps([Kernel(60, 61, marker), Kernel(70, 75, "e"), Kernel(80, 81, marker), *first])
    assert steps == [[("gemm", 10), ("b", 4), ("c", 0), ("d", 3)], [("e", 5)]]


def test_report(tmp_path):
    def row(layer, routing, ours):
        times = {"sonic": 4, "bf16": 6, "rowwise": ours}
        sizes = {name: {"saved": 2**20, "peak": 2**20 * time} for name, time in times.items()}
        errors = {name: {"x": 0.07} for name in times}
        measured = {"kernel_ms": times, "wall_ms": times, "bytes": sizes, "errors": errors}
        return {"layer": layer, "routing": routing, "left_out": {"folded": "no | memory"}, **measured}

    layers = [asdict(Layer(name, 8, 2, 512, 128, tokens=1024)) for name in "ab"]
    steps = [row("a", "uniform", 1), row("a", "skewed", 3), row("b", "uniform", 4)]
    results = {"gpu": "card", "versions": {}, "layers": layers, "steps": steps, "kernels": {}}
    REPORT.write(results, tmp_path / "race.json")
    text = (tmp_path / "race.md").read_text()
    assert "| rowwise | sonic | other | uniform | 2.00 | 1.00 (b) |" in text
    assert "| a | skewed | 4 (0.67x) | 6 (1.00x) | 3 (0.50x) |" in text
    assert "| b | uniform | 1 (0.50x) |" in text
    assert "| folded | a, uniform; a, skewed; b, uniform | no / memory |" in text
    assert (tmp_path / "race.png").stat().st_size


@pytest.mark.gpu
def test_a_run_of_ours_alone(tmp_path):
    options = ["--only-ours", "--profile", "--layers", "a=512,256,128,8,2", "--output", tmp_path / "run.json"]
    subprocess.run([sys.executable, "-m", "bench.training_layer", *options], cwd=HERE.parent, check=True, timeout=200)
    results = json.loads((tmp_path / "run.json").read_bytes())
    for row in results["steps"]:
        assert list(row["kernel_ms"]) == ["rowwise", "cached", "kept", "blockwise", "blockwise_kept", "folded"]
        assert all(0 < sizes["saved"] < sizes["peak"] for sizes in row["bytes"].values())
    assert len(results["kernels"]["a, cached"]) < len(results["kernels"]["a, rowwise"])
