"""One call's arguments, and how its projection divides. The scan checks the arguments that go straight to it."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from mambatile.runtime.arguments import INTEGERS, expect, require_tensor, sizes_of

AXES = ("batch", "length", "channels")
WHOLE = (int, Integral, torch.SymInt)


class Layout(NamedTuple):
    mlp: int  # channels of each of the gated MLP's two inputs
    heads: int
    headdim: int
    groups: int
    dstate: int

    @property
    def dim(self) -> int:
        return self.heads * self.headdim

    @property
    def convolved(self) -> int:
        """The channels of x, B and C."""
        return self.dim + 2 * self.groups * self.dstate


class Parts(NamedTuple):
    """Of the projection, or of its gradient."""

    z0: Tensor
    x0: Tensor
    z: Tensor
    xBC: Tensor
    dt: Tensor


@dataclass(slots=True)
class MixerProblem:
    """As `ScanProblem`, nothing changes it."""

    zxbcdt: Tensor
    conv1d_weight: Tensor
    conv1d_bias: Tensor | None
    dt_bias: Tensor
    A: Tensor
    D: Tensor
    chunk_size: int
    initial_states: Tensor | None
    seq_idx: Tensor | None
    dt_limit: tuple[float, float]
    silu: bool
    rmsnorm_weight: Tensor | None
    rmsnorm_eps: float
    outproj_weight: Tensor | None  # in the dtype of its matmul
    outproj_bias: Tensor | None
    headdim: int | None
    ngroups: int
    norm_before_gate: bool
    layout: Layout = field(init=False)

    def __post_init__(self) -> None:
        zxbcdt = self.zxbcdt
        self.layout = layout = layout_of(zxbcdt, self.conv1d_weight, self.D, self.headdim, self.ngroups)
        if self.conv1d_bias is not None:
            expect("conv1d_bias", self.conv1d_bias, AXES[2:], (layout.convolved,), zxbcdt.device)
        if self.seq_idx is not None:
            expect("seq_idx", self.seq_idx, AXES[:2], zxbcdt.shape[:2], zxbcdt.device, INTEGERS)
        if self.rmsnorm_weight is not None:
            _check_norm(zxbcdt, layout, self.rmsnorm_weight, self.rmsnorm_eps)
        _check_projection(zxbcdt, layout, self.outproj_weight, self.outproj_bias)

    @property
    def x(self) -> Tensor:
        return self.zxbcdt

    @property
    def is_empty(self) -> bool:
        return not self.zxbcdt.numel()

    @property
    def keeps_y(self) -> bool:
        """Whether the backward pass needs the scan's output."""
        return self.rmsnorm_weight is not None or self.outproj_weight is not None

    def parts_of(self, projection: Tensor) -> Parts:
        layout = self.layout
        return Parts._make(
            projection.split_with_sizes([layout.mlp, layout.mlp, layout.dim, layout.convolved, layout.heads], 2)
        )

    def by_head(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 2, (self.layout.heads, self.layout.headdim))

    def operands_in(self, xBC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return x, B and C as the scan takes them, or their gradients."""
        layout = self.layout
        x, B, C = xBC.split_with_sizes([layout.dim, layout.groups * layout.dstate, layout.groups * layout.dstate], 2)
        by_group = (layout.groups, layout.dstate)
        return self.by_head(x), torch.unflatten(B, 2, by_group), torch.unflatten(C, 2, by_group)


NAMES = [each.name for each in fields(MixerProblem)]


def layout_of(zxbcdt: Tensor, conv1d_weight: Tensor, D: Tensor, headdim: int | None, ngroups: int) -> Layout:
    sizes = sizes_of("zxbcdt", zxbcdt, AXES)
    expect("zxbcdt", zxbcdt, AXES, sizes, zxbcdt.device)
    if require_tensor("D", D).ndim not in (1, 2) or not D.numel():
        raise ValueError(f"D has shape {tuple(D.shape)}; it must be (heads,) or (heads, headdim), and not empty.")
    heads = D.shape[0]
    if D.ndim == 2:
        if headdim is not None and headdim != D.shape[1]:
            raise ValueError(f"headdim is {headdim!r}, but D has shape {tuple(D.shape)}, which is (heads, headdim).")
        headdim = D.shape[1]
    elif not isinstance(headdim, WHOLE) or headdim < 1:
        raise ValueError(f"headdim is {headdim!r}; it must be a positive integer, as D has shape (heads,).")
    if not isinstance(ngroups, WHOLE) or ngroups < 1 or heads % ngroups:
        raise ValueError(f"ngroups is {ngroups!r}; it must be a divisor of D's {heads} heads.")

    convolved, width = taps = sizes_of("conv1d_weight", conv1d_weight, ("channels", "width"))
    expect("conv1d_weight", conv1d_weight, (), taps, zxbcdt.device)
    dim = heads * headdim
    if convolved <= dim or (convolved - dim) % (2 * ngroups) or not width:
        raise ValueError(
            f"conv1d_weight has shape {tuple(taps)}; it must be (dim + 2 * ngroups * dstate, width), "
            f"with dim={dim}, ngroups={ngroups}, and a positive dstate and width."
        )
    needed = dim + convolved + heads
    if sizes[2] < needed or (sizes[2] - needed) % 2:
        raise ValueError(
            f"zxbcdt has {sizes[2]} channels; it must have {needed} ({dim} of z, {convolved} of x, B and C, and "
            f"{heads} of dt), after an even number for the MLP."
        )
    return Layout((sizes[2] - needed) // 2, heads, headdim, ngroups, (convolved - dim) // (2 * ngroups))


def _check_norm(zxbcdt: Tensor, layout: Layout, weight: Tensor, eps: float) -> None:
    expect("rmsnorm_weight", weight, ("dim",), (layout.dim,), zxbcdt.device)
    if not isinstance(eps, (float, int)) or not 0 <= eps < math.inf:
        raise ValueError(f"rmsnorm_eps is {eps!r}; it must be a finite number, zero or more.")


def _check_projection(zxbcdt: Tensor, layout: Layout, weight: Tensor | None, bias: Tensor | None) -> None:
    if weight is None:
        if bias is not None:
            raise ValueError("outproj_weight is None, but outproj_bias needs it.")
        return
    axes, device = ("out", "mlp + dim"), zxbcdt.device
    out, _ = sizes_of("outproj_weight", weight, axes)
    expect("outproj_weight", weight, axes, (out, layout.mlp + layout.dim), device)
    if bias is not None:
        expect("outproj_bias", bias, axes[:1], (out,), device, (weight.dtype,))
