"""`define_operator`: an `Operator` from a float64 function, its sizes and its dtypes."""

import inspect
import re
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, make_dataclass
from functools import partial, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor

from mambatile_suites.core import registry, storage, views
from mambatile_suites.core.case import DTYPES, GradientCase, NamedCase
from mambatile_suites.core.derived_cases import LAUNCHES, VIEWS, DerivedCases
from mambatile_suites.core.errors import described
from mambatile_suites.core.gradients import WANTED, Harness
from mambatile_suites.core.gridfile import GENERAL
from mambatile_suites.core.implementation import Function, Role, of_function
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.operator import Operator
from mambatile_suites.core.sensitivity import Results, SensitivityExpectation, checked_results
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.core.supports import LISTS, SWITCHES, listed, supports

ON_DEVICE = 2**28  # past this product of its sizes a case is drawn on its device: faster, but with other numbers
MOST_RESULTS = 16  # that can get a cotangent
COTANGENTS = tuple(f"cotangent {index}" for index in range(MOST_RESULTS))
OWN_OPTIONS = {*VIEWS, *LAUNCHES, "views"}
RESERVED = {"s", "bf", "fp", "dtype", "dtypes", "seed", "only", "where", *LISTS, *SWITCHES, *GENERAL, *dir(NamedCase)}


def define_operator(
    name: str,
    *,
    reference: Function,
    inputs: Callable[[Any, torch.dtype], Inputs],
    sizes: Mapping[str, int | Iterable[int]],
    dtypes: Iterable[object] = tuple(DTYPES),
    options: Iterable[str] = (),
    where: Callable[[Any], bool] | None = None,
    models: Iterable[Mapping[str, int]] = (),
    writes: Iterable[str] = (),
    differentiable: Iterable[str] = (),
    slack: float = 1.0,
    peers: Mapping[str, Function] | None = None,
) -> Operator[Any]:
    """Describe an operator to the suite. docs/operators.md has an example.

    Args:
        name: the first word of its cases' names.
        reference: the formula in PyTorch, with the implementations' signature. Its floating-point tensors are float64.
        inputs: makes the keyword arguments from a case and its torch dtype, with PyTorch's global generator.
        sizes: each size's values, as a number, list or range. Benchmarks run along the first.
        dtypes: those of a case, as torch dtypes or by name. Benchmarks take the first.
        options: words that a case may have, for `inputs` to act on.
        where: any other condition on a case.
        models: the sizes of real models, which the check covers and the benchmarks time.
        writes: the arguments that are changed in place.
        differentiable: the arguments that have a gradient.
        slack: a factor on the bounds. With 0, a result must be the reference's, rounded once.
        peers: functions by name, to time beside the implementations.
    """
    domain = supports(dtypes=dtypes, **{size: values for size, values in sizes.items() if size not in RESERVED})  # type: ignore[arg-type]
    words, written, leaves, shapes = listed(options), listed(writes), listed(differentiable), [*map(dict, models)]
    _check_names(name, list(sizes), words, shapes)
    parameters = inspect.signature(reference).parameters
    if strange := [each for each in (*written, *leaves) if each not in parameters]:
        raise CannotJudgeError(f"{name} names {strange[0]!r}, and its reference has only {', '.join(parameters)}.")
    if both := set(written) & set(leaves):
        raise CannotJudgeError(f"{name} writes {both.pop()} in place, so that cannot be differentiable.")
    formula = _Formula(name, reference, inputs, written)

    def fields(prefix: str, base: type[NamedCase]) -> dict[str, Any]:
        kind = _case_type(prefix, base, domain.sizes, domain.dtypes, words, where, leaves)
        derived = DerivedCases(kind, domain.sizes, words, shapes)
        if not (fixed := derived.fixed()):
            raise CannotJudgeError(f"{name} has no case: `where` refuses all that were tried.")
        kind.EXAMPLE = fixed[0].name
        return {
            "case": kind,
            "fixed": fixed,
            "coverage": derived.coverage(),
            "large": derived.large(),
            "drawn": derived.drawn,
            "grids": {prefix: derived.grid(on_gpu=True), f"{prefix}-smoke": derived.grid(on_gpu=False)},
            "default_grids": (prefix, f"{prefix}-smoke"),
        }

    signature = wraps(reference)(partial(reference))
    signature.__name__ = name
    operator: Operator[Any] = Operator(
        function=signature,
        make_inputs=formula.make_inputs,
        expect=partial(SensitivityExpectation, formula.results, formula.named, slack),
        call=formula.call,
        writes=written,
        implementations=[of_function(peer, function, role=Role.PEER) for peer, function in (peers or {}).items()],
        **fields(name, NamedCase),
    )
    if not leaves:
        return operator
    backward = _Backward(formula, Harness(namedtuple("Gradients", [*leaves, "results"]), COTANGENTS))
    return operator.with_gradients(
        backward.harness,
        make_inputs=backward.make_inputs,
        expect=partial(SensitivityExpectation, backward.results, backward.named, slack or 1.0),
        **fields(f"{name}grad", GradientCase),
    )


