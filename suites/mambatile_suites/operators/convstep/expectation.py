"""What the convolution's decode step should return and leave in its pool, from the float64 reference."""

from typing import Any

import torch
from torch import Tensor

from mambatile_reference.conv1d import update
from mambatile_suites.core.bounds import Compared, Judgement, judge_blocks, precision_of, unlike
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.operators.conv.expectation import OUT, block_of, magnitude_of, shaped

SIGNED = ("x", "conv_state", "weight", "bias")


class ConvStepExpectation:
    """The state holds copies, and must be exact."""

    def __init__(self, inputs: Inputs) -> None:
        linear: Inputs = inputs | {"activation": None}
        self._x = inputs["x"]
        self._rows = inputs.get("conv_state_indices", torch.zeros(len(self._x), device=self._x.device)) >= 0
        (exact, pool), sums = update(**inputs), update(**linear)[0]
        terms = update(**linear | {name: inputs[name].abs() for name in SIGNED if name in inputs})[0]
        magnitude = self._live(magnitude_of(sums, terms, bool(inputs.get("activation"))))
        self._block, self._pool = block_of(OUT, self._live(exact), magnitude, magnitude), pool.to(inputs["conv_state"])

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        y, pool = result
        if fault := unlike(OUT, y, self._x):
            return Judgement(fault)
        if len(wrong := (pool != self._pool).nonzero()):
            slot, channel, token = wrong[0].tolist()
            where = f"slot {slot}, channel {channel}, token {token}"
            return Judgement(f"The state is wrong in {len(wrong)} of {pool.numel()} elements. The first is at {where}.")
        compared = Compared(shaped(self._live(y)), precision_of(y.dtype, False))
        return judge_blocks([self._block], {OUT: compared}, widen)[OUT]

    def _live(self, y: Tensor) -> Tensor:
        return y.reshape(*y.shape[:2], -1)[self._rows]
