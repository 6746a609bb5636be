"""What the states of `return_varlen_states` add to the gradients.

Each is the final state of its sequence run alone, so each takes a backward pass of its own. The host has to know where
the sequences lie, and waits for the device to learn it.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mambatile.ssd.backward.passes import gradients
from mambatile.ssd.problem import ScanProblem

PER_TOKEN, SUMMED = ("x", "dt", "B"), ("A", "dt_bias", "initial_states")  # all that a state depends on


def with_sequence_ends(
    problem: ScanProblem, dout: Tensor | None, dfinal: Tensor | None, dvarlen: Tensor, names: Sequence[str]
) -> list[Tensor]:
    """Return the gradients of the inputs with these names, from those of all three results."""
    wide = _widened(problem)
    found = gradients(wide, None if dout is None else dout.to(wide.x.dtype), dfinal, names)
    totals = dict(zip(names, found, strict=True))
    for number, tokens, alone in _sequences(wide):
        wanted = [name for name in PER_TOKEN + SUMMED if name in names and getattr(alone, name) is not None]
        for name, part in zip(wanted, gradients(alone, None, dvarlen[number, None], wanted), strict=True):
            (totals[name][:, tokens] if name in PER_TOKEN else totals[name]).add_(part)
    return [totals[name].to(getattr(problem, name).dtype) for name in names]


def _widened(problem: ScanProblem) -> ScanProblem:
    """The passes' gradients are added, and in float16 one of them may overflow where the sum fits."""
    names = (*SUMMED, "dt", *["x", "B", "C"] * (problem.x.dtype == torch.float16))
    wide: dict[str, Any] = {name: each.float() for name in names if (each := getattr(problem, name)) is not None}
    return replace(problem, **wide)


def _sequences(problem: ScanProblem) -> Iterator[tuple[int, slice, ScanProblem]]:
    """Those that are not empty, each from the state's last restart."""
    restarts = [] if problem.seq_idx is None else pad(problem.seq_idx[0], (1, 0)).diff().nonzero()[:, 0].tolist()
    for number, (begin, end) in enumerate(pairwise(problem.boundaries())):
        if begin < end:
            earlier = restarts[: bisect_left(restarts, end)]
            tokens = slice(earlier[-1] if earlier else 0, end)
            changes = {name: getattr(problem, name)[:, tokens] for name in (*PER_TOKEN, "C")}
            changes |= dict.fromkeys(["D", "z", "seq_idx", "cu_seqlens", *["initial_states"] * bool(earlier)])
            yield number, tokens, replace(problem, **changes)
