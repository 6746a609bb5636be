"""Importing one module of a peer without the rest of it."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def bare_packages(*names: str) -> Iterator[None]:
    """Inside, these packages (parents first) exist without their `__init__` having run.

    They are gone again afterwards, so that the user's own import of them still gets the whole.
    """
    bare = [name for name in names if name not in sys.modules]
    try:
        for name in bare:
            spec = importlib.util.find_spec(name)
            if spec is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            sys.modules[name] = importlib.util.module_from_spec(spec)
        yield
    finally:
        for name in bare:
            sys.modules.pop(name, None)
