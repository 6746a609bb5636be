"""What a convolution with a pool should return and leave there. The states are copies, and must be exact."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mambatile_reference.serving import Results
from mambatile_suites.core.bounds import Compared, Judgement, judge_blocks, precision_of, unlike
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.pools import out_is_written, stray_write
from mambatile_suites.operators.conv.expectation import OUT, block_of, magnitude_of, shaped


class PooledExpectation:
    """`written` names the arguments that hold states: the pool, and after it any that takes them in its place.

    `live` returns the part of an output that is judged, as (rows, dim, tokens).
    """

    def __init__(
        self,
        reference: Callable[..., Results],
        written: tuple[str, ...],
        live: Callable[[Tensor], Tensor],
        inputs: Inputs,
    ) -> None:
        self._x, self._live, self._before = inputs["x"], live, {name: inputs.get(name) for name in written}
        linear: Inputs = inputs | {"activation": None}
        signed = [name for name in ("x", "weight", "bias", written[0]) if inputs.get(name) is not None]
        terms = reference(**linear | {name: inputs[name].abs() for name in signed})[0]
        magnitude = live(magnitude_of(reference(**linear)[0], terms, bool(inputs.get("activation"))))
        exact, self._states = reference(**inputs)
        self._block = block_of(OUT, live(exact), magnitude, magnitude)

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        y, *pools, out = result
        if fault := unlike(OUT, y, self._x) or out_is_written(y, out):
            return Judgement(fault)
        for (name, before), after in zip(self._before.items(), pools, strict=True):
            if before is not None and (fault := self._wrong_states(name, after, before)):
                return Judgement(fault)
        if not self._block.exact.numel():
            return Judgement(None)
        compared = Compared(shaped(self._live(y)), precision_of(y.dtype, False))
        return judge_blocks([self._block], {OUT: compared}, widen)[OUT]

    def _wrong_states(self, name: str, after: Tensor, before: Tensor) -> str | None:
        places = [place for place in self._states if len(place) == before.ndim - 2]
        if (fault := stray_write(name, after, before, places, before.ndim - 2)) or not places:
            return fault
        exact = torch.stack([self._states[place] for place in places]).to(after.dtype)
        if not len(wrong := (after[tuple(zip(*places, strict=True))] != exact).nonzero()):
            return None
        number, channel, token = wrong[0].tolist()
        where = f"slot {', '.join(map(str, places[number]))}, channel {channel}, token {token}"
        return f"{name} is wrong in {len(wrong)} of {exact.numel()} elements. The first is at {where}."
