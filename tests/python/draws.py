"""What the property tests draw, and the bounds that they hold products to."""

import torch

import grouped_fp8 as g8

FLOATS = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]
EDGES = [8, 16, 32, 64, 96, 128, 256, 512]
UNTOUCHED = 7.0
GATING_TILE = "sm90_256x128_c2"
CONFIGS = list(dict.fromkeys(name for recipe in ("mxfp8", "mxfp4") for name in g8.configs(recipe=recipe)))
# The most rows that a large tile may be told to take.
CUTS = {"sm90_128x96": [48, 96], "sm90_128x160": [48, 112, 160], "sm90_128x256": [64, 128, 192, 256]}
CUTS["sm90_256x128"] = [128, 256]


def draw_size(rng, limit):
    edge = rng.choice(EDGES) * rng.choice([1, 1, 1, 2, 3, 5])
    size = rng.choice([edge, edge + rng.choice([-8, -1, 1, 8]), round(2 ** rng.uniform(0, 11.5))])
    return size if 0 < size <= limit else rng.randint(1, max(limit, 1))


def draw_recipe(rng):
    name = rng.choice(["tensorwise", "rowwise", "rowwise", "blockwise", "mxfp8", "mxfp8", "mxfp4"])
    if name == "mxfp4":
        return g8.Recipe(name, rounding=rng.choice([None, "floor"]))
    fields = {"wgrad_bf16": rng.random() < 0.2, "alignment": rng.choice([None, None, 32, 96, 256])}
    if name == "mxfp8":
        fields |= {"rounding": rng.choice([None, "floor"]), "fold": rng.random() < 0.4}
    if name in ("tensorwise", "rowwise") or fields.get("fold"):
        fields["fast_accum"] = rng.random() < 0.4
    return g8.Recipe(name, **fields)


def fitted(k, recipe):
    """The nearest K, upwards, that the recipe takes."""
    return -(-k // 32) * 32 if recipe.name == "mxfp4" else k


def draw_override(rng):
    config = rng.choice([None, *CONFIGS, *[GATING_TILE] * (g8.configs()[0].startswith("sm90"))])
    tokens = rng.choice([None, None, *CUTS.get((config or "").removesuffix("_c2"), [])])
    return {"config": config, "sm_limit": rng.choice([None, None, None, 2, 5, 40]), "tokens": tokens}


def restrided(rng, tensor):
    """The same values, perhaps transposed in memory, or as a slice of a larger tensor."""
    kind = rng.choice(["dense", "dense", "transposed", "padded", "shifted", "spaced"])
    if kind == "dense" or tensor.ndim == 0:
        return tensor
    if kind == "transposed" and tensor.ndim > 1:
        return tensor.mT.contiguous().mT
    width = tensor.shape[-1]
    columns = {"padded": slice(16, 16 + width), "spaced": slice(0, 2 * width, 2)}.get(kind, slice(1, 1 + width))
    return tensor.new_empty(*tensor.shape[:-1], (2 * width + 31) // 16 * 16)[..., columns].copy_(tensor)


def spread(rows, used, filler):
    return rows.new_full((*used.shape, rows.shape[-1]), filler).index_put_((used,), rows)


def product_and_bound(lefts, rights, biases, is_fast, dtype):
    """An element may be off by a share of the root sum of squares of its terms, plus the output's own rounding."""
    expected = torch.cat([a @ b.T + bias for a, b, bias in zip(lefts, rights, biases, strict=True)])
    size = torch.cat([(a**2 @ (b**2).T).sqrt() for a, b in zip(lefts, rights, strict=True)])
    return expected, (0.05 if is_fast else 0.005) * size + rounding_bound(expected, dtype)


def rounding_bound(expected, dtype):
    precision = torch.finfo(dtype)
    return precision.eps * (expected.abs() + precision.tiny)


def assert_product(result, lefts, rights, biases, is_fast):
    expected, allowed = product_and_bound(lefts, rights, biases, is_fast, result.dtype)
    assert ((result.reshape(expected.shape) - expected).abs() <= allowed).all()
