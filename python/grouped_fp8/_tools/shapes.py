"""Problem shapes: from a CSV, a transformers config.json or a preset."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from .. import _core
from .._files import read_bytes
from .model_config import MAX_BYTES, read_expert_sizes

TOKENS = (1, 16, 128, 1024, 4096, 16384)
_SEPARATORS = ",;\t| "
# Three zeros are left out: "2.000" is two in some places and two thousand in others.
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,15})([.,]00?)?")
# Headers are matched in lower case, with letters alone.
_GROUP_COUNT = re.compile(r"(n|no|noof|num|numof|numberof)?(local|routed)?(groups|experts)|(group|expert)count")
_MAYBE_GROUP_COUNT = re.compile(r"e|b|batch|.*(group|expert).*")
_NAME_COLUMNS = ("name", "label", "layer", "model", "shape", "description")
_FAILED_FORMULA = re.compile(r"#[^\s0-9a-z][^\sa-z]*")


def one_line(text: str) -> str:
    """A user's text without the line breaks and control codes that would upset a terminal."""
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


@dataclass(frozen=True)
class Shape:
    name: str
    G: int
    M: int
    N: int
    K: int

    @property
    def label(self) -> str:
        return one_line(f"{self.name} m={self.M} n={self.N} k={self.K} g={self.G}")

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
    """One layer's experts, or the share of them on one GPU."""

    name: str
    count: int
    top_k: int
    hidden: int
    intermediate: int
    is_gated: bool = True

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
        """The up and the down projection, at each number of tokens."""
        width = 2 * self.intermediate if self.is_gated else self.intermediate
        for count in tokens:
            rows = count * self.top_k
            yield Shape(f"{self.name}-up", self.count, rows, width, self.hidden).checked(self.name)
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


def _letters(header: str) -> str:
    return re.sub("[^a-z]", "", header)


def _with_group_column(where: str, names: list[str]) -> list[str]:
    """Renames a column such as "experts" to g, unless there is one."""
    counts = [] if "g" in names else [name for name in names if _GROUP_COUNT.fullmatch(_letters(name))]
    if len(counts) > 1:
        raise ValueError(f"{where}: {counts[0]!r:.40} and {counts[1]!r:.40} could both count the groups; name one g")
    return ["g" if name in counts else name for name in names]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's index, the separator that splits it into our columns, and their names."""
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if {"m", "n", "k"} <= set(names):
                names = _with_group_column(f"{path}, line {index + 1}", names)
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
    for name, cell in () if "g" in names else row.items():
        if _MAYBE_GROUP_COUNT.fullmatch(_letters(name)) and _WHOLE_NUMBER.fullmatch(cell) and cell != "1":
            raise ValueError(
                f"{where}: the column {name!r:.40} may count the groups. If it does, name it g; if not, add a column g"
            )
    for name in "mnkg" if "g" in names else "mnk":
        match = _WHOLE_NUMBER.fullmatch(row.get(name, ""))
        if not match:
            raise ValueError(f"{where}: {name} must be a whole number in plain digits, got {row.get(name, '')!r:.40}")
        sizes[name.upper()] = int(match[1])
    return Shape(next((row[name] for name in _NAME_COLUMNS if name in row), ""), **sizes).checked(where)


def read_csv(path: Path) -> list[Shape]:
    text = read_bytes(path, MAX_BYTES).decode("utf-8-sig", errors="replace")
    lines, shapes = io.StringIO(text, newline=None).readlines(), []
    try:
        header, separator, names = _find_header(path, lines)
        reader = csv.reader(lines[header + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
        for row in reader:
            cells = [cell.strip() for cell in row]
            is_total = any(cell.lower() in ("total", "sum") for cell in cells)
            is_header = {"m", "n", "k"} <= {cell.lower() for cell in cells}
            if any(cells) and not (_is_comment(cells, names) or is_total or is_header):
                shapes.append(_shape_in_row(f"{path}, line {header + 1 + reader.line_num}", cells, names))
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV: {error}") from None
    if not shapes:
        raise ValueError(f"{path} has a header but no shapes")
    return shapes


def read_models(source: str, tp: int = 1, ep: int = 1) -> list[Experts]:
    """The layers of a model preset, a config.json or a folder that holds one. Any other source has none."""
    path, preset = Path(source), source.lower()
    if preset not in PRESETS and not path.exists():
        raise ValueError(f"{source} is neither a file nor a preset ({', '.join(PRESETS)})")
    models = list(_MODEL_PRESETS.get(preset, ()))
    if preset not in PRESETS and (path.is_dir() or path.suffix.lower() == ".json"):
        layers = read_expert_sizes(path / "config.json" if path.is_dir() else path)
        models = [Experts(name, **asdict(sizes)) for name, sizes in layers.items()]
    return [model.sharded(tp, ep) for model in models]


def read_shapes(source: str, tokens: list[int] | None = None, tp: int = 1, ep: int = 1) -> list[Shape]:
    """`source` is a preset, a CSV, a config.json or a folder that holds one. The rest applies to models only."""
    if models := read_models(source, tp, ep):
        return [shape for model in models for shape in model.shapes(tokens or TOKENS)]
    if tokens or tp > 1 or ep > 1:
        raise ValueError(f"--tokens, --tp and --ep apply to a model, but {source} gives its shapes outright")
    if source.lower() in _CUBE_PRESETS:
        return [Shape("cube", 1, side, side, side) for side in _CUBE_PRESETS[source.lower()]]
    return read_csv(Path(source))
