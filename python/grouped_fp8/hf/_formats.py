"""The `quantization_config` of checkpoints: which ones we read, and the compressed-tensors one that we write."""

from dataclasses import asdict
from typing import Any

from .. import Recipe
from ._scales import BLOCKS, RECIPE_NAMES, Block

NOTES = "grouped_fp8"  # the entry of config.json for what compressed-tensors has no field for
_READABLE = "fine-grained FP8 or MXFP8, compressed-tensors FP8 or MXFP8, ModelOpt FP8, or FBGEMM FP8"
_COMPRESSED_FORMATS = ("float-quantized", "mxfp8-quantized", "naive-quantized", "mixed-precision")
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# The weights' and the activations' entries.
_SCHEMES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "tensorwise": ({"strategy": "tensor"}, {"strategy": "tensor"}),
    "rowwise": ({"strategy": "channel"}, {"strategy": "token"}),
    "blockwise": ({"strategy": "block", "block_structure": [128, 128]}, {"strategy": "group", "group_size": 128}),
    "mxfp8": (_MX, _MX),
}


def unreadable(what: str) -> ValueError:
    return ValueError(f"hf.from_pretrained: {what} is not supported; a checkpoint must be unquantized, or {_READABLE}")


def _group_block(method: str, weights: dict[str, Any]) -> Block:
    kind, bits = weights.get("type", "int"), weights.get("num_bits")
    if (kind, bits) != ("float", 8) or not weights.get("symmetric", True):
        raise unreadable(f"{method} with {'' if weights.get('symmetric', True) else 'asymmetric '}{kind}{bits} weights")
    size = weights.get("block_structure")
    if size:
        rows, columns = map(int, size.split("x") if isinstance(size, str) else size)
        return rows, columns
    if (weights.get("group_size") or 0) > 0:
        return 1, weights["group_size"]
    return BLOCKS["rowwise" if weights.get("strategy") == "channel" else "tensorwise"]


def declared_blocks(settings: dict[str, Any] | None) -> list[Block]:
    """The blocks that a checkpoint says it has. They settle what the shapes of small scales leave open."""
    if not settings:
        return []
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else None)
    method = str(getattr(method, "value", method)).lower()
    blocks: list[Block] = []
    if method in ("fp8", "mxfp8"):
        for field in ("expert_dtype", "fmt"):
            if settings.get(field) not in (None, "fp8", "e4m3", "float8_e4m3fn"):
                raise unreadable(f"{method} with {field}={settings[field]!r}")
        size = settings.get("weight_block_size", (1, 32) if method == "mxfp8" else None)
        blocks = [(size[0], size[1])] if size else []  # such files may hold any kind of scale
    elif method == "fbgemm_fp8":
        blocks = [BLOCKS["rowwise"]]
    elif method in ("compressed-tensors", "modelopt"):
        algorithm = settings.get("quant_algo") or settings.get("quantization", {}).get("quant_algo")
        if method == "modelopt" and algorithm not in _MODELOPT_ALGORITHMS:
            raise unreadable(f"ModelOpt's {algorithm}")
        if method == "compressed-tensors" and settings.get("format") not in _COMPRESSED_FORMATS:
            raise unreadable(f"compressed-tensors' {settings.get('format')} format")
        if settings.get("transform_config"):
            raise unreadable(f"{method} with transforms of the weights (transform_config)")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unreadable(f"{method} with {sparsity} sparsity")
        groups = (settings.get("config_groups") or {}).values()
        blocks = [_group_block(method, group["weights"]) for group in groups if group.get("weights")]
    else:
        raise unreadable(f"the {method} format")
    for block in blocks:
        if block not in RECIPE_NAMES:
            raise unreadable(f"{method} in blocks of {block[0]} x {block[1]}")
    return blocks


def compressed_tensors_config(targets: dict[str, list[str]]) -> dict[str, Any]:
    """`targets` holds the module names or patterns under each recipe's name."""
    groups = {
        f"group_{index}": {
            "format": "mxfp8-quantized" if name == "mxfp8" else "float-quantized",
            "targets": names,
            "weights": _FLOAT8 | _SCHEMES[name][0] | {"dynamic": False},
            "input_activations": _FLOAT8 | _SCHEMES[name][1] | {"dynamic": True},
        }
        for index, (name, names) in enumerate(targets.items())
    }
    formats = {str(group["format"]) for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [],
    }


def recipe_options(recipe: Recipe) -> dict[str, Any] | None:
    return None if recipe == Recipe(recipe.name) else asdict(recipe)
