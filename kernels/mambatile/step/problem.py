"""One call's arguments, checked once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mambatile.runtime.arguments import INTEGERS, expect, require_writable, sizes_of

STATE = ("slots", "heads", "headdim", "dstate")
TOKEN = ("batch", "heads", "headdim")
RATE, HEAD = STATE[1:], TOKEN[1:]
GROUP = ("batch", "groups", "dstate")


class Shape(NamedTuple):
    """What the speed of a call depends on."""

    batch: int
    heads: int
    headdim: int
    dstate: int
    state_dtype: torch.dtype
    tied: bool  # A, dt and dt_bias hold one value for each head, so a head has one decay


class StepProblem(NamedTuple):
    state: Tensor
    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    dt_softplus: bool
    state_batch_indices: Tensor | None

    @property
    def shape(self) -> Shape:
        state, bias, (_, down, across) = self.state, self.dt_bias, self.A.stride()
        tied = not (down or across or self.dt.stride()[2] or (bias is not None and bias.stride()[1]))
        return Shape._make((*self.x.shape, state.shape[3], state.dtype, tied))

    def with_heads(self) -> "StepProblem":
        """From Mamba-1's shapes, which lack the axis of heads and that of groups. Each tensor may have it or not."""

        def lifted(tensor: Any, axis: int, ndim: int) -> Any:
            return tensor.unsqueeze(axis) if isinstance(tensor, Tensor) and tensor.ndim == ndim - 1 else tensor

        axes = ((1, 4), (1, 3), (1, 3), (0, 3), (1, 3), (1, 3), (0, 2), (1, 3), (0, 2))
        tensors = [lifted(tensor, *where) for tensor, where in zip(self[:9], axes, strict=True)]
        return StepProblem._make((*tensors, *self[9:]))

    @property
    def is_empty(self) -> bool:
        return not (self.x.numel() and self.state.numel())

    def check(self) -> None:
        state, x, dt, A, B, C, D, z, dt_bias, _, indices = self
        slots, heads, headdim, dstate = sizes = sizes_of("state", state, STATE)
        batch, device = sizes_of("x", x, TOKEN)[0], x.device
        token = (batch, heads, headdim)
        expect("x", x, TOKEN, token, device)
        expect("state", state, STATE, sizes, device)
        expect("dt", dt, TOKEN, token, device)
        expect("A", A, RATE, (heads, headdim, dstate), device)
        groups = sizes_of("B", B, GROUP)[1]
        if groups == 0 or heads % groups:
            raise ValueError(f"B has {groups} groups, which does not divide x's {heads} heads.")
        expect("B", B, GROUP, (batch, groups, dstate), device)
        expect("C", C, GROUP, (batch, groups, dstate), device)
        if D is not None:
            expect("D", D, HEAD, (heads, headdim), device)
        if z is not None:
            expect("z", z, TOKEN, token, device)
        if dt_bias is not None:
            expect("dt_bias", dt_bias, HEAD, (heads, headdim), device)
        if indices is not None:
            expect("state_batch_indices", indices, TOKEN[:1], (batch,), device, INTEGERS)
        elif slots < batch:
            raise ValueError(f"state has {slots} slots, but x has batch {batch}. Each row needs a slot of its own.")
        require_writable("state", state)
