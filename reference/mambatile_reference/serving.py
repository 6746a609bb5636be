"""Prefill and speculative decoding in float64, one request after another. They share no code with the kernels.

Each takes our function's arguments and leaves them unchanged. It returns the output, with zeros for padding, and every
state that is to be written, by its place.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mambatile_reference import conv1d, scan, step

Place = tuple[int, ...]  # a slot of the pool, or a row and a token of draft_states
Results = tuple[Tensor, dict[Place, Tensor]]


class Prefix(NamedTuple):
    """A whole request, or its tokens up to a checkpoint."""

    number: int
    tokens: slice
    initial: Tensor  # the state that it starts from
    slot: int  # for the state after it; negative for none
    is_whole: bool


def prefixes(
    cu_seqlens: Tensor,
    states: Tensor,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    checkpoint_tokens: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    initial_states: Tensor | None = None,
    **_: Any,
) -> Iterator[Prefix]:
    count, zero = len(cu_seqlens) - 1, states.new_zeros(states.shape[1:])
    slots, has_state = _listed(state_indices, range(count)), _listed(has_initial_state, [True] * count)
    checkpoints = list(zip(_listed(checkpoint_tokens, []), _listed(checkpoint_indices, []), strict=True))
    for number, (begin, end) in enumerate(pairwise(cu_seqlens.tolist())):
        slot = slots[number]
        initial = initial_states[number] if initial_states is not None else states[slot] if slot >= 0 else zero
        initial = initial if has_state[number] else zero
        if begin < end:
            yield Prefix(number, slice(begin, end), initial, slot, True)
        for token, place in checkpoints:
            if begin <= token < end and place >= 0:
                yield Prefix(number, slice(begin, token + 1), initial, place, False)


def prefill(**given: Any) -> Results:
    options = {name: given[name] for name in ("A", "D", "dt_bias", "dt_softplus", "dt_limit") if name in given}

    def run(prefix: Prefix) -> tuple[Tensor, Tensor]:
        own = {name: given[name][None, prefix.tokens] for name in ("x", "dt", "B", "C", "z") if name in given}
        y, state = scan.scan(**own, **options, initial_states=prefix.initial[None])
        return y[0], state[0]

    return _by_prefix(given, run)


def conv_prefill(**given: Any) -> Results:
    x, weight, kept = given["x"], given["weight"], given["states"].shape[2]

    def run(prefix: Prefix) -> tuple[Tensor, Tensor]:
        row = torch.cat([prefix.initial.double(), x[prefix.tokens].T.double()], 1)
        y = conv1d.convolution(row[None], weight, given.get("bias"), activation=given.get("activation"))
        return y[0, :, kept:].T, row[:, row.shape[1] - kept :]

    return _by_prefix(given, run)


def _by_prefix(given: dict[str, Any], run: Callable[[Prefix], tuple[Tensor, Tensor]]) -> Results:
    y, written = torch.zeros_like(given["x"], dtype=torch.float64), dict[Place, Tensor]()
    for prefix in prefixes(**given):
        out, state = run(prefix)
        if prefix.is_whole:
            y[prefix.tokens] = out
        if prefix.slot >= 0:
            written[prefix.slot,] = state
    return y, written


class Token(NamedTuple):
    """One token of a request that is not padding."""

    row: int
    t: int
    at: Place  # in x, if its tokens come right after its batch
    slot: int  # that its request starts from
    accepted: int
    parent: int  # -1: that slot
    place: Place | None  # for the state after it


def draft_tokens(indices: Tensor | None, dst: Tensor | None, length: int | None, given: dict[str, Any]) -> list[Token]:
    """`length` is the size of x's axis of tokens, if it has one."""
    batch, padding = len(given["x"]), given.get("pad_slot_id")
    requests: list[list[Place]] = [[(b,)] if length is None else [(b, t) for t in range(length)] for b in range(batch)]
    if "cu_seqlens" in given:
        requests = [[(token,) for token in range(*span)] for span in pairwise(given["cu_seqlens"].tolist())]
    sources = _listed(indices, range(len(requests)))
    targets, trees = _listed(dst, sources), _listed(given.get("parent_tokens"), None)
    counts, found = _listed(given.get("num_accepted_tokens"), [1] * len(requests)), []
    for row, tokens in enumerate(requests):
        slot = sources[row][max(counts[row], 1) - 1] if isinstance(sources[row], list) else sources[row]
        for t, at in enumerate(tokens if slot >= 0 and slot != padding else ()):
            target = targets[row][t] if isinstance(targets[row], list) else targets[row]
            is_kept = isinstance(targets[row], list) or "draft_states" in given or t == len(tokens) - 1
            place = (target, t) if "draft_states" in given else (target,)
            parent = trees[row][t] if trees and 0 <= trees[row][t] < t else t - 1
            is_kept = is_kept and target >= 0 and target != padding
            found.append(Token(row, t, at, slot, max(counts[row], 1), parent, place if is_kept else None))
    return found


def step_tokens(given: dict[str, Any]) -> list[Token]:
    length = given["x"].shape[1] if given["x"].ndim == 4 else None
    return draft_tokens(given.get("state_batch_indices"), given.get("dst_state_batch_indices"), length, given)


def conv_tokens(given: dict[str, Any]) -> list[Token]:
    length = given["x"].shape[2] if given["x"].ndim == 3 else None
    return draft_tokens(given.get("conv_state_indices"), given.get("dst_conv_state_indices"), length, given)


def decode(**given: Any) -> Results:
    y, written, after = torch.zeros_like(given["x"], dtype=torch.float64), dict[Place, Tensor](), dict[int, Tensor]()
    options = {name: given[name] for name in ("A", "D", "dt_bias", "dt_softplus") if name in given}
    for token in step_tokens(given):
        old = given["state"][token.slot, None] if token.parent < 0 else after[token.parent]
        own = {name: given[name][token.at][None] for name in ("x", "dt", "B", "C", "z") if name in given}
        y[token.at], after[token.t] = step.step(old, **own, **options)
        if token.place:
            written[token.place] = after[token.t][0]
    return y, written


def conv_decode(**given: Any) -> Results:
    x, pool, weight = given["x"].double(), given["conv_state"].double(), given["weight"].double()
    indices, width = given.get("conv_state_indices"), weight.shape[1]
    is_window = "num_accepted_tokens" in given and (indices is None or indices.ndim == 1)
    y, written, seen = torch.zeros_like(x), dict[Place, Tensor](), dict[int, Tensor]()
    for token in conv_tokens(given):
        at = token.at if x.ndim == 2 else (token.row, slice(None), token.t)
        seen[-1] = pool[token.slot, :, token.accepted - 1 :][:, : width - 1] if is_window else pool[token.slot]
        row = seen[token.t] = torch.cat([seen[token.parent], x[at][:, None]], 1)
        total = (row[:, -width:] * weight).sum(1) + (0 if given.get("bias") is None else given["bias"].double())
        y[at] = total * torch.sigmoid(total) if given.get("activation") else total
        if token.place and is_window:  # the rest of the slot stays
            written[token.place] = torch.cat([row[:, 1:], pool[token.place][:, row.shape[1] - 1 :]], 1)
        elif token.place:
            written[token.place] = row[:, row.shape[1] - pool.shape[2] :]
    return y, written


def _listed(tensor: Tensor | None, otherwise: Any) -> Any:
    return otherwise if tensor is None else tensor.tolist()
