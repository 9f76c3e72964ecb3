"""Reading the files that users hand over."""

import json
from pathlib import Path
from typing import Any


def read_bytes(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return content


def read_json(path: Path, limit: int) -> dict[str, Any]:
    content = read_bytes(path, limit)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(document).__name__}")
    return document
