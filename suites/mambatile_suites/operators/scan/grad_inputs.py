"""The inputs of a case of the gradients: the scan's arguments, the cotangents, and which gradients are wanted."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mambatile_suites.core import views
from mambatile_suites.core.gradients import WANTED, Harness
from mambatile_suites.core.inputs import Draws, Inputs
from mambatile_suites.operators.scan import inputs as scan_inputs
from mambatile_suites.operators.scan.grad_case import GradCase

COTANGENTS = ("dout", "dfinal_states")  # either may be absent
ZEROS = 0.04  # the share of the elements, and of the tokens
LOUD = 2.0**13


class Gradients(NamedTuple):
    """None where an input is absent, does not require grad, or got no gradient."""

    x: Tensor | None = None
    dt: Tensor | None = None
    A: Tensor | None = None
    B: Tensor | None = None
    C: Tensor | None = None
    D: Tensor | None = None
    z: Tensor | None = None
    dt_bias: Tensor | None = None
    initial_states: Tensor | None = None
    results: Any = None  # of the forward pass, detached


HARNESS = Harness(Gradients, COTANGENTS)


def make_inputs(case: GradCase, device: torch.device | str) -> Inputs:
    inputs, options = scan_inputs.values_of(case, device), case.options
    x = inputs["x"]
    draws = Draws(case.seed, x.device, x.numel())

    def cotangent(name: str, dtype: torch.dtype, *sizes: int) -> Tensor:
        return draws.normal(name, *sizes).mul_(_scale(case)).to(x.device, dtype)

    cotangents = {}
    if "stateonly" not in options:
        cotangents["dout"] = cotangent("dout", x.dtype, *x.shape)
    if options.isdisjoint({"nofinal", "outonly"}):
        cotangents["dfinal_states"] = cotangent("dfinal", torch.float32, case.batch, *x.shape[2:], case.dstate)
    for name in ("x", "B", "C", "z", "dout") if "zeros" in options else ():
        if (tensor := (inputs | cotangents).get(name)) is not None:
            for sizes in (tensor.shape, (*tensor.shape[:3], 1)):
                tensor.masked_fill_((draws.uniform(f"zeros of {name}", *sizes) < ZEROS).to(x.device), 0)
    if "padded" in options:  # no loss looks at padding, or at a state that has passed through it
        padding = (inputs["seq_idx"] < 0)[..., None, None]
        for name, tensor in cotangents.items():
            tensor.masked_fill_(padding if name == "dout" else padding[:, -1:], 0)
    laid = {name: _laid_out(tensor, case) for name, tensor in cotangents.items()}
    return scan_inputs.laid_out(inputs, case) | laid | {WANTED: case.wanted}


def _scale(case: GradCase) -> float:
    """Like a loss scale, this keeps the intermediates inside float16's range, unless the case is about leaving it."""
    if "loud" in case.options:
        return LOUD
    if "faint" in case.options:
        return 2.0**-30
    if case.dtype == "fp16":
        return 2.0**-10 if "spikes" in case.options else 2.0**-4
    return 1.0


def _laid_out(tensor: Tensor, case: GradCase) -> Tensor:
    misaligned = "dymisaligned" in case.options
    if "dysummed" in case.options:
        return views.contiguous(tensor[:1, :1, :1, :1].clone(), misaligned).expand_as(tensor)
    view = next((view for word, view in views.BY_OPTION.items() if f"dy{word}" in case.options), views.contiguous)
    laid = view(tensor, misaligned)
    return views.expanded(laid, case.seed % 4) if "dyexpanded" in case.options else laid
