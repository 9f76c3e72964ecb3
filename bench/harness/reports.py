"""Markdown and plots, from records."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .records import Record, Row, new_record


def table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> str:
    lines = ("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])
    return "\n".join([title, "", *lines] if title else lines)


def host_table(title: str, record: Record) -> str:
    return table(["call", "microseconds"], record["host"].items(), title) if record.get("host") else ""


def document(*parts: str) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"


def heading(record: Record) -> str:
    return ", ".join([record["gpu"], *(f"{name} {version}" for name, version in record["versions"].items())])


def describe_run(*distributions: str) -> str:
    """The heading of a run that keeps no record."""
    return heading(new_record(*distributions))


@dataclass(frozen=True)
class Rows:
    """A record's rows. `place` and the values of `columns` are format strings of a row's fields."""

    rows: list[Row]
    times: str  # the field that holds each contender's time
    place: str  # names a row in a sentence
    columns: dict[str, str]  # name it in a table

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row[self.times]))

    def distinct(self, field: str) -> list:
        return list(dict.fromkeys(row[field] for row in self.rows))

    def where(self, **fields: object) -> "Rows":
        return replace(self, rows=[row for row in self.rows if fields.items() <= row.items()])

    def speedups(self, name: str, peers: Collection[str]) -> Iterator[tuple[float, Row]]:
        """Over the fastest of the peers, in each row that has both."""
        for row in self.rows:
            times = row[self.times]
            if name in times and (theirs := [times[peer] for peer in peers if peer in times]):
                yield min(theirs) / times[name], row

    def mean_and_worst(self, name: str, peers: Collection[str]) -> list[str]:
        """Two cells, which are empty if no row has both. The mean is geometric."""
        ratios = [(ratio, self.place.format(**row)) for ratio, row in self.speedups(name, peers)]
        if not ratios:
            return ["", ""]
        return [f"{statistics.geometric_mean(ratio for ratio, _ in ratios):.2f}", "{:.2f} ({})".format(*min(ratios))]

    def by_row(self, title: str, header: Sequence[str], cells: Callable[[Row], Iterable[object]]) -> str:
        lines = ([*(column.format(**row) for column in self.columns.values()), *cells(row)] for row in self.rows)
        return table([*self.columns, *header], lines, title)

    def by_contender(self, title: str, cell: Callable[[Row, str], object], names: Sequence[str] = ()) -> str:
        names = names or self.names
        return self.by_row(title, names, lambda row: (cell(row, n) if n in row[self.times] else "" for n in names))

    def left_out(self) -> str:
        places: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for row in self.rows:
            for name, reason in row.get("left_out", {}).items():
                places[name, " ".join(reason.replace("|", "/").split())[:200]][self.place.format(**row)] = None
        lines = [[name, "; ".join(where), reason] for (name, reason), where in places.items()]
        return table(["contender", "where", "why"], lines, "Left out") if lines else ""


@contextmanager
def plotting(path: Path, size: tuple[float, float], title: str) -> Iterator[Any]:
    """Gives a figure. Its legend has each label once."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    yield figure
    marks: dict[str, Any] = {}
    for axes in figure.axes:
        for mark, label in zip(*axes.get_legend_handles_labels(), strict=True):
            marks.setdefault(label, mark)
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=len(marks), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


@dataclass(frozen=True)
class Report:
    parts: Callable[[Record], Iterable[str]]  # paragraphs and tables
    plot: Callable[[Record, Path], None] | None = None  # draws nothing for a run that lacks its peers

    def write(self, record: Record, path: Path) -> str:
        """Beside the record, which is at `path`. Returns the Markdown."""
        path.with_suffix(".md").write_text(text := document(*self.parts(record)))
        if self.plot:
            self.plot(record, path.with_suffix(".png"))
        return text
