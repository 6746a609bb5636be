"""One call's arguments, checked once."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)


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


class Result(NamedTuple):
    out: Tensor
    final_states: Tensor
    varlen_states: Tensor | None = None


@dataclass(frozen=True)
class Problem:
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

    @property
    def shape(self) -> Shape:
        batch, length, heads, headdim = self.x.shape
        _, _, groups, dstate = self.B.shape
        return Shape(batch, length, heads, groups, headdim, dstate, self.x.dtype, self.z is not None, self.chunk_size)

    @property
    def needs_gradients(self) -> bool:
        tensors = (self.x, self.dt, self.A, self.B, self.C, self.D, self.z, self.dt_bias, self.initial_states)
        return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)

    def __post_init__(self) -> None:
        self._expect("x", FLOATS, batch=None, length=None, heads=None, headdim=None)
        batch, length, heads, headdim = self.x.shape
        self._expect("B", (self.x.dtype,), batch=batch, length=length, groups=None, dstate=None)
        _, _, groups, dstate = self.B.shape
        if groups == 0 or heads % groups:
            raise ValueError(f"B has {groups} groups, which does not divide x's {heads} heads.")
        self._expect("C", (self.x.dtype,), batch=batch, length=length, groups=groups, dstate=dstate)
        self._expect("dt", FLOATS, batch=batch, length=length, heads=heads)
        self._expect("A", FLOATS, heads=heads)
        if isinstance(self.D, Tensor) and self.D.ndim > 1:
            self._expect("D", FLOATS, heads=heads, headdim=headdim)
        elif self.D is not None:
            self._expect("D", FLOATS, heads=heads)
        if self.z is not None:
            self._expect("z", FLOATS, batch=batch, length=length, heads=heads, headdim=headdim)
        if self.dt_bias is not None:
            self._expect("dt_bias", FLOATS, heads=heads)
        if self.initial_states is not None:
            self._expect("initial_states", FLOATS, batch=batch, heads=heads, headdim=headdim, dstate=dstate)
        if self.seq_idx is not None:
            self._expect("seq_idx", INTEGERS, batch=batch, length=length)
        if self.cu_seqlens is not None:
            self._check_sequence_ends(self.cu_seqlens)
        if not isinstance(self.chunk_size, Integral) or self.chunk_size < 1:
            raise ValueError(f"chunk_size is {self.chunk_size!r}; it must be a positive integer.")
        if not _is_interval(self.dt_limit):
            raise ValueError(f"dt_limit is {self.dt_limit!r}; it must be two numbers (low, high) with low <= high.")

    def _expect(self, name: str, dtypes: tuple[torch.dtype, ...], **sizes: int | None) -> None:
        tensor = getattr(self, name)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is {type(tensor).__name__}; it must be a torch.Tensor.")
        if tensor.ndim != len(sizes) or any(
            wanted is not None and size != wanted for size, wanted in zip(tensor.shape, sizes.values(), strict=True)
        ):
            axes = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in sizes.items())
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be ({axes}).")
        if tensor.dtype not in dtypes:
            allowed = f"x's, {dtypes[0]}" if len(dtypes) == 1 else " or ".join(map(str, dtypes))
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {allowed}.")
        if tensor.device != self.x.device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {self.x.device}. Move them to one device.")

    def _check_sequence_ends(self, cu_seqlens: Tensor) -> None:
        self._expect("cu_seqlens", INTEGERS, boundaries=None)
        batch, length = self.x.shape[:2]
        if batch != 1:
            raise ValueError(f"cu_seqlens describes one packed row, but x has batch {batch}.")
        ends = cu_seqlens.tolist()
        if not ends or ends[0] != 0 or ends != sorted(ends) or ends[-1] > length:
            raise ValueError(f"cu_seqlens is {cu_seqlens}; it must rise from 0 to at most x's length, {length}.")
        if self.seq_idx is None and len(set(ends)) > 2:
            raise ValueError("cu_seqlens names several sequences, but only seq_idx restarts the state. Pass both.")


def _is_interval(limit: object) -> bool:
    if not isinstance(limit, tuple | list) or len(limit) != 2:
        return False
    return all(isinstance(end, Real) and not math.isnan(end) for end in limit) and bool(limit[0] <= limit[1])
