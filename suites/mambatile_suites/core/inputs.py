"""Seeded random tensors, for the inputs of any operator."""

from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]  # a call's keyword arguments

LARGE_ELEMENTS = 2**22  # past this, draw on the device: faster, but other devices get other numbers


class Draws:
    """Each tensor has a seed of its own, so that dropping one option leaves the rest unchanged."""

    def __init__(self, seed: int, device: torch.device, elements: int) -> None:
        """`elements` is the size of the case's largest tensor."""
        on_device = elements > LARGE_ELEMENTS or device.type == "meta"
        self._seed, self.device = seed, device if on_device else torch.device("cpu")

    def normal(self, name: str, *sizes: int) -> Tensor:
        return torch.randn(sizes, generator=self._generator(name), device=self.device)

    def uniform(self, name: str, *sizes: int) -> Tensor:
        return torch.rand(sizes, generator=self._generator(name), device=self.device)

    def _generator(self, name: str) -> torch.Generator | None:
        if self.device.type == "meta":
            return None
        return torch.Generator(self.device).manual_seed(self._seed * 2**16 + int.from_bytes(name.encode()) % 65521)
