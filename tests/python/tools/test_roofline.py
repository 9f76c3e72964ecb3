"""The roofline command."""

import csv
import json
import statistics
from itertools import product

import pytest
import torch
from bench.harness import recipes
from bench.problems import HERE

from grouped_fp8.__main__ import main
from grouped_fp8._tools.roofline_layer import layer_steps
from grouped_fp8._tools.shapes import PRESETS, Experts


def roofline(tmp_path, words):
    main(["roofline", "--csv", str(tmp_path / "out.csv"), *words.split()])
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        return [{k: v if k in ("name", "bound") else float(v) for k, v in row.items()} for row in csv.DictReader(file)]


@pytest.mark.parametrize("preset", PRESETS)
def test_presets(tmp_path, recipe, preset):
    h100, h200, b200 = (
        roofline(tmp_path, f"--gpu {gpu} --recipe {recipe} --shapes {preset}") for gpu in ("H100", "h200", "B200")
    )
    for row, newer, newest in zip(h100, h200, b200, strict=True):
        assert row["fp8_us"] == pytest.approx(row["fp8_gemm_us"] + row["quantize_us"], abs=0.02)
        assert row["speedup"] == pytest.approx(row["bf16_us"] / row["fp8_us"], rel=0.01)
        assert row["fp8_us"] >= newer["fp8_us"] >= newest["fp8_us"] > 0


def test_cubes(tmp_path):
    sides = [1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576]
    rows = roofline(tmp_path, "--shapes pow2_extended")
    assert [(row["m"], row["n"], row["k"], row["g"]) for row in rows] == [(side, side, side, 1) for side in sides]
    assert [row["m"] for row in roofline(tmp_path, "--shapes pow2")] == sides[::2]


def test_what_bounds_a_shape(tmp_path):
    (tmp_path / "in.csv").write_text(
        "m,n,k,g\n1,8192,8192,1\n1,8192,8192,256\n8192,8192,8192,1\n65536,16,8192,1\n1,8,8,1"
    )
    rows = roofline(tmp_path, f"--shapes {tmp_path / 'in.csv'}")
    assert [row["bound"] for row in rows] == ["memory", "memory", "compute", "quantization", "launch"]
    assert rows[0]["fp8_gemm_us"] == rows[1]["fp8_gemm_us"]  # idle experts cost nothing
    assert rows[3]["speedup"] < 1 < rows[2]["speedup"] < 2


def test_fusion_saves_a_pass_over_the_activations(tmp_path):
    shape = "--m 32768 --n 2048 --k 4096"
    plain, relu, swiglu = (roofline(tmp_path, shape + fuse)[0] for fuse in ("", " --fuse relu", " --fuse swiglu"))
    assert plain["quantize_us"] == relu["quantize_us"] == pytest.approx(swiglu["quantize_us"] * 3 / 5, rel=0.01)
    assert plain["bf16_us"] < relu["bf16_us"] < swiglu["bf16_us"]
    assert swiglu["unfused_us"] - swiglu["fp8_us"] == pytest.approx(4 * 32768 * 4096 / 3e6, rel=0.05)


def test_the_model_is_close_to_the_saved_measurements(tmp_path):
    saved = HERE / "results" / "h100-roofline.csv"
    with saved.open() as file:
        pairs = list(zip(roofline(tmp_path, f"--shapes {saved} --fuse swiglu"), csv.DictReader(file), strict=True))
    for name in ("bf16_us", "fp8_gemm_us", "fp8_us", "unfused_us"):
        assert statistics.median(abs(row[name] / float(old[f"measured_{name}"]) - 1) for row, old in pairs) < 0.1


def test_a_layer_is_the_sum_of_its_steps(tmp_path, recipe):
    words, in_blocks = f"--recipe {recipe} --shapes qwen3 --tokens 16 8192", recipe in ("rowwise", "blockwise")
    layers, ups = roofline(tmp_path, f"{words} --layer"), roofline(tmp_path, words)[::2]
    downs = roofline(tmp_path, f"{words} --fuse swiglu" + " --recipe blockwise" * in_blocks)[1::2]
    for layer, up, down in zip(layers, ups, downs, strict=True):
        steps = [layer[f"{step}_us"] for step in ("dispatch", "up", "activation", "down", "combine")]
        is_in_up = in_blocks and layer["tokens"] == 8192
        assert steps[2:4] == [0 if is_in_up else down["quantize_us"], down["fp8_gemm_us"]]
        assert round(steps[1] / up["fp8_gemm_us"], 2) in (1.0, 1.1)  # the second if it gathers
        assert layer["fp8_us"] == pytest.approx(sum(steps), abs=0.03)
    # Qwen3-30B's combine reads eight BF16 rows of 2048 for each token, and writes one.
    assert layers[1]["combine_us"] == pytest.approx(8192 * 9 * 2048 * 2 / 3e6, rel=0.05)


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_few_tokens_cost_little_more_than_their_weights(tmp_path, tokens):
    layer = roofline(tmp_path, f"--shapes qwen3 --tokens {tokens} --layer")[0]
    weight_bytes = 128 * (1 - (15 / 16) ** tokens) * 3 * 2048 * 768
    assert layer["dispatch_us"] == layer["activation_us"] == layer["combine_us"] == 0
    assert 3 < layer["fp8_us"] - weight_bytes / 3.15e6 < 8


