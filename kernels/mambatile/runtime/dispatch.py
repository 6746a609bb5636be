"""From a public function's arguments to a backend, directly or through the registered operator."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from mambatile.runtime import registration, replay
from mambatile.runtime.backends import TORCH, Backend, Prepared, asked_for, choose
from mambatile.runtime.launch import stand_in_for
from mambatile.runtime.registration import Derivative


class CheckedCall(Protocol):
    @property
    def x(self) -> Tensor: ...

    @property
    def is_empty(self) -> bool: ...


P = TypeVar("P", bound=CheckedCall)
ALIGNED_BYTES = 16  # the most that a kernel asks of an address


def signature_of(device: torch.device, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Return what a call's checks and plan depend on: all but the tensors' values and addresses."""
    described = [
        (each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % ALIGNED_BYTES)
        if isinstance(each, Tensor)
        else (type(each), tuple(each) if type(each) is list else each)
        for each in arguments
    ]
    return asked_for(), stand_in_for(device), *described


class Dispatcher(Generic[P]):
    """Registers an operator as `torch.ops.mambatile.NAME`, and sends each of its calls to a backend.

    Args:
        schema: the operator's arguments, in PyTorch's notation.
        problem: checks those arguments, and returns them as one value.
        backends: in the order in which `auto` tries them. One is named `torch`.
        fake: returns empty results for the arguments.
        derivative: what a differentiable operator returns. None: it returns one tensor, which has no gradient.
        as_tuple: turns a problem and a backend's result into all of the operator's tensors.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        problem: Callable[..., P],
        backends: Sequence[Backend[P]],
        fake: Callable[..., Any],
        derivative: Derivative | None = None,
        as_tuple: Callable[[P, Any], tuple[Tensor, ...]] = lambda problem, result: (result,),
    ) -> None:
        self._problem, self._is_single = problem, derivative is not None and derivative.results == 1
        self.backends = {each.name: each for each in backends}
        self.prepared: dict[Hashable, Prepared] = {}  # by signature
        self._looks_first = False  # only after a call whose backend prepares, or the others would pay for signatures
        if derivative is None:
            self._operator: Any = registration.define(name, schema, "Tensor", self._run, fake)
            registration.never_differentiate(self._operator)
            return

        def results(choice: Callable[[P], Backend[P]], *arguments: Any) -> tuple[Tensor, ...]:
            checked = problem(*arguments)
            return as_tuple(checked, choice(checked).forward(checked))

        self._recomputed = registration.by_recomputing(partial(results, lambda _: self.backends[TORCH]), derivative)
        self._operator = registration.Differentiable(
            name, schema, derivative, partial(results, self.serving), fake, self._gradients
        )

    def __call__(self, x: Tensor, arguments: Sequence[Any]) -> Any:
        """A plain eager call skips PyTorch's dispatcher, which costs as much host time as a whole decode step."""
        if registration.is_traced(x):
            result = self._operator(*arguments)
            return result[0] if self._is_single else result
        only_torch = registration.transform_obstacle()
        signature, prepared = self._look_up(x, arguments) if self._looks_first and not only_torch else (None, None)
        if prepared and prepared.is_chosen():
            return self._recorded(partial(prepared.run, *arguments), arguments)

        problem = self._problem(*arguments)
        backend = choose(self.backends, problem, x.device, only_torch)
        self._looks_first = backend.prepare is not None
        if problem.is_empty:
            return self.backends[TORCH].forward(problem)
        if not backend.backward:
            return backend.forward(problem)
        if backend.prepare and (signature := signature or self._look_up(x, arguments)[0]):
            if len(self.prepared) >= replay.KEPT:
                self.prepared.clear()
            prepared = self.prepared[signature] = backend.prepare(problem)
            return self._recorded(partial(prepared.run, *arguments), arguments)
        return self._recorded(partial(backend.forward, problem), arguments)

    def _look_up(self, x: Tensor, arguments: Sequence[Any]) -> tuple[Hashable, Prepared | None]:
        """Return the call's signature, or None if it is not to be kept, and what was prepared for it."""
        try:
            signature = signature_of(device, arguments) if (device := x.device).type == replay.REPLAYED else None
            return signature, self.prepared.get(signature)
        except (AttributeError, TypeError, RuntimeError):  # an argument of a wrong kind, which the checks will name
            return None, None

    def _recorded(self, compute: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        """Return a differentiable backend's result, and record the call if autograd follows it."""
        if not registration.needs_gradients(*arguments):
            return compute()
        if self._is_single:
            return self._operator.eagerly(lambda: (compute(),), *arguments)[0]
        return self._operator.eagerly(compute, *arguments)

    def serving(self, problem: P) -> Backend[P]:
        """Return the backend for a call that autograd does not follow."""
        backend = choose(self.backends, problem, problem.x.device, None)
        return self.backends[TORCH] if problem.is_empty else backend  # no kernel can be launched on an empty tensor

    def _run(self, *arguments: Any) -> Any:
        """An operator may not return one of its arguments. If it has written to an `out`, its result is empty."""
        problem = self._problem(*arguments)
        result = self.serving(problem).forward(problem)
        return result.new_empty(0) if any(result is each for each in arguments) else result

    def _gradients(self, result_gradients: Sequence[Any], wanted: Sequence[int], *arguments: Any) -> Any:
        problem = self._problem(*arguments)
        if backward := self.serving(problem).backward:
            return backward(problem, result_gradients, wanted)
        return self._recomputed(result_gradients, wanted, *arguments)
