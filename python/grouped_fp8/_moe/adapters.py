"""Low-rank adapters on the experts' weights. They run beside the FP8 GEMMs, so no weight is rebuilt."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .chunks import is_over
from .rows import Picks, RoutedRows

_RANK_ALIGNMENT = 8  # torch's grouped GEMM needs rows of whole 16-byte units
# A factor that is H wide can run on tokens, against all experts' ranks at once, and so spare a copy of each token for
# each pick. That costs less up to about this many ranks a pick: an H100 multiplies so much in the time of those copies.
_MOST_RANKS_A_PICK = 768
# It also takes more small kernels, which only copies of more elements than this pay for.
_MOST_CHEAP_COPIES = 1 << 26


def unweighted_dtype(dtype: torch.dtype) -> torch.dtype:
    """For values that a routing weight has yet to multiply, which may be too large for float16 until then."""
    return torch.float32 if dtype == torch.float16 else dtype


def ends_of_all_rows(rows: RoutedRows) -> Tensor:
    """Offsets under which the last group takes the unused rows too, so that no kernel leaves them unwritten."""
    return functional.pad(rows.offs[:-1], (0, 1), value=rows.slot_of_row.shape[0])


class Adapter(NamedTuple):
    """Adds `lora_b @ lora_a` to a projection's weight."""

    is_down: bool
    lora_a: Tensor  # [G, r, K]
    lora_b: Tensor  # [G, N, r]

    def runs_on_tokens(self, picks: Picks) -> bool:
        (groups, rank, _), hidden = self.lora_a.shape, self.lora_b.shape[1] if self.is_down else self.lora_a.shape[2]
        is_short = is_over(_MOST_CHEAP_COPIES + 1, picks.ids.numel() * hidden)
        return not is_short and groups * rank <= _MOST_RANKS_A_PICK * picks.ids.shape[1]

    def _factors(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dtype = torch.bfloat16 if x.is_cuda else unweighted_dtype(x.dtype)  # on a GPU, others make the host wait
        lora_a, lora_b = self.lora_a.to(dtype), self.lora_b.to(dtype)
        if padding := -lora_a.shape[1] % _RANK_ALIGNMENT:
            lora_a, lora_b = functional.pad(lora_a, (0, 0, 0, padding)), functional.pad(lora_b, (0, padding))
        return x.to(dtype), lora_a.contiguous(), lora_b

    def _cells(self, picks: Picks, rows: RoutedRows) -> tuple[Tensor, Tensor]:
        """Each row's place among T * G pairs of a token and an expert, and whether the row is in use."""
        groups, slots = self.lora_a.shape[0], rows.slot_of_row.clamp_min(0).long()
        experts = picks.ids.flatten()[slots].clamp(0, groups - 1)
        return slots // picks.ids.shape[1] * groups + experts, rows.slot_of_row >= 0

    def on_rows(self, x: Tensor, ends: Tensor) -> Tensor:
        x, lora_a, lora_b = self._factors(x)
        reduced = functional.grouped_mm(x, lora_a.mT, offs=ends)
        return functional.grouped_mm(reduced, lora_b.contiguous().mT, offs=ends)

    def from_tokens(self, x: Tensor, picks: Picks, rows: RoutedRows, ends: Tensor) -> Tensor:
        """For each row, the product with its token."""
        (x, lora_a, lora_b), (cells, is_used) = self._factors(x), self._cells(picks, rows)
        with torch.autocast(x.device.type, enabled=False):
            every = functional.linear(x, lora_a.flatten(0, 1)).view(-1, lora_a.shape[1])
        reduced = every.index_select(0, cells).where(is_used[:, None], 0)
        return functional.grouped_mm(reduced, lora_b.contiguous().mT, offs=ends)

    def to_tokens(self, x: Tensor, picks: Picks, rows: RoutedRows, ends: Tensor) -> Tensor:
        """For each token, the weighted sum of its rows' products."""
        (x, lora_a, lora_b), (cells, is_used) = self._factors(x), self._cells(picks, rows)
        (groups, rank, _), tokens = lora_a.shape, picks.ids.shape[0]
        weights = picks.weights.flatten().index_select(0, rows.slot_of_row.clamp_min(0)).where(is_used, 0)
        reduced = (functional.grouped_mm(x, lora_a.mT, offs=ends) * weights[:, None]).to(x.dtype)
        every = reduced.new_zeros(tokens * groups, rank).index_add_(0, cells, reduced).view(tokens, groups * rank)
        with torch.autocast(x.device.type, enabled=False):
            return functional.linear(every, lora_b.transpose(0, 1).flatten(1))
