"""Compiling a launch for a named GPU without having one."""

import io
from collections.abc import Hashable
from typing import Any, Literal

import cuda.tile as ct
import torch
from cuda.tile import compilation

from mambatile.runtime.cute.kernels import CuteKernel, compiled_as
from mambatile.runtime.cutile_internals import constant_parameters
from mambatile.runtime.launch import Launch
from mambatile.runtime.toolchain import compile_obstacle
from mambatile.runtime.wide import is_wide

ALIGNMENT = 16  # cuTile specialises on addresses and strides in bytes, and on sizes in elements, that this divides


def export(launch: Launch, arch: int, output_format: Literal["cubin", "tileir_bytecode"]) -> bytes:
    if isinstance(launch.kernel, CuteKernel):
        return compiled_as(launch.kernel, "cubin") if output_format == "cubin" else b""  # it has no Tile IR
    if problem := compile_obstacle(arch):
        raise RuntimeError(str(problem))
    file = io.BytesIO()
    ct.compilation.export_kernel(
        launch.hinted_kernel(), [signature(launch)], file, gpu_code=f"sm_{arch}", output_format=output_format
    )
    return file.getvalue()


def cubin_key(launch: Launch) -> Hashable:
    """Return a value that two launches in this process share exactly if one cubin serves both."""
    if isinstance(launch.kernel, CuteKernel):
        return launch.kernel
    return id(launch.hinted_kernel()), repr(signature(launch))


def signature(launch: Launch) -> Any:
    """What cuTile would assume about these arguments on a GPU. Its own derivation needs the driver."""
    constraints = [
        argument if constant else _constraint(argument)
        for argument, constant in zip(launch.arguments, constant_parameters(launch.kernel), strict=True)
    ]
    return compilation.KernelSignature(constraints, compilation.CallingConvention.cutile_python_v1())


def _constraint(argument: torch.Tensor | int | float) -> Any:
    if not isinstance(argument, torch.Tensor):
        return compilation.ScalarConstraint(ct.float32 if isinstance(argument, float) else ct.int32)
    aligned = ALIGNMENT // argument.element_size()
    return compilation.ArrayConstraint(
        ct.bool_ if argument.dtype == torch.bool else getattr(ct, str(argument.dtype).removeprefix("torch.")),
        argument.ndim,
        index_dtype=ct.int64 if is_wide(argument) else ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=0 in argument.stride(),
        stride_constant=[1 if stride == 1 else None for stride in argument.stride()],
        stride_divisible_by=[1 if stride % aligned else aligned for stride in argument.stride()],
        shape_divisible_by=[1 if size % ALIGNMENT else ALIGNMENT for size in argument.shape],
        base_addr_divisible_by=1 if argument.storage_offset() % aligned else ALIGNMENT,
    )
