"""A forward and a backward pass through autograd. Nothing here waits for the device or copies a tensor."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mambatile_suites.cases.draws import Inputs
from mambatile_suites.cases.grad_case import DIFFERENTIABLE
from mambatile_suites.cases.grad_inputs import COTANGENTS, WANTED, arguments_of
from mambatile_suites.operators.operator import NoGradientsError

# How PyTorch refuses code that was not written for autograd: it exports a tensor, has no formula, or works in place.
REFUSALS = re.compile(
    "on (a )?(Tensor|Variable) that requires grad|export tensors that require gradient|"
    "don't support automatic differentiation|no autograd formula was registered|derivative for .* is not implemented|"
    "modified (by an )?inplace"
)


class Gradients(NamedTuple):
    """None where an input is absent, does not require grad, or got no gradient."""

    x: Tensor | None = None
    dt: Tensor | None = None
    A: Tensor | None = None
    B: Tensor | None = None
    C: Tensor | None = None
    D: Tensor | None = None
    z: Tensor | None = None
    dt_bias: Tensor | None = None
    initial_states: Tensor | None = None
    results: Any = None  # of the forward pass, detached


class Graph(NamedTuple):
    """A forward pass that waits for its backward pass."""

    leaves: dict[str, Tensor]
    results: Any

    def backward(self, inputs: Inputs, retain: bool = False) -> Gradients:
        """With the cotangents among these inputs."""
        results = self._listed()
        pairs = [(each, inputs[name]) for each, name in zip(results, COTANGENTS, strict=False) if name in inputs]
        pairs = [(each, seed) for each, seed in pairs if isinstance(each, Tensor) and each.requires_grad]
        found: tuple[Tensor | None, ...] = (None,) * len(self.leaves)
        if pairs:
            ends, seeds = zip(*pairs, strict=True)
            with refusals():
                found = torch.autograd.grad(ends, list(self.leaves.values()), seeds, retain, allow_unused=True)
        detached = tuple(each.detach() if isinstance(each, Tensor) else each for each in results)
        by_name: dict[str, Any] = dict(zip(self.leaves, found, strict=True))
        return Gradients(**by_name, results=detached if results is self.results else detached[0])

    def is_differentiable(self) -> bool:
        return any(isinstance(each, Tensor) and each.requires_grad for each in self._listed())

    def _listed(self) -> Sequence[Any]:
        return self.results if isinstance(self.results, tuple | list) else [self.results]


def wanted_of(inputs: Inputs) -> tuple[str, ...]:
    return tuple(inputs.get(WANTED) or (name for name in DIFFERENTIABLE if inputs.get(name) is not None))


def forward(function: Callable[..., Any], inputs: Inputs) -> Graph:
    leaves = {name: inputs[name].detach().requires_grad_() for name in wanted_of(inputs)}
    with torch.enable_grad(), refusals():
        return Graph(leaves, function(**arguments_of(inputs) | leaves))


def differentiate(function: Callable[..., Any], inputs: Inputs) -> Gradients:
    graph = forward(function, inputs)
    if not graph.is_differentiable():
        raise NoGradientsError("Its results do not require grad.")
    return graph.backward(inputs)


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, BufferError) as error:
        if REFUSALS.search(str(error)):
            raise NoGradientsError(f"Autograd cannot go through it: {str(error).splitlines()[0][:200]}") from error
        raise
