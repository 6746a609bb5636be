"""The two ways to run a model. They share the convolution and the projections, so only the scan and the norm differ."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import mambatile
import mambatile_reference
from mambatile_reference.peers import MAMBA_SSM, mamba, mamba_serving, triton_interpreter
from mambatile_suites.core.implementation import OURS

Side = Callable[[Any], AbstractContextManager[object]]


@contextmanager
def on_ours(model: Any) -> Iterator[None]:
    place = mambatile_reference.interpret() if model.device.type == "cpu" else nullcontext()
    with place, mambatile.backend("cutile"), mambatile.patch_transformers(model):
        yield


@contextmanager
def on_mamba_ssm(model: Any) -> Iterator[None]:
    """On a GPU its own autotuners choose its tiles."""
    place = mamba.untuned() if triton_interpreter.is_needed() else nullcontext()
    with place, mambatile.patch_transformers(model, mamba_serving.operators()):
        yield


SIDES: dict[str, Side] = {OURS: on_ours, MAMBA_SSM.name: on_mamba_ssm}
