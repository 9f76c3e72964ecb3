"""Whole SGLang engines with our backend, against transformers in float32. On a GPU, decoding runs in CUDA graphs.

An engine in which no layer were ours would not start.
"""

from pathlib import Path

from sglang_setup import DEVICE

# isort: split
import engine_runs
import pytest
from engine_models import EXPERTS, build, build_glm, build_gpt_oss, far_apart, in_float32, save
from sglang_checkpoints import write, write_with_dense

SIZES = {"hidden": 1024, "inner": 512, "layers": 2} if DEVICE == "cuda" else {"hidden": 512, "inner": 256, "layers": 2}
OTHERS = ["mxfp8", "deepseek-v4", "gpt-oss", "compressed-channel"]  # the CPU runs one format, to save time


def checkpoint(folder, format, seed):
    """Returns the model, quantized as the engine will hold it."""
    if format == "gpt-oss":
        save(model := build_gpt_oss(seed, hidden=960, inner=960, layers=2), folder, "mxfp4")
    elif format == "glm-plain-shared":
        save(model := build_glm(seed, **SIZES), folder, "rowwise")
    elif format == "glm":
        write_with_dense(model := build_glm(seed, **SIZES), folder, "fp8-block", "shared_experts")
    elif format == "dense-mxfp8":
        write_with_dense(model := build(seed, **SIZES), folder, "mxfp8", "o_proj")
    elif format == "mixed":
        write(model := build(seed, **SIZES), folder, "fp8-tensor", skip=[EXPERTS])
    else:  # under MXFP8 the first layer is exact, and the second is folded
        model = build(seed, **SIZES)
        write(far_apart(model) if format == "mxfp8" else model, folder, format)
    return model


def check(home, format, updates=1, **options):
    folders = [home / str(seed) for seed in range(1 + updates)]
    models = [in_float32(checkpoint(folder, format, seed)) for seed, folder in enumerate(folders)]
    replies, _ = engine_runs.serve(Path(__file__).with_name("sglang_worker.py"), folders, **options)
    # On an H100, the fused shared expert's FP8 activations give 0.058, and every other case is under 0.05.
    engine_runs.check_replies(replies, models, tolerance=0.07 if format == "glm" else 0.06)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "ep_size"), [("gpt-oss", 1), ("fp8-block", 2)], ids=["tensor", "expert"])
def test_parallelism_on_two_ranks(tmp_path, format, ep_size):
    check(tmp_path, format, updates=0, tp_size=2, ep_size=ep_size)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["glm", "glm-plain-shared"], ids=["fused", "unquantized"])
def test_a_shared_expert_and_the_routed_scaling_factor(tmp_path, format):
    """SGLang leaves the latter to us."""
    check(tmp_path, format, updates=0)


@pytest.mark.parametrize("format", ["fp8-block", *(pytest.param(name, marks=pytest.mark.gpu) for name in OTHERS)])
def test_each_format_is_served_and_updated(tmp_path, format):
    check(tmp_path, format)


@pytest.mark.gpu
def test_dense_mxfp8_layers_beside_ours(tmp_path):
    check(tmp_path, "dense-mxfp8", updates=0)


@pytest.mark.gpu
def test_an_unquantized_layer_runs_on_sglangs_backend_beside_ours(tmp_path):
    check(tmp_path, "mixed")
