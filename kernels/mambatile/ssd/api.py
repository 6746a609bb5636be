"""The public function of the scan."""

import math
from typing import Any

import torch
from torch import Tensor

from mambatile.runtime.arguments import FLOATS, require_tensor
from mambatile.runtime.sequences import labels_of, rises
from mambatile.ssd.backends import dispatch
from mambatile.ssd.problem import check_boundaries


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    """The Mamba-2 scan, with mamba_ssm's arguments. For each batch row and head:

        d    = clamp(softplus(dt[t] + dt_bias), dt_limit)
        S    = exp(A * d) * S + d * outer(x[t], B[t])
        y[t] = (S @ C[t] + D * x[t]) * silu(z[t])

    Args:
        x: (batch, length, heads, headdim), in bfloat16, float16 or float32.
        dt: (batch, length, heads).
        A: (heads,).
        B, C: (batch, length, groups, dstate). Head h reads group h // (heads / groups).
            If either has another dtype than x, the scan runs in float32.
        chunk_size: a hint. It does not change the result, and the kernels choose their own.
        D: (heads,) or (heads, headdim).
        z: as x.
        dt_bias: (heads,).
        initial_states: (batch, heads, headdim, dstate). It belongs to sequence 0.
        seq_idx: (batch, length). The state restarts at zero wherever this changes.
        cu_seqlens: (sequences + 1,), where each sequence of a single packed row begins and ends.
            It restarts the state as seq_idx does. If both are given, they must agree.
        dt_softplus: whether to apply the softplus.

    Returns:
        y, as x. With either return_ flag, a tuple: y, then the final states (batch, heads, headdim, dstate)
        in float32, then each sequence's last state (sequences, heads, headdim, dstate) in x's dtype.
    """
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("cu_seqlens is None, but return_varlen_states needs it.")
    if cu_seqlens is not None:
        check_boundaries(x, cu_seqlens, seq_idx)
        if seq_idx is None:  # the host does not wait to read cu_seqlens, so only NaN can say that it is wrong
            seq_idx = labels_of(cu_seqlens, x.shape[1])
            A = require_tensor("A", A) + torch.where(rises(cu_seqlens, x.shape[1]), 0, math.nan).to(A.dtype)
    ends, narrow = cu_seqlens if return_varlen_states else None, None
    if _are_mixed(x, B, C):
        narrow, x, B, C = x.dtype, x.float(), B.float(), C.float()
    arguments = (x, dt, A, B, C, chunk_size, D, z, dt_bias, initial_states, seq_idx, ends, bool(dt_softplus), dt_limit)
    out, final_states, varlen_states = dispatch(x, arguments)
    if narrow:
        out, varlen_states = out.to(narrow), None if ends is None else varlen_states.to(narrow)
    states = [final_states] * bool(return_final_states) + [varlen_states] * bool(return_varlen_states)
    return (out, *states) if states else out


def _are_mixed(x: object, B: object, C: object) -> bool:
    """Return whether the operands differ in dtype. What is wrong in another way is left for `ScanProblem` to name."""
    if not (isinstance(x, Tensor) and isinstance(B, Tensor) and isinstance(C, Tensor)) or x.dtype == B.dtype == C.dtype:
        return False
    return x.dtype in FLOATS and B.dtype in FLOATS and C.dtype in FLOATS
