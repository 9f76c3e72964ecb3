"""The formats of checkpoints: how each names a weight's tensors, and the settings that we read and write for it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ._scales import BLOCKS, FP8_BLOCKS, MXFP4, RECIPE_NAMES, Block


class Format(NamedTuple):
    method: str
    scale: str  # what follows a weight's name in that of its scales
    packed: str  # and in that of its 4-bit data

    def key(self, name: str, is_scale: bool, is_packed: bool) -> str:
        return name + (self.scale if is_scale else self.packed if is_packed else "")


# ModelOpt, FBGEMM and a frozen module's own state have the first one's names.
COMPRESSED = Format("compressed-tensors", "_scale", "_packed")
FINE_GRAINED = Format("fp8", "_scale_inv", "")
GPT_OSS = Format("mxfp4", "_scales", "_blocks")
_FORMATS = (COMPRESSED, FINE_GRAINED, GPT_OSS)

NOTES = "grouped_fp8"  # the entry of config.json for what no format has a field for
ACTIVATION_SCALE = re.compile(r"[._](input_(global_)?scale|input_scale_ub|activation_scale)$")  # which go unused
CACHE_SCALE = re.compile(r"[._]([kvq]_scale|kv_scale|(prob_)?output_scale)$")
FOREIGN = re.compile(r"[._](pre_quant_scale|weight_(scale_2|global_scale|g_idx|amax)|qweight)$")
ANY_EXPERT = r"experts\.\d+\..*"  # engines and compressed-tensors look a layer up by its first expert's matrices

# The fine-grained format lists the plain layers, and an engine takes any that it names otherwise for FP8. So it is a
# default only for these, whose names are tested in the engines.
FINE_GRAINED_FAMILIES = {"afmoe", "deepseek_v3", "ernie4_5_moe", "exaone_moe", "glm4_moe"}
FINE_GRAINED_FAMILIES |= {"hunyuan_v1_moe", "lfm2_moe", "minimax_m2", "mixtral", "nemotron_h"}
FINE_GRAINED_FAMILIES |= {"olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next"}

_READABLE = "FP8, MXFP8 or MXFP4 in the fine-grained, compressed-tensors, ModelOpt, FBGEMM or gpt-oss format"
_MX_FORMATS = {"mxfp8": "mxfp8-quantized", "mxfp4": "mxfp4-pack-quantized"}
_COMPRESSED_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision", *_MX_FORMATS.values())
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_GROUPS_OF_128 = {"strategy": "group", "group_size": 128}
# compressed-tensors' entries for the weights and for the activations. The last is its preset MXFP4xFP8.
_SCHEMES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "tensorwise": ({"strategy": "tensor"}, {"strategy": "tensor"}),
    "rowwise": ({"strategy": "channel"}, {"strategy": "token"}),
    "blockwise": ({"strategy": "block", "block_structure": [128, 128]}, _GROUPS_OF_128),
    "mxfp8": (_MX, _MX),
    "mxfp4": (_MX | {"num_bits": 4}, _GROUPS_OF_128),
}


def readings(key: str) -> Iterator[tuple[str, bool]]:
    """The weights that a key may belong to, and whether it then holds their scales. It undoes `Format.key`."""
    yield key, False
    for format in _FORMATS:
        for ending, is_scale in ((format.scale, True), (format.packed, False)):
            if ending and key.endswith(ending):
                yield key.removesuffix(ending), is_scale
    if key.endswith(".scale"):  # DeepSeek-V4's
        yield key.removesuffix("scale") + "weight", True


def unreadable(what: str) -> ValueError:
    return ValueError(f"hf.from_pretrained: {what} is not supported; a checkpoint must be unquantized, or {_READABLE}")


def method_of(settings: dict[str, Any]) -> str:
    producer = (settings.get("producer") or {}).get("name")  # all that ModelOpt 0.31 says
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else producer)
    return str(getattr(method, "value", method)).lower()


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
    if size := weights.get("block_structure"):
        return _fp8_block(method, *map(int, size.split("x") if isinstance(size, str) else size))
    if (weights.get("group_size") or 0) > 0:
        return _fp8_block(method, 1, weights["group_size"])
    return BLOCKS["rowwise" if weights.get("strategy") == "channel" else "tensorwise"]


def declared_blocks(settings: dict[str, Any]) -> list[Block]:
    """The blocks that a checkpoint says it has. They settle what the shapes of small scales leave open."""
    if not settings:
        return []
    if (method := method_of(settings)) in ("fp8", "mxfp8"):
        fields = ("fmt", "expert_dtype", "store_dtype", "routed_experts_quant_method")
        for field in fields:
            if settings.get(field) not in (None, "fp8", "e4m3", "float8_e4m3fn", "fp4", "mxfp4"):
                raise unreadable(f"{method} with {field}={settings[field]!r}")
        size = settings.get("weight_block_size", (1, 32) if method == "mxfp8" else None)
        blocks = [_fp8_block(method, size[0], size[1])] if size else []  # such files may hold any kind of scale
        return blocks + [MXFP4] * any(settings.get(field) in ("fp4", "mxfp4") for field in fields)
    if method in ("mxfp4", "fbgemm_fp8"):
        return [MXFP4 if method == "mxfp4" else BLOCKS["rowwise"]]
    if method not in ("compressed-tensors", "modelopt"):
        raise unreadable(f"the {method} format")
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
    return blocks


class Contents(NamedTuple):
    """The modules of a checkpoint, under their names in its files, with their blocks. A plain one has None."""

    experts: dict[str, Block | None]
    dense: dict[str, Block | None]
    has_cache_scales: bool

    def plain(self) -> list[str]:
        return [name for name, block in (self.dense | self.experts).items() if block is None]

    def fine_grained_block(self) -> Block | None:
        """That format has one block for all FP8 weights, beside which the experts may be MXFP4."""
        experts, dense = set(self.experts.values()) - {None}, set(self.dense.values()) - {None}
        blocks = (dense or {BLOCKS["blockwise"]}) if experts == {MXFP4} else dense | experts
        return next((block for block in FP8_BLOCKS if blocks == {block} and block[1]), None)


def _layer_pattern(name: str) -> str:
    """Engines name a block of experts as they like, but keep its layer's number."""
    layer = re.search(r"mtp\.|\w+\.\d+\.", name)
    return rf"re:(.*\.)?{re.escape(layer[0]) if layer else ''}.*{ANY_EXPERT}"


