"""A whole SGLang engine with our backend, against transformers in float32. On a GPU, decoding runs in CUDA graphs."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import sglang_setup  # noqa: F401

# isort: split
import pytest
import sglang_worker
import torch
from engine_models import build
from sglang_checkpoints import write
from sglang_worker import FORCED, PROMPTS, SCORED, STEPS

import grouped_fp8 as g8

SIZES = {"hidden": 512, "inner": 256, "layers": 2}
TOLERANCE = 0.06  # the engine rounds activations to FP8, and a few tokens then pick other experts


def serve(folders, **options):
    """One result for each checkpoint. The later ones are updates in place."""
    command = [sys.executable, sglang_worker.__file__, json.dumps(options), *folders]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as worker:
        try:
            output, errors = worker.communicate(timeout=400)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # its ranks, if it left any
    assert worker.returncode == 0, output[-2000:] + errors[-6000:]
    return [json.loads(line.removeprefix("RESULT")) for line in output.splitlines() if line.startswith("RESULT")]


def checkpoint(folder, format, seed=0):
    """Returns the folder, and what its weights give in float32."""
    model = build(seed, **SIZES)
    write(model, folder, format)
    g8.hf.disable(model.float())
    model.set_experts_implementation("eager")
    text = torch.tensor([prompt + [token] * (STEPS - 1) for prompt, token in zip(PROMPTS, FORCED, strict=True)])
    with torch.no_grad():
        steps, length = model(text).logits.log_softmax(-1), len(PROMPTS[0])
    prefill = steps[:, : length - 1].gather(-1, text[:, 1:length, None])[..., 0]
    return str(folder), {"prefill": prefill, "decode": steps[:, length:, SCORED]}


def distances(result, wanted):
    """The mean difference between log-probabilities, as a share of their spread, in prefill and in decoding."""
    prefill = torch.tensor(result["prefill"]) - wanted["prefill"]
    decode = torch.tensor(result["decode"]) - wanted["decode"]
    decode -= decode.mean(-1, keepdim=True)  # SGLang's include the bias that forces the token
    return [
        (prefill.abs().mean() / wanted["prefill"].std()).item(),
        (decode.abs().mean() / wanted["decode"].std()).item(),
    ]


@pytest.mark.parametrize(
    "format",
    [
        "fp8-block",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("mxfp8", "compressed-channel", "deepseek-v4")),
    ],
)
def test_an_engine_serves_and_takes_an_update(tmp_path, format):
    folders, wanted = zip(*(checkpoint(tmp_path / str(seed), format, seed) for seed in range(2)), strict=True)
    results = serve(folders)
    apart = [distances(*pair) for pair in zip(results, wanted, strict=True)]
    print("from float32:", apart)
    assert max(map(max, apart)) < TOLERANCE
    assert min(distances(results[1], wanted[0])) > 5 * TOLERANCE  # so the experts matter


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("format", "ep_size"), [("deepseek-v4", 1), ("fp8-block", 2)], ids=["tensor", "expert"])
def test_parallelism_on_two_ranks(tmp_path, format, ep_size):
    folder, wanted = checkpoint(tmp_path / "model", format)
    (result,) = serve([folder], tp_size=2, ep_size=ep_size)
    print("from float32:", distances(result, wanted))
    assert max(distances(result, wanted)) < TOLERANCE
