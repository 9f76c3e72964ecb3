"""Whole vLLM engines with our backend, against transformers in float32. Decoding runs in CUDA graphs."""

from pathlib import Path

from vllm_setup import COMPILATION_MODE

# isort: split
import engine_runs
import pytest
from engine_models import EXPERTS, build, build_gpt_oss, far_apart, in_float32, save, save_as_fp8

import grouped_fp8 as g8

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SIZES = {"hidden": 1024, "inner": 512, "layers": 2}
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4]}
OURS = "GroupedFp8Experts"


def checkpoint(folder, format, seed, sizes):
    """Returns the model, quantized as the engine will hold it."""
    if format == "gpt-oss":
        model, format = build_gpt_oss(seed, hidden=960, inner=960, layers=2), "mxfp4"
    else:
        model = build(seed, **SIZES | sizes)
    if format == "fp8-block":
        save_as_fp8(model, folder)
    elif format == "bf16":
        save(model, folder)
        g8.hf.enable(model, "blockwise", freeze=True)
    elif format == "mixed":
        save(model, folder, "rowwise", skip=[EXPERTS])
    else:  # under MXFP8 the first layer is exact, and the second is folded
        save(far_apart(model) if format == "mxfp8" else model, folder, format)
    return model


def check(home, format, ranks=1, reloads=1, sizes=None, **options):
    """Returns the facts that the worker reports."""
    folders = [home / str(seed) for seed in range(1 + reloads)]
    models = [in_float32(checkpoint(folder, format, seed, sizes or {})) for seed, folder in enumerate(folders)]
    worker, options = Path(__file__).with_name("vllm_worker.py"), {"compilation_config": GRAPHS} | options
    replies, facts = engine_runs.serve(worker, folders, ranks, **options)
    engine_runs.check_replies(replies, models)
    return facts


@pytest.mark.parametrize(
    ("format", "placement"),
    [("fp8-block", {"enable_expert_parallel": True}), ("rowwise", {})],
    ids=["whole-experts", "split-experts"],
)
def test_data_parallelism_sends_quantized_tokens(tmp_path, format, placement):
    options = {"data_parallel_size": 2, "all2all_backend": "allgather_reducescatter"} | placement
    facts = check(tmp_path, format, ranks=2, reloads=0, **options)
    assert facts["experts"] == [OURS] * 2 and facts["arrives_quantized"]
    assert facts["down"] == ([4, 1024, 512] if placement else [8, 1024, 256])


def test_tensor_parallelism_that_cuts_a_block(tmp_path):
    facts = check(tmp_path, "fp8-block", ranks=2, sizes={"inner": 384}, tensor_parallel_size=2)
    assert facts["experts"] == ["GroupedFp8HalfBlockExperts"] * 2 and facts["down"] == [8, 1024, 192]


def test_tensor_parallelism_with_biases(tmp_path):
    facts = check(tmp_path, "gpt-oss", ranks=2, reloads=0, tensor_parallel_size=2)
    assert facts["experts"] == [OURS] * 2 and facts["down"] == [8, 960, 480 // 2]


def test_expert_parallelism(tmp_path):
    facts = check(tmp_path, "mxfp8", ranks=2, reloads=0, tensor_parallel_size=2, enable_expert_parallel=True)
    assert facts["experts"] == [OURS] * 2 and facts["down"] == [4, 1024, 512]


def test_compilation(tmp_path):
    facts = check(tmp_path, "rowwise", reloads=0, compilation_config=GRAPHS | {"mode": COMPILATION_MODE})
    assert facts["experts"] == [OURS] * 2


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "gpt-oss", "fp8-block", "tensorwise"])
def test_each_format_is_served_and_reloaded(tmp_path, format):
    assert check(tmp_path, format)["experts"] == [OURS] * 2


def test_an_unquantized_layer_runs_on_vllms_backend_beside_ours(tmp_path):
    theirs, ours = check(tmp_path, "mixed")["experts"]
    assert ours == OURS and not theirs.startswith("GroupedFp8")


def test_online_quantization(tmp_path):
    facts = check(tmp_path, "bf16", quantization="online", quantization_config={"moe": "fp8_per_block"})
    assert facts["experts"] == [OURS] * 2
