"""What the norm should return, from the float64 reference."""

from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from mambatile_reference.norm import norm
from mambatile_suites.core.bounds import Compared, Expected, Judgement, coarsest, judge_blocks, precision_of, unlike
from mambatile_suites.core.inputs import Inputs

OUT, AXES = "The output", ("row", "channel", "group", "")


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
        self.block = Expected(OUT, AXES, exact, magnitude, magnitude, one, 0 * one)
        self.precision = coarsest(
            precision_of(inputs[name].dtype, False) for name in "xz" if inputs.get(name) is not None
        )

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        if fault := unlike(OUT, result, self.x):
            return Judgement(fault)
        target = None if other is None else by_group(other, self.width)
        compared = Compared(by_group(result, self.width), self.precision, target)
        return judge_blocks([self.block], {OUT: compared}, widen)[OUT]