def _compressed_settings(contents: Contents) -> dict[str, Any]:
    targets: dict[str | None, dict[str, None]] = {None: {}}
    is_uniform = len(set(contents.experts.values())) == 1
    for name, block in (contents.dense | contents.experts).items():
        if name in contents.experts:
            name = rf"re:.*\.{ANY_EXPERT}" if is_uniform else _layer_pattern(name)
        targets.setdefault(block and RECIPE_NAMES[block], {})[name] = None
    # SGLang wants every other layer ignored, under names of its own. It must still refuse experts that it cannot name.
    others = rf"re:(?!.*({ANY_EXPERT}|\.0\.(gate|up|down)_proj$))"
    ignored = [*targets.pop(None), *[others] * (not any(contents.dense.values()))]
    groups = {
        f"group_{index}": {
            "format": _MX_FORMATS.get(str(recipe), "float-quantized"),
            "targets": list(names),
            "weights": _FLOAT8 | _SCHEMES[str(recipe)][0] | {"dynamic": False},
            "input_activations": _FLOAT8 | _SCHEMES[str(recipe)][1] | {"dynamic": True},
        }
        for index, (recipe, names) in enumerate(targets.items())
    }
    formats = {str(group["format"]) for group in groups.values()}
    return {
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
        "kv_cache_scheme": _FLOAT8 | {"strategy": "tensor", "dynamic": False} if contents.has_cache_scales else None,
    }


def refusal(format: Format) -> dict[str, str]:
    """A setting that the engines ignore, and that transformers raises on and shows."""
    return {"quantization_status" if format is COMPRESSED else "scale_fmt": "load with grouped_fp8.hf.from_pretrained"}


def settings_for(format: Format, contents: Contents) -> dict[str, Any]:
    """The `quantization_config` of config.json."""
    settings: dict[str, Any] = {"quant_method": format.method}
    if format is COMPRESSED:
        return settings | _compressed_settings(contents)
    settings["modules_to_not_convert"] = contents.plain()
    if format is FINE_GRAINED:
        block: Any = contents.fine_grained_block()
        settings |= {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": list(block)}
        settings |= {"quant_method": "mxfp8"} if block == BLOCKS["mxfp8"] else {}
        settings |= {"routed_experts_quant_method": "mxfp4"} if MXFP4 in contents.experts.values() else {}
    return settings
