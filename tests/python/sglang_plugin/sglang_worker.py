"""A whole SGLang engine, which starts its own ranks. engine_runs.py starts it."""

import json
import os
import sys
from pathlib import Path

from sglang_setup import OPTIONS

# isort: split
from bench.engine.settings import meet_in_file
from engine_runs import NEW_TOKENS, PROMPTS, SCORED, Reply, pose_as_own_host, shares_one_gpu

if shares_one_gpu():
    pose_as_own_host()  # each rank imports this file


def reply(prompt, result):
    info = result["meta_info"]
    prefill = [entry[0] for entry in info["input_token_logprobs"][1:]]
    decode = [[entry[0] for entry in step] for step in info["output_token_ids_logprobs"][1:]]
    return Reply(prompt + list(result["output_ids"]), prefill, decode)


def replies(engine):
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    results = engine.generate(
        input_ids=PROMPTS, sampling_params=sampling, return_logprob=True, logprob_start_len=0, token_ids_logprob=SCORED
    )
    return list(map(reply, PROMPTS, results))


def main(result, options, first, *later):
    from sglang.srt.entrypoints import engine as launcher

    meet_in_file(Path(result).with_name("group"))
    if shares_one_gpu():
        launcher.compute_local_gpu_id = lambda *arguments, **keywords: 0
    os.environ["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"  # other tests may be on the same GPU
    engine = launcher.Engine(model_path=first, log_level="info", **OPTIONS | json.loads(options))
    try:
        answers = [replies(engine)]
        for folder in later:
            is_updated, message, *_ = engine.update_weights_from_disk(folder)
            assert is_updated, message
            answers.append(replies(engine))
        Path(result).write_text(json.dumps({"replies": answers}))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
