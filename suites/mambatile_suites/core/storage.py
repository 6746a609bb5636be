"""Copying and comparing a call's tensors bit for bit, with whatever lies between the elements of a view."""

from typing import Any

import torch
from torch import Tensor

from mambatile_suites.core.inputs import Inputs


def tensors_of(inputs: Inputs) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}


def size_of(inputs: Inputs) -> int:
    """In bytes."""
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors_of(inputs).values()})


def duplicate(inputs: Inputs) -> Inputs:
    """In new memory, with the same strides, alignment and sharing."""
    tensors = tensors_of(inputs)
    copies = {storage: storage.clone() for storage in {tensor.untyped_storage() for tensor in tensors.values()}}
    return inputs | {
        name: tensor.new_empty(0).set_(copies[tensor.untyped_storage()], *_layout(tensor))
        for name, tensor in tensors.items()
    }


def overwrite(inputs: Inputs, source: Inputs) -> None:
    """Give each tensor the values of its namesake, where that has its layout."""
    for name, tensor in tensors_of(inputs).items():
        if isinstance(other := source.get(name), Tensor) and _is_laid_out_as(tensor, other):
            _bytes(tensor).copy_(_bytes(other))


def changed(inputs: Inputs, original: Inputs, writes: tuple[str, ...]) -> list[str]:
    """The arguments that differ from the original's. Among slices of one tensor, those whose own elements do."""
    pairs = {name: (tensor, original[name]) for name, tensor in tensors_of(inputs).items() if name not in writes}
    touched = [name for name, (now, was) in pairs.items() if not _is_laid_out_as(now, was) or not _equal(now, was)]
    return [name for name in touched if not same_bits(*pairs[name])] or touched


def same_bits(first: Any, second: Any) -> bool:
    """Of two results."""
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(same_bits, first, second))
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return type(first) is type(second) and bool(first == second)
    return first.dtype == second.dtype and torch.equal(bits(first), bits(second))


def bits(tensor: Tensor) -> Tensor:
    """Return it as integers, of which a NaN equals itself."""
    return tensor.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def cloned(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(cloned, result))
    return result.detach().clone() if isinstance(result, Tensor) else result


def unpacked(result: Any) -> Any:
    """Return a result in plain tuples, which cannot put any work off until they are read."""
    return tuple(map(unpacked, result)) if isinstance(result, tuple | list) else result


def distinct(tensor: Tensor) -> Tensor:
    """The view through which a tensor can be written: along an axis of stride 0 the elements are one."""
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]


def distinct_bytes(value: Any) -> int:
    """Of the tensors among nested lists and tuples. An expanded axis counts once."""
    if isinstance(value, tuple | list):
        return sum(map(distinct_bytes, value))
    return distinct(value).nbytes if isinstance(value, Tensor) else 0


def _layout(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...]]:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def _is_laid_out_as(tensor: Tensor, other: Tensor) -> bool:
    return _layout(tensor) == _layout(other) and _bytes(tensor).shape == _bytes(other).shape


def _equal(tensor: Tensor, other: Tensor) -> bool:
    return torch.equal(_bytes(tensor), _bytes(other))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
