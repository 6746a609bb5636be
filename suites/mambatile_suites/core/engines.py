"""vLLM and SGLang as implementations of the serving operators."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mambatile_reference.peers import engines
from mambatile_reference.peers.engine_calls import CALLS
from mambatile_suites.core.implementation import Autotuner, Function, Implementation, Language, Role, as_it_is
from mambatile_suites.core.markers import Prepared
from mambatile_suites.core.supports import Supports


def of_engine(name: str, operator: str, declared: Supports, **more: Any) -> Implementation:
    """It is checked in one configuration of each kernel, and timed in the one that its own autotuner finds."""
    prepare, run = CALLS[name, operator]
    load = getattr(engines, name)
    function = Prepared(prepare, lambda **arguments: run(load(), **arguments))
    ready, label = partial(_untuned, load, function), "Triton, as its layer calls it"
    return Implementation(
        name, label, ready, Role.PEER, Language.TRITON, supports=declared, autotuner=Autotuner(function), **more
    )


@contextmanager
def _untuned(load: Function, function: Function) -> Iterator[Function]:
    engine = load()
    with as_it_is(function), engines.untuned(engine):
        yield function
