"""What the tuner needs to know of an implementation."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch

from mambatile.runtime.launch import Gpu

Parameters = dict[str, Any]  # of one kernel; plain JSON values
Configuration = dict[str, Parameters]  # by kernel
Family = dict[str, list[Parameters]]  # by kernel: candidates, each of which works with any of the other kernels'


class Candidates(Protocol):
    """One implementation's candidates: all that finding its tuning records takes. A shape has a `length`."""

    @property
    def name(self) -> str: ...

    def __hash__(self) -> int: ...

    def kind(self, shape: Any) -> str:
        """A file name for all of the shape that matters to this implementation, but for its length."""

    def families(self, shape: Any, gpu: Gpu) -> list[Family]:
        """The same for every shape of a kind. Raises NotImplementedError for a shape that is not supported."""

    def policy(self, shape: Any, gpu: Gpu) -> Configuration | None:
        """What runs with no record, and what a winner has to beat."""

    def sources(self) -> list[Path]:
        """The files whose change makes a record stale."""

    def compilers(self) -> dict[str, str]:
        """The builds whose change makes a record stale."""

    def searchable(self) -> "Space":
        """Return these candidates with the task that searches them. Only this imports the code for that."""


class Space(Candidates, Protocol):
    """Picklable candidates with a tuning task: how each is run, checked and timed."""

    def configured(self, configuration: Configuration) -> AbstractContextManager[Callable[..., Any]]:
        """Yields the operator's function, running in this configuration."""

    def probe(self, shape: Any) -> Any:
        """A small shape that compiles to the same kernels."""

    def inputs(self, shape: Any, device: torch.device) -> dict[str, Any]:
        """On which a fault would show."""

    def call(self, function: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """What is checked and timed."""

    def expected(self, inputs: dict[str, Any]) -> Any: ...

    def fault(self, actual: Any, expected: Any) -> str | None: ...
