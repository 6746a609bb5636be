"""What the engines' decode step should return and keep, within the plain step's bounds at each token."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from mambatile_reference import serving
from mambatile_reference.step import steps
from mambatile_suites.core.bounds import (
    BLOCK,
    SUM_EPS,
    Compared,
    Expected,
    Judgement,
    Precision,
    judge_blocks,
    precision_of,
    together,
    unlike,
)
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.pools import out_is_written, stray_write

OUT, STATES = "The output", "The kept state"


def _over_sizes(inputs: Inputs, power: int, error: float) -> serving.Results:
    """Run the reference on each term's size to this power, without D and z.

    `error` moves A * d and a softplus's result so that the terms grow: by that much float32 may be off.
    """
    d = steps(inputs["dt"], inputs.get("dt_bias"), inputs.get("dt_softplus", False))
    off = error * inputs.get("dt_softplus", False)
    shorter = torch.where(d == off, 1e-100, d - off)  # x is divided by it, so that it acts on the decay alone
    given = {name: value for name, value in inputs.items() if name not in ("D", "z", "dt_bias", "dt_softplus")}
    given |= {name: inputs[name].float().abs() ** power for name in ("state", "B", "C")}
    x = (inputs["x"].abs() * (d.abs() + off)) ** power / shorter
    return serving.decode(**given | {"x": x, "dt": shorter, "A": inputs["A"].double() * (power - error)})


class DecodeExpectation:
    """Each result is held to its own dtype. It reads the inputs whenever it judges, so they must not change."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, x, tokens = inputs, inputs["x"], serving.step_tokens(inputs)
        self._live = tuple(map(list, zip(*(token.at for token in tokens), strict=True)))
        squares = _over_sizes(inputs, 2, 0)[0]
        (exact, self._exact), (sizes, self._sizes) = serving.decode(**inputs), _over_sizes(inputs, 1, 0)
        grown, self._grown = _over_sizes(inputs, 1, 2 * SUM_EPS)
        skip = (inputs["D"].double() * x).abs() if "D" in inputs else 0.0
        gate = silu(inputs["z"].double()).abs() if "z" in inputs else 1.0
        floor = (grown - sizes).abs() * gate + precision_of(x.dtype, False).tiny
        scales = (exact, (sizes + skip) * gate, (squares + skip**2).sqrt() * gate, floor)
        exact, size, spread, floor = (each[self._live][None] for each in scales)
        self._out = Expected(
            OUT, ("", "live token", "head", "channel"), exact, size, spread, floor, exact.new_zeros(())
        )

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        (y, pool, buffer, out), inputs, places = result, self._inputs, list(self._exact)
        fault = unlike(OUT, y, inputs["x"]) or out_is_written(y, out)
        fault = fault or stray_write("the state", pool, inputs["state"], places if buffer is None else ())
        if not fault and buffer is not None:
            fault = stray_write("draft_states", buffer, inputs["draft_states"], places, 2)
        if fault:
            return Judgement(fault)
        kept = (pool if buffer is None else buffer)[tuple(map(list, zip(*places, strict=True)))]
        eps = [precision_of(each.dtype, False).eps for each in (y, kept)]
        results = {OUT: Compared(y[self._live][None], Precision(eps[0], 1.0))}
        results[STATES] = Compared(_by_channel(kept), Precision(eps[1], 1.0))
        return together(judge_blocks(self._blocks(places, kept), results, widen).values())

    def _blocks(self, places: list[serving.Place], kept: Tensor) -> Iterator[Expected]:
        yield self._out
        count, axes = max(1, BLOCK // kept[0].numel()), ("", "channel of the kept states", "head", "dstate")
        for first in range(0, len(places), count):
            exact, size, grown = (
                _by_channel(torch.stack([states[place] for place in places[first : first + count]]))
                for states in (self._exact, self._sizes, self._grown)
            )
            floor = (grown - size).abs_() + precision_of(kept.dtype, False).tiny
            yield Expected(STATES, axes, exact, size, size, floor, exact.new_zeros(()), first * kept.shape[2])


def _by_channel(states: Tensor) -> Tensor:
    return states.transpose(1, 2).flatten(0, 1)[None]
