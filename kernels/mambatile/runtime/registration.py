"""Our operators as `torch.ops.mambatile.*`, and every use of PyTorch's private parts.

`torch.library.custom_op` would cost more host time than a whole decode step may take, so this uses `Library`, and a
plain eager call skips the dispatcher altogether.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import partial
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mambatile.runtime.backends import frozen_choices
from mambatile.runtime.launch import stand_in_for

Function = Callable[..., Any]
NAMESPACE = "mambatile"
EVERY_DEVICE = "CompositeExplicitAutograd"
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)

_library = torch.library.Library(NAMESPACE, "DEF")
_choices: WeakKeyDictionary[torch.UntypedStorage, Context] = WeakKeyDictionary()  # by receipt


def is_traced(x: Tensor) -> bool:
    """Whether a compiler or a tracer has to see this call as one operator."""
    return (
        torch.compiler.is_compiling()
        or (type(x) is not Tensor and isinstance(x, Tensor))
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def transform_obstacle() -> str | None:
    """Return why only the `torch` backend can run: a kernel cannot read a transform's tensors, and drops tangents."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "the cuTile kernels do not run under torch.func's transforms or forward-mode differentiation."
    return None


def is_operator(function: object) -> bool:
    """Whether it is one of `torch.ops`."""
    return isinstance(function, OPERATORS)


