"""One function on one case, in this process: equality with the reference, and then each property."""

import enum
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from mambatile.runtime.poison import PoisonedMemory
from mambatile_suites.check.launching import ON_A_GPU, plainly
from mambatile_suites.core import interpreters, storage
from mambatile_suites.core.bounds import Judgement, together
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.errors import described, is_misfit, is_refusal
from mambatile_suites.core.gradients import NoGradientsError
from mambatile_suites.core.implementation import Function, as_it_is
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.operator import CallError, Judge, Trial
from mambatile_suites.core.registry import operator_of
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.core.supports import Supports

UNCHANGED, REUSED, REPEATS = "inputs stay unchanged", "new values in the same tensors", "same bits again"
RESCALED = "other scalars on the same shapes"
LARGE_BYTES = 2**27  # of inputs; past this a case is only repeated, as every other property needs copies or a scan
KEPT_BYTES = 2**24  # of inputs; past this a GPU does not keep a case's reference for the next implementation
# Two sound results each use part of the bounds, in directions of their own.
DIRECT_WIDENING = 1.5
MISFIT_ADVICE = "Name its operator with --operator, or declare the arguments that it lacks with --supports without=NAME"
Peer = Callable[[NamedCase], Any]  # its result on a case


class Depth(enum.IntEnum):
    ONE_CALL = 1
    SAME_SHAPE = 2  # the properties that compile nothing new
    FULL = 3


class Outcome(enum.Enum):
    PASSED = enum.auto()
    WRONG = enum.auto()
    RAISED = enum.auto()
    CRASHED = enum.auto()
    TIMEOUT = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    UNSUPPORTED = enum.auto()
    NO_GRADIENTS = enum.auto()  # autograd cannot go through the function
    NOT_JUDGED = enum.auto()  # the suite or the machine is at fault


FAULTS = (Outcome.WRONG, Outcome.RAISED, Outcome.CRASHED, Outcome.TIMEOUT)


class Examination(NamedTuple):
    outcome: Outcome = Outcome.PASSED
    message: str = ""
    element_share: float = 0.0
    tensor_share: float = 0.0
    held: tuple[str, ...] = ()  # properties
    raised: bool = False  # so the process may be in a bad state
    spoiled: bool = False  # it certainly is: CUDA's errors stick to a process
    crowded: bool = False  # it ran out of memory that other processes held
    compared_with_triton: bool = False
    triton_disagreement: str | None = None  # how Triton departs from the scan
    triton_error: str | None = None
    seconds: float = 0.0
    lacked: tuple[tuple[str, str], ...] = ()  # traits, each with how it showed

    @property
    def fault(self) -> str | None:
        return self.message if self.outcome in FAULTS else None

    @property
    def unsupported(self) -> str | None:
        """Why the case was neither passed nor failed."""
        return None if self.outcome in (Outcome.PASSED, *FAULTS) else self.message


