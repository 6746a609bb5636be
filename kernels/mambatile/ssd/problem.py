"""One call's arguments, checked once."""

from dataclasses import dataclass, field
from numbers import Integral, Real
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from mambatile.runtime.arguments import INTEGERS, expect, require_dtype, sizes_of
from mambatile.runtime.sequences import count_sequences, is_readable, read_boundaries

X_AXES = ("batch", "length", "heads", "headdim")
B_AXES = ("batch", "length", "groups", "dstate")
STATE_AXES = ("batch", "heads", "headdim", "dstate")
PER_ROW = ("x", "dt", "B", "C", "z", "initial_states", "seq_idx")
TENSORS = (*PER_ROW, "A", "D", "dt_bias")
_tensors = attrgetter(*TENSORS)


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
    cu_seqlens: Tensor | None  # None unless each sequence's state is wanted, and only with seq_idx
    dt_softplus: bool
    dt_limit: tuple[float, float]
    shape: Shape = field(init=False)

    def __post_init__(self) -> None:
        x = self.x
        batch, length, heads, headdim = sizes = sizes_of("x", x, X_AXES)
        device, dtype = x.device, require_dtype("x", x)
        _, _, groups, dstate = sizes_of("B", self.B, B_AXES)
        check_heads(heads, groups, headdim, self.A, self.D, self.dt_bias, self.dt_limit, device)
        expect("B", self.B, B_AXES, (batch, length, groups, dstate), device, (dtype,))
        expect("C", self.C, B_AXES, (batch, length, groups, dstate), device, (dtype,))
        expect("dt", self.dt, X_AXES[:3], (batch, length, heads), device)
        if self.z is not None:
            expect("z", self.z, X_AXES, sizes, device)
        if self.initial_states is not None:
            expect("initial_states", self.initial_states, STATE_AXES, (batch, heads, headdim, dstate), device)
        if self.seq_idx is not None:
            expect("seq_idx", self.seq_idx, X_AXES[:2], (batch, length), device, INTEGERS)
        if not isinstance(self.chunk_size, (int, Integral)) or self.chunk_size < 1:
            raise ValueError(f"chunk_size is {self.chunk_size!r}; it must be a positive integer.")
        self.shape = Shape(batch, length, heads, groups, headdim, dstate, dtype, self.z is not None, self.chunk_size)
        if self.cu_seqlens is not None:
            check_boundaries(x, self.cu_seqlens, self.seq_idx)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape[:6]

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """Return those that `TENSORS` names."""
        return _tensors(self)

    def boundaries(self) -> list[int]:
        """cu_seqlens, checked. On a GPU this waits for the device."""
        return [] if self.cu_seqlens is None else _agreed_boundaries(self.cu_seqlens, self.shape.length, self.seq_idx)


def check_heads(
    heads: int, groups: int, headdim: int, A: Tensor, D: Tensor | None, dt_bias: Tensor | None, dt_limit: object,
    device: torch.device,
) -> None:  # fmt: skip
    """Check the arguments that do not depend on the tokens."""
    if groups == 0 or heads % groups:
        raise ValueError(f"B has {groups} groups, which does not divide x's {heads} heads.")
    expect("A", A, ("heads",), (heads,), device)
    if isinstance(D, Tensor) and D.ndim > 1:
        expect("D", D, X_AXES[2:], (heads, headdim), device)
    elif D is not None:
        expect("D", D, ("heads",), (heads,), device)
    if dt_bias is not None:
        expect("dt_bias", dt_bias, ("heads",), (heads,), device)
    if not _is_interval(dt_limit):
        raise ValueError(f"dt_limit is {dt_limit!r}; it must be two numbers (low, high) with low <= high.")


def check_boundaries(x: Tensor, cu_seqlens: Tensor, seq_idx: Tensor | None) -> None:
    """Check its form, and its values where they are free to read."""
    batch, length, *_ = sizes_of("x", x, X_AXES)
    count_sequences(cu_seqlens, x.device)
    if batch != 1:
        raise ValueError(f"cu_seqlens describes one packed row, but x has batch {batch}.")
    if is_readable(cu_seqlens):
        if seq_idx is not None:
            expect("seq_idx", seq_idx, X_AXES[:2], (batch, length), x.device, INTEGERS)
        _agreed_boundaries(cu_seqlens, length, seq_idx)


def _agreed_boundaries(cu_seqlens: Tensor, length: int, seq_idx: Tensor | None) -> list[int]:
    ends = read_boundaries(cu_seqlens, length)
    if seq_idx is not None:
        changes = {*(seq_idx[0, : ends[-1]].diff().nonzero()[:, 0] + 1).tolist()}
        if differing := changes ^ (set(ends) - {0, ends[-1]}):
            raise ValueError(
                f"cu_seqlens and seq_idx disagree on whether a sequence starts at token {min(differing)}. "
                "Either one is enough."
            )
    return ends


def _is_interval(limit: object) -> bool:
    if not isinstance(limit, (tuple, list)) or len(limit) != 2:
        return False
    low, high = limit
    return isinstance(low, (float, Real)) and isinstance(high, (float, Real)) and float(low) <= float(high)  # not NaN
