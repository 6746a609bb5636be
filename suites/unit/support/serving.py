"""Where the tests of every operator run it."""

from contextlib import contextmanager

import pytest
import torch

import mambatile
import mambatile_reference
from mambatile_suites.core import registry

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
KERNEL_PLACES = ["interpreter", GPU]
PLACES = ["torch", *KERNEL_PLACES]


@contextmanager
def on(place, multiprocessors=132):
    """Yields the device for the tensors."""
    with mambatile.backend("torch" if place == "torch" else "cutile"):
        if place == "interpreter":
            pytest.importorskip("cuda.tile")
            with mambatile_reference.interpret(90, multiprocessors):
                yield torch.device("cpu")
        else:
            yield torch.device("cuda" if place == "gpu" else "cpu")


def inputs_of(name, device="cpu"):
    case = registry.parse_case(name)
    return registry.operator_of(case).make_inputs(case, torch.device(device))