def _check_names(name: str, sizes: Sequence[str], options: Sequence[str], models: Sequence[dict[str, int]]) -> None:
    if not sizes:
        raise CannotJudgeError(f"{name} has no size. Give at least one, such as sizes={{'rows': range(1, 4097)}}.")
    taken = {name: set[str]()} | dict.fromkeys(sizes, RESERVED) | dict.fromkeys(options, OWN_OPTIONS)
    for word, others in taken.items():
        if not re.fullmatch("[a-z][a-z_]*", word) or word in others:
            why = "is taken" if word in others else "must be lower-case letters and underscores"
            raise CannotJudgeError(f"{word!r} cannot be a part of a case's name: it {why}.")
    if strange := [size for model in models for size in model if size not in sizes]:
        raise CannotJudgeError(f"A model of {name} has {strange[0]!r}, which is none of {', '.join(sizes)}.")


def _case_type(
    prefix: str,
    base: type[NamedCase],
    sizes: Mapping[str, Sequence[int]],
    dtypes: tuple[str, ...],
    options: Sequence[str],
    where: Callable[[Any], bool] | None,
    leaves: Sequence[str],
) -> type[NamedCase]:
    class Defined(base):  # type: ignore[valid-type, misc]
        PREFIX, SCALE = prefix, next(iter(sizes))
        SIZES: ClassVar = {size: size for size in sizes}
        WORDS: ClassVar = {"dtype": dtypes}
        OPTIONS: ClassVar = dict.fromkeys([*options, *VIEWS, *LAUNCHES], "")
        EXCLUSIVE = (tuple(views.BY_OPTION), LAUNCHES)
        ARGUMENTS: ClassVar = {option: (option,) for option in options}
        KINDS: ClassVar = {"views": VIEWS}
        DIFFERENTIABLE: ClassVar = dict.fromkeys(leaves, ())

        def flaw(self) -> str | None:
            """A range's end limits only what is drawn, so that a benchmark can go past it."""
            for size, values in sizes.items():
                value = getattr(self, size)
                if value not in (range(values.start, 2**40, values.step) if isinstance(values, range) else values):
                    return f"has {size} {value}, which is not among the operator's"
            return super().flaw() or (None if not where or where(self) else "does not meet the operator's `where`")

        def __reduce__(self) -> tuple[Any, ...]:
            return registry.parse_case, (self.name,)  # a worker process makes this class anew

    return make_dataclass(prefix, [(size, int) for size in sizes], bases=(Defined,), frozen=True, kw_only=True)


