"""An engine in a process of its own. Several start at once, and then take turns on the GPU."""

import multiprocessing
import random
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from ..serving import peers  # noqa: F401
from .model import WorkerExtension


class Load(NamedTuple):
    prompts: int
    prompt_tokens: int
    new_tokens: int

    @property
    def counted_tokens(self) -> int:
        return self.prompts * max(self.prompt_tokens, self.new_tokens)


BATCHES = (1, 32, 256)
LONG_PROMPT = 8192
LOADS = {f"decode, batch {batch}": Load(batch, 8, 128) for batch in BATCHES}
LOADS[f"prefill, {LONG_PROMPT} tokens"] = Load(8, LONG_PROMPT, 1)


def _run(llm: Any, load: Load, vocabulary: int, **options: Any) -> tuple[list[Any], float]:
    from vllm import SamplingParams

    tokens = random.Random(0)
    prompts = [
        {"prompt_token_ids": tokens.choices(range(vocabulary), k=load.prompt_tokens)} for _ in range(load.prompts)
    ]
    sampling = SamplingParams(temperature=0, max_tokens=load.new_tokens, ignore_eos=True, detokenize=False, **options)
    start = time.perf_counter()
    results = llm.generate(prompts, sampling, use_tqdm=False)
    return results, time.perf_counter() - start


def _serve(pipe: Connection, folder: Path, backend: str, is_compiled: bool) -> None:
    from vllm import LLM

    compilation = {} if is_compiled else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    llm = LLM(
        str(folder),
        moe_backend=backend,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=LONG_PROMPT + 1,
        max_num_batched_tokens=LONG_PROMPT,
        max_num_seqs=max(BATCHES),
        enable_prefix_caching=False,
        gpu_memory_utilization=0.1,
        kv_cache_memory_bytes=2**30,
        kernel_config={"enable_jit_warmup": False},  # it compiles samplers that no load here uses
        compilation_config={"cudagraph_capture_sizes": list(BATCHES), **compilation},
        worker_extension_cls=f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
    )
    (experts,) = llm.collective_rpc("redraw_weights")
    vocabulary = llm.model_config.get_vocab_size()
    (result,), _ = _run(llm, Load(1, 512, 1), vocabulary, prompt_logprobs=0)
    for load in LOADS.values():  # compiles what is left to compile
        _run(llm, load._replace(new_tokens=min(load.new_tokens, 8)), vocabulary)
    pipe.send((experts, [entry.logprob for step in result.prompt_logprobs[1:] for entry in step.values()]))
    while (load := pipe.recv()) is not None:
        pipe.send(load.counted_tokens / _run(llm, load, vocabulary)[1])
    llm.llm_engine.engine_core.shutdown()  # or this process would wait for the engine's own forever


class Engine:
    def __init__(self, folder: Path, backend: str, is_compiled: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self._name = f"{folder.name} engine with --moe-backend {backend}"
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, folder, backend, is_compiled))
        self._process.start()
        theirs.close()

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except EOFError:
            raise SystemExit(f"bench: the {self._name} stopped; its error is above") from None

    def wait_until_ready(self) -> None:
        """Learns its experts class, and its log-probabilities on one prompt."""
        self.experts, self.log_probabilities = self._receive()

    def tokens_per_second(self, load: Load) -> float:
        self._pipe.send(load)
        return self._receive()

    def stop(self) -> None:
        with suppress(BrokenPipeError):
            self._pipe.send(None)
