"""The tuning task of the scan's forward and backward pass together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mambatile.runtime.backends import backend
from mambatile.ssd.api import mamba_chunk_scan_combined
from mambatile.ssd.problem import Shape
from mambatile.ssd.tuning.task import ScanTask, mismatch

Answer = tuple[tuple[Tensor, Tensor], dict[str, Tensor]]  # the results, and the gradients by input
LEAVES = ("x", "dt", "A", "B", "C", "D", "z", "initial_states")
PIECE = 512  # tokens whose intermediates the reference holds at once. All workers share the GPU's memory.


@dataclass(frozen=True)
class GradientTask(ScanTask):
    def kind(self, shape: Shape) -> str:
        return shape.gradient_kind

    def inputs(self, shape: Shape, device: torch.device) -> dict[str, Any]:
        inputs, generator = super().inputs(shape, device), torch.Generator(device).manual_seed(1)
        likes = (inputs["x"], inputs["initial_states"])
        return inputs | {"cotangents": [torch.empty_like(each).normal_(generator=generator) for each in likes]}

    def call(self, function: Callable[..., Any], inputs: dict[str, Any]) -> Answer:
        leaves = {name: inputs[name].detach().requires_grad_() for name in LEAVES if inputs[name] is not None}
        arguments = inputs | leaves
        cotangents = arguments.pop("cotangents")
        with torch.enable_grad():
            out, final = function(**arguments)
        found = torch.autograd.grad((out, final), list(leaves.values()), cotangents)
        return (out.detach(), final.detach()), dict(zip(leaves, found, strict=True))

    def expected(self, inputs: dict[str, Any]) -> Answer:
        return self.call(_in_pieces, inputs)

    def fault(self, actual: Any, expected: Any) -> str | None:
        (results, found), (right_results, right) = actual, expected
        # A gradient passes through more roundings than the output, and those of the steps are sums that cancel.
        dtype, room = right["x"].dtype, {"dt": 4, "A": 8, "D": 8}
        faults = (mismatch(f"the gradient of {n}", found[n], right[n], dtype, room.get(n, 2)) for n in right)
        return super().fault(results, right_results) or next(filter(None, faults), None)


def _in_pieces(**inputs: Any) -> tuple[Tensor, Tensor]:
    def on_torch(*values: Any) -> Any:
        with backend("torch"):  # on autograd's thread too
            return mamba_chunk_scan_combined(**inputs | dict(zip(["initial_states", *names], values, strict=True)))

    names = [name for name in ("x", "dt", "B", "C", "z") if inputs[name] is not None]
    state, outs = inputs["initial_states"], []
    for pieces in zip(*(inputs[name].split(PIECE, 1) for name in names), strict=True):
        out, state = checkpoint(on_torch, state, *pieces, use_reentrant=False, preserve_rng_state=False)
        outs.append(out)
    return torch.cat(outs, 1), state
