"""Pools of states, and the requests of a packed row that have slots in them."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mambatile.runtime.arguments import INTEGERS, expect, require_writable, sizes_of
from mambatile.runtime.sequences import count_sequences, is_readable, read_boundaries

SCHEMA = (  # of the fields of Requests, in a registered operator
    "Tensor cu_seqlens, Tensor(a!) states, Tensor? state_indices, Tensor? has_initial_state, "
    "Tensor? checkpoint_tokens, Tensor? checkpoint_indices"
)


class Requests(NamedTuple):
    """The arguments that the scan's prefill and the convolution's share."""

    cu_seqlens: Tensor
    states: Tensor
    state_indices: Tensor | None
    has_initial_state: Tensor | None
    checkpoint_tokens: Tensor | None
    checkpoint_indices: Tensor | None

    def check(self, x: Tensor) -> None:
        """The pool's form has been checked."""
        cu_seqlens, states, slots, has_state, tokens, places = self
        count, device, axes = count_sequences(cu_seqlens, x.device), x.device, ("sequences",)
        require_writable("states", states)
        if slots is not None:
            expect("state_indices", slots, axes, (count,), device, INTEGERS)
        elif states.shape[0] < count:
            raise ValueError(f"states has {len(states)} slots, but cu_seqlens has {count} sequences. Each needs one.")
        if has_state is not None:
            expect("has_initial_state", has_state, axes, (count,), device, (torch.bool,))
        if (tokens is None) != (places is None):
            raise ValueError("checkpoint_tokens and checkpoint_indices go together, but only one is given.")
        if tokens is not None and places is not None:
            sizes = sizes_of("checkpoint_tokens", tokens, ("checkpoints",))
            expect("checkpoint_tokens", tokens, ("checkpoints",), sizes, device, INTEGERS)
            expect("checkpoint_indices", places, ("checkpoints",), sizes, device, INTEGERS)
        if is_readable(cu_seqlens):
            read_boundaries(cu_seqlens, x.shape[0])

    def listed(self, length: int) -> list["Request"]:
        """Return those that are not empty. On a GPU this waits for the device."""
        ends, count = read_boundaries(self.cu_seqlens, length), len(self.cu_seqlens) - 1
        slots = range(count) if self.state_indices is None else self.state_indices.tolist()
        has_state = [True] * count if self.has_initial_state is None else self.has_initial_state.tolist()
        wanted = [each.tolist() for each in self[4:] if each is not None]
        checkpoints = [(token, slot) for token, slot in zip(*wanted, strict=True) if 0 <= slot < len(self.states)]
        return [
            Request(
                number, begin, end, slots[number], has_state[number], [e for e in checkpoints if begin <= e[0] < end]
            )
            for number, (begin, end) in enumerate(pairwise(ends))
            if begin < end
        ]


class Request(NamedTuple):
    number: int
    begin: int
    end: int
    slot: int
    has_initial_state: bool
    checkpoints: list[tuple[int, int]]  # token, slot


def write_slots(pool: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Do `pool[indices] = rows` with no wait for the GPU, but for the indices outside the pool. None may be empty."""
    known, slots = (indices >= 0) & (indices < len(pool)), indices.clamp(0, len(pool) - 1).long()
    # A row with no slot repeats the write of a row that has one. If none has, it writes back what was there.
    source = torch.where(known, torch.arange(len(rows), device=rows.device), known.int().argmax())
    is_known = known.view(-1, *[1] * (pool.ndim - 1))
    pool[slots[source]] = torch.where(is_known, rows.to(pool.dtype), pool[slots])[source]
