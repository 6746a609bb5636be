"""What prefill should return and leave in its pool. Each request is held to the scan's bounds, as a row of its own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mambatile_reference.serving import Prefix, prefixes
from mambatile_suites.core.bounds import KEPT, Compared, Judgement, coarsest, precision_of, together, unlike
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.pools import out_is_written, stray_write
from mambatile_suites.operators.prefill.requests import PER_TOKEN
from mambatile_suites.operators.scan.expectation import (
    IS_REAL,
    LEAST_CHUNK,
    OUT,
    STATE,
    Reference,
    blocks_of_scan,
    precision_of_call,
)


class _Rows:
    """Prefixes of about one length, as the rows of one call of the scan."""

    def __init__(self, inputs: Inputs, own: list[Prefix]) -> None:
        self.own, device = own, inputs["x"].device
        spans = torch.tensor([[each.tokens.start, each.tokens.stop] for each in own], device=device)
        tokens = spans[:, :1] + torch.arange(max(map(_length, own)), device=device)
        self._is_real, self._tokens = tokens < spans[:, 1:], tokens.minimum(spans[:, 1:] - 1)
        rows: Inputs = {
            name: inputs[name] for name in ("A", "D", "dt_bias", "dt_softplus", "dt_limit") if name in inputs
        }
        rows |= {name: self._of(inputs[name]) for name in PER_TOKEN if name in inputs}
        rows |= {"initial_states": torch.stack([each.initial.float() for each in own]), IS_REAL: self._is_real}
        rows |= {"chunk_size": LEAST_CHUNK, "return_final_states": True}
        self._reference = Reference(rows, partial(blocks_of_scan, rows))

    def judge(self, y: Tensor, states: Tensor, precision: Any, widen: float) -> Judgement:
        """Either all of them are whole requests or none is, and likewise with a slot."""
        first, results = self.own[0], {}
        if first.is_whole:
            results[OUT] = Compared(self._of(y), precision)
        if first.slot >= 0:
            results[STATE] = Compared(states[[each.slot for each in self.own]].transpose(1, 2), precision)
        spans = ", ".join(f"{each.tokens.start} to {each.tokens.stop - 1}" for each in self.own[:4])
        kind, more = "requests" if first.is_whole else "checkpoints", ", ..." * (len(self.own) > 4)
        found = together(self._reference.judge(results, widen).values())
        return found.during(f"With the {kind} of tokens {spans}{more} as the batch")

    def _of(self, tensor: Tensor) -> Tensor:
        return tensor[self._tokens].masked_fill_(~self._is_real.view(*self._tokens.shape, *[1] * (tensor.ndim - 1)), 0)


def _length(prefix: Prefix) -> int:
    return int(prefix.tokens.stop - prefix.tokens.start)


def _alike(found: list[Prefix], most: int) -> Iterator[list[Prefix]]:
    by_kind: dict[tuple[bool, bool, int], list[Prefix]] = {}
    for each in found:
        by_kind.setdefault((not each.is_whole, each.slot < 0, (_length(each) // 32).bit_length()), []).append(each)
    for _, own in sorted(by_kind.items()):
        yield from (own[first : first + most] for first in range(0, len(own), most))


class PrefillExpectation:
    """It reads the inputs whenever it judges, so they must not change."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, found = inputs, list(prefixes(**inputs))
        self._places = [(each.slot,) for each in found if each.slot >= 0]
        self._rows = [_Rows(inputs, own) for own in _alike(found, max(1, KEPT // inputs["states"][0].numel()))]

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        (y, states, out), before = result, self._inputs["states"]
        fault = unlike(OUT, y, self._inputs["x"]) or out_is_written(y, out)
        if fault := fault or stray_write("the pool", states, before, self._places):
            return Judgement(fault)
        # The engines pass a state from chunk to chunk in the pool's dtype.
        precision = coarsest([precision_of_call(self._inputs, tf32), precision_of(before.dtype, False)])
        found = [each.judge(y, states, precision, widen) for each in self._rows]
        return next((each for each in found if each.fault), together(found))
