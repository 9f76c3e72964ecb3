"""How long each step of a whole expert layer should take, as `moe` runs it with frozen weights."""

from .. import _core
from .._formats.recipe import MX, PACKED, Recipe
from .._moe.functions import MAX_FEW_TOKENS
from .._moe.gating import BLOCK_RECIPES
from .._planning.plan import problem_for
from .roofline_model import CARDS, Card, estimate, pass_us, weights_us
from .shapes import Experts, Shape

_BF16, _FP8 = 2, 1  # bytes
_GATHERING_SLOWDOWN = 1.1
_STEPS = ("dispatch", "up", "activation", "down", "combine")
# Beside reading the weights.
_ONE_TOKEN_US, _ONE_PACKED_TOKEN_US, _FEW_TOKENS_US = 5.0, 8.0, 7.5


def _decoding_us(experts: Experts, tokens: int, recipe: Recipe) -> float | None:
    """What Hopper's kernels for one token and for a few add, if they serve the layer."""
    is_exact_mx = recipe.name in MX and not recipe.fold
    if not experts.is_gated or is_exact_mx or tokens > MAX_FEW_TOKENS:
        return None
    if tokens == 1:
        return _ONE_PACKED_TOKEN_US if recipe.name in PACKED else _ONE_TOKEN_US
    return _FEW_TOKENS_US if recipe.name in BLOCK_RECIPES or recipe.fold else None


def _dispatch_us(card: Card, x_elements: int, written_bytes: int) -> float:
    return pass_us(card, 2, _BF16 * x_elements + written_bytes)  # the first launch sorts


def _fp8_steps(experts: Experts, tokens: int, up: Shape, down: Shape, recipe: Recipe, gpu: str) -> dict[str, float]:
    """But for combine."""
    card, target = CARDS[gpu], _core.named_gpu(gpu)
    in_blocks = experts.is_gated and recipe.name in BLOCK_RECIPES and not card.has_mx
    problem = problem_for("roofline", up.M, up.N, up.K, up.G, recipe, "stacked")
    problem.gates = in_blocks and _core.gates(problem, target)
    gathers = _core.gathers(problem, tokens, target)
    second = estimate(
        down, Recipe("blockwise") if in_blocks else recipe, card, "swiglu" if experts.is_gated else "relu"
    )
    # A tensorwise scale takes three more kernels, and a first pass over x for its maximum.
    maximum = pass_us(card, 3, _BF16 * tokens * up.K) if recipe.name == "tensorwise" else 0.0
    return {
        "dispatch": maximum + _dispatch_us(card, tokens * up.K, _FP8 * (tokens if gathers else up.M) * up.K),
        "up": estimate(up, recipe, card, None).fp8_gemm * (_GATHERING_SLOWDOWN if gathers and not problem.gates else 1),
        "activation": 0.0 if problem.gates else second.quantize,
        "down": second.fp8_gemm,
    }


def layer_steps(experts: Experts, tokens: int, recipe: Recipe, gpu: str) -> tuple[dict[str, float], float]:
    """Microseconds for each FP8 step, and for the whole layer in BF16 on torch's grouped GEMM.

    A step that another's kernel takes over has no time of its own.
    """
    (up, down), card = experts.shapes([tokens]), CARDS[gpu]
    combine = pass_us(card, 1, _BF16 * (up.M + tokens) * up.K)
    bf16_gemms = estimate(up, recipe, card, None).bf16
    bf16_gemms += estimate(down, recipe, card, "swiglu" if experts.is_gated else "relu").bf16
    bf16 = _dispatch_us(card, tokens * up.K, _BF16 * up.M * up.K) + bf16_gemms + combine
    overhead = None if card.has_mx else _decoding_us(experts, tokens, recipe)
    if overhead is None:
        return _fp8_steps(experts, tokens, up, down, recipe, gpu) | {"combine": combine}, bf16
    picked = experts.count * (1 - (1 - min(experts.top_k / experts.count, 1)) ** tokens)
    up_us, down_us = (weights_us(picked * each.N * each.K, recipe, card) + overhead / 2 for each in (up, down))
    return dict.fromkeys(_STEPS, 0.0) | {"up": up_us, "down": down_us}, bf16
