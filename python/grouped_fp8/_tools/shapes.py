"""Problem shapes: from a CSV, a transformers config.json or a preset."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import _core
from .._files import read_bytes, read_json

MAX_BYTES = 4 << 20
TOKENS = (1, 16, 128, 1024, 4096, 16384)
_SEPARATORS = ",;\t| "
# Three zeros are left out: "2.000" is two in some places and two thousand in others.
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,15})([.,]00?)?")
_FAILED_FORMULA = re.compile(r"#[^\s0-9a-z][^\sa-z]*")


@dataclass(frozen=True)
class Shape:
    name: str
    G: int
    M: int
    N: int
    K: int

    def checked(self, where: str) -> "Shape":
        for letter in "MNKG":
            if not 0 < getattr(self, letter) < 2**31:
                raise ValueError(f"{where}: {letter.lower()} must be from 1 to 2^31 - 1, got {getattr(self, letter)}")
        _core.Problem(
            where.encode(errors="replace").decode(), "stacked", self.M, self.N, self.K, self.G, "rowwise", False
        )
        return self


@dataclass(frozen=True)
class Experts:
    """One layer's gated experts, or the share of them on one GPU."""

    name: str
    count: int
    top_k: int
    hidden: int
    intermediate: int

    def sharded(self, tp: int = 1, ep: int = 1) -> "Experts":
        """Expert parallelism leaves the rows as they are: each GPU receives as many as it sends."""
        if self.intermediate % tp or self.count % ep:
            raise ValueError(
                f"{self.name}: tp must divide the experts' width ({self.intermediate}) and ep their number "
                f"({self.count}), got {tp} and {ep}"
            )
        name = self.name + f"-tp{tp}" * (tp > 1) + f"-ep{ep}" * (ep > 1)
        return replace(self, name=name, count=self.count // ep, intermediate=self.intermediate // tp)

    def shapes(self, tokens: Iterable[int]) -> Iterator[Shape]:
        for count in tokens:
            rows = count * self.top_k
            yield Shape(f"{self.name}-up", self.count, rows, 2 * self.intermediate, self.hidden).checked(self.name)
            yield Shape(f"{self.name}-down", self.count, rows, self.hidden, self.intermediate).checked(self.name)


LLAMA4_SCOUT = Experts("llama4-scout", 16, 1, 5120, 8192)
LLAMA4_MAVERICK = Experts("llama4-maverick", 128, 1, 5120, 8192)
DEEPSEEK_V3 = Experts("deepseek-v3", 256, 8, 7168, 2048)
QWEN3_30B = Experts("qwen3-30b", 128, 8, 2048, 768)
QWEN3_235B = Experts("qwen3-235b", 128, 8, 4096, 1536)

_MODEL_PRESETS = {
    "llama4": (LLAMA4_SCOUT.sharded(tp=8), LLAMA4_MAVERICK.sharded(tp=8)),
    "deepseek-v3": (DEEPSEEK_V3.sharded(ep=8),),
    "qwen3": (QWEN3_30B, QWEN3_235B.sharded(ep=4)),
}
_POWERS = [1024, 2048, 4096, 8192, 16384]
_CUBE_PRESETS = {"pow2": _POWERS, "pow2_extended": sorted(_POWERS + [side * 3 // 2 for side in _POWERS])}
PRESETS = (*_MODEL_PRESETS, *_CUBE_PRESETS)


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's index, the separator that splits it into our columns, and their names."""
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if {"m", "n", "k"} <= set(names):
                for name in "mnkg":
                    if names.count(name) > 1:
                        raise ValueError(f"{path}, line {index + 1}: there are two columns named {name}")
                return index, separator, names
    raise ValueError(f"{path} has no header row with the columns m, n and k; it must be a CSV file in UTF-8")


def _is_comment(cells: list[str], names: list[str]) -> bool:
    """A leading # is not enough: spreadsheets write a failed formula as #N/A, and a row may be named #2."""
    if not cells[0].startswith("#") or any(map(_FAILED_FORMULA.fullmatch, cells)):
        return False
    return names[0] in set("mnkg") or not any(map(_WHOLE_NUMBER.fullmatch, cells))


def _shape_in_row(where: str, cells: list[str], names: list[str]) -> Shape:
    if any(cells[len(names) :]):
        raise ValueError(f"{where} has {len(cells)} cells, but the header has {len(names)}")
    row, sizes = dict(zip(names, cells, strict=False)), {"G": 1}
    for name in "mnkg" if "g" in names else "mnk":
        match = _WHOLE_NUMBER.fullmatch(row.get(name, ""))
        if not match:
            raise ValueError(f"{where}: {name} must be a whole number in plain digits, got {row.get(name, '')!r:.40}")
        sizes[name.upper()] = int(match[1])
    return Shape("", **sizes).checked(where)


def read_csv(path: Path) -> list[Shape]:
    text = read_bytes(path, MAX_BYTES).decode("utf-8-sig", errors="replace")
    lines, shapes = io.StringIO(text, newline=None).readlines(), []
    try:
        header, separator, names = _find_header(path, lines)
        reader = csv.reader(lines[header + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
        for row in reader:
            cells = [cell.strip() for cell in row]
            is_total = any(cell.lower() in ("total", "sum") for cell in cells)
            is_header = [cell.lower() for cell in cells] == names
            if any(cells) and not (_is_comment(cells, names) or is_total or is_header):
                shapes.append(_shape_in_row(f"{path}, line {header + 1 + reader.line_num}", cells, names))
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV: {error}") from None
    if not shapes:
        raise ValueError(f"{path} has a header but no shapes")
    return shapes


def _config_size(path: Path, config: dict[str, Any], *keys: str) -> int:
    for key in keys:
        value = config.get(key)
        if value is not None:
            if type(value) is not int or value < 1:
                raise ValueError(f"{path}: {key} must be a positive integer, got {value!r:.40}")
            return value
    raise ValueError(f"{path} is not a mixture-of-experts config: it has no {' or '.join(keys)}")


def read_config(path: Path) -> Experts:
    config = read_json(path, MAX_BYTES)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    return Experts(
        "experts",
        _config_size(path, config, "n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
        _config_size(path, config, "num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_k"),
        _config_size(path, config, "hidden_size"),
        _config_size(path, config, "moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
    )


def read_shapes(source: str, tokens: list[int] | None = None, tp: int = 1, ep: int = 1) -> list[Shape]:
    """`source` is a preset, a CSV, a config.json or a folder that holds one. The rest applies to models only."""
    path, preset = Path(source), source.lower()
    if preset not in PRESETS and not path.exists():
        raise ValueError(f"{source} is neither a file nor a preset ({', '.join(PRESETS)})")
    models = _MODEL_PRESETS.get(preset)
    if preset not in PRESETS and (path.is_dir() or path.suffix.lower() == ".json"):
        models = (read_config(path / "config.json" if path.is_dir() else path),)
    if models:
        return [shape for model in models for shape in model.sharded(tp, ep).shapes(tokens or TOKENS)]
    if tokens or tp > 1 or ep > 1:
        raise ValueError(f"--tokens, --tp and --ep apply to a model, but {source} gives its shapes outright")
    if preset in _CUBE_PRESETS:
        return [Shape("cube", 1, side, side, side) for side in _CUBE_PRESETS[preset]]
    return read_csv(path)
