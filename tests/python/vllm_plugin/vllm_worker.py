"""One rank of a whole vLLM engine. engine_runs.py starts it."""

import json
import os
import sys
from pathlib import Path

import vllm_setup  # noqa: F401

# isort: split
import torch
from bench.engine.settings import VLLM_OPTIONS, spare_vllm_a_second_import, spare_vllm_its_samplers
from engine_runs import NEW_TOKENS, PROMPTS, SCORED, Reply, pose_as_own_host, shares_one_gpu
from vllm import LLM, SamplingParams
from vllm.distributed import get_world_group
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.model_executor.layers.fused_moe import RoutedExperts

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
OPTIONS = VLLM_OPTIONS | {
    "moe_backend": "grouped_fp8",
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 512,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 1 << 26,
}


def join_ranks(store, is_data_parallel):
    """Returns the engine's options for it."""
    os.environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0", MASTER_ADDR="127.0.0.1")
    os.environ["LOCAL_RANK"] = "0" if shares_one_gpu() else str(RANK)
    if shares_one_gpu():
        pose_as_own_host()
    if is_data_parallel and torch.cuda.nccl.version() < (2, 29, 7):
        # Only sleep mode calls these. Without them vLLM would drop its NCCL wrapper, which gathers the tokens.
        missing = ("ncclCommSuspend", "ncclCommResume")
        NCCLLibrary.exported_functions = [f for f in NCCLLibrary.exported_functions if f.name not in missing]
    # vLLM keeps a group that exists. Its own would meet at a store that listens on every interface.
    torch.distributed.init_process_group("nccl", init_method=f"file://{store}", rank=RANK, world_size=RANKS)
    return {"distributed_executor_backend": "external_launcher", "disable_custom_all_reduce": True}


def describe(model):
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    experts = [layer.quant_method.moe_kernel.fused_experts for layer in layers]
    down = next(weight for name, weight in layers[-1].named_parameters() if name in ("w2_weight", "w2_weight_packed"))
    return {
        "experts": [type(each).__name__ for each in experts],
        "down": list(down.shape),
        "arrives_quantized": not experts[-1].expects_unquantized_inputs,
    }


def reply(result):
    prompt, (output,) = list(result.prompt_token_ids), result.outputs
    prefill = [step[token].logprob for token, step in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
    decode = [[step[token].logprob for token in SCORED] for step in output.logprobs[1:]]
    return Reply(prompt + list(output.token_ids), prefill, decode)


def replies(llm, prompts):
    options = {"prompt_logprobs": 0, "logprobs": -1, "detokenize": False, "ignore_eos": True}
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, **options)
    return list(map(reply, llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)))


def main(result, options, first, *later):
    options = OPTIONS | json.loads(options)
    is_data_parallel = "data_parallel_size" in options
    if RANKS > 1:
        options |= join_ranks(Path(result).with_name("group"), is_data_parallel)
    spare_vllm_a_second_import()
    spare_vllm_its_samplers()
    llm = LLM(first, **options)
    prompts = (PROMPTS[:3], PROMPTS[3:])[RANK] if is_data_parallel else PROMPTS  # uneven on purpose
    answers = [replies(llm, prompts)]
    for folder in later:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        answers.append(replies(llm, prompts))
    Path(result).write_text(json.dumps({"replies": answers, **llm.apply_model(describe)[0]}))
    torch.distributed.barrier(get_world_group().cpu_group)
    os._exit(0)  # NCCL's teardown can wait forever for the graphs that hold its kernels


if __name__ == "__main__":
    main(*sys.argv[1:])
