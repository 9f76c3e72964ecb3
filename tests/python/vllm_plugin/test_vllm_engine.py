"""A real vLLM engine with our backend, against the same engine with vLLM's own. Decoding runs in CUDA graphs."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm_setup import COMPILATION_MODE

# isort: split
import pytest
import torch
from engine_models import build, save

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SIZES = {"hidden": 1024, "inner": 512, "layers": 2}
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
OURS = {"moe_backend": "grouped_fp8"}
TOLERANCE = 0.08  # two FP8 backends round apart, and a few tokens then pick other experts


def serve(folders, **options):
    """One result for each checkpoint. The later ones are reloaded in place."""
    options = {"compilation_config": GRAPHS, **options}
    command = [sys.executable, str(Path(__file__).with_name("engine_worker.py")), json.dumps(options), *folders]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-6000:]
    return [json.loads(line.removeprefix("RESULT")) for line in run.stdout.splitlines() if line.startswith("RESULT")]


def serve_side_by_side(*engines):
    """Each engine is its checkpoints and its options. One takes a minute or more to start."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda engine: serve(engine[0], **engine[1]), engines))


def distances(result, other):
    """The mean difference between log-probabilities, as a share of their spread, in prefill and in decoding."""
    pairs = [(torch.tensor(result[phase]), torch.tensor(other[phase])) for phase in ("prefill", "decode")]
    return [round(((left - right).abs().mean() / right.std()).item(), 4) for left, right in pairs]


def check(folders, **options):
    """vLLM's own backend starts afresh on each checkpoint, because it has hung after reloading tensorwise weights."""
    ours, *fresh = serve_side_by_side((folders, OURS | options), *(([folder], options) for folder in folders))
    theirs = [result for (result,) in fresh]
    assert ours[0]["experts"] == ["GroupedFp8Experts"]
    assert "GroupedFp8Experts" not in theirs[0]["experts"]
    apart = [distances(*pair) for pair in zip(ours, theirs, strict=True)]
    print(theirs[0]["experts"], "is", apart, "from ours; the reload moved", distances(ours[0], ours[1]))
    assert max(map(max, apart)) < TOLERANCE
    assert min(distances(ours[0], ours[1])) > 5 * TOLERANCE  # so the experts matter, and the graphs saw the new ones


def checkpoints(folder, recipe=None):
    return [save(build(seed, **SIZES), folder / str(seed), recipe) for seed in range(2)]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp4"])
def test_what_save_pretrained_wrote(tmp_path, recipe):
    check(checkpoints(tmp_path, recipe))


def test_online_quantization(tmp_path):
    check(checkpoints(tmp_path), quantization="online", quantization_config={"moe": "fp8_per_block"})


def test_compilation(tmp_path):
    folders = checkpoints(tmp_path, "rowwise")[:1]
    compilation = {"compilation_config": GRAPHS | {"mode": COMPILATION_MODE}}
    compiled, eager = serve_side_by_side((folders, OURS | compilation), (folders, OURS))
    apart = distances(compiled[0], eager[0])
    print("compiling moved", apart)
    assert compiled[0]["experts"] == ["GroupedFp8Experts"] and max(apart) < TOLERANCE
