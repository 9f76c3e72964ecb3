"""The sizes of a model's experts, from its transformers config.json. transformers itself is not needed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._files import read_json

MAX_BYTES = 4 << 20
_MAX_NESTING = 3

# What the families call each size. The first key that has a value counts.
_COUNT = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_TOP_K = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
    *("moe_k", "moe_topk", "moe_top_k"),
)
# Latent experts work at a width of their own, between two projections that all of them share.
_HIDDEN = ("routed_expert_hidden_size", "moe_latent_size", "moe_hidden_size", "d_model", "hidden_size")
_INTERMEDIATE = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size", "ffn_hidden_size", "d_ff")
# What some families fix in their code and leave out of the config.
_UNGATED = ("ergo", "nemotron_h", "nllb-moe", "switch_transformers")
_FIXED_TOP_K = {"nllb-moe": 2, "switch_transformers": 1}

Section = dict[str, Any]


@dataclass(frozen=True)
class ExpertSizes:
    count: int
    top_k: int
    hidden: int
    intermediate: int
    is_gated: bool


def _sections(config: Section, name: str, depth: int = 0) -> Iterator[tuple[str, Section]]:
    """The parts of a config that describe experts, each named for the top-level key that holds it."""
    if depth > _MAX_NESTING:
        return
    if isinstance(config.get("text_config"), dict):
        yield from _sections(config["text_config"], name, depth + 1)
    elif isinstance(config.get("ffn_config"), dict):  # DBRX keeps its width outside
        yield from _sections({**config, **config["ffn_config"], "ffn_config": None}, name, depth + 1)
    elif any(config.get(key) is not None for key in _COUNT):
        if config.get("model_type") == "nllb-moe":  # each half has its own width, and may have no experts
            for half in ("encoder", "decoder"):
                if config.get(f"{half}_sparse_step") != 0:
                    yield half, config | {"d_ff": config.get(f"{half}_ffn_dim")}
        elif config.get("enable_moe_block") is not False:
            yield name, config
    else:
        for key, value in config.items():
            if isinstance(value, dict):
                yield from _sections(value, name or key.removesuffix("_config"), depth + 1)


def _layers(path: Path, section: Section) -> list[Section]:
    """The section as its layers of experts see it, since `per_layer_config` may give any of them other sizes."""
    changes, kinds = section.get("per_layer_config"), section.get("mlp_layer_types")
    if not changes:
        return [section]
    if not isinstance(changes, dict) or not all(key.isdecimal() and type(changes[key]) is dict for key in changes):
        raise ValueError(f"{path}: per_layer_config must map layers' numbers to objects, got {changes!r:.40}")
    dense = {index for index, kind in enumerate(kinds) if kind == "dense"} if isinstance(kinds, list) else set()
    sizes = {key: section.get(key) for key in ("model_type", *_COUNT, *_TOP_K, *_HIDDEN, *_INTERMEDIATE)}
    changed = [sizes | change for key, change in changes.items() if int(key) not in dense]
    has_unchanged = len(changed) + len(dense) != section.get("num_hidden_layers")
    return [section] * has_unchanged + changed


def _values(path: Path, section: Section, keys: tuple[str, ...]) -> list[int]:
    """One size, or a list that has one for each layer or modality."""
    for key in keys:
        if (value := section.get(key)) is not None:
            values = value if isinstance(value, list) and value else [value]
            if any(type(each) is not int or each < 1 for each in values):
                raise ValueError(f"{path}: {key} must be a positive integer or a list of them, got {value!r:.40}")
            return values
    raise ValueError(f"{path} describes experts, but has none of {', '.join(keys)}")


def _sizes(path: Path, section: Section) -> list[ExpertSizes]:
    family = str(section.get("model_type"))
    if family == "doge":
        raise ValueError(f"{path}: each of Doge's experts is a single neuron, so it has no grouped GEMM")
    if family in _FIXED_TOP_K:
        section = section | {_TOP_K[0]: _FIXED_TOP_K[family]}
    columns = [_values(path, section, keys) for keys in (_COUNT, _TOP_K, _HIDDEN, _INTERMEDIATE)]
    length = max(map(len, columns))
    if any(len(column) not in (1, length) for column in columns):
        raise ValueError(f"{path}: the lists of expert sizes differ in length: {[len(each) for each in columns]}")
    rows = zip(*(column * (length // len(column)) for column in columns), strict=True)
    return [ExpertSizes(count, top_k, H, inner, family not in _UNGATED) for count, top_k, H, inner in rows]


def read_expert_sizes(path: Path) -> dict[str, ExpertSizes]:
    """Each different layer of experts in the model, by a name. That is "experts" if there is only one."""
    found: dict[ExpertSizes, str] = {}
    for name, section in _sections(read_json(path, MAX_BYTES), ""):
        for layer in _layers(path, section):
            for sizes in _sizes(path, layer):
                found.setdefault(sizes, name or "experts")
    if not found:
        raise ValueError(
            f"{path} is not a mixture-of-experts config: its experts are switched off, or it has none of "
            f"{', '.join(_COUNT)}"
        )
    if len(found) == 1:
        return {"experts": next(iter(found))}
    is_numbered = len(set(found.values())) < len(found)
    return {f"{name}{n}" if is_numbered else name: sizes for n, (sizes, name) in enumerate(found.items(), 1)}