def needs_gradients(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def define(name: str, arguments: str, results: str, run: Function, fake: Function) -> Function:
    """`run` chooses its backend when it is called, so one compiled graph serves them all.

    `fake` returns empty results, and those of `run` must have their strides.
    """

    def on_meta(first: Tensor, *rest: Any) -> Any:  # where the compile check records launches
        return (run if first.is_meta and stand_in_for(first.device) else fake)(first, *rest)

    # A compiler may choose other strides for an operator's inputs. That would turn an expanded A into a whole one.
    _library.define(
        f"{name}({arguments}) -> {results}", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    )
    _library.impl(name, run, EVERY_DEVICE)
    torch.library.register_fake(f"{NAMESPACE}::{name}", on_meta, lib=_library)
    operator: Function = getattr(getattr(torch.ops, NAMESPACE), name).default
    return operator


def never_differentiate(operator: Function) -> None:
    """Its results then require no gradient, whatever its inputs do."""

    def detached(*arguments: Any) -> Any:
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    _library.impl(operator, detached, "Autograd")


def new_contiguous(like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


class Derivative(NamedTuple):
    """What a differentiable operator returns, and what its backward pass does."""

    results: int  # tensors, in a tuple
    kept: int = 0  # more of them after those, which only the backward pass gets
    new_gradient: Callable[[Tensor], Tensor] = new_contiguous  # an empty one for an argument, in its real layout


class Differentiable:
    """As `define`, for an operator whose backward pass is an operator of its own.

    That is `gradients(given, wanted, *arguments)`. It is given the results' gradients, with None for a result that was
    not used, and then the kept tensors. `wanted` holds the positions of the arguments that need a gradient.

    The backward pass may run on another thread, or in a compiled graph, and must still follow the forward pass's
    choice of backend. So the operator has one more result, an empty receipt, by which the backward one finds that.
    """

    def __init__(
        self, name: str, arguments: str, derivative: Derivative, run: Function, fake: Function, gradients: Function
    ) -> None:
        self._name, self._results, self._gradients = name, derivative.results, gradients

        def run_with_receipt(*values: Any) -> tuple[Tensor, ...]:
            receipt = _new_receipt(values[0])
            _choices[receipt.untyped_storage()] = frozen_choices()
            return *run(*values), receipt

        def run_backward(receipt: Tensor, *values: Any) -> Any:
            choices = _choices.get(receipt.untyped_storage())
            return (choices.copy() if choices else copy_context()).run(gradients, *values)

        def fake_backward(_: Tensor, __: Any, wanted: Sequence[int], *values: Any) -> list[Tensor]:
            return [derivative.new_gradient(values[position]) for position in wanted]

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            self._save(ctx, inputs, output[derivative.results : -1])
            ctx.receipt = output[-1]  # not saved like the others, which a hook may move to other memory

        def backward(ctx: Any, *result_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            return self._backward(ctx, result_gradients, partial(self._backward_operator, ctx.receipt))

        tensors = f"({', '.join(['Tensor'] * (derivative.results + derivative.kept + 1))})"
        self._operator = define(
            name, arguments, tensors, run_with_receipt, lambda *each: (*fake(*each), _new_receipt(each[0]))
        )
        schema = f"Tensor receipt, Tensor?[] result_gradients, int[] wanted, {arguments}"
        self._backward_operator = define(f"{name}_backward", schema, "Tensor[]", run_backward, fake_backward)
        never_differentiate(self._backward_operator)
        torch.library.register_autograd(cast("Any", self._operator), backward, setup_context=save, lib=_library)
        methods = {"forward": staticmethod(self._eager_forward), "backward": staticmethod(self._eager_backward)}
        # `eagerly(compute, *arguments)` records a call without the dispatcher, which would triple its host time.
        self.eagerly: Function = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def __call__(self, *values: Any) -> tuple[Tensor, ...]:
        results: tuple[Tensor, ...] = self._operator(*values)[: self._results]
        return results

    def _eager_forward(self, ctx: Any, compute: Callable[[], tuple[Any, ...]], *values: Any) -> tuple[Any, ...]:
        ctx.choices, results = frozen_choices(), compute()
        self._save(ctx, (None, *values), results[self._results :])
        return results[: self._results]

    def _eager_backward(self, ctx: Any, *result_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        def find(given: Sequence[Any], wanted: Sequence[int], _: None, first: Tensor, *rest: Any) -> Any:
            wanted = [position - 1 for position in wanted]
            if is_traced(first) or any(is_traced(each) for each in given if each is not None):
                return ctx.choices.copy().run(self._backward_operator, _new_receipt(first), given, wanted, first, *rest)
            return ctx.choices.copy().run(self._gradients, given, wanted, first, *rest)

        return self._backward(ctx, result_gradients, find)

    def _save(self, ctx: Any, values: Sequence[Any], kept: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in values], *kept)
        ctx.others = [None if isinstance(value, Tensor) else value for value in values]

    def _backward(self, ctx: Any, result_gradients: Sequence[Any], find: Function) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(f'{self._name} has second derivatives only in eager mode, on the backend "torch".')
        saved, given = ctx.saved_tensors, result_gradients[: self._results]
        values = [other if tensor is None else tensor for tensor, other in zip(saved, ctx.others, strict=False)]
        wanted = [position for position, needed in enumerate(ctx.needs_input_grad) if needed is True]
        if all(gradient is None for gradient in given):
            return (None,) * len(values)
        found = dict(zip(wanted, find([*given, *saved[len(values) :]], wanted, *values), strict=True))
        return tuple(map(found.get, range(len(values))))


def _new_receipt(like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.uint8)


def by_recomputing(forward: Function, derivative: Derivative) -> Function:
    """`gradients` where no kernel finds them: run the PyTorch backend again, and differentiate that."""

    def gradients(result_gradients: Sequence[Tensor | None], wanted: Sequence[int], *arguments: Any) -> list[Tensor]:
        with _recording(arguments[0].device):
            values = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
            leaves = [values[position].requires_grad_() for position in wanted]
            results = forward(*values)
            pairs = zip(results[: derivative.results], result_gradients, strict=False)
            reached = [(result, seed) for result, seed in pairs if seed is not None and result.requires_grad]
            if not reached:
                return [derivative.new_gradient(leaf.detach()).zero_() for leaf in leaves]
            outputs, seeds = zip(*reached, strict=True)
            found = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
        # Autograd may hand one tensor to two leaves, or a view of its seed, and an operator's results share no memory.
        return [
            derivative.new_gradient(leaf.detach()).copy_(each.detach())
            for leaf, each in zip(leaves, found, strict=True)
        ]

    return gradients


@contextmanager
def _recording(device: torch.device) -> Iterator[None]:
    """Inside an operator the dispatcher has switched autograd off, in a way that `enable_grad` does not undo."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield
