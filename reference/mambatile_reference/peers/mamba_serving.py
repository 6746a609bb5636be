"""mamba_ssm's decode step, norm and layer. Without a GPU, call them inside `triton_interpreter.mended`."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from mambatile.integrations.patching import Operators
from mambatile_reference.peers import causal_conv1d, mamba, triton_interpreter
from mambatile_reference.peers.loading import bare_packages


def selective_state_update(
    state: Tensor, x: Tensor, *, D: Tensor | None = None, dt_bias: Tensor | None = None, **others: Any
) -> Tensor:
    if D is None or dt_bias is None:  # its signature allows that, but its launcher raises TypeError
        zeros = x.new_zeros(()).expand(x.shape[1:])
        D, dt_bias = zeros if D is None else D, zeros if dt_bias is None else dt_bias
    return original("selective_state_update", "selective_state_update")(state, x, D=D, dt_bias=dt_bias, **others)


def rmsnorm_fn(x: Tensor, weight: Tensor, bias: Tensor | None, z: Tensor | None = None, **others: Any) -> Tensor:
    if len(weight) != x.shape[-1]:  # it shares a weight only among rows, so each group becomes one
        rows = (*x.shape[:-1], -1, len(weight))
        return rmsnorm_fn(x.view(rows), weight, bias, None if z is None else z.view(rows), **others).flatten(-2)
    return original("layernorm_gated", "rmsnorm_fn")(x, weight, bias, z, **others)


def layer(*args: Any, **kwargs: Any) -> Any:
    """`mamba_split_conv1d_scan_combined` itself, which needs causal-conv1d."""
    return original("ssd_combined", "mamba_split_conv1d_scan_combined")(*args, **kwargs)


def operators() -> Operators:
    """For a whole model. On a GPU they are what its users have, with causal-conv1d.

    Without a GPU they must run inside `mamba.untuned()`. The convolution is then ours, and the norm is mamba_ssm's
    PyTorch one, as its kernel costs the interpreter a block for each token.
    """
    scan, step = original("ssd_combined", "mamba_chunk_scan_combined"), original(*["selective_state_update"] * 2)
    if triton_interpreter.is_needed():
        return Operators(scan, step, original("layernorm_gated", "rms_norm_ref"))
    conv, update = map(causal_conv1d.original, ("causal_conv1d_fn", "causal_conv1d_update"))
    return Operators(scan, step, original("layernorm_gated", "rmsnorm_fn"), conv, update, layer)


@cache
def original(module: str, name: str) -> Callable[..., Tensor]:
    """A function of `mamba_ssm.ops.triton`, as it is."""
    mamba.import_kernels()
    with bare_packages("mamba_ssm"):
        function: Callable[..., Tensor] = getattr(importlib.import_module(f"mamba_ssm.ops.triton.{module}"), name)
    return function
