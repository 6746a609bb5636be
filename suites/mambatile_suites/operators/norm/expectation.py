"""What the norm should return, from the float64 reference."""

from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from mambatile_reference.norm import norm
from mambatile_suites.core.bounds import Expected, Judgement, judge_parts, precision_of, wrong_form
from mambatile_suites.core.inputs import Inputs

AXES = ("row", "channel", "group", "")


def by_group(tensor: Tensor, width: int) -> Tensor:
    """[row, group, channel] as the bounds want it, where groups count as heads."""
    return tensor.reshape(len(tensor), -1, width, 1).transpose(1, 2)


class NormExpectation:
    def __init__(self, inputs: Inputs) -> None:
        self.x, self.width = inputs["x"], inputs.get("group_size", inputs["x"].shape[-1])
        exact = norm(**inputs)
        magnitude = exact.abs()
        if (bias := inputs["bias"]) is not None:  # which may cancel the other term
            offset = bias.double().repeat(self.x.shape[-1] // len(bias))
            offset = offset * silu(inputs["z"].double()) if inputs.get("norm_before_gate") else offset
            magnitude = (exact - offset).abs() + offset.abs()
        exact, magnitude, one = by_group(exact, self.width), by_group(magnitude, self.width), exact.new_ones(())
        self.part = Expected("The output", AXES, exact, magnitude, magnitude, one, 0 * one)

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        if fault := wrong_form("The output", result, self.x):
            return Judgement(fault)
        targets = None if other is None else [by_group(other, self.width)]
        precision = precision_of(self.x.dtype, False)
        return judge_parts([self.part], [by_group(result, self.width)], targets, [precision], widen)
