"""Tuning files: reading them, adding to them, and handing them to the planner."""

import fcntl
import json
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from .. import _core
from .._files import read_json

FORMAT = 1
MAX_BYTES = 16 << 20
_FIELDS = {
    **dict.fromkeys(("gpu", "recipe", "layout", "config"), str),
    **dict.fromkeys(("m", "n", "k", "g", "tokens"), int),
    "fast_accum": bool,
}
_RULES = {str: "printable text", int: "a whole number under 2^31", bool: "true or false"}

Entry = dict[str, Any]


def problem_of(entry: Entry, where: str = "tune") -> _core.Problem:
    problem = _core.Problem(where, *(entry[field] for field in ("layout", "m", "n", "k", "g", "recipe", "fast_accum")))
    problem.gates = entry.get("gate", False)
    return problem


def _check_entry(entry: object, where: str) -> None:
    if not isinstance(entry, dict):
        raise ValueError(f"{where} must be an object, got {entry!r:.60}")
    for field, kind in _FIELDS.items():
        if field not in entry:
            raise ValueError(f"{where} has no {field!r}")
        value = entry[field]
        if type(value) is not kind or not (entry[field].isprintable() if kind is str else 0 <= entry[field] < 2**31):
            raise ValueError(f"{where}: {field} must be {_RULES[kind]}, got {value!r:.60}")
    if type(entry.get("gate", False)) is not bool:
        raise ValueError(f"{where}: gate must be {_RULES[bool]}, got {entry['gate']!r:.60}")
    problem_of(entry, where.encode(errors="replace").decode())


def read_entries(path: Path) -> list[Entry]:
    document = read_json(path, MAX_BYTES)
    version = document.get("format")
    if type(version) is int and version > FORMAT:
        raise ValueError(f"{path} has tuning format {version}, but this release reads {FORMAT}; upgrade grouped-fp8")
    if type(version) is not int or version != FORMAT or not isinstance(document.get("entries"), list):
        raise ValueError(f'{path} is not a tuning file: it needs "format": {FORMAT} and a list of "entries"')
    for number, entry in enumerate(document["entries"], 1):
        _check_entry(entry, f"{path}, entry {number}")
    return document["entries"]


def _key(entry: Entry) -> tuple[Any, ...]:
    fields = ("gpu", "recipe", "fast_accum", "layout", "g", "n", "k")
    return *(entry[field] for field in fields), problem_of(entry).bucket_rows(), entry.get("gate", False)


def save_entries(path: Path, entries: list[Entry]) -> None:
    """Merges `entries` into the file. Readers see it before or after, and other writers wait their turn."""
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # the file itself is about to be replaced
        merged = {_key(entry): entry for entry in [*(read_entries(path) if path.exists() else []), *entries]}
        lines = ",\n".join(json.dumps(merged[key]) for key in sorted(merged))
        text = f'{{"format": {FORMAT}, "entries": [\n{lines}\n]}}\n'
        if len(text) > MAX_BYTES:
            raise ValueError(f"{path} would grow past {MAX_BYTES >> 20} MiB; write to another file")
        with scratch.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            scratch.chmod(path.stat().st_mode)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
        os.close(folder)


def _gpus_in_use() -> set[str]:
    if torch.cuda.is_available():
        return {torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    return {_core.named_gpu(name).name for name in _core.GPU_NAMES}  # what plan(gpu=...) can ask about


def _is_known(entry: Entry) -> bool:
    """A gate's entry may name a plain tile, which says that the gate is faster in a pass of its own."""
    config, problems = entry["config"], (problem_of(entry), problem_of(entry | {"gate": False}))
    return config in _core.tile_names() and any(problem.accepts(config, entry["tokens"]) for problem in problems)


def _install(entries: list[Entry]) -> None:
    _core.set_tuning([(entry["gpu"], problem_of(entry), entry["config"], entry["tokens"]) for entry in entries])


def _install_usable(path: Path, entries: list[Entry]) -> int:
    gpus, usable, skipped = _gpus_in_use(), [], Counter[str]()
    for entry in entries:
        if entry["gpu"] not in gpus:
            skipped[f"for another GPU ({entry['gpu']:.60})"] += 1
        elif not _is_known(entry):
            skipped[f"with an unknown configuration ({entry['config']:.60}, {entry['tokens']} tokens)"] += 1
        else:
            usable.append(entry)
    if skipped:
        reasons = ", ".join(f"{count} {reason}" for reason, count in skipped.most_common(4))
        warnings.warn(f"{path}: skipped {skipped.total()} of {len(entries)} tuning entries: {reasons}", stacklevel=3)
    _install(usable)
    return len(usable)


def load_tuning(path: str | os.PathLike[str] | None) -> int:
    """Makes a file from `python -m grouped_fp8 tune` the process's tuning table, and says how many entries apply.

    None empties the table. A file that cannot be used raises, and leaves the table as it was.
    """
    if path is None:
        _install([])
        return 0
    return _install_usable(Path(path), read_entries(Path(path)))


def load_from_environment() -> None:
    name = os.environ.get("GROUPED_FP8_TUNING")
    if not name:
        return
    try:
        entries = read_entries(Path(name))
    except (OSError, ValueError) as error:
        raise ValueError(f"GROUPED_FP8_TUNING: {error}") from error
    if not torch.cuda.device_count():
        _install_usable(Path(name), entries)
        return
    # Asking for the GPUs' names would start CUDA on import, and break a later fork.
    _install([entry for entry in entries if _is_known(entry)])
    torch.cuda._lazy_call(lambda: _install_usable(Path(name), entries))