def test_a_layer_that_gathers_makes_no_copies(tmp_path):
    rowwise, mxfp4 = (
        roofline(tmp_path, f"--recipe {name} --shapes qwen3 --tokens 8192 --layer")[0] for name in ("rowwise", "mxfp4")
    )
    assert mxfp4["dispatch_us"] - rowwise["dispatch_us"] == pytest.approx(8192 * 7 * 2048 / 3e6, rel=0.05)


@pytest.mark.parametrize(
    "results, name",
    [
        *product(["h100-serving.json", "h100-serving-other.json"], ["rowwise", "blockwise", "mxfp4"]),
        *product(["h100-serving-mxfp8.json"], ["mxfp8", "folded"]),
    ],
)
def test_a_layers_estimate_is_near_the_recorded_race(results, name):
    race = json.loads((HERE / "results" / results).read_bytes())
    sizes = ("name", "experts", "top_k", "hidden", "intermediate")
    layers = {layer["name"]: Experts(*(layer[size] for size in sizes)) for layer in race["layers"]}
    gaps = []
    for row in (row for row in race["serving"] if row["routing"] == "uniform"):  # which the model assumes
        steps, _ = layer_steps(layers[row["layer"]], row["tokens"], recipes(name)[name], "H100")
        gaps.append(abs(sum(steps.values()) / row["us"][f"ours_{name}"] - 1))
    assert statistics.median(gaps) < 0.07 and max(gaps) < 0.15


def test_names_are_kept_as_text(tmp_path, capsys):
    names = ["up", "=1+1", "-2", "@a", "+b", "a;=1", 'café, "x"', "$\\bad$", "two\nlines\x1b[2J", ""]
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["m", "n", "k", "Name"], *([1, 2, 3, name] for name in names)])
    rows = roofline(tmp_path, f"--shapes {tmp_path / 'in.csv'} --plot {tmp_path / 'plot.png'}")
    assert [row["name"] for row in rows] == [names[0], *(f"'{name}" for name in names[1:5]), *names[5:]]
    assert '"a;=1"' in (tmp_path / "out.csv").read_text(encoding="utf-8")
    table = capsys.readouterr().out
    assert len(table.splitlines()) == 1 + len(names) and "two lines [2J" in table


@pytest.mark.parametrize("words", ["--fuse relu", "--layer"])
def test_plot(tmp_path, words):
    roofline(tmp_path, f"--shapes qwen3 {words} --plot {tmp_path / 'plot.png'}")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_refusals(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "out.csv").write_text("m,n,k\n1,2,3\n")
    for message, words in {
        "--measure needs the GPU": "--shapes pow2 --measure",
        "would be overwritten": f"--shapes {tmp_path / 'out.csv'}",
        "--layer needs --shapes with a model": "--shapes pow2 --layer",
        "--layer takes neither": "--shapes qwen3 --layer --fuse relu",
        "apply to a model": "--shapes pow2 --tokens 4",
        "fast_accum needs": "--shapes pow2 --recipe blockwise --fast-accum",
    }.items():
        with pytest.raises(SystemExit, match=message):
            roofline(tmp_path, words)
    assert (tmp_path / "out.csv").read_text() == "m,n,k\n1,2,3\n"


@pytest.mark.gpu
@pytest.mark.hopper
def test_measuring(tmp_path):
    gpu = torch.cuda.get_device_name().split()[1]
    (row,) = roofline(tmp_path, f"--gpu {gpu} --m 64 --n 2048 --k 4096 --g 8 --fuse swiglu --measure")
    assert all(row[f"measured_{name}_us"] > 0 for name in ("bf16", "fp8_gemm", "fp8", "unfused"))
