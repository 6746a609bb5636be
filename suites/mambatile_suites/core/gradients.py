"""A forward and a backward pass through autograd. Nothing here waits for the device or copies a tensor."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from mambatile_suites.core.inputs import Inputs

# How PyTorch refuses code that was not written for autograd: it exports a tensor, has no formula, or works in place.
REFUSALS = re.compile(
    "on (a )?(Tensor|Variable) that requires grad|export tensors that require gradient|"
    "don't support automatic differentiation|no autograd formula was registered|derivative for .* is not implemented|"
    "modified (by an )?inplace|must implement either the backward"
)


WANTED = "requires_grad"  # among a case's inputs: the names of those that are to, if not all
G = TypeVar("G", bound=NamedTuple)


class NoGradientsError(NotImplementedError):
    """Autograd cannot go through the function, which has not said so itself."""


class Graph(NamedTuple):
    """A forward pass that waits for its backward pass."""

    leaves: dict[str, Tensor]
    results: Any

    def listed(self) -> Sequence[Any]:
        return self.results if isinstance(self.results, tuple | list) else [self.results]


@dataclass(frozen=True)
class Harness(Generic[G]):
    """Runs any operator's function forward and backward."""

    gradients: type[G]  # has a field for each differentiable input, and last `results`, the forward pass's
    cotangents: tuple[str, ...]  # their names among the inputs, one for each result. Any may be absent.

    def wanted_of(self, inputs: Inputs) -> tuple[str, ...]:
        given = (name for name in self.gradients._fields[:-1] if inputs.get(name) is not None)
        return tuple(inputs.get(WANTED) or given)

    def arguments_of(self, inputs: Inputs) -> Inputs:
        """Return the function's own arguments."""
        return {name: value for name, value in inputs.items() if name not in (*self.cotangents, WANTED)}

    def forward(self, function: Callable[..., Any], inputs: Inputs) -> Graph:
        leaves = {name: inputs[name].detach().requires_grad_() for name in self.wanted_of(inputs)}
        with torch.enable_grad(), refusals():
            return Graph(leaves, function(**self.arguments_of(inputs) | leaves))

    def backward(self, graph: Graph, inputs: Inputs, retain: bool = False) -> G:
        """Return the gradients for the cotangents among these inputs."""
        results = graph.listed()
        pairs = [(each, inputs[name]) for each, name in zip(results, self.cotangents, strict=False) if name in inputs]
        pairs = [(each, seed) for each, seed in pairs if isinstance(each, Tensor) and each.requires_grad]
        found: tuple[Tensor | None, ...] = (None,) * len(graph.leaves)
        if pairs:
            ends, seeds = zip(*pairs, strict=True)
            with refusals():
                found = torch.autograd.grad(ends, list(graph.leaves.values()), seeds, retain, allow_unused=True)
        detached = tuple(each.detach() if isinstance(each, Tensor) else each for each in results)
        by_name = dict(zip(graph.leaves, found, strict=True))
        values = [*map(by_name.get, self.gradients._fields[:-1]), detached if results is graph.results else detached[0]]
        return self.gradients._make(values)

    def differentiate(self, function: Callable[..., Any], inputs: Inputs) -> G:
        graph = self.forward(function, inputs)
        if not any(isinstance(each, Tensor) and each.requires_grad for each in graph.listed()):
            raise NoGradientsError("Its results do not require grad.")
        return self.backward(graph, inputs)


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, BufferError) as error:
        if REFUSALS.search(str(error)):
            raise NoGradientsError(f"Autograd cannot go through it: {str(error).splitlines()[0][:200]}") from error
        raise
