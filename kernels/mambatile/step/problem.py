"""One call's arguments, checked once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mambatile.runtime.arguments import INTEGERS, expect, expect_out, require_writable, sizes_of
from mambatile.runtime.drafts import PLAIN, Drafts

STATE = ("slots", "heads", "headdim", "dstate")
RATE, HEAD = STATE[1:], STATE[1:3]
GROUP = ("groups", "dstate")
ONE, SEVERAL = ("batch",), ("batch", "tokens")


class Shape(NamedTuple):
    """What the speed of a call depends on."""

    batch: int
    heads: int
    headdim: int
    dstate: int
    state_dtype: torch.dtype
    tied: bool  # A, dt and dt_bias hold one value for each head, so a head has one decay
    tokens: int  # the most that a request has, where the host knows that, or else 1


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
    out: Tensor | None = None
    drafts: Drafts = PLAIN

    @property
    def tokens(self) -> int | None:
        """Return the size of x's axis of tokens, if it has one."""
        return self.x.shape[1] if self.x.ndim == 4 else None

    @property
    def shape(self) -> Shape:
        state, bias, (_, down, across) = self.state, self.dt_bias, self.A.stride()
        tied = not (down or across or self.dt.stride()[-1] or (bias is not None and bias.stride()[1]))
        batch, tokens, drafts = self.x.shape[0], self.tokens or 1, self.drafts
        if drafts.cu_seqlens is not None:
            batch, tokens = len(drafts.cu_seqlens) - 1, drafts.room(self.state_batch_indices) or 1
        return Shape._make((batch, *state.shape[1:], state.dtype, tied, tokens))

    @property
    def is_empty(self) -> bool:
        return not (self.x.numel() and self.state.numel() and (self.drafts is PLAIN or self.shape.batch))

    def check(self) -> None:
        state, x, dt, A, B, C, D, z, dt_bias, _, indices, out, drafts = self
        slots, heads, headdim, dstate = sizes = sizes_of("state", state, STATE)
        leading = SEVERAL if getattr(x, "ndim", 0) == 4 else ONE
        axes, group = leading + HEAD, leading + GROUP
        rows, device = sizes_of("x", x, axes)[:-2], x.device
        token = (*rows, heads, headdim)
        expect("x", x, axes, token, device)
        expect("state", state, STATE, sizes, device)
        expect("dt", dt, axes, token, device)
        expect("A", A, RATE, (heads, headdim, dstate), device)
        groups = sizes_of("B", B, group)[-2]
        if groups == 0 or heads % groups:
            raise ValueError(f"B has {groups} groups, which does not divide x's {heads} heads.")
        expect("B", B, group, (*rows, groups, dstate), device)
        expect("C", C, group, (*rows, groups, dstate), device)
        if D is not None:
            expect("D", D, HEAD, (heads, headdim), device)
        if z is not None:
            expect("z", z, axes, token, device)
        if dt_bias is not None:
            expect("dt_bias", dt_bias, HEAD, (heads, headdim), device)
        if out is not None:
            expect_out(out, axes, x)
        require_writable("state", state)
        if drafts is not PLAIN:
            drafts.check("state_batch_indices", indices, state, x, self.tokens)
            if drafts.num_accepted_tokens is not None and (indices is None or indices.ndim != 2):
                raise ValueError("num_accepted_tokens chooses a column of state_batch_indices, which has none.")
        elif indices is not None:
            expect("state_batch_indices", indices, ONE, rows[:1], device, INTEGERS)
        elif slots < rows[0]:
            raise ValueError(f"state has {slots} slots, but x has batch {rows[0]}. Each row needs a slot of its own.")


def with_heads(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """From Mamba-1's shapes, which lack the axis of heads and that of groups. Each tensor may have it or not."""

    def lifted(tensor: Any, axis: int, ndim: int) -> Any:
        return tensor.unsqueeze(axis) if isinstance(tensor, Tensor) and tensor.ndim == ndim - 1 else tensor

    axes = {
        0: (1, 4),
        1: (1, 3),
        2: (1, 3),
        3: (0, 3),
        4: (1, 3),
        5: (1, 3),
        6: (0, 2),
        7: (1, 3),
        8: (0, 2),
        11: (1, 3),
    }
    return tuple(lifted(each, *axes[place]) if place in axes else each for place, each in enumerate(arguments))
