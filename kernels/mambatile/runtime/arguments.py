"""Checks of tensor arguments. They run on every call, so passing one costs a few comparisons."""

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)


def sizes_of(name: str, tensor: object, axes: tuple[str, ...]) -> torch.Size:
    """The shape of a tensor that defines these axes for the other arguments."""
    shape = (tensor if isinstance(tensor, Tensor) else require_tensor(name, tensor)).shape
    if len(shape) != len(axes):
        raise ValueError(f"{name} has shape {tuple(shape)}; it must be ({', '.join(axes)}).")
    return shape


def require_tensor(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is {type(tensor).__name__}; it must be a torch.Tensor.")
    return tensor


def require_dtype(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> torch.dtype:
    if (dtype := tensor.dtype) not in dtypes:
        raise TypeError(f"{name} has dtype {dtype}; it must be {' or '.join(map(str, dtypes))}.")
    return dtype


def expect(
    name: str,
    tensor: Tensor,
    axes: tuple[str, ...],
    sizes: tuple[int, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> None:
    """`device` is x's."""
    if isinstance(tensor, Tensor) and tensor.shape == sizes and tensor.dtype in dtypes and tensor.device == device:
        return
    if require_tensor(name, tensor).shape != sizes:
        wanted = [f"{axis}={size}" for axis, size in zip(axes, sizes, strict=True)] if axes else map(str, sizes)
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be ({', '.join(wanted)}).")
    require_dtype(name, tensor, dtypes)
    raise ValueError(f"{name} is on {tensor.device}, but x is on {device}. Move them to one device.")


def expect_out(out: Tensor, axes: tuple[str, ...], x: Tensor) -> None:
    expect("out", out, axes, x.shape, x.device, (x.dtype,))
    require_writable("out", out)


def is_same_memory(x: Tensor, out: Tensor) -> bool:
    return out is x or (out.data_ptr() == x.data_ptr() != 0 and out.stride() == x.stride())


def next_power_of_2(size: int) -> int:
    """The smallest power of two that is at least `size`, as a tile's sizes must be."""
    return 1 << (size - 1).bit_length()


def require_writable(name: str, tensor: Tensor) -> None:
    if 0 in (strides := tensor.stride()) and any(n > 1 and not s for n, s in zip(tensor.shape, strides, strict=True)):
        raise ValueError(f"{name} is an expanded view, which cannot be updated in place. Pass {name}.clone().")
