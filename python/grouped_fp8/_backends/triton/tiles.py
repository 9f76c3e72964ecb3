"""Choosing a tile and a form of the dot for a call. Nothing is timed, and the groups' sizes are not read."""

from dataclasses import dataclass, replace

from ..._formats.storage import ceil_div

_MX = ("mxfp8", "mxfp4")


@dataclass(frozen=True)
class Tile:
    tokens: int
    features: int
    warps: int
    stages: int
    weights_first: bool = False  # as the dot's first operand, which needs 64 rows on Hopper and on sm_100
    registers: int | None = None  # a thread's limit, so that several blocks share an SM

    @property
    def name(self) -> str:
        return f"triton_{self.features}x{self.tokens}"

    @property
    def ragged_stages(self) -> int:
        """Ragged rows are masked into a further buffer. With it, the largest tile would not fit in 99 KB."""
        return self.stages - (self.tokens >= 128)


SMALL, MEDIUM, LARGE = Tile(16, 64, 4, 4, True), Tile(64, 128, 4, 3), Tile(128, 128, 8, 3)
TILES = (SMALL, MEDIUM, LARGE)
MEAN_ROWS = (8, 64, 65)  # of a group: the most for SMALL, the most for MEDIUM, and the least for LARGE


def choose_form(scaling: str, capability: int) -> str:
    """ "plain" is `tl.dot`. "scaled" is `tl.dot_scaled`, and so is "scaled_fp8", after widening FP4 to FP8."""
    if scaling in _MX and capability // 10 == 10:
        return "scaled"
    if scaling in _MX and capability // 10 == 12:
        return "scaled_fp8"
    return "scaled" if capability == 120 and scaling != "bf16" else "plain"


def choose_tile(rows: int, groups: int, scaling: str, capability: int) -> Tile:
    """For `rows` that fall on `groups` at random, or for a weight gradient's `rows` with one group."""
    mean = rows / groups
    if capability // 10 == 10 and scaling in _MX:  # its block-scaled instructions need 128 rows in the first operand
        tile = SMALL if mean <= MEAN_ROWS[0] else MEDIUM if mean <= MEAN_ROWS[1] else LARGE
        return replace(tile, features=128, weights_first=True)
    if mean <= MEAN_ROWS[0]:
        return SMALL
    if scaling in ("row", "block"):
        # These add up each stage apart, and other blocks keep the tensor cores busy meanwhile. Only Hopper has shared
        # memory for three of them.
        return replace(MEDIUM, registers=168) if capability == 90 else MEDIUM
    if mean <= MEAN_ROWS[1]:
        return MEDIUM
    return replace(LARGE, warps=4) if scaling == "row_fast" else LARGE


def most_row_tiles(rows: int, groups: int, has_slabs: bool, tile: Tile) -> int:
    if has_slabs:
        return groups * ceil_div(rows // groups, tile.tokens)
    return (rows + min(groups, rows) * (tile.tokens - 1)) // tile.tokens
