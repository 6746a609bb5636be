"""What a decode step should return and leave in its pool, from the float64 reference."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from mambatile_reference import step as reference
from mambatile_suites.core.bounds import (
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
from mambatile_suites.core.pools import stray_write


def _blocks(inputs: Inputs, rows: Tensor, slots: Tensor) -> list[Expected]:
    """The output and the state of the rows that are not padding. Their floors are absolute."""
    y, state = reference.step(**inputs)
    x, A, per_group = inputs["x"][rows].double(), inputs["A"].double(), len(inputs["A"]) // inputs["B"].shape[1]
    B, C = (inputs[name][rows].double().abs().repeat_interleave(per_group, 1)[:, :, None] for name in "BC")
    d = reference.steps(inputs["dt"], inputs.get("dt_bias"), inputs.get("dt_softplus", False))[rows, ..., None]
    kept, per_step = (A * d).exp() * inputs["state"][slots].abs(), x[..., None].abs() * B
    magnitude = kept + d.abs() * per_step
    # float32 rounds A * d, and a softplus that forms 1 + exp(dt) leaves d with the error of that sum.
    slack = 2 * SUM_EPS * (A * d).abs() * kept
    if inputs.get("dt_softplus"):
        slack += 2 * SUM_EPS * (A.abs() * kept + per_step)

    skip = (inputs["D"].double() * x).abs() if "D" in inputs else 0.0
    gate = silu(inputs["z"][rows].double()).abs() if "z" in inputs else 1.0
    terms, zero = magnitude * C, x.new_zeros(())
    scales = (terms.sum(3) + skip) * gate, (terms.square().sum(3) + skip**2).sqrt() * gate
    floor = (slack * C).sum(3) * gate + precision_of(inputs["x"].dtype, False).tiny
    exact, size, spread, floor = (each[:, None] for each in (y[rows], *scales, floor))
    out = Expected("The output", ("row", "token", "head", "channel"), exact, size, spread, floor, zero)
    slack += precision_of(inputs["state"].dtype, False).tiny
    exact, size, floor = (each.transpose(1, 2) for each in (state[slots], magnitude, slack))
    return [out, Expected("The state", ("row", "channel", "head", "dstate"), exact, size, size, floor, zero)]


class StepExpectation:
    """Each result is held to its own dtype: a float32 state may lose nothing to a bfloat16 x."""

    def __init__(self, inputs: Inputs) -> None:
        self.x, self.before = inputs["x"], inputs["state"].clone()
        slots = inputs.get("state_batch_indices", torch.arange(len(self.x), device=self.x.device)).long()
        self.rows, self.slots = slots >= 0, slots[slots >= 0]
        self.blocks = _blocks(inputs, self.rows, self.slots)
        dtypes = [inputs[name].dtype for name in "xz" if name in inputs], [self.before.dtype]
        self.precisions = [Precision(max(precision_of(dtype, False).eps for dtype in each), 1.0) for each in dtypes]

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        y, state = result
        named = [(slot,) for slot in self.slots.tolist()]
        if fault := unlike("The output", y, self.x) or stray_write("the state", state, self.before, named):
            return Judgement(fault)
        compared = map(Compared, self._live(result), self.precisions, self._live(other) if other else [None] * 2)
        by_name = {block.name: each for block, each in zip(self.blocks, compared, strict=True)}
        return together(judge_blocks(self.blocks, by_name, widen).values())

    def _live(self, result: tuple[Tensor, Tensor]) -> list[Tensor]:
        return [result[0][self.rows, None], result[1][self.slots].transpose(1, 2)]
