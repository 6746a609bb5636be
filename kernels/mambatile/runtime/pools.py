"""Writing rows into a pool of states with PyTorch, without reading their indices on the host."""

import torch
from torch import Tensor


def write_slots(pool: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Do `pool[indices] = rows`, but for the indices outside the pool. Neither may be empty."""
    known, slots = (indices >= 0) & (indices < len(pool)), indices.clamp(0, len(pool) - 1).long()
    # A row with no slot repeats the write of a row that has one. If none has, it writes back what was there.
    source = torch.where(known, torch.arange(len(rows), device=rows.device), known.int().argmax())
    is_known = known.view(-1, *[1] * (pool.ndim - 1))
    pool[slots[source]] = torch.where(is_known, rows.to(pool.dtype), pool[slots])[source]
