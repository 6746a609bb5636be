"""One call's arguments, checked once."""

from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from mambatile.runtime.arguments import INTEGERS, expect, require_dtype, sizes_of

X_AXES = ("batch", "length", "heads", "headdim")
B_AXES = ("batch", "length", "groups", "dstate")
STATE_AXES = ("batch", "heads", "headdim", "dstate")
PER_ROW = ("x", "dt", "B", "C", "z", "initial_states", "seq_idx")
TENSORS = (*PER_ROW, "A", "D", "dt_bias")


class Shape(NamedTuple):
    """What the speed of a call depends on."""

    batch: int
    length: int
    heads: int
    groups: int
    headdim: int
    dstate: int
    dtype: torch.dtype
    gated: bool  # z is given
    chunk_size: int  # a hint to our kernels, a parameter of the peers'

    @property
    def kind(self) -> str:
        """Return the shape as tuning records name it: without the length and the chunk size."""
        sizes = f"b{self.batch}-h{self.heads}-g{self.groups}-p{self.headdim}-n{self.dstate}"
        return f"{sizes}-{str(self.dtype).removeprefix('torch.')}{'-z' * self.gated}"

    @property
    def gradient_kind(self) -> str:
        return f"{self.kind}-grad"


class Result(NamedTuple):
    out: Tensor
    final_states: Tensor
    varlen_states: Tensor | None = None


@dataclass(slots=True)
class ScanProblem:
    """Nothing changes it. It is not frozen only because that would cost each call several microseconds."""

    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    chunk_size: int
    D: Tensor | None
    z: Tensor | None
    dt_bias: Tensor | None
    initial_states: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None  # None unless each sequence's state is wanted
    dt_softplus: bool
    dt_limit: tuple[float, float]
    shape: Shape = field(init=False)

    def __post_init__(self) -> None:
        x = self.x
        batch, length, heads, headdim = sizes = sizes_of("x", x, X_AXES)
        device, dtype = x.device, require_dtype("x", x)
        _, _, groups, dstate = sizes_of("B", self.B, B_AXES)
        if groups == 0 or heads % groups:
            raise ValueError(f"B has {groups} groups, which does not divide x's {heads} heads.")
        expect("B", self.B, B_AXES, (batch, length, groups, dstate), device, (dtype,))
        expect("C", self.C, B_AXES, (batch, length, groups, dstate), device, (dtype,))
        expect("dt", self.dt, X_AXES[:3], (batch, length, heads), device)
        expect("A", self.A, ("heads",), (heads,), device)
        if isinstance(self.D, Tensor) and self.D.ndim > 1:
            expect("D", self.D, X_AXES[2:], (heads, headdim), device)
        elif self.D is not None:
            expect("D", self.D, ("heads",), (heads,), device)
        if self.z is not None:
            expect("z", self.z, X_AXES, sizes, device)
        if self.dt_bias is not None:
            expect("dt_bias", self.dt_bias, ("heads",), (heads,), device)
        if self.initial_states is not None:
            expect("initial_states", self.initial_states, STATE_AXES, (batch, heads, headdim, dstate), device)
        if self.seq_idx is not None:
            expect("seq_idx", self.seq_idx, X_AXES[:2], (batch, length), device, INTEGERS)
        if not isinstance(self.chunk_size, (int, Integral)) or self.chunk_size < 1:
            raise ValueError(f"chunk_size is {self.chunk_size!r}; it must be a positive integer.")
        if not _is_interval(self.dt_limit):
            raise ValueError(f"dt_limit is {self.dt_limit!r}; it must be two numbers (low, high) with low <= high.")
        self.shape = Shape(batch, length, heads, groups, headdim, dstate, dtype, self.z is not None, self.chunk_size)
        if self.cu_seqlens is not None:
            self._check_boundaries(self.cu_seqlens)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape[:6]

    def boundaries(self) -> list[int]:
        """cu_seqlens, checked. On a GPU this waits for the device."""
        if self.cu_seqlens is None:
            return []
        ends: list[int] = self.cu_seqlens.tolist()
        length = self.shape.length
        if ends[0] != 0 or ends != sorted(ends) or ends[-1] > length:
            raise ValueError(f"cu_seqlens is {self.cu_seqlens}; it must rise from 0 to at most x's length, {length}.")
        if self.seq_idx is None and len(set(ends)) > 2:
            raise ValueError("cu_seqlens names several sequences, but only seq_idx restarts the state. Pass both.")
        return ends

    def _check_boundaries(self, cu_seqlens: Tensor) -> None:
        axes = ("boundaries",)
        (count,) = sizes_of("cu_seqlens", cu_seqlens, axes)
        expect("cu_seqlens", cu_seqlens, axes, (count,), self.x.device, INTEGERS)
        if self.shape.batch != 1:
            raise ValueError(f"cu_seqlens describes one packed row, but x has batch {self.shape.batch}.")
        if not count:
            raise ValueError("cu_seqlens is empty; it must start with 0.")
        if cu_seqlens.is_cpu or (self.seq_idx is None and count > 2):  # free to read, or probably a mistake
            self.boundaries()


def _is_interval(limit: object) -> bool:
    if not isinstance(limit, (tuple, list)) or len(limit) != 2:
        return False
    low, high = limit
    return isinstance(low, (float, Real)) and isinstance(high, (float, Real)) and float(low) <= float(high)  # not NaN
