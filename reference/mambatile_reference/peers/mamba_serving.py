"""mamba_ssm's decode step and norm. They have no autotuner. Without a GPU they run under Triton's interpreter."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mambatile.integrations.patching import Operators
from mambatile_reference.peers import mamba
from mambatile_reference.peers.loading import bare_packages


def selective_state_update(
    state: Tensor, x: Tensor, *, D: Tensor | None = None, dt_bias: Tensor | None = None, **others: Any
) -> Tensor:
    if D is None or dt_bias is None:  # its signature allows that, but its launcher raises TypeError
        zeros = x.new_zeros(()).expand(x.shape[1:])
        D, dt_bias = zeros if D is None else D, zeros if dt_bias is None else dt_bias
    function = original("selective_state_update", "selective_state_update")
    if not mamba.is_interpreted():
        return function(state, x, D=D, dt_bias=dt_bias, **others)
    wide = _widened(state)
    y = _interpreted(function, x, state=wide, D=D, dt_bias=dt_bias, **others)
    state.copy_(wide)
    return y


def rmsnorm_fn(x: Tensor, weight: Tensor, bias: Tensor | None, z: Tensor | None = None, **others: Any) -> Tensor:
    if len(weight) != x.shape[-1]:  # it shares a weight only among rows, so each group becomes one
        rows = (*x.shape[:-1], -1, len(weight))
        return rmsnorm_fn(x.view(rows), weight, bias, None if z is None else z.view(rows), **others).flatten(-2)
    function = original("layernorm_gated", "rmsnorm_fn")
    if not mamba.is_interpreted():
        return function(x, weight, bias, z, **others)
    return _interpreted(function, x, weight=weight, bias=bias, z=z, **others)


def operators() -> Operators:
    """For a whole model. Without a GPU it must be float32, and run inside `mamba.untuned()`.

    The norm is then mamba_ssm's PyTorch one, as its kernel costs the interpreter a block for each token.
    """
    return Operators(
        original("ssd_combined", "mamba_chunk_scan_combined"),
        original("selective_state_update", "selective_state_update"),
        original("layernorm_gated", "rms_norm_ref" if mamba.is_interpreted() else "rmsnorm_fn"),
    )


@cache
def original(module: str, name: str) -> Callable[..., Tensor]:
    """A function of `mamba_ssm.ops.triton`, as it is."""
    mamba.import_kernels()
    with bare_packages("mamba_ssm"):
        function: Callable[..., Tensor] = getattr(importlib.import_module(f"mamba_ssm.ops.triton.{module}"), name)
    return function


def _interpreted(function: Callable[..., Tensor], x: Tensor, **others: Any) -> Tensor:
    with mamba.interpreter_mended():
        return function(x=_widened(x), **{name: _widened(value) for name, value in others.items()}).to(x.dtype)


def _widened(value: Any) -> Any:
    """The interpreter computes garbage in bfloat16."""
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
