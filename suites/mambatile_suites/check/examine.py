"""One function on one case, in this process: equality with the reference, and then each property."""

import enum
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mambatile.runtime.poison import PoisonedMemory
from mambatile_suites.core import storage
from mambatile_suites.core.bounds import Judgement
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.gradients import NoGradientsError
from mambatile_suites.core.implementation import Function
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.operator import CallError, Judge, Trial
from mambatile_suites.core.registry import operator_of
from mambatile_suites.core.supports import Supports

UNCHANGED, REUSED, REPEATS = "inputs stay unchanged", "new values in the same tensors", "same bits again"
LARGE_BYTES = 2**27  # of inputs; past this a case is only repeated, as every other property needs copies or a scan
KEPT_BYTES = 2**24  # of inputs; past this a GPU does not keep a case's reference for the next implementation
# Two sound results each use part of the bounds, in directions of their own.
DIRECT_WIDENING = 1.5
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
    complete: bool = False  # whether to refuse a case is a fault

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
                judgements[name] = judgement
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
        element, tensor = map(
            max, zip(*((each.element_share, each.tensor_share) for each in judgements.values()), strict=True)
        )
        found = Examination(Outcome.PASSED, "", element, tensor, tuple(filter(None, judgements)))
        return _against(triton, trial, found) if triton else found

    def _without_gradients(self, case: NamedCase, why: str) -> Examination:
        """A function that has gradients on a plainer case has lost them on this one."""
        for plainer in map(self.supports.fit, (case.but(only=()), case.but(only=(), options=frozenset()))):
            if plainer and plainer != case:
                with suppress(NotImplementedError, CallError, torch.OutOfMemoryError):
                    self._call(plainer, operator_of(case).make_inputs(plainer, self.device))
                    return Examination(Outcome.WRONG, f"{why}\nOn {plainer.name} it has gradients.")
        return Examination(Outcome.NO_GRADIENTS, why)

    def _judgements(
        self, trial: Trial[Any], depth: Depth, inputs: Inputs, result: Any
    ) -> Iterator[tuple[str, Judgement]]:
        case, operator = trial.case, operator_of(trial.case)
        yield "", trial.expectation.judge(result, self.tf32)
        yield UNCHANGED, _unchanged(inputs, trial.inputs, operator.writes)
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
        for name, holds in operator.properties.items() if is_small else ():
            try:
                held = holds(trial)
            except NotImplementedError:
                continue
            except CallError as error:
                raise CallError(f"While checking that {name!r} holds:\n{error}") from None
            if held:
                yield name, held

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
        return Trial(case, inputs, result, expectation, self.tf32, call, supports, copy, self._using)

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
        except (NotImplementedError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise CallError(f"It raised {_described(error)}") from error
        return result


def _is_small(inputs: Inputs) -> bool:
    return storage.size_of(inputs) <= LARGE_BYTES


def _unchanged(inputs: Inputs, original: Inputs, writes: tuple[str, ...]) -> Judgement:
    names = storage.changed(inputs, original, writes)
    return Judgement(f"It changed its input {' and '.join(names)}." if names else None)


def _against(triton: Peer, trial: Trial[Any], found: Examination) -> Examination:
    try:
        other = triton(trial.case)
    except Exception as error:
        return found._replace(triton_error=_described(error), raised=True)
    if disagreement := trial.expectation.judge(other, True).fault:
        return found._replace(triton_disagreement=disagreement)
    fault = trial.expectation.judge(trial.result, True, other=other, widen=DIRECT_WIDENING).fault
    found = found._replace(compared_with_triton=True)
    return found._replace(outcome=Outcome.WRONG, message=f"Against Triton: {fault}") if fault else found


def _described(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(each for each in reversed(frames) if each.name != "__torch_function__")
    first, *rest = str(error).strip().splitlines() or [""]
    # A compiler's error ends in its cause, and CUDA's in advice that is always the same.
    message = "\n".join(line[:300] for line in [first, *([] if "CUDA error" in first else rest[-1:])])
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {message}"


def _reference(case: NamedCase, device: torch.device, with_other_values: bool) -> tuple[Inputs, Judge]:
    """Return a case's inputs and what they should give. The last case's are kept for the next implementation."""
    found = _kept_reference(case, device, with_other_values)
    if device.type == "cuda" and storage.size_of(found[0]) > KEPT_BYTES:
        _kept_reference.cache_clear()
    return found


@lru_cache(maxsize=2)
def _kept_reference(case: NamedCase, device: torch.device, with_other_values: bool) -> tuple[Inputs, Judge]:
    operator = operator_of(case)
    inputs = operator.make_inputs(case, device)
    if with_other_values:
        storage.overwrite(inputs, operator.make_inputs(case.with_other_values(), device))
    return inputs, operator.expect(inputs)


Action = Callable[[], Any]
DELAY_SIZE, DELAY_PRODUCTS = 4096, 8  # tens of milliseconds: longer than the host takes to launch


def plainly(fill: Action, call: Action) -> Any:
    fill()
    return call()


def on_a_stream(fill: Action, call: Action) -> Any:
    """The stream is busy, so work that is queued on any other reads the old values."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()  # a first allocation on a stream may wait for the whole device
        square = torch.zeros(DELAY_SIZE, DELAY_SIZE, device="cuda")
        for _ in range(DELAY_PRODUCTS):
            square = square @ square
        return storage.cloned(plainly(fill, call))


def from_a_graph(fill: Action, call: Action) -> Any:
    """Captured with the old values and replayed twice, so nothing may be read on the host or left from a replay."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            result = call()
    except Exception as error:
        raise NotImplementedError(f"It cannot be captured in a CUDA graph: {str(error).splitlines()[0]}") from error
    graph.replay()
    fill()
    graph.replay()
    return storage.cloned(result)


ON_A_GPU = {"stream": on_a_stream, "graph": from_a_graph}  # by option
