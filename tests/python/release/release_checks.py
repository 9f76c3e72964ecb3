"""Opens a release's fixtures, and compares a result with the one stored there."""

from pathlib import Path

import torch

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = ["0.1.0", "0.2.0"]


def load(release, name, **options):
    return torch.load(FIXTURES / release / f"{name}.pt", **options)


def assert_same(result, expected):
    """A last bit that differs between machines can tip one FP8 rounding, and so move a single row by more."""
    errors = (result.detach().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert result.dtype == expected.dtype and errors.median() < 1e-3 and errors.max() < 0.03
