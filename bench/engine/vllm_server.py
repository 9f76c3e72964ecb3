"""vLLM, with its scheduler and its worker in this process."""

from typing import Any

from .settings import VLLM_OPTIONS, spare_vllm_a_second_import, spare_vllm_its_samplers

# isort: split
import vllm.v1.worker.gpu_worker  # noqa: F401  (now, and not once the engine's turn has come)
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from .loads import BATCHES, CACHED_TOKENS, LONG_PROMPT, LONGEST_TEXT, Setup
from .models import Model
from .weights import draw


def register_loader(model: Model) -> str:
    @register_model_loader("random")
    class RandomLoader(DummyModelLoader):
        def load_weights(self, network: Any, model_config: Any) -> None:
            draw(network, model)

    return "random"


def _cache_bytes(model: Model) -> int:
    """Keys and values, in bfloat16."""
    return CACHED_TOKENS * model.layers * model.config["num_key_value_heads"] * model.config["head_dim"] * 2 * 2


def _experts_name(network: Any) -> str:
    layer = next(module for module in network.modules() if isinstance(module, RoutedExperts))
    return type(layer.quant_method.moe_kernel.fused_experts).__name__


class VllmServer:
    def __init__(self, setup: Setup) -> None:
        spare_vllm_a_second_import()
        spare_vllm_its_samplers()
        compilation = {} if setup.is_compiled else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        setup.wait_for_turn()
        self._llm = LLM(
            str(setup.folder),
            moe_backend=setup.backend,
            load_format=register_loader(setup.model),
            max_model_len=LONGEST_TEXT,
            max_num_batched_tokens=LONG_PROMPT,
            max_num_seqs=max(BATCHES),
            kv_cache_memory_bytes=_cache_bytes(setup.model),
            compilation_config={"cudagraph_capture_sizes": list(BATCHES), **compilation},
            **VLLM_OPTIONS,
        )
        (self.experts,) = self._llm.apply_model(_experts_name)

    def _run(self, prompts: list[list[int]], **options: Any) -> list[Any]:
        sampling = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
        return self._llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> None:
        self._run(prompts, max_tokens=new_tokens)

    def log_probabilities(self, prompt: list[int]) -> list[float]:
        (result,) = self._run([prompt], max_tokens=1, prompt_logprobs=0)
        return [step[token].logprob for token, step in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]

    def stop(self) -> None:
        """It has no process of its own."""
