"""From a public function's arguments to a backend, directly or through the registered operator."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from mambatile.runtime import registration
from mambatile.runtime.backends import TORCH, Backend, choose


class CheckedCall(Protocol):
    @property
    def x(self) -> Tensor: ...

    @property
    def is_empty(self) -> bool: ...


P = TypeVar("P", bound=CheckedCall)


class Dispatcher(Generic[P]):
    """Registers an operator as `torch.ops.mambatile.NAME`, and sends each of its calls to a backend.

    Args:
        schema: the operator's arguments, in PyTorch's notation.
        problem: checks those arguments, and returns them as one value.
        backends: in the order in which `auto` tries them. One is named `torch`.
        fake: returns empty results for the arguments.
        results: how many tensors a differentiable operator returns. None: it returns one, which has no gradient.
        as_tuple: turns a backend's result into so many tensors.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        problem: Callable[..., P],
        backends: Sequence[Backend[P]],
        fake: Callable[..., Any],
        results: int | None = None,
        as_tuple: Callable[[Any], tuple[Tensor, ...]] = lambda result: (result,),
    ) -> None:
        self._problem, self._results = problem, results
        self.backends = {each.name: each for each in backends}
        if results is None:
            self._operator = registration.define(name, schema, "Tensor", self._run, fake)
            registration.never_differentiate(self._operator)
            return
        self._recomputed = registration.by_recomputing(
            lambda *arguments: as_tuple(self.backends[TORCH].forward(problem(*arguments)))
        )
        self._operator = registration.define_differentiable(
            name, schema, results, lambda *arguments: as_tuple(self._run(*arguments)), fake, self._gradients
        )

    def __call__(self, x: Tensor, arguments: Sequence[Any]) -> Any:
        """A plain eager call skips PyTorch's dispatcher, which costs as much host time as a whole decode step."""
        if not registration.is_traced(x):
            problem = self._problem(*arguments)
            backend = choose(self.backends, problem, x.device, registration.transform_obstacle())
            if not (backend.backward and registration.needs_gradients(*arguments)):
                return (self.backends[TORCH] if problem.is_empty else backend).forward(problem)
        result = self._operator(*arguments)
        return result[0] if self._results == 1 else result

    def _serving(self, problem: P) -> Backend[P]:
        backend = choose(self.backends, problem, problem.x.device, None)
        return self.backends[TORCH] if problem.is_empty else backend  # no kernel can be launched on an empty tensor

    def _run(self, *arguments: Any) -> Any:
        problem = self._problem(*arguments)
        return self._serving(problem).forward(problem)

    def _gradients(self, result_gradients: Sequence[Any], wanted: Sequence[int], *arguments: Any) -> Any:
        problem = self._problem(*arguments)
        if backward := self._serving(problem).backward:
            return backward(problem, result_gradients, wanted)
        return self._recomputed(result_gradients, wanted, *arguments)
