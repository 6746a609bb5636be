"""causal-conv1d's two functions, as they are. They need a GPU."""

import importlib
from collections.abc import Callable
from typing import Any


def original(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(importlib.import_module("causal_conv1d"), name)
    return function
