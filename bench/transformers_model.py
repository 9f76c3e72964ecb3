"""A few layers of Qwen3-30B-A3B as a whole model, in FP8 against transformers' BF16.

The weights are random. The vocabulary shrinks with the layers, so that the head keeps its share of the time.
"""

import copy
import gc
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import grouped_fp8 as g8

from .harness import Graph, Parser, describe_run, document, failure, race, table
from .harness.timing import AddedMemory, Work, medians, wall_seconds
from .harness.trainers import FULL_LAYERS, FULL_VOCABULARY

SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
DEVICE = "cuda"
BATCHES = (1, 16, 128)  # of generation
CONTEXT = 64  # tokens before the generated one
NEW_TOKENS = 32  # of a call of generate
SHAPES = ((1, 1024), (1, 4096), (4, 4096))  # sequences and their length, for prefill and training
_MAX_BATCHED_TOKENS = 16  # batched_mm copies an expert for each pick
_MAX_ERROR = 0.15  # of a token's logits against BF16, the median
_WARM_ROUNDS, _ROUNDS = 2, 5
_GIB = 2**30

Row = tuple[str, str, float, float]  # what was measured, the BF16 backend, its figure and ours


def build(layers: int) -> Any:
    vocabulary = FULL_VOCABULARY * layers // FULL_LAYERS // 64 * 64
    config = transformers.Qwen3MoeConfig(**SIZES, num_hidden_layers=layers, vocab_size=vocabulary, norm_topk_prob=True)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_()  # so that a token, not its context, picks its experts
    return model.eval()


def _tokens(model: Any, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, shape, generator=generator).to(DEVICE)


def _milliseconds(calls: dict[str, Work]) -> dict[str, float]:
    seconds = medians(partial(wall_seconds, wait_before=True, wait_after=True), calls, _ROUNDS, _WARM_ROUNDS)
    return {name: 1e3 * each for name, each in seconds.items()}


def _row(what: str, figures: dict[str, float]) -> Row:
    ours = figures.pop("ours")
    best = min(figures, key=figures.__getitem__)
    return what, best, figures[best], ours


def _expert_bytes(model: Any) -> int:
    return sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)


def weights(bf16: Any, ours: Any) -> Iterator[Row]:
    yield "weights of the experts, GiB", "", _expert_bytes(bf16) / _GIB, _expert_bytes(ours) / _GIB
    yield "all weights, GiB", "", bf16.get_memory_footprint() / _GIB, ours.get_memory_footprint() / _GIB


@torch.no_grad()
def prefill(bf16: Any, ours: Any) -> Iterator[Row]:
    for shape in SHAPES:
        options = {"input_ids": _tokens(ours, *shape), "logits_to_keep": 1}
        calls = {"grouped_mm": partial(bf16, **options), "ours": partial(ours, **options)}
        yield _row(f"prefill, {shape[0]} x {shape[1]} tokens, ms", _milliseconds(dict(calls)))


@torch.no_grad()
def generation(bf16: Any, ours: Any, in_graph: bool) -> Iterator[Row]:
    def step(model: Any, backend: str, cache: Any, token: Tensor) -> None:
        model.config._experts_implementation_internal = backend
        token.copy_(model(token, past_key_values=cache).logits.argmax(-1))
        if not in_graph:
            cache.crop(-1)  # so that attention meets no new shape

    for batch in BATCHES:
        contenders = {"ours": ours, "grouped_mm": bf16} | ({"batched_mm": bf16} if batch <= _MAX_BATCHED_TOKENS else {})
        steps: dict[str, Work] = {}
        for name, model in contenders.items():
            cache = transformers.StaticCache(model.config, 2 * CONTEXT) if in_graph else transformers.DynamicCache()
            token = model(_tokens(model, batch, CONTEXT), past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
            steps[name] = partial(step, model, g8.hf.BACKEND if model is ours else name, cache, token)
        try:
            if in_graph:
                times = {name: us / 1e3 for name, us in race({name: Graph([steps[name]]) for name in steps}).items()}
            else:
                times = _milliseconds(steps)
        finally:
            bf16.config._experts_implementation_internal = "grouped_mm"
        yield _row(f"a generated token, batch {batch}, {'CUDA graph' if in_graph else 'eager'}, ms", times)


def trainable_generation(bf16: Any, recipe: g8.RecipeName) -> Iterator[Row]:
    """Whole calls of `generate`, in which transformers chooses its own backend."""
    ours = copy.deepcopy(bf16)
    g8.hf.enable(ours, recipe)
    for batch in (each for each in BATCHES if each <= _MAX_BATCHED_TOKENS):
        prompts = _tokens(ours, batch, CONTEXT)
        options = {
            "attention_mask": torch.ones_like(prompts),
            "min_new_tokens": NEW_TOKENS,
            "max_new_tokens": NEW_TOKENS,
        }
        models = {"default": bf16, "ours": ours}
        times = _milliseconds({name: partial(each.generate, prompts, **options) for name, each in models.items()})
        what = f"generate with trainable experts, batch {batch}, ms a token"
        yield _row(what, {name: each / NEW_TOKENS for name, each in times.items()})


def _training_steps(model: Any) -> list[tuple[float, float]]:
    """The time and the peak memory of a step, for each shape."""
    gc.collect()
    others = torch.cuda.memory_allocated() - model.get_memory_footprint()
    model.train().gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4, fused=True)
    losses, figures = [], []

    def step(tokens: Tensor) -> None:
        with torch.autocast(DEVICE, torch.bfloat16):  # as Trainer's bf16=True does
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    for shape in SHAPES:
        torch.cuda.reset_peak_memory_stats()
        milliseconds = _milliseconds({"step": partial(step, _tokens(model, *shape))})["step"]
        figures.append((milliseconds, (torch.cuda.max_memory_allocated() - others) / _GIB))
        first, last = losses[-_WARM_ROUNDS - _ROUNDS].item(), losses[-1].item()
        print(f"training on {shape}: the loss went from {first:.4f} to {last:.4f}", file=sys.stderr)
        if not last < first:
            raise RuntimeError("the loss did not fall")
    return figures