@dataclass(frozen=True)
class Examiner:
    function: Function
    supports: Supports
    tf32: bool
    device: torch.device
    complete: bool = False  # it is ours: to refuse a case is a fault, and the operator's conventions hold
    needs_traits: bool = False  # it is one of our backends

    def examine(self, case: NamedCase, depth: Depth, triton: Peer | None = None) -> Examination:
        if not self.supports.allows(case):
            return Examination(Outcome.UNSUPPORTED, "It is outside what the implementation declares.")
        if self.device.type != "cuda" and not case.options.isdisjoint(ON_A_GPU):
            return Examination(Outcome.UNSUPPORTED, "It needs a GPU.")
        judgements: dict[str, Judgement] = {}
        try:
            original, expectation = _reference(case, self.device, with_other_values=False)
            inputs = storage.duplicate(original)
            result = self._call(case, inputs)
            first = storage.cloned(result) if _is_small(inputs) else result
            trial = self._trial(case, depth, original, first, expectation)
            for name, judgement in self._judgements(trial, depth, inputs, result):
                if judgement.fault:
                    return Examination(Outcome.WRONG, judgement.fault)
                judgements[name] = together([judgements.get(name, judgement), judgement])
            traits = self._traits(trial) if depth > Depth.ONE_CALL and _is_small(inputs) else {}
            lacked = tuple((name, each.fault) for name, each in traits.items() if each.fault)
            if lacked and self.needs_traits:
                return Examination(Outcome.WRONG, lacked[0][1])
            judgements |= {name: each for name, each in traits.items() if not each.fault}
        except torch.OutOfMemoryError:
            return Examination(Outcome.OUT_OF_MEMORY, "The GPU ran out of memory.")
        except NotImplementedError as error:
            if self.complete:
                return Examination(Outcome.RAISED, f"It refused: {error}", raised=True)
            if isinstance(error, NoGradientsError):
                return self._without_gradients(case, str(error))
            return Examination(Outcome.UNSUPPORTED, str(error) or "NotImplementedError", raised="graph" in case.options)
        except CallError as error:
            return Examination(Outcome.RAISED, str(error), raised=True)
        except CannotJudgeError as error:
            return Examination(Outcome.NOT_JUDGED, str(error))
        element, tensor = map(
            max, zip(*((each.element_share, each.tensor_share) for each in judgements.values()), strict=True)
        )
        found = Examination(Outcome.PASSED, "", element, tensor, tuple(filter(None, judgements)), lacked=lacked)
        return _against(triton, trial, found) if triton else found

    def _without_gradients(self, case: NamedCase, why: str) -> Examination:
        """A function that has gradients on a plainer case has lost them on this one."""
        for plainer in map(self.supports.fit, (case.but(only=()), case.but(only=(), options=frozenset()))):
            if plainer and plainer != case:
                with suppress(NotImplementedError, CallError, CannotJudgeError, torch.OutOfMemoryError):
                    self._call(plainer, operator_of(case).make_inputs(plainer, self.device))
                    return Examination(Outcome.WRONG, f"{why}\nOn {plainer.name} it has gradients.")
        return Examination(Outcome.NO_GRADIENTS, why)

    def _judgements(
        self, trial: Trial[Any], depth: Depth, inputs: Inputs, result: Any
    ) -> Iterator[tuple[str, Judgement]]:
        case, operator = trial.case, operator_of(trial.case)
        yield "", trial.expectation.judge(result, self.tf32)
        yield UNCHANGED, _unchanged(inputs, trial.inputs, operator.writes)
        for convention in operator.conventions if self.complete else ():
            yield "", Judgement(convention(trial.inputs, result))
        if depth == Depth.ONE_CALL:
            return
        if is_small := _is_small(inputs):
            others, expectation = _reference(case, self.device, with_other_values=True)
            storage.overwrite(inputs, others)
            judgement = expectation.judge(self._call(case, inputs), self.tf32)
            yield REUSED, judgement.during("On a second call, with new values in the same tensors")
            if not operator.writes and not storage.same_bits(result, trial.result):
                yield REUSED, Judgement("A later call overwrote the result of an earlier one.")
        yield from self._repeated(trial, inputs)
        rescaled = {RESCALED: partial(self._with_other_scalars, inputs)} if depth == Depth.FULL else {}
        for name, holds in (rescaled | {**operator.properties}).items() if is_small else ():
            try:
                held = holds(trial)
            except NotImplementedError:
                continue
            except CallError as error:
                raise CallError(f"While checking that {name!r} holds:\n{error}") from None
            if held:
                yield name, held

    def _traits(self, trial: Trial[Any]) -> dict[str, Judgement]:
        found = {}
        for name, holds in operator_of(trial.case).traits.items():
            try:
                judgement = holds(trial)
            except (CallError, NotImplementedError) as error:  # such as its own assertion that all is finite
                judgement = Judgement(str(error))
            if judgement:
                found[name] = judgement
        return found

    def _with_other_scalars(self, inputs: Inputs, trial: Trial[Any]) -> Judgement | None:
        """Call it on the same tensors, with one of its other arguments changed. The case's seed says which."""
        twins = [each for each in trial.case.with_other_scalars() if each != trial.case and trial.supports(each)]
        if not twins:
            return None
        twin = twins[trial.case.seed % len(twins)]
        others, expectation = _reference(twin, self.device, with_other_values=False)
        storage.overwrite(inputs, others)
        same = {name: inputs[name] for name in storage.tensors_of(others) if name in inputs}
        judgement = expectation.judge(self._call(twin, storage.duplicate(others) | same), self.tf32)
        return judgement.during(f"On a second call, with the same tensors and the arguments of {twin.name}")

    def _repeated(self, trial: Trial[Any], inputs: Inputs) -> Iterator[tuple[str, Judgement]]:
        option, launch = next(
            ((option, each) for option, each in ON_A_GPU.items() if option in trial.case.options),
            (None, plainly),
        )
        fill = partial(storage.overwrite, inputs, trial.inputs)
        again = self._guarded(partial(launch, fill, partial(self._bare_call, trial.case, inputs)))
        when = f"In a CUDA {option}" if option else "Called again with the first values"
        if self.supports.deterministic and storage.same_bits(again, trial.result):
            yield REPEATS, Judgement(None)
            return
        yield "", trial.expectation.judge(again, self.tf32).during(when)
        if self.supports.deterministic:
            yield REPEATS, Judgement(f"{when}, it gave other bits. If that is by design, declare deterministic=false.")

    def _trial(self, case: NamedCase, depth: Depth, inputs: Inputs, result: Any, expectation: Judge) -> Trial[Any]:
        def supports(other: NamedCase) -> bool:
            same_shape = all(getattr(other, size) == getattr(case, size) for size in case.SIZES.values())
            return (depth == Depth.FULL or same_shape) and self.supports.allows(other)

        call, copy = partial(self._call, case), partial(storage.duplicate, inputs)
        return Trial(
            case, inputs, result, expectation, self.tf32, call, supports, copy, self._using, self.supports.deterministic
        )

    def _using(self, use: Callable[[Function], Any]) -> Any:
        with PoisonedMemory(), torch.no_grad():
            return self._guarded(partial(use, self.function))

    def _call(self, case: NamedCase, inputs: Inputs) -> Any:
        return self._guarded(partial(self._bare_call, case, inputs))

    def _bare_call(self, case: NamedCase, inputs: Inputs) -> Any:
        with PoisonedMemory(), torch.no_grad():
            return operator_of(case).call(self.function, inputs)

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            result = call()
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # a kernel's error belongs to this call
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if is_refusal(error):
                raise
            if is_misfit(error):
                raise CannotJudgeError(f"Its signature does not fit: {error}. {MISFIT_ADVICE}") from None
            if not self.complete and (lack := interpreters.lacks(error)):
                raise CannotJudgeError(f"{lack}: {described(error)}") from None
            raise CallError(f"It raised {described(error)}") from error
        return result


