"""The `quantization_config` of checkpoints: which ones we read, and the compressed-tensors one that we write."""

from dataclasses import asdict
from typing import Any

from .. import Recipe
from ._scales import BLOCKS, FP8_BLOCKS, MXFP4, Block

NOTES = "grouped_fp8"  # the entry of config.json for what compressed-tensors has no field for
_READABLE = "FP8, MXFP8 or MXFP4 in the fine-grained, compressed-tensors, ModelOpt, FBGEMM or gpt-oss format"
_MX_FORMATS = {"mxfp8": "mxfp8-quantized", "mxfp4": "mxfp4-pack-quantized"}
_COMPRESSED_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision", *_MX_FORMATS.values())
# gpt-oss's own format. Its experts are 4-bit, and nothing else is.
GPT_OSS_CONFIG = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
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


def _fp8_block(method: str, rows: int, columns: int) -> Block:
    if (rows, columns) not in FP8_BLOCKS:
        raise unreadable(f"{method} in blocks of {rows} x {columns}")
    return rows, columns


def _group_block(method: str, weights: dict[str, Any]) -> Block:
    kind, bits, is_symmetric = weights.get("type", "int"), weights.get("num_bits"), weights.get("symmetric", True)
    if (kind, bits, is_symmetric) == ("float", 4, True):
        if (weights.get("strategy"), weights.get("group_size")) == ("group", 32):
            return MXFP4
        raise unreadable(f"{method} with {'NVFP4' if weights.get('group_size') == 16 else 'float4'} weights")
    if (kind, bits, is_symmetric) != ("float", 8, True):
        raise unreadable(f"{method} with {'' if is_symmetric else 'asymmetric '}{kind}{bits} weights")
    size = weights.get("block_structure")
    if size:
        return _fp8_block(method, *map(int, size.split("x") if isinstance(size, str) else size))
    if (weights.get("group_size") or 0) > 0:
        return _fp8_block(method, 1, weights["group_size"])
    return BLOCKS["rowwise" if weights.get("strategy") == "channel" else "tensorwise"]


def declared_blocks(settings: dict[str, Any] | None) -> list[Block]:
    """The blocks that a checkpoint says it has. They settle what the shapes of small scales leave open."""
    if not settings:
        return []
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else None)
    method = str(getattr(method, "value", method)).lower()
    blocks: list[Block] = []
    if method in ("fp8", "mxfp8"):
        has_fp4_experts = settings.get("expert_dtype") == "fp4"  # as DeepSeek-V4 has
        for field in ("fmt",) if has_fp4_experts else ("expert_dtype", "fmt"):
            if settings.get(field) not in (None, "fp8", "e4m3", "float8_e4m3fn"):
                raise unreadable(f"{method} with {field}={settings[field]!r}")
        size = settings.get("weight_block_size", (1, 32) if method == "mxfp8" else None)
        blocks = [_fp8_block(method, size[0], size[1])] if size else []  # such files may hold any kind of scale
        blocks += [MXFP4] * has_fp4_experts
    elif method == "mxfp4":
        blocks = [MXFP4]
    elif method == "fbgemm_fp8":
        blocks = [BLOCKS["rowwise"]]
    elif method in ("compressed-tensors", "modelopt"):
        algorithm = settings.get("quant_algo") or settings.get("quantization", {}).get("quant_algo")
        if method == "modelopt" and algorithm not in _MODELOPT_ALGORITHMS:
            raise unreadable(f"ModelOpt's {algorithm}")
        groups = (settings.get("config_groups") or {}).values()
        blocks = [_group_block(method, group["weights"]) for group in groups if group.get("weights")]
        if method == "compressed-tensors" and settings.get("format") not in _COMPRESSED_FORMATS:
            raise unreadable(f"compressed-tensors' {settings.get('format')} format")
        if settings.get("transform_config"):
            raise unreadable(f"{method} with transforms of the weights (transform_config)")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unreadable(f"{method} with {sparsity} sparsity")
    else:
        raise unreadable(f"the {method} format")
    return blocks


def _scheme(name: str) -> dict[str, Any]:
    if name == "mxfp4":  # the format has no preset with FP8 activations, so engines choose their own
        return {"weights": _FLOAT8 | _MX | {"num_bits": 4, "dynamic": False}, "input_activations": None}
    weights, activations = _SCHEMES[name]
    return {
        "weights": _FLOAT8 | weights | {"dynamic": False},
        "input_activations": _FLOAT8 | activations | {"dynamic": True},
    }


def compressed_tensors_config(targets: dict[str, list[str]]) -> dict[str, Any]:
    """`targets` holds the module names or patterns under each recipe's name."""
    groups = {
        f"group_{index}": {"format": _MX_FORMATS.get(name, "float-quantized"), "targets": names, **_scheme(name)}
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
