"""How long each step of a whole expert layer should take, as `moe` runs it with frozen weights."""

from .. import _core
from .._formats.recipe import Recipe
from .._planning.plan import problem_for
from .roofline_model import CARDS, estimate, pass_us
from .shapes import Experts

_BF16, _FP8 = 2, 1  # bytes
_GATHERING_SLOWDOWN = 1.1


def layer_steps(experts: Experts, tokens: int, recipe: Recipe, gpu: str) -> tuple[dict[str, float], float]:
    """Microseconds for each FP8 step, and for the whole layer in BF16 on torch's grouped GEMM."""
    up_shape, down_shape = experts.shapes([tokens])
    card = CARDS[gpu]
    problem = problem_for("roofline", up_shape.M, up_shape.N, up_shape.K, up_shape.G, recipe, "stacked")
    gathers = _core.gathers(problem, tokens, _core.named_gpu(gpu))
    up = estimate(up_shape, recipe, card, None)
    down = estimate(down_shape, recipe, card, "swiglu" if experts.is_gated else "relu")
    token_elements, row_elements = tokens * experts.hidden, up_shape.M * experts.hidden
    sort = pass_us(card, 1, 0)
    # A tensorwise scale takes three more kernels, and a first pass over x for its maximum.
    maximum = pass_us(card, 3, _BF16 * token_elements) if recipe.name == "tensorwise" else 0.0
    combine = pass_us(card, 1, _BF16 * (row_elements + token_elements))
    fp8_elements = token_elements if gathers else row_elements
    steps = {
        "dispatch": sort + maximum + pass_us(card, 1, _BF16 * token_elements + _FP8 * fp8_elements),
        "up": up.fp8_gemm * (_GATHERING_SLOWDOWN if gathers else 1),
        "activation": down.quantize,
        "down": down.fp8_gemm,
        "combine": combine,
    }
    bf16_dispatch = sort + pass_us(card, 1, _BF16 * (token_elements + row_elements))
    return steps, bf16_dispatch + up.bf16 + down.bf16 + combine