@dataclass(frozen=True)
class _Formula:
    name: str
    reference: Function
    inputs: Callable[[Any, torch.dtype], Inputs]
    writes: tuple[str, ...]

    def make_inputs(self, case: NamedCase, device: torch.device) -> Inputs:
        return _laid_out(self.values(case, device), case, device)

    def values(self, case: NamedCase, device: torch.device) -> Inputs:
        source = device if device.type == "cuda" and case.bulk > ON_DEVICE else torch.device("cpu")
        with torch.random.fork_rng([source] * (source.type == "cuda")), source:
            (torch.cuda if source.type == "cuda" else torch.default_generator).manual_seed(case.seed)
            found = self._guarded("inputs", partial(self.inputs, case, getattr(torch, DTYPES[case.dtype])))
        if not isinstance(found, dict):
            raise CannotJudgeError(f"The inputs of {self.name} are {type(found).__name__}, not a dict by argument.")
        return found

    def call(self, function: Function, inputs: Inputs) -> Any:
        return function(**inputs), *(inputs.get(name) for name in self.writes)

    def named(self, result: Any) -> Results:
        returned, *written = result
        return self.returned(returned) | {
            f"The argument {name}": each for name, each in zip(self.writes, written, strict=True) if each is not None
        }

    def returned(self, result: Any) -> dict[str, Any]:
        several = isinstance(result, tuple | list)
        found = {f"Result {index}": each for index, each in enumerate(result)} if several else {"The result": result}
        return {name: each for name, each in found.items() if each is not None}

    def results(self, inputs: Inputs) -> Results:
        with torch.no_grad():
            return checked_results(self.name, self.named(self.call(self.evaluate, inputs)))

    def evaluate(self, **inputs: Any) -> Any:
        """Return the reference's results. The tensors that it makes lie beside its inputs."""
        with next((each.device for each in storage.tensors_of(inputs).values()), torch.device("cpu")):
            return self._guarded("reference", partial(self.reference, **inputs))

    def _guarded(self, what: str, call: Callable[[], Any]) -> Any:
        """An error here is no implementation's fault."""
        try:
            return call()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CannotJudgeError(f"The {what} of {self.name} raised {described(error)}") from None


@dataclass(frozen=True)
class _Backward:
    formula: _Formula
    harness: Harness[Any]

    def make_inputs(self, case: GradientCase, device: torch.device) -> Inputs:
        """Only the reference knows the results' shapes, which the cotangents have."""
        inputs = self.formula.values(case, device)
        tensors = storage.tensors_of(inputs)
        place = torch.device("cpu") if device.type == "meta" else device
        wide = {
            name: each.to(place, torch.float64 if each.is_floating_point() else None, copy=True)
            for name, each in tensors.items()
        }
        with torch.no_grad():
            found = self.formula.evaluate(**inputs | wide)
        generator, dtype = torch.Generator().manual_seed(case.seed), getattr(torch, DTYPES[case.dtype])
        for name, each in zip(COTANGENTS, found if isinstance(found, tuple | list) else [found], strict=False):
            if isinstance(each, Tensor) and each.is_floating_point():
                values = torch.randn(each.shape, generator=generator).to(place, dtype)
                inputs[name] = values.masked_fill(each.isnan(), 0)
        if not (wanted := tuple(name for name in case.wanted if name in tensors)):
            raise CannotJudgeError(f"{case.name} passes none of {', '.join(case.wanted)}, so it has no gradient.")
        return _laid_out(inputs, case, device) | {WANTED: wanted}

    def named(self, gradients: Any) -> Results:
        *found, results = gradients
        pairs = zip(self.harness.gradients._fields, found, strict=False)
        named = {f"The gradient of {name}": each for name, each in pairs if each is not None}
        return named | {
            f"{name}, while inputs require grad,": each for name, each in self.formula.returned(results).items()
        }

    def results(self, inputs: Inputs) -> Results:
        graph = self.harness.forward(self.formula.evaluate, inputs)
        return checked_results(self.formula.name, self.named(self.harness.backward(graph, inputs)))


def _laid_out(inputs: Inputs, case: NamedCase, device: torch.device) -> Inputs:
    view = next((view for word, view in views.BY_OPTION.items() if word in case.options), None)
    is_plain = view is None and "misaligned" not in case.options
    moved = {name: tensor.to(device) for name, tensor in storage.tensors_of(inputs).items()}
    return inputs | {
        name: tensor
        if is_plain or not tensor.ndim
        else (view or views.contiguous)(tensor, "misaligned" in case.options)
        for name, tensor in moved.items()
    }
