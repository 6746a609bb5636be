"""Other projects' scans behind mamba_ssm's signature, for `mambatile check --impl adapters:NAME` in this folder.

Each needs its own package. docs/reference.md lists what the check finds in them.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from mambatile_suites.testing import supports

POWERS_OF_2 = [2**power for power in range(3, 10)]
# Takes (tokens, ...) tensors, where each request ends, and a state for each or None. Returns y and each one's state.
Prefill = Callable[..., tuple[Tensor, Tensor]]


def as_requests(prefill: Prefill) -> Callable[..., Any]:
    """Turn an engine's prefill, which has no batch axis, into the scan: each sequence of each row is a request."""

    def scan(
        x: Tensor,
        initial_states: Tensor | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        return_final_states: bool = False,
        return_varlen_states: bool = False,
        **others: Any,
    ) -> Any:
        batch, length = x.shape[:2]
        labels = [[0] * length] * batch if seq_idx is None else seq_idx.tolist()
        runs = [(row, label, len([*run])) for row in range(batch) for label, run in itertools.groupby(labels[row])]
        ends = [0, *itertools.accumulate(tokens for _, _, tokens in runs)]
        if initial_states is not None:
            initial_states = torch.stack([initial_states[row] * (label == 0) for row, label, _ in runs])
        others |= {name: others[name].flatten(0, 1) for name in ("dt", "B", "C", "z") if name in others}
        y, states = prefill(x=x.flatten(0, 1), ends=ends, initial_states=initial_states, **others)

        by_end = dict(zip(ends[1:], states.float(), strict=True))
        results = [y.unflatten(0, (batch, length))]
        if return_final_states:
            results.append(torch.stack([by_end[(row + 1) * length] for row in range(batch)]))
        if return_varlen_states and cu_seqlens is not None:
            spans, zero = itertools.pairwise(cu_seqlens.tolist()), torch.zeros_like(by_end[length])
            results.append(torch.stack([by_end[end] if begin < end else zero for begin, end in spans]))
        return tuple(results) if len(results) > 1 else results[0]

    return scan


@supports(chunk_size=POWERS_OF_2, gradients=False)
@as_requests
def vllm(x: Tensor, ends: list[int], chunk_size: int, **others: Any) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen

    starts = [range(begin, end, chunk_size) for begin, end in itertools.pairwise(ends)]  # no chunk crosses a request
    indices = {
        "cu_seqlens": ends,
        "cu_chunk_seqlens": [*itertools.chain(*starts), len(x)],
        "last_chunk_indices": [count - 1 for count in itertools.accumulate(map(len, starts))],
        "seq_idx": [request for request, chunks in enumerate(starts) for _ in chunks],
    }
    others |= {name: x.new_tensor(values, dtype=torch.int32) for name, values in indices.items()}
    y = x.new_empty(x.shape)
    return y, mamba_chunk_scan_combined_varlen(x=x, chunk_size=chunk_size, out=y, state_dtype=torch.float32, **others)


@supports(chunk_size=POWERS_OF_2, gradients=False)
@as_requests
def sglang(x: Tensor, ends: list[int], chunk_size: int, **others: Any) -> tuple[Tensor, Tensor]:
    from sglang.kernels.ops.mamba.triton_ops.ssd_combined import mamba_chunk_scan_combined

    starts = sorted({*range(0, len(x), chunk_size), *ends[:-1]})  # of the chunks, cut where a request starts
    indices = {
        "cu_seqlens": ends,
        "chunk_indices": [start // chunk_size for start in starts],
        "chunk_offsets": [start % chunk_size for start in starts],
        "seq_idx": [[request for request, span in enumerate(itertools.pairwise(ends)) for _ in range(*span)]],
    }
    others |= {name: others[name][None] for name in ("dt", "B", "C", "z") if name in others}
    others |= {name: x.new_tensor(values, dtype=torch.int32) for name, values in indices.items()}
    x = x[None].contiguous()  # with z, it wants x and out to have the same strides
    y = torch.empty_like(x)
    states = mamba_chunk_scan_combined(
        x=x, chunk_size=chunk_size, out=y, return_varlen_states=True, state_dtype=torch.float32, **others
    )
    return y[0], states


@supports(without=["overflow"])  # d * x is formed here, in x's dtype
@as_requests
def fla(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    ends: list[int],
    initial_states: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The scan is simple gated linear attention with q = C, k = B, v = d * x and g = A * d."""
    from fla.ops.simple_gla import chunk_simple_gla

    d = dt.float() + options.get("dt_bias", 0)
    d = (softplus(d) if options.get("dt_softplus") else d).clamp(*options.get("dt_limit", (0, math.inf)))
    wide, heads = x.float(), x.shape[1]
    q, k = (each.float().repeat_interleave(heads // each.shape[1], 1) for each in (C, B))
    y, states = chunk_simple_gla(
        *(each.to(x.dtype)[None] for each in (q, k, wide * d[..., None])),
        g=(A * d)[None],
        scale=1.0,
        initial_state=None if initial_states is None else initial_states.float().mT,
        output_final_state=True,
        cu_seqlens=x.new_tensor(ends, dtype=torch.int64),
    )
    y = y[0] + options["D"].reshape(heads, -1) * wide if "D" in options else y[0]
    return (y * silu(options["z"].float()) if "z" in options else y).to(x.dtype), states.mT


def transformers(x: Tensor, **others: Any) -> Any:
    """On a CPU, or without mamba_ssm, this is its own PyTorch scan."""
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    result = mamba2_chunk_scan(x, **others)
    return (result[0].to(x.dtype), result[1]) if isinstance(result, tuple) else result.to(x.dtype)
