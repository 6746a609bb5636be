"""One call's arguments, checked once."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from mambatile.runtime.arguments import expect, expect_out, require_dtype, sizes_of
from mambatile.runtime.pools import Requests
from mambatile.ssd.problem import Shape, check_heads

X_AXES = ("tokens", "heads", "headdim")
B_AXES = ("tokens", "groups", "dstate")
STATE = ("heads", "headdim", "dstate")


@dataclass(slots=True)
class PrefillProblem:
    """As `ScanProblem`, nothing changes it."""

    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    cu_seqlens: Tensor
    states: Tensor
    state_indices: Tensor | None
    has_initial_state: Tensor | None
    checkpoint_tokens: Tensor | None
    checkpoint_indices: Tensor | None
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    dt_softplus: bool
    dt_limit: tuple[float, float]
    out: Tensor | None
    initial_states: Tensor | None
    shape: Shape = field(init=False)  # of the row, with the dtype of its matmuls

    def __post_init__(self) -> None:
        x = self.x
        tokens, heads, headdim = sizes = sizes_of("x", x, X_AXES)
        device, dtype, (_, groups, dstate) = x.device, require_dtype("x", x), sizes_of("B", self.B, B_AXES)
        check_heads(heads, groups, headdim, self.A, self.D, self.dt_bias, self.dt_limit, device)
        expect("B", self.B, B_AXES, (tokens, groups, dstate), device)
        expect("C", self.C, B_AXES, (tokens, groups, dstate), device)
        expect("dt", self.dt, X_AXES[:2], (tokens, heads), device)
        if self.z is not None:
            expect("z", self.z, X_AXES, sizes, device)
        if self.out is not None:
            expect_out(self.out, X_AXES, x)
        slots = sizes_of("states", self.states, ("slots", *STATE))[0]
        expect("states", self.states, ("slots", *STATE), (slots, heads, headdim, dstate), device)
        self.requests.check(x)
        if self.initial_states is not None:
            each = (self.cu_seqlens.shape[0] - 1, heads, headdim, dstate)
            expect("initial_states", self.initial_states, ("sequences", *STATE), each, device)
        dtype = dtype if self.B.dtype == self.C.dtype == dtype else torch.float32
        self.shape = Shape(1, tokens, heads, groups, headdim, dstate, dtype, self.z is not None, 1)

    @property
    def requests(self) -> Requests:
        checkpoints = (self.checkpoint_tokens, self.checkpoint_indices)
        return Requests(self.cu_seqlens, self.states, self.state_indices, self.has_initial_state, *checkpoints)

    @property
    def is_empty(self) -> bool:
        return not (self.x.numel() and self.states.numel() and self.cu_seqlens.shape[0] > 1)
