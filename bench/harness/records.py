"""A run's figures, as JSON."""

import json
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import grouped_fp8 as g8

from .machine import gpu_model

Record = dict[str, Any]
Row = dict[str, Any]

RESULTS = Path(__file__).parent.parent / "results"


def default_path(ending: str) -> Path:
    return RESULTS / f"{gpu_model()}{'-triton' if g8.backend('cuda') == 'triton' else ''}{ending}"


def new_record(*distributions: str, **fields: Any) -> Record:
    """It names the GPU, and the versions of grouped-fp8, torch and `distributions`."""
    gpu = torch.cuda.get_device_name() + (" on the Triton backend" if g8.backend("cuda") == "triton" else "")
    others = {name: metadata.version(name) for name in distributions if name != "torch"}
    return {"gpu": gpu, "versions": {"grouped-fp8": g8.__version__, "torch": torch.__version__, **others}, **fields}


def save(record: Record, path: Path) -> None:
    """A run that is killed meanwhile leaves its last whole record."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(record) + "\n")
    draft.replace(path)


def load(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"bench: cannot read {path}: {error}") from None
    if not isinstance(record, dict):
        raise SystemExit(f"bench: {path} is not a benchmark's record")
    return record