def _training(what: str, bf16: Any, ours: Any, prepare: Callable[[Any, bool], Any]) -> Iterator[Row]:
    """Each trains a copy, which `prepare` gets along with whether it is ours."""
    figures = [_training_steps(prepare(copy.deepcopy(model), index == 1)) for index, model in enumerate((bf16, ours))]
    for shape, plain, converted in zip(SHAPES, *figures, strict=True):
        yield f"{what}, {shape[0]} x {shape[1]} tokens, ms", "grouped_mm", plain[0], converted[0]
        yield f"its peak memory, {shape[0]} x {shape[1]} tokens, GiB", "grouped_mm", plain[1], converted[1]


def with_lora(model: Any, is_ours: bool) -> Any:
    import peft

    targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    with torch.device(DEVICE):
        return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, **targets))


def _in_full(recipe: g8.RecipeName, model: Any, is_ours: bool) -> Any:
    if is_ours:
        g8.hf.enable(model, recipe)
    return model


def loading(recipe: g8.RecipeName) -> Iterator[Row]:
    """A two-layer BF16 checkpoint, read onto the GPU."""
    with tempfile.TemporaryDirectory() as folder:
        build(2).save_pretrained(folder)
        peaks = []
        for load in (transformers.AutoModelForCausalLM.from_pretrained, partial(g8.hf.from_pretrained, recipe=recipe)):
            gc.collect()
            memory = AddedMemory()
            size = load(folder, device_map=DEVICE).get_memory_footprint()
            peaks.append((memory.peak(), size))
    yield "loading two layers: peak memory, GiB", "", peaks[0][0] / _GIB, peaks[1][0] / _GIB
    yield "the weights that it leaves, GiB", "", peaks[0][1] / _GIB, peaks[1][1] / _GIB


def main() -> None:
    parser = Parser("bench.transformers_model", __doc__, output="-transformers.md")
    parser.add_count("--layers", 8, f"of the model's {FULL_LAYERS}")
    parser.add_argument("--recipe", choices=("tensorwise", "rowwise", "blockwise", "mxfp8"), default="rowwise")
    arguments = parser.parse_for_gpu()
    torch.manual_seed(0)
    bf16 = build(arguments.layers)
    ours = copy.deepcopy(bf16)
    g8.hf.enable(ours, arguments.recipe, freeze=True)
    with torch.no_grad():
        expected, result = (model(_tokens(model, 1, 256)).logits.float() for model in (bf16, ours))
    error = ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
    if not error < _MAX_ERROR:
        sys.exit(f"bench: our logits are {error:.3f} from BF16's, over the limit of {_MAX_ERROR}")

    title = (
        f"{describe_run('transformers')}\n\n"
        f"{arguments.layers} layers of Qwen3-30B-A3B with random weights, {arguments.recipe}. "
        f"A token's logits differ from BF16's by {error:.3f} (median relative norm)."
    )
    parts: dict[str, Iterator[Row]] = {
        "weights": weights(bf16, ours),
        "LoRA": _training("a LoRA step", bf16, ours, with_lora),
        "generate": trainable_generation(bf16, arguments.recipe),
        "full fine-tuning": _training("a full fine-tuning step", bf16, bf16, partial(_in_full, arguments.recipe)),
        "prefill": prefill(bf16, ours),
        "eager generation": generation(bf16, ours, in_graph=False),
        "generation in a graph": generation(bf16, ours, in_graph=True),
        "loading": loading(arguments.recipe),
    }
    rows, failures = [], []
    for name, part in parts.items():
        start = time.perf_counter()
        gc.collect()
        try:
            for what, backend, plain, frozen in part:
                rows.append([what, f"{plain:.2f}", backend, f"{frozen:.2f}", f"{plain / frozen:.2f}x"])
        except Exception as cause:  # one part's failure must not cost the others' figures
            failures.append(f"Not measured: {name} ({failure(cause).partition(':')[0]}).")
        print(f"{name}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
        figures = table(["", "BF16", "its fastest backend", "FP8", "BF16 over FP8"], rows)
        arguments.output.write_text(document(title, figures, *failures))
    print(arguments.output.read_text())
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
