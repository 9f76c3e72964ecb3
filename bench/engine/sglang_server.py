"""SGLang, whose scheduler holds the model in a process of its own."""

from functools import partial
from importlib import import_module
from typing import Any

from .settings import SGLANG_OPTIONS, find_flash_attention, meet_in_file

# isort: split
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.scheduler import run_scheduler_process
from sglang.srt.model_loader import loader

from .loads import BATCHES, CACHED_TOKENS, LONG_PROMPT, LONGEST_TEXT, Setup
from .weights import draw, expert_layers


def _run_scheduler(setup: Setup, *arguments: Any) -> None:
    def draw_weights(network: Any) -> None:
        draw(network, setup.model)
        layer: Any = next(iter(expert_layers(network).values()))
        (setup.folder / "experts").write_text(layer.runner_backend.value)

    if setup.sglang_attention == "fa3":
        find_flash_attention()
    import_module("sglang.srt.models.registry")  # every model's code; now, and not once the engine's turn has come
    loader.initialize_dummy_weights = draw_weights
    setup.wait_for_turn()
    run_scheduler_process(*arguments)


class SglangServer:
    def __init__(self, setup: Setup) -> None:
        meet_in_file(setup.folder / "group")
        Engine.run_scheduler_process_func = staticmethod(partial(_run_scheduler, setup))
        self._engine = Engine(
            model_path=str(setup.folder),
            moe_runner_backend=setup.backend,
            attention_backend=setup.sglang_attention,
            load_format="dummy",
            log_level="info",
            context_length=LONGEST_TEXT,
            chunked_prefill_size=LONG_PROMPT,
            max_running_requests=max(BATCHES),
            max_total_tokens=CACHED_TOKENS,
            cuda_graph_bs_decode=list(BATCHES),
            disable_prefill_cuda_graph=not setup.is_compiled,
            **SGLANG_OPTIONS,
        )
        self.experts = (setup.folder / "experts").read_text()

    def _run(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> list[Any]:
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return self._engine.generate(input_ids=prompts, sampling_params=sampling, **options)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> None:
        self._run(prompts, new_tokens)

    def log_probabilities(self, prompt: list[int]) -> list[float]:
        (result,) = self._run([prompt], 1, return_logprob=True, logprob_start_len=0)
        return [entry[0] for entry in result["meta_info"]["input_token_logprobs"][1:]]

    def stop(self) -> None:
        self._engine.shutdown()
