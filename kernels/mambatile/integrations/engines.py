"""What the adapters for vLLM and SGLang share."""

import torch
from torch import Tensor

from mambatile.conv1d.api import causal_conv1d_varlen


def refuse(**options: object) -> None:
    """Raise for an engine's option that is switched on and that the kernels lack."""
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(f"{name} is set, and mambatile's kernels have no such option.")


def activation_of(activation: bool | str | None) -> str | None:
    return "silu" if activation is True else activation or None


def without(indices: Tensor | None, *paddings: int | None) -> Tensor | None:
    """Return the indices with -1 for each of these."""
    for padding in paddings:
        if indices is not None and padding is not None and padding >= 0:
            indices = indices.masked_fill(indices == padding, -1)
    return indices


def new_states(x: Tensor, B: Tensor, count: int, dtype: torch.dtype | None) -> Tensor:
    """An engine's states have the operands' dtype unless it names another."""
    return x.new_empty((count, *x.shape[-2:], B.shape[-1]), dtype=dtype or B.dtype)


def in_use(conv_state: Tensor, weight: Tensor, tokens: int) -> Tensor:
    """Return the columns that an engine uses. They come first in its slots, where causal-conv1d's come last."""
    return conv_state[..., : weight.shape[1] - 2 + tokens]


def convolve_requests(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, cu_seqlens: Tensor, slots: Tensor | None,
    has_initial_state: Tensor | None, activation: bool | str | None,
) -> Tensor:  # fmt: skip
    """x is (dim, tokens). With no `has_initial_state`, no request has one."""
    if has_initial_state is None:
        has_initial_state = cu_seqlens.new_zeros(len(cu_seqlens) - 1, dtype=torch.bool)
    pool = (cu_seqlens, in_use(states, weight, 1), slots, has_initial_state)
    return causal_conv1d_varlen(x.T, weight, bias, *pool, activation=activation_of(activation)).T
