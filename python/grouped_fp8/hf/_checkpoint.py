"""A checkpoint's files, and which of their tensors make up each of the model's weights."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ._formats import unreadable

_PLAIN = ("BF16", "F16", "F32", "F64", "torch.bfloat16", "torch.float16", "torch.float32", "torch.float64")
_FP8 = ("F8_E4M3", "torch.float8_e4m3fn")
_BYTES = ("U8", "I8", "torch.uint8", "torch.int8")
_PACKED_SUFFIX = re.compile(r"_(packed|blocks)$")  # compressed-tensors', and gpt-oss's
# Activations are scaled from their own values, and the key-value cache stays unquantized.
_UNUSED = re.compile(
    r"[._](input_(global_)?scale|input_scale_ub|activation_scale|[kvq]_scale|kv_scale|prob_output_scale)$"
)
_FOREIGN = re.compile(r"[._](pre_quant_scale|weight_(scale_2|global_scale|packed|g_idx)|qweight|proj_blocks)$")
# Exporters write one matrix for each expert even in families, such as Llama4, whose own checkpoints do not.
_PER_EXPERT = re.compile(r"(.*)\.\d+\.(gate_proj|up_proj|down_proj)\.(weight|bias)")


class Files:
    """Reads tensors by name, mapped from their files and in the dtypes that they were saved in.

    If it `has_mxfp4`, each packed weight goes by its plain weight's name, as `[..., N, K / 2]`.
    """

    def __init__(self, paths: list[str], has_mxfp4: bool) -> None:
        self._open: dict[str, Any] = {}
        self._has_mxfp4 = has_mxfp4
        self.saved_names: dict[str, str] = {}
        self.paths: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        for path in paths:
            file = self._file(path)
            for saved in file.keys():  # noqa: SIM118
                entry = file[saved] if isinstance(file, dict) else file.get_slice(saved)
                shape, dtype = (entry.shape, entry.dtype) if isinstance(file, dict) else _header(entry)
                key = _PACKED_SUFFIX.sub("", saved) if has_mxfp4 and str(dtype) in _BYTES else saved
                if key != saved and saved.endswith("_blocks"):
                    shape = (*shape[:-2], prod(shape[-2:]))
                self.saved_names[key] = saved
                self.paths[key], self.shapes[key], self.dtypes[key] = path, tuple(shape), str(dtype)
            self.close()

    def _file(self, path: str) -> Any:
        if path not in self._open:
            is_safetensors = path.endswith(".safetensors")
            self._open[path] = safe_open(path, "pt") if is_safetensors else torch.load(path, "cpu", mmap=True)
        return self._open[path]

    def read(self, key: str) -> Tensor:
        file, saved = self._file(self.paths[key]), self.saved_names[key]
        return (file[saved] if isinstance(file, dict) else file.get_tensor(saved)).reshape(self.shapes[key])

    def close(self) -> None:
        """Unmaps the files, so that pages which have been read leave the process."""
        self._open.clear()

    def is_packed(self, key: str) -> bool:
        is_weight = self.saved_names[key] != key or self.scale_key(key) is not None
        return self._has_mxfp4 and self.dtypes[key] in _BYTES and is_weight

    def is_quantized(self, key: str) -> bool:
        return self.dtypes[key] in _FP8 or self.is_packed(key)

    def is_plain(self, key: str) -> bool:
        return self.dtypes[key] in _PLAIN

    def scale_key(self, key: str) -> str | None:
        names = key + "_scale_inv", key + "_scale", key + "_scales", re.sub(r"weight$", "scale", key)
        return next((name for name in names if name != key and name in self.paths), None)


def _header(entry: Any) -> tuple[list[int], str]:
    return entry.get_shape(), entry.get_dtype()


@dataclass
class Source:
    """The tensors that make up one of the model's weights, or the few that one converter yields together."""

    targets: list[str]
    converter: Any = None
    per_expert: bool = False
    parts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # gate's before up's

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.parts.values() for key in keys]

    @property
    def is_stacked(self) -> bool:
        """Whether each of its tensors holds all of a layer's experts."""
        return not self.per_expert and all(len(keys) == 1 for keys in self.parts.values())

    def assemble(self, read: Callable[[str], Tensor], model: Any) -> Iterator[tuple[str, Tensor]]:
        """Yields each target whole or, where the checkpoint allows, an expert at a time as `[1, N, K]`."""
        if self.per_expert:
            for expert in zip(*self.parts.values(), strict=False):
                yield self.targets[0], torch.cat([read(key) for key in expert])[None]
        elif self.converter is None:
            yield self.targets[0], read(self.keys[0])
        else:
            converter = copy.deepcopy(self.converter)
            for pattern, keys in self.parts.items():
                for key in keys:
                    converter.add_tensor(self.targets[0], key, pattern, read(key))
            for target, tensor in converter.convert(self.targets[0], model=model, config=model.config).items():
                yield target, tensor[0] if isinstance(tensor, list) else tensor


def _new_source(target: str, converter: Any) -> Source:
    if converter is None:
        return Source([target])
    first, operations = converter.target_patterns[0], converter.operations
    source = Source([target.replace(first, pattern) for pattern in converter.target_patterns], converter)
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in operations]
    source.per_expert = steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
    if target.endswith("_proj") and all(isinstance(operation, Transpose) for operation in operations):
        source.converter = None  # the experts' order is found from their shapes
    else:
        source.parts.update({pattern: [] for pattern in converter.source_patterns})
    return source


def find_sources(files: Files, model: Any, conversions: list[Any]) -> tuple[list[Source], list[str]]:
    """Follows transformers' own renaming. Also returns the keys of scales that nothing needs."""
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    scales = {files.scale_key(key) for key in files.paths if files.is_quantized(key)}
    sources: dict[str, Source] = {}
    unused = []
    for key in sorted(files.paths.keys() - scales, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if target not in state and key in state:
            target, pattern = key, None
        if target in state:
            if target not in sources:
                sources[target] = _new_source(target, by_pattern.get(pattern))
            sources[target].parts[pattern or key].append(key)
        elif _FOREIGN.search(key):
            raise unreadable(f"the format of {key}")
        elif _UNUSED.search(key):
            unused.append(key)
        elif match := _PER_EXPERT.fullmatch(target):
            gated = f"{match[1]}.gate_up_proj" in state and match[2] != "down_proj"
            if (target := f"{match[1]}.{'gate_up_proj' if gated else match[2]}") not in state:
                continue
            if match[3] == "bias":
                raise unreadable(f"a bias for each expert apart ({key})")
            roles = ("gate_proj", "up_proj") if gated else (match[2],)
            source = sources.setdefault(target, Source([target], per_expert=True, parts={role: [] for role in roles}))
            source.parts[match[2]].append(key)
    return list(sources.values()), unused
