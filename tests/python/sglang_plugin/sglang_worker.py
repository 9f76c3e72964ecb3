"""sglang_worker.py OPTIONS FOLDER...: prints an engine's log-probabilities, as it loads each checkpoint in turn."""

import json
import os
import sys

PROMPTS = [[(37 * i * j + j) % 512 for i in range(40)] for j in (1, 2, 3, 5)]
FORCED, STEPS = [7, 8, 9, 10], 6  # each prompt may go on with one token only, so that the text is known
SCORED = list(range(16, 512))


def log_probabilities(engine):
    options = {"temperature": 0, "max_new_tokens": STEPS, "ignore_eos": True}
    sampling = [options | {"logit_bias": {str(token): 50}} for token in FORCED]
    results = engine.generate(
        input_ids=PROMPTS, sampling_params=sampling, return_logprob=True, logprob_start_len=0, token_ids_logprob=SCORED
    )
    infos = [result["meta_info"] for result in results]
    return {
        "prefill": [[entry[0] for entry in info["input_token_logprobs"][1:]] for info in infos],
        "decode": [[[entry[0] for entry in step] for step in info["output_token_ids_logprobs"][1:]] for info in infos],
    }


if __name__ == "__main__":
    from sglang_setup import OPTIONS

    # isort: split
    import sglang

    options, first, *later = sys.argv[1:]
    # Its own store would listen on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{first}.{os.getpid()}.group"
    engine = sglang.Engine(model_path=first, log_level="warning", **OPTIONS | json.loads(options))
    try:
        print("RESULT", json.dumps(log_probabilities(engine)), flush=True)
        for folder in later:
            is_updated, message, *_ = engine.update_weights_from_disk(folder)
            assert is_updated, message
            print("RESULT", json.dumps(log_probabilities(engine)), flush=True)
    finally:
        engine.shutdown()