def assert_passes(function: Function, declared: Supports, case: NamedCase, device: torch.device) -> None:
    """Examine a user's function in this process, and raise whatever is not a pass."""
    __tracebackhide__ = True
    if device.type == "cpu" and not declared.cpu:
        raise NotImplementedError(f"{case.name}: It needs a GPU.")
    with as_it_is(function):
        found = Examiner(function, declared, declared.tf32, device).examine(case, Depth.FULL)
    if found.outcome is Outcome.NOT_JUDGED:
        raise CannotJudgeError(f"{case.name}: {found.message}")
    if found.fault:
        raise AssertionError(f"{case.name}\n{found.fault}")
    if found.unsupported:
        raise NotImplementedError(f"{case.name}: {found.unsupported}")


def _is_small(inputs: Inputs) -> bool:
    return storage.size_of(inputs) <= LARGE_BYTES


def _unchanged(inputs: Inputs, original: Inputs, writes: tuple[str, ...]) -> Judgement:
    names = storage.changed(inputs, original, writes)
    return Judgement(f"It changed its input {' and '.join(names)}." if names else None)


def _against(triton: Peer, trial: Trial[Any], found: Examination) -> Examination:
    try:
        other = triton(trial.case)
    except Exception as error:
        return found._replace(triton_error=described(error), raised=True)
    if disagreement := trial.expectation.judge(other, True).fault:
        return found._replace(triton_disagreement=disagreement)
    fault = trial.expectation.judge(trial.result, True, other=other, widen=DIRECT_WIDENING).fault
    found = found._replace(compared_with_triton=True)
    return found._replace(outcome=Outcome.WRONG, message=f"Against Triton: {fault}") if fault else found


def _reference(case: NamedCase, device: torch.device, with_other_values: bool) -> tuple[Inputs, Judge]:
    """Return a case's inputs and what they should give. The last case's are kept for the next implementation."""
    found = _kept_reference(case, device, with_other_values)
    if device.type == "cuda" and storage.size_of(found[0]) > KEPT_BYTES:
        _kept_reference.cache_clear()
    return found


@lru_cache(maxsize=3)
def _kept_reference(case: NamedCase, device: torch.device, with_other_values: bool) -> tuple[Inputs, Judge]:
    operator = operator_of(case)
    inputs = operator.make_inputs(case, device)
    if with_other_values:
        storage.overwrite(inputs, operator.make_inputs(case.with_other_values(), device))
    return inputs, operator.expect(inputs)
