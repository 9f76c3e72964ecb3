"""Which of a checkpoint's tensors make up each of a model's weights, and where in that weight each one goes.

Loading and `load_state_dict` both read through this, so whatever loads also updates in place.
"""

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading

from ._formats import GPT_OSS, readings
from ._scales import Block, Grid, grid_of, in_dtype

HALVES = ("gate_proj", "up_proj")
# Exporters write a matrix for each expert even where the family's own checkpoints stack them. 0.1.0 had no number.
_MATRIX = re.compile(r"(|.*?\.)(?:(\d+)\.)?(gate_up_proj|gate_proj|up_proj|down_proj|w[123])\.weight")
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Place(NamedTuple):
    """A part of a weight. None stands for all of its experts, or for gate and up together."""

    expert: int | None = None
    half: int | None = None

    def of(self, tensor: Tensor) -> Tensor:
        tensor = tensor if self.expert is None else tensor[self.expert]
        return tensor if self.half is None else tensor.chunk(2, -2)[self.half]


class Piece(NamedTuple):
    name: str
    place: Place
    data: Tensor | None
    scale: Tensor | None


@dataclass
class Member:
    """The keys of one piece, and the pattern of transformers' converter that they match."""

    place: Place
    pattern: str | None
    data: str | None = None
    scale: str | None = None


@dataclass
class Source:
    """The tensors of one weight, or of the few that one converter yields together."""

    targets: list[str]
    converter: Any = None  # if no `Place` can say what it does
    may_flip: bool = False  # the family has checkpoints of both `[G, N, K]` and `[G, K, N]`
    members: dict[str, Member] = field(default_factory=dict)

    @property
    def keys(self) -> list[str]:
        return [key for member in self.members.values() for key in (member.data, member.scale) if key is not None]

    def pieces(self, read: Callable[[str], Tensor], model: Any, blocks: Sequence[Block]) -> dict[str, list[Piece]]:
        """Those of each target. `blocks` are the ones that the scales may have."""
        pieces = []
        for name, member in self.members.items():
            data, scale = (None if key is None else read(key) for key in (member.data, member.scale))
            data = data.flatten(-2) if data is not None and str(member.data).endswith(GPT_OSS.packed) else data
            pieces.append(Piece(name, member.place, data, scale))
        return {self.targets[0]: pieces} if self.converter is None else self._converted(pieces, model, blocks)

    def _converted(self, pieces: list[Piece], model: Any, blocks: Sequence[Block]) -> dict[str, list[Piece]]:
        """The converter moves the data's bytes, and then a scale for each row in the same way."""
        data = {piece.name: piece.data for piece in pieces if piece.data is not None}
        rows, grid = {}, Grid(blocks[0])
        for name, _, own, scale in pieces:
            if scale is not None:
                shape = (model.get_parameter(self.targets[0]) if own is None else own).shape
                grid = grid_of(name, scale, shape, blocks, is_joined=len(shape) == 3)
                rows[name] = grid.by_row(in_dtype(grid.fitted(scale, shape), grid.dtype), shape[-2])
        tensors, rows = self._convert(data, model), self._convert(rows, model)
        result = {}
        for target in tensors or rows:
            if (scale := rows.get(target)) is not None:
                has_halves = target.endswith("gate_up_proj") and (len(pieces) > 1 or not grid.block[0])
                scale = (grid.split_at(scale.shape[-2] // 2) if has_halves else Grid(grid.block)).by_block(scale)
            result[target] = [Piece(target, Place(), tensors.get(target), scale)]
        return result

    def _convert(self, tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
        if not tensors:
            return {}
        converter, dtype = copy.deepcopy(self.converter), next(iter(tensors.values())).dtype
        for name, tensor in tensors.items():
            tensor = tensor.view(torch.uint8) if dtype.itemsize == 1 else tensor
            converter.add_tensor(self.targets[0], name, self.members[name].pattern, tensor)
        made = converter.convert(self.targets[0], model=model, config=model.config)
        made = {target: each[0] if isinstance(each, list) else each for target, each in made.items()}
        return {target: each.view(dtype) if dtype.itemsize == 1 else each for target, each in made.items()}


def only_transposes(conversion: Any) -> bool:
    """Whether it turns stacked experts, whose order we find from their shapes instead."""
    turns = all(isinstance(each, loading.Transpose) for each in getattr(conversion, "operations", [None]))
    return turns and conversion.target_patterns[0].endswith("_proj")


class Names:
    """Follows transformers' conversions from a checkpoint's names to a module's own."""

    def __init__(self, root: nn.Module, conversions: Sequence[Any] = ()) -> None:
        self.renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        self.by_pattern = {pattern: each for each in self.converters for pattern in each.source_patterns}
        self.prefix = getattr(root, "base_model_prefix", None)
        self.weights: dict[str, Tensor] = {}
        for path, module in root.named_modules(remove_duplicate=False):
            scales = module.fp8_names()[1::2] if hasattr(module, "fp8_storage") else ()
            own = (*module._parameters.items(), *module._buffers.items())
            self.weights |= {f"{path}.{name}".lstrip("."): each for name, each in own if name not in scales}

    def renamed(self, key: str) -> str:
        return loading.rename_source_key(key, self.renamings, [])[0]

    def _locate(self, name: str, is_state: bool) -> tuple[Source, Member] | None:
        target, pattern = loading.rename_source_key(name, self.renamings, self.converters, self.prefix, self.weights)
        converter = self.by_pattern.get(pattern)
        if self.weights.get(name) is not None and (is_state or target not in self.weights):
            return Source([name], may_flip=only_transposes(converter)), Member(Place(), None)
        if self.weights.get(target) is None:
            return self._locate_matrix(target)
        if converter is None or only_transposes(converter):
            return Source([target], may_flip=converter is not None), Member(Place(), None)
        steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
        stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
        if steps == [stack] or (steps in ([stack, join], [join]) and target.endswith("gate_up_proj")):
            expert = int(re.findall(r"\.(\d+)\.", name)[-1]) if stack in steps else None
            half = converter.source_patterns.index(pattern) if join in steps else None
            return Source([target]), Member(Place(expert, half), pattern)
        targets = [target.replace(converter.target_patterns[0], each) for each in converter.target_patterns]
        return Source(targets, converter), Member(Place(), pattern)

    def _locate_matrix(self, name: str) -> tuple[Source, Member] | None:
        if match := _MATRIX.fullmatch(name):
            role, expert = _ROLES.get(match[3], match[3]), int(match[2]) if match[2] else None
            for projection, half in [(role, None), *([("gate_up_proj", HALVES.index(role))] if role in HALVES else [])]:
                target = loading.rename_source_key(match[1] + projection, [], [], self.prefix, self.weights)[0]
                if target in self.weights:
                    return Source([target]), Member(Place(expert, half), None)
        return None

    def sort(self, keys: Iterable[str], is_state: bool = False) -> tuple[dict[str, Source], list[str]]:
        """The sources by their first targets, and the keys left over. In a state, the module's own names come first."""
        sources: dict[str, Source] = {}
        others = []
        for key in sorted(keys, key=loading.dot_natural_key):
            found = [
                (name, is_scale, *each) for name, is_scale in readings(key) if (each := self._locate(name, is_state))
            ]
            if not found:
                others.append(key)
                continue
            # A converter that dequantizes claims the scales as well, which we keep.
            name, is_scale, source, member = [each for each in found if each[2].targets == found[0][2].targets][-1]
            member = sources.setdefault(source.targets[0], source).members.setdefault(name, member)
            setattr(member, "scale" if is_scale else "data", key)
        return sources, others
