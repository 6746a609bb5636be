"""What the two decode steps take for speculative decoding: several tokens for each request, and a state after each."""

from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from mambatile.runtime.arguments import INTEGERS, expect, require_tensor, require_writable, sizes_of
from mambatile.runtime.sequences import count_sequences, is_readable, read_boundaries

SCHEMA = (  # of `out` and the fields of Drafts, in a registered operator
    "Tensor(b!)? out=None, Tensor? dst_indices=None, int? pad_slot_id=None, Tensor? cu_seqlens=None, "
    "Tensor? num_accepted_tokens=None, Tensor? parent_tokens=None, Tensor(c!)? draft_states=None"
)


class Draft(NamedTuple):
    """One request, as the host has read it."""

    row: int
    tokens: list[Any]  # each one's index in x, by row and token or in the packed row
    slot: int  # -1 for padding
    accepted: int
    parents: list[int]  # -1 for the first token
    stores: list[tuple[int, Tensor | None]]  # a token, and where the state after it goes; None: past the last slot


class Drafts(NamedTuple):
    dst_indices: Tensor | None = None
    pad_slot_id: int | None = None
    cu_seqlens: Tensor | None = None
    num_accepted_tokens: Tensor | None = None
    parent_tokens: Tensor | None = None
    draft_states: Tensor | None = None

    def check(self, name: str, indices: Tensor | None, pool: Tensor, x: Tensor, tokens: int | None) -> None:
        """`name` is that of the indices. `tokens` is the size of x's axis of them, if it has one."""
        dst, padding, cu_seqlens, accepted, parents, drafts = self
        batch, device = x.shape[0], x.device
        if cu_seqlens is not None:
            if tokens is not None:
                raise ValueError(f"x has shape {tuple(x.shape)}, but with cu_seqlens its tokens lie along axis 0.")
            batch = count_sequences(cu_seqlens, device)
            if is_readable(cu_seqlens):
                read_boundaries(cu_seqlens, len(x))
        if padding is not None and type(padding) is not int:
            raise TypeError(f"pad_slot_id is {type(padding).__name__}; it must be an int or None.")
        if indices is None and pool.shape[0] < batch:
            raise ValueError(f"The state has {len(pool)} slots, but x has batch {batch}. Each row needs its own slot.")

        def by_token(name: str, tensor: Tensor, least: int) -> None:
            width = max(least, sizes_of(name, tensor, ("batch", "tokens"))[1])
            expect(name, tensor, ("batch", "tokens"), (batch, width), device, INTEGERS)

        for each, slots in ((name, indices), (f"dst_{name}", dst)):
            if slots is not None and require_tensor(each, slots).ndim == 2 and drafts is None:
                by_token(each, slots, tokens or 1 if slots is self.destinations(indices) else 1)
            elif slots is not None:
                expect(each, slots, ("batch",), (batch,), device, INTEGERS)
        if accepted is not None:
            expect("num_accepted_tokens", accepted, ("batch",), (batch,), device, INTEGERS)
        if parents is not None:
            by_token("parent_tokens", parents, tokens or 1)
        if drafts is not None:
            axes = ("rows", "tokens", *(f"the state's axis {axis}" for axis in range(1, pool.ndim)))
            rows, room = sizes_of("draft_states", drafts, axes)[:2]
            expect("draft_states", drafts, axes, (rows, max(room, tokens or 1), *pool.shape[1:]), device)
            require_writable("draft_states", drafts)

    def written(self, pool: Tensor) -> Tensor:
        return pool if self.draft_states is None else self.draft_states

    def destinations(self, indices: Tensor | None) -> Tensor | None:
        return indices if self.dst_indices is None else self.dst_indices

    def room(self, indices: Tensor | None) -> int | None:
        """Return the most tokens that a request may have, if anything limits them."""
        by_token = (self.destinations(indices), self.parent_tokens, self.draft_states)
        return min((each.shape[1] for each in by_token if each is not None and each.ndim > 1), default=None)

    def listed(
        self, indices: Tensor | None, pool: Tensor, batch: int, tokens: int | None, room: int | None
    ) -> list[Draft]:
        """Return the requests that have tokens. On a GPU this waits for the device."""
        rows: list[list[Any]] = [[row] if tokens is None else [(row, t) for t in range(tokens)] for row in range(batch)]
        if self.cu_seqlens is not None:
            rows = [list(range(*span)) for span in pairwise(read_boundaries(self.cu_seqlens, batch))]

        def read(tensor: Tensor | None, otherwise: Any) -> Any:
            return otherwise if tensor is None else tensor.tolist()

        sources = read(indices, range(len(rows)))
        targets, parents = read(self.dst_indices, sources), read(self.parent_tokens, [[]] * len(rows))
        counts, found = read(self.num_accepted_tokens, [1] * len(rows)), []
        for row, own in enumerate(rows):
            slot, accepted = sources[row], max(1, counts[row])
            if isinstance(slot, list):
                slot = slot[accepted - 1] if accepted <= len(slot) else len(pool)
            slot = -1 if self._is_padding(slot) else len(pool) if room is not None and len(own) > room else slot
            given = dict(enumerate(parents[row]))
            chain = [given[t] if 0 <= given.get(t, -1) < t else t - 1 for t in range(len(own))]
            if own:
                found.append(Draft(row, own, slot, accepted, chain, self._stores(pool, targets[row], len(own))))
        return found

    def _stores(self, pool: Tensor, target: int | list[int], count: int) -> list[tuple[int, Tensor | None]]:
        drafts = self.draft_states
        if drafts is not None and isinstance(target, int):
            kept = () if self._is_padding(target) else range(min(count, drafts.shape[1]))
            return [(t, drafts[target, t] if target < len(drafts) else None) for t in kept]
        slots = [(count - 1, target)] if isinstance(target, int) else enumerate(target[:count])
        return [(t, pool[slot] if slot < len(pool) else None) for t, slot in slots if not self._is_padding(slot)]

    def _is_padding(self, slot: int) -> bool:
        return slot < 0 or slot == self.pad_slot_id


PLAIN = Drafts()


def gathered(arguments: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    """Return an operator's first so many arguments, which end in its indices, then `out`, then the rest as Drafts.

    Those are `PLAIN` itself if the call needs none. PyTorch leaves out the last arguments that have their defaults.
    """
    own, (out, *rest) = arguments[:count], arguments[count:] or (None,)
    is_plain = getattr(own[-1], "ndim", 1) != 2 and not [each for each in rest if each is not None]
    return *own, out, PLAIN if is_plain else Drafts(*rest)
