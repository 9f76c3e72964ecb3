"""Running a whole engine in processes of its own, and holding its log-probabilities to transformers in float32.

A worker is started as `worker.py RESULT OPTIONS FOLDER...`. It loads each checkpoint in turn, the later ones in place,
and continues the prompts. Into RESULT it writes a list of replies for each checkpoint, and any facts of its own.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

PROMPTS = [[(37 * i * j + j) % 512 for i in range(100)] for j in (1, 2, 3, 5)]
NEW_TOKENS, SCORED = 12, list(range(512))
TOLERANCE = 0.08  # FP8 activations, and the few tokens that then pick other experts, account for 0.03 to 0.06
_TIMEOUT = 600


class Reply(NamedTuple):
    text: list  # the prompt and the new tokens
    prefill: list  # the log-probability of each of the prompt's tokens but the first
    decode: list  # those of all the SCORED tokens, for each new token but the first


def shares_one_gpu():
    return torch.cuda.device_count() < 2


def pose_as_own_host():
    """NCCL refuses two ranks on one GPU, unless each claims a host of its own. They then talk over loopback."""
    os.environ["NCCL_HOSTID"] = f"process{os.getpid()}"


def _wait(processes):
    """Until all have ended or one has failed, as its peer would then wait for it forever."""
    deadline = time.monotonic() + _TIMEOUT
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes:
            return
        time.sleep(0.2)


def serve(worker, folders, processes=1, **options):
    """The replies for each checkpoint, from all the processes; and the first one's facts."""
    home, tests = Path(folders[0]).parent, Path(__file__).parent
    search_path = os.pathsep.join([str(tests), str(tests.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": search_path, "WORLD_SIZE": str(processes), "PYTHONFAULTHANDLER": "1"}
    environment |= {"NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none", "NCCL_RAS_ENABLE": "0"}  # no other sockets
    results, started = [home / f"rank{rank}.json" for rank in range(processes)], []
    with ExitStack() as stack:
        for rank, result in enumerate(results):
            log = stack.enter_context(result.with_suffix(".log").open("w"))
            command = [sys.executable, worker, result, json.dumps(options), *folders]
            own = environment | {"RANK": str(rank)}
            started.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
            stack.callback(started[-1].kill)  # SGLang's own processes end with their parent
        _wait(started)
    logs = "\n".join(result.with_suffix(".log").read_text(errors="replace")[-5000:] for result in results)
    assert [process.returncode for process in started] == [0] * processes, logs
    ranks = [json.loads(result.read_text()) for result in results]
    replies = [[Reply(*each) for rank in ranks for each in rank["replies"][index]] for index in range(len(folders))]
    return replies, ranks[0]


@torch.no_grad()
def distances(replies, model):
    """The mean difference between log-probabilities, as a share of their spread, in prefill and in decoding."""
    text, length = torch.tensor([reply.text for reply in replies]), len(PROMPTS[0])
    assert set(map(tuple, text[:, :length].tolist())) == set(map(tuple, PROMPTS))
    steps = model(text).logits.log_softmax(-1)
    prefill = steps[:, : length - 1].gather(-1, text[:, 1:length, None])[..., 0]
    pairs = ([r.prefill for r in replies], prefill), ([r.decode for r in replies], steps[:, length:-1, SCORED])
    return [round(((torch.tensor(got) - wanted).abs().mean() / wanted.std()).item(), 4) for got, wanted in pairs]


def check_replies(replies, models, tolerance=TOLERANCE):
    """There is a float32 model for each checkpoint."""
    apart = [distances(*pair) for pair in zip(replies, models, strict=True)]
    print("from float32:", apart)
    assert all(distance < tolerance for phases in apart for distance in phases)
    for later in replies[1:]:  # so the experts matter, and the graphs saw the new ones
        assert min(distances(later, models[0])) > 5 * TOLERANCE
