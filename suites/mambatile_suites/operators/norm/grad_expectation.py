"""What the norm's gradients should be, from autograd through the float64 reference."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import silu

from mambatile_reference.norm import norm as reference
from mambatile_suites.core.bounds import Compared, Expected, Judgement, judge_blocks, precision_of, together, unlike
from mambatile_suites.core.gradients import Harness
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.storage import tensors_of
from mambatile_suites.operators.norm.expectation import AXES, NormExpectation, by_group


class Gradients(NamedTuple):
    x: Tensor | None
    z: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    results: Any


HARNESS = Harness(Gradients, ("dy",))


class NormGradExpectation:
    def __init__(self, inputs: Inputs) -> None:
        self.leaves = {name: inputs[name] for name in HARNESS.wanted_of(inputs)}
        self.width = inputs.get("group_size", inputs["x"].shape[-1])
        wide = inputs | {name: tensor.double() for name, tensor in tensors_of(inputs).items()}
        self.forward, self.blocks = NormExpectation(HARNESS.arguments_of(inputs)), []
        gradients = HARNESS.differentiate(reference, wide)
        for name, terms in (each for each in self._terms(wide) if each[0] in self.leaves):
            exact = getattr(gradients, name)
            exact, one = self._shaped(exact), exact.new_ones(())
            magnitude, spread = (each.sum_to_size(exact.shape) for each in (terms, terms.square()))
            self.blocks.append(Expected(f"The gradient of {name}", AXES, exact, magnitude, spread.sqrt(), one, 0 * one))

    def judge(self, result: Any, tf32: bool, other: Any = None, widen: float = 1) -> Judgement:
        if fault := self.forward.judge(Gradients(*result).results, tf32).fault:
            return Judgement(fault).during("While its inputs require grad")
        compared, others = {}, [None] * len(self.leaves) if other is None else map(self._shaped, self._given(other))
        for block, like, found, target in zip(
            self.blocks, self.leaves.values(), self._given(result), others, strict=True
        ):
            if fault := unlike(block.name, found, like):
                return Judgement(fault)
            compared[block.name] = Compared(self._shaped(found), precision_of(like.dtype, False), target)
        return together(judge_blocks(self.blocks, compared, widen).values())

    def _given(self, gradients: Any) -> list[Any]:
        return [getattr(Gradients(*gradients), name) for name in self.leaves]

    def _shaped(self, tensor: Tensor) -> Tensor:
        return by_group(tensor[None] if tensor.ndim == 1 else tensor, self.width)

    def _terms(self, inputs: Inputs) -> Iterator[tuple[str, Tensor]]:
        """For each input, the size of what each element adds to its gradient before anything cancels."""
        x, z, weight, bias, dy = (
            None if inputs.get(name) is None else self._shaped(inputs[name])
            for name in ("x", "z", "weight", "bias", "dy")
        )
        assert x is not None
        assert weight is not None
        assert dy is not None
        gate, is_last = 1.0 if z is None else silu(z).abs(), inputs.get("norm_before_gate")
        before, after = (1.0, gate) if is_last else (gate, 1.0)
        v, g = x.abs() * before, dy.abs() * after
        scale = (v.square().mean(1, keepdim=True) + inputs["eps"]).rsqrt()
        n, weighted = v * scale, g * weight.abs()
        dv = scale * (weighted + n * (weighted * n).mean(1, keepdim=True))
        yield "x", dv * before
        if z is not None:
            slope = z.sigmoid() * (1 + z.abs() * (-z).sigmoid())
            gated = dy.abs() * (n * weight.abs() + (0 if bias is None else bias.abs())) if is_last else dv * x.abs()
            yield "z", slope * gated
        yield "weight", g * n
        if bias is not None:
            yield "bias", g
