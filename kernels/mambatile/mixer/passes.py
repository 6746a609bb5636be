"""The layer's `cutile` backend. Besides its inputs, the forward pass keeps only the scan's output y.

The backward pass computes the convolution again, and the norm if a projection follows it. Each kernel writes its
gradient straight into its slice of the projection's, or of the convolved channels'.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from mambatile.conv1d import policy as conv
from mambatile.conv1d.problem import ConvProblem
from mambatile.mixer.composed import projected, with_mlp
from mambatile.mixer.problem import NAMES, MixerProblem, Parts
from mambatile.norm import policy as norm
from mambatile.norm.problem import NormProblem
from mambatile.ssd import backends as scan
from mambatile.ssd.backward.passes import gradients as scan_gradients
from mambatile.ssd.problem import ScanProblem

Gradients = dict[str, Any]  # by the name of the argument
OF_THE_SCAN = ("dt_bias", "A", "D", "initial_states")


def forward(problem: MixerProblem) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the output, the final states, and y if the backward pass needs it."""
    parts = problem.parts_of(problem.zxbcdt)
    scanned = _scan(problem, parts)
    y, states, _ = scan.dispatch.serving(scanned).forward(scanned)
    del scanned
    y = y.flatten(2)
    # Autograd forbids changing a function's result in place if that is a view.
    return projected(problem, _hidden(problem, parts, y)).detach(), states, y if problem.keeps_y else None


def backward(problem: MixerProblem, given: Sequence[Any], wanted: Sequence[int]) -> list[Tensor]:
    dout, dfinal, y = given
    names, layout = [NAMES[position] for position in wanted], problem.layout
    found: Gradients = {"zxbcdt": problem.zxbcdt.new_empty(problem.zxbcdt.shape)}
    parts, into = problem.parts_of(problem.zxbcdt), problem.parts_of(found["zxbcdt"])
    if problem.outproj_weight is not None:
        dout = _through_projection(problem, parts, y, dout, names, found)
    elif dout is None:
        dout = parts.z.new_zeros((*parts.z.shape[:2], layout.mlp + layout.dim))
    if layout.mlp:
        _through_mlp(parts, dout[..., : layout.mlp], into)
        dout = dout[..., layout.mlp :]
    if problem.rmsnorm_weight is not None:
        dz, dy = into.z, torch.empty_like(y)
        found["rmsnorm_weight"] = norm.gradients_into(dy, dz, _norm(problem, parts, y), dout, [1])[0]
        dout = dy
        del dy

    dxBC = parts.xBC.new_empty(parts.xBC.shape)
    slices = dict(zip("xBC", problem.operands_in(dxBC), strict=True)) | {"dt": into.dt}
    if problem.rmsnorm_weight is None:
        slices["z"] = problem.by_head(into.z)
    own = [*(name for name in OF_THE_SCAN if name in names), *slices]
    found |= zip(own, scan_gradients(_scan(problem, parts), problem.by_head(dout), dfinal, own, slices), strict=True)
    del dout

    of_filter = conv.gradients_into(into.xBC.mT, _convolution(problem, parts), dxBC.mT, None)
    found |= {"conv1d_weight": of_filter.weight, "conv1d_bias": of_filter.bias}
    return [found[name] for name in names]


def _convolution(problem: MixerProblem, parts: Parts) -> ConvProblem:
    weight, bias = problem.conv1d_weight, problem.conv1d_bias
    return ConvProblem(parts.xBC.mT, weight, bias, problem.seq_idx, None, False, problem.silu)


def _scan(problem: MixerProblem, parts: Parts) -> ScanProblem:
    """Run the convolution."""
    xBC = conv.forward(_convolution(problem, parts))[0].mT
    x, B, C = problem.operands_in(xBC.contiguous())
    z = problem.by_head(parts.z) if problem.rmsnorm_weight is None else None
    optional = (problem.D, z, problem.dt_bias, problem.initial_states, problem.seq_idx, None)
    return ScanProblem(x, parts.dt, problem.A, B, C, problem.chunk_size, *optional, True, problem.dt_limit)


def _norm(problem: MixerProblem, parts: Parts, y: Tensor) -> NormProblem:
    assert problem.rmsnorm_weight is not None
    width = problem.layout.dim // problem.ngroups
    return NormProblem(y, problem.rmsnorm_weight, None, parts.z, problem.rmsnorm_eps, width, problem.norm_before_gate)


def _hidden(problem: MixerProblem, parts: Parts, y: Tensor) -> Tensor:
    """Return what the output projection takes."""
    return with_mlp(parts, y if problem.rmsnorm_weight is None else norm.forward(_norm(problem, parts, y)))


def _through_projection(
    problem: MixerProblem, parts: Parts, y: Tensor, dout: Tensor | None, names: list[str], found: Gradients
) -> Tensor:
    weight = problem.outproj_weight
    assert weight is not None
    rows = (weight.new_zeros((*y.shape[:2], len(weight))) if dout is None else dout).flatten(0, 1)
    if "outproj_weight" in names:
        hidden = _hidden(problem, parts, y).flatten(0, 1).to(weight.dtype)
        found["outproj_weight"] = torch.mm(rows.T, hidden, out=weight.new_empty(weight.shape))  # `out` evades autocast
        del hidden
    if "outproj_bias" in names:
        found["outproj_bias"] = rows.sum(0, dtype=weight.dtype)
    dhidden = torch.mm(rows, weight, out=weight.new_empty((len(rows), weight.shape[1])))
    return torch.unflatten(dhidden, 0, y.shape[:2]).to(y.dtype)


def _through_mlp(parts: Parts, dout: Tensor, into: Parts) -> None:
    z0 = parts.z0.float()
    opening = z0.sigmoid()
    into.x0.copy_(dout * silu(z0))
    into.z0.copy_(opening * (1 + z0 * (1 - opening)) * dout * parts.x0)
