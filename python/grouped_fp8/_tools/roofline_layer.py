"""How long each step of a whole expert layer should take, as `moe` runs it with frozen weights."""

from .._formats.recipe import Recipe
from .roofline_model import Card, estimate, pass_us
from .shapes import Experts

_BF16, _FP8 = 2, 1  # bytes


def layer_steps(experts: Experts, tokens: int, recipe: Recipe, card: Card) -> tuple[dict[str, float], float]:
    """Microseconds for each FP8 step, and for the whole layer in BF16 on torch's grouped GEMM."""
    up_shape, down_shape = experts.shapes([tokens])
    up = estimate(up_shape, recipe, card, None)
    down = estimate(down_shape, recipe, card, "swiglu" if experts.is_gated else "relu")
    token_elements, row_elements = tokens * experts.hidden, up_shape.M * experts.hidden
    sort = pass_us(card, 1, 0)
    # A tensorwise scale takes three more kernels, and a first pass over x for its maximum.
    maximum = pass_us(card, 3, _BF16 * token_elements) if recipe.name == "tensorwise" else 0.0
    combine = pass_us(card, 1, _BF16 * (row_elements + token_elements))
    steps = {
        "dispatch": sort + maximum + pass_us(card, 1, _BF16 * token_elements + _FP8 * row_elements),
        "up": up.fp8_gemm,
        "activation": down.quantize,
        "down": down.fp8_gemm,
        "combine": combine,
    }
    bf16_dispatch = sort + pass_us(card, 1, _BF16 * (token_elements + row_elements))
    return steps, bf16_dispatch + up.bf16 + down.bf16 + combine
