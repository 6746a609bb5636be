"""The public function through which a Mamba-2 layer trains."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mambatile.conv1d.problem import is_silu
from mambatile.mixer import composed
from mambatile.mixer.composed import Operators
from mambatile.mixer.problem import MixerProblem
from mambatile.norm.api import rmsnorm_fn
from mambatile.runtime.arguments import FLOATS, require_dtype
from mambatile.runtime.backends import TORCH, Backend, backend, cutile_obstacle
from mambatile.runtime.dispatch import Dispatcher
from mambatile.runtime.registration import Derivative
from mambatile.ssd.api import mamba_chunk_scan_combined
from mambatile.step.api import selective_state_update


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """A Mamba-2 layer after its input projection, with mamba_ssm's arguments:

        z0, x0, z, xBC, dt = split(zxbcdt)
        x, B, C            = split(activation(causal_conv1d(xBC)))
        y                  = scan(x, softplus(dt + dt_bias), A, B, C, D), gated by z and normalised in ngroups groups
        out                = linear(concatenate(silu(z0) * x0, y))

    Args:
        zxbcdt: (batch, length, 2 * mlp + 2 * dim + 2 * ngroups * dstate + heads), where dim = heads * headdim and
            mlp is whatever is left, often 0. In bfloat16, float16 or float32.
        conv1d_weight: (dim + 2 * ngroups * dstate, width).
        conv1d_bias: (dim + 2 * ngroups * dstate,).
        dt_bias, A: (heads,).
        D: (heads, headdim), or (heads,) if headdim is given.
        initial_states: (batch, heads, headdim, dstate), of the scan. The convolution starts from zeros.
        seq_idx: (batch, length). The convolution and the scan restart wherever this changes.
        activation: "silu" or its other name "swish", or None.
        rmsnorm_weight: (dim,). With None, y is only gated.
        outproj_weight: (out, mlp + dim), or None for no projection. Autocast applies to this product alone.
        outproj_bias: (out,).
        state_dtype: of the returned states, by default float32. The scan carries its state in float32 all the same.

    Returns:
        out. With return_final_states, a tuple: out, then the states (batch, heads, headdim, dstate).
    """
    if state_dtype is not None and state_dtype not in FLOATS:
        raise TypeError(f"state_dtype is {state_dtype!r}; it must be {' or '.join(map(str, FLOATS))}, or None.")
    scan = (dt_bias, A, D, chunk_size, initial_states, seq_idx, dt_limit, is_silu(activation))
    rest = (rmsnorm_weight, rmsnorm_eps, *_for_matmul(zxbcdt, outproj_weight, outproj_bias), headdim, ngroups)
    arguments = (zxbcdt, conv1d_weight, conv1d_bias, *scan, *rest, bool(norm_before_gate))
    out, states = compute(arguments, return_final_states)[:2]
    return (out, states.to(state_dtype or states.dtype)) if return_final_states else out


def compute(arguments: tuple[Any, ...], wants_states: bool) -> Any:
    """Return the output and the final states. A patch with other operators puts `on(operators)` in this one's place."""
    return dispatch(arguments[0], arguments)


def on(operators: Operators) -> Callable[[tuple[Any, ...], bool], Any]:
    return lambda arguments, wants_states: composed.forward(MixerProblem(*arguments), operators, wants_states)


def _for_matmul(zxbcdt: Any, weight: Any, bias: Any) -> tuple[Any, Any]:
    """Return the projection's weight and bias in the dtype in which `linear` would take them."""
    if not (isinstance(zxbcdt, Tensor) and isinstance(weight, Tensor)):
        return weight, bias
    kind = zxbcdt.device.type
    if zxbcdt.is_meta or not torch.is_autocast_enabled(kind):
        require_dtype("outproj_weight", weight, (require_dtype("zxbcdt", zxbcdt),))
        return weight, bias
    dtype = torch.get_autocast_dtype(kind)
    weight, bias = (e.to(dtype) if isinstance(e, Tensor) and e.dtype in FLOATS else e for e in (weight, bias))
    return weight, bias


def _on_torch(problem: MixerProblem) -> tuple[Tensor, Tensor, Tensor | None]:
    operators = Operators(mamba_chunk_scan_combined, selective_state_update, rmsnorm_fn)
    with backend(TORCH):
        out, states, y = composed.forward(problem, operators, True)
    return out.contiguous(), states, y.contiguous() if problem.keeps_y else None


def _three(problem: MixerProblem, result: tuple[Tensor, Tensor, Tensor | None]) -> tuple[Tensor, Tensor, Tensor]:
    out, states, y = result
    return out, states, problem.zxbcdt.new_empty(0) if y is None else y


def _fake(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem = MixerProblem(*arguments)
    zxbcdt, weight, layout = problem.zxbcdt, problem.outproj_weight, problem.layout
    rows, state = zxbcdt.shape[:2], (layout.heads, layout.headdim, layout.dstate)
    out = (
        zxbcdt.new_empty((*rows, layout.mlp + layout.dim)) if weight is None else weight.new_empty((*rows, len(weight)))
    )
    states = zxbcdt.new_empty((rows[0], *state), dtype=torch.float32)
    return out, states, zxbcdt.new_empty((*rows, layout.dim) if problem.keeps_y else 0)


@cache
def _cutile() -> Any:
    from mambatile.mixer import passes  # cuTile has no wheel for some platforms

    return passes


dispatch = Dispatcher(
    "mamba_split_conv1d_scan_combined",
    "Tensor zxbcdt, Tensor conv1d_weight, Tensor? conv1d_bias, Tensor? dt_bias, Tensor A, Tensor D, int chunk_size, "
    "Tensor? initial_states, Tensor? seq_idx, float[] dt_limit, bool silu, Tensor? rmsnorm_weight, float rmsnorm_eps, "
    "Tensor? outproj_weight, Tensor? outproj_bias, SymInt? headdim, SymInt ngroups, bool norm_before_gate",
    MixerProblem,
    [
        Backend[MixerProblem](
            "cutile",
            lambda problem: _cutile().forward(problem),
            lambda *given: _cutile().backward(*given),
            cutile_obstacle,
        ),
        Backend(TORCH, _on_torch),
    ],
    _fake,
    Derivative(results=2, kept=1),
    _three,
)
