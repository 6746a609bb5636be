"""Seeded random tensors, for the inputs of any operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mambatile_suites.core import views
from mambatile_suites.core.case import DTYPES, NamedCase

Inputs = dict[str, Any]  # a call's keyword arguments

LARGE_ELEMENTS = 2**22  # past this, draw on the device: faster, but other devices get other numbers


class Draws:
    """Each tensor has a seed of its own, so that dropping one option leaves the rest unchanged."""

    def __init__(self, seed: int, device: torch.device, elements: int) -> None:
        """`elements` is the size of the case's largest tensor."""
        on_device = elements > LARGE_ELEMENTS or device.type == "meta"
        self._seed, self.device = seed, device if on_device else torch.device("cpu")

    def normal(self, name: str, *sizes: int) -> Tensor:
        return self._drawn(torch.randn, name, sizes)

    def uniform(self, name: str, *sizes: int) -> Tensor:
        return self._drawn(torch.rand, name, sizes)

    def _drawn(self, draw: Callable[..., Tensor], name: str, sizes: tuple[int, ...]) -> Tensor:
        if self.device.type == "meta":  # where a draw has no values, and takes far longer than this
            return torch.empty(sizes, device=self.device)
        seed = self._seed * 2**16 + int.from_bytes(name.encode()) % 65521
        return draw(sizes, generator=torch.Generator(self.device).manual_seed(seed), device=self.device)


def _dtype_for(argument: str, usual: torch.dtype, case: NamedCase) -> torch.dtype:
    """Return an argument's dtype in a case. If the case mixes it, 16 and 32 bits change places, or 32 and 64."""
    if not any(argument in names for word, names in case.MIXES.items() if word in case.options):
        return usual
    if not usual.is_floating_point:
        return torch.int32 if usual == torch.int64 else torch.int64
    narrow: torch.dtype = torch.bfloat16 if case.dtype == "fp32" else getattr(torch, DTYPES[case.dtype])
    return narrow if usual == torch.float32 else torch.float32


def mixed(argument: str, tensor: Tensor, case: NamedCase) -> Tensor:
    """Return a tensor in its dtype for this case. Both dtypes then hold its values, so a cast to either is exact."""
    return tensor.to(_dtype_for(argument, tensor.dtype, case))


def placed(name: str, values: Tensor, case: NamedCase, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a tensor in a case's dtype and layout."""
    lay_out = next((view for word, view in views.BY_OPTION.items() if word in case.options), views.contiguous)
    return lay_out(mixed(name, values.to(device, dtype), case), "misaligned" in case.options)
