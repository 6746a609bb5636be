"""The same values in the layouts that models produce. What lies between a view's elements is NaN."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from mambatile.runtime.poison import poison_of


def slices(tensors: Sequence[Tensor], misaligned: bool = False, least_width: int = 0, leading: int = 2) -> list[Tensor]:
    """Side by side in one projection, whose first `leading` axes they share."""
    flat = [tensor.flatten(leading) for tensor in tensors]
    widths = [tensor.shape[-1] for tensor in flat]
    whole = _blank(flat[0], (*flat[0].shape[:-1], max(sum(widths), least_width)), misaligned)
    parts = zip(whole[..., : sum(widths)].split(widths, dim=-1), tensors, strict=True)
    return [part.unflatten(-1, tensor.shape[leading:]).copy_(tensor) for part, tensor in parts]


def contiguous(tensor: Tensor, misaligned: bool = False) -> Tensor:
    return _blank(tensor, tensor.shape, True).copy_(tensor) if misaligned else tensor.contiguous()


def strided(tensor: Tensor, misaligned: bool = False) -> Tensor:
    return _blank(tensor, (*tensor.shape, 2), misaligned)[..., 0].copy_(tensor)


def permuted(tensor: Tensor, misaligned: bool = False) -> Tensor:
    """Axis 1 is innermost: the tokens, for what a convolution returns."""
    axis = min(1, tensor.ndim - 1)
    return contiguous(tensor.movedim(axis, -1), misaligned).movedim(-1, axis)


def cropped(tensor: Tensor, misaligned: bool = False) -> Tensor:
    larger = [size + 1 for size in tensor.shape[:-1]] + [tensor.shape[-1] + 8]
    return _blank(tensor, larger, misaligned)[tuple(map(slice, tensor.shape))].copy_(tensor)


def expanded(tensor: Tensor, axis: int) -> Tensor:
    """Unlike the others this changes the values: all along the axis are the first."""
    return tensor.narrow(axis, 0, 1).expand_as(tensor)


BY_OPTION: dict[str, Callable[[Tensor, bool], Tensor]] = {"strided": strided, "permuted": permuted, "cropped": cropped}


def _blank(like: Tensor, sizes: Sequence[int], misaligned: bool) -> Tensor:
    filler = poison_of(like.dtype)
    return like.new_full((math.prod(sizes) + misaligned,), filler)[int(misaligned) :].view(*sizes)
