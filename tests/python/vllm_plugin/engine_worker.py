"""engine_worker.py OPTIONS FOLDER...: prints a vLLM engine's log-probabilities, as it loads each checkpoint in turn."""

import json
import sys

from vllm import LLM, SamplingParams
from vllm.model_executor.layers.fused_moe import RoutedExperts

PROMPTS = [{"prompt_token_ids": [(37 * i * j + j) % 512 for i in range(100)]} for j in (1, 2, 3, 5)]


def experts_of(model):
    kernels = [module.quant_method.moe_kernel for module in model.modules() if isinstance(module, RoutedExperts)]
    return sorted({type(kernel.fused_experts).__name__ for kernel in kernels})


def log_probabilities(llm):
    """Each prompt may go on with one token only, so that two engines decode the same text."""
    options = {"max_tokens": 16, "prompt_logprobs": 0, "logprobs": -1, "detokenize": False, "ignore_eos": True}
    results = llm.generate(PROMPTS, [SamplingParams(allowed_token_ids=[7 + i], **options) for i in range(4)])
    return {
        "prefill": [
            entry.logprob for result in results for step in result.prompt_logprobs[1:] for entry in step.values()
        ],
        "decode": [
            step[token].logprob
            for result in results
            for step in result.outputs[0].logprobs[1:]
            for token in sorted(step)
        ],
    }


if __name__ == "__main__":
    options, first, *later = sys.argv[1:]
    llm = LLM(
        first,
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_seqs=4,
        max_num_batched_tokens=512,
        max_logprobs=-1,
        gpu_memory_utilization=0.03,
        kv_cache_memory_bytes=1 << 26,
        enable_prefix_caching=False,
        kernel_config={"enable_jit_warmup": False},  # it compiles samplers that are not used here
        **json.loads(options),
    )
    print("RESULT", json.dumps({"experts": llm.apply_model(experts_of)[0], **log_probabilities(llm)}), flush=True)
    for folder in later:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        print("RESULT", json.dumps(log_probabilities(llm)), flush=True)
