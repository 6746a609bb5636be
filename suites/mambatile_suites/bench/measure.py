"""The timing process's side: implementations take turns being timed, and are judged before and after."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mambatile.runtime.launch import gpu_of
from mambatile.runtime.poison import PoisonedMemory
from mambatile.runtime.timing import Stopwatch, host_seconds
from mambatile.runtime.tuning.trial import is_healthy
from mambatile_suites.bench import nvml, profiling
from mambatile_suites.bench.configurations import OWN_AUTOTUNER
from mambatile_suites.bench.job import Entry
from mambatile_suites.bench.rounds import Contender, race
from mambatile_suites.bench.spaces import space_of
from mambatile_suites.bench.values import Values
from mambatile_suites.core import interpreters, storage
from mambatile_suites.core.bounds import Judgement
from mambatile_suites.core.errors import described, is_misfit, is_refusal
from mambatile_suites.core.gradients import Harness
from mambatile_suites.core.implementation import Function, UnavailableError
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.markers import Held, Prepared
from mambatile_suites.core.operator import Judge
from mambatile_suites.core.registry import operator_of, resolve_for_timing
from mambatile_suites.gate.model import Calibration, Details, Measurement, Skip

CALIBRATION_SAMPLES = 64
EAGER_CALLS = 15


def measure_case(entries: list[Entry], device: torch.device, culprit_file: Path) -> list[Measurement | Skip]:
    """What goes wrong becomes a skip that says so. Only an error that leaves the GPU unusable is raised.

    `culprit_file` names whose code is running, for the parent to read if this process dies.
    """
    results: dict[str, Measurement | Skip] = {}
    torch.cuda.empty_cache()  # of the case before
    with _skipping(entries, results, device), torch.no_grad():
        operator = operator_of(entries[0].case)
        values, stopwatch = Values(operator, entries[0].case, device), Stopwatch(device)
        expectation, prepared = operator.expect(values.untouched()), []
        for entry in entries:
            culprit_file.write_text(entry.name, encoding="utf-8")
            values.restore()
            with _skipping([entry], results, device):
                prepared.append(_prepare(entry, values, expectation, stopwatch, device, culprit_file))
        del expectation
        culprit_file.write_text("", encoding="utf-8")
        values.redraw()
        measured = race([each.contender for each in prepared], partial(nvml.read, device))
        unlisted = int(nvml.stays_busy(device))

        values.vary()
        expectation = operator.expect(values.untouched())
        # The last captured first: a graph's results may lie where an earlier graph has its intermediates.
        for each, measurement in reversed([*zip(prepared, measured, strict=True)]):
            details = measurement.details
            with _skipping([each.entry], results, device):
                values.restore()
                fault = details.fault or each.judge_a_sample(expectation).fault
                details = replace(details, fault=fault, other_processes=max(details.other_processes, unlisted))
                results[measurement.impl] = replace(measurement, details=details)
    return [results[entry.name] for entry in entries]


@contextmanager
def running(entry: Entry, device: torch.device) -> Iterator[Function]:
    implementation = resolve_for_timing(entry.impl, device, entry.operator)
    if entry.configuration and (space := space_of(implementation, entry.operator)):
        with space.configured(entry.configuration) as function:
            yield implementation.around_space or function
    elif entry.source == OWN_AUTOTUNER and implementation.autotuner:
        yield implementation.autotuner.function
    else:
        with implementation.ready() as function:
            yield function


def call_once(entry: Entry, device: torch.device) -> None:
    operator = operator_of(entry.case)
    with running(entry, device) as function, torch.no_grad():
        operator.call(function, operator.make_inputs(entry.case, device))
    if device.type == "cuda":
        torch.cuda.synchronize()  # a kernel's error belongs to this call
    torch.cuda.empty_cache()


def calibrate(device: torch.device) -> Calibration:
    """Time a copy and a matmul of fixed sizes, and fixed work for the host. They also bring an idle GPU's clocks up."""
    on_gpu = device.type == "cuda"
    size, dtype = (4096, torch.bfloat16) if on_gpu else (256, torch.float32)
    source = torch.rand(2**27 if on_gpu else 2**21, device=device)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    stopwatch = Stopwatch(device)
    copy = stopwatch.samples(stopwatch.prepare(partial(torch.neg, source)), CALIBRATION_SAMPLES)
    product = stopwatch.samples(stopwatch.prepare(partial(torch.mm, matrix, matrix)), CALIBRATION_SAMPLES)
    host = [host_seconds(_host_work) for _ in range(CALIBRATION_SAMPLES)]
    return Calibration(2 * source.nbytes, copy, 2 * size**3, product, host)


def _host_work() -> None:
    """Do what a launcher does between its kernels: run Python, and make small tensors and views."""
    for size in range(1, 65):
        torch.empty(size, 2).transpose(0, 1).stride()


def profile(measured: list[tuple[Entry, Measurement]], device: torch.device) -> list[Measurement]:
    """One case's measurements, with their kernels. Those are extras: the profiler, for one, may not be permitted."""
    torch.cuda.empty_cache()
    case = measured[0][0].case
    inputs, results = operator_of(case).make_inputs(case, device), []
    for entry, measurement in measured:
        details = measurement.details
        with running(replace(entry, configuration=details.configuration), device) as function, torch.no_grad():
            call = partial(operator_of(case).call, _as_timed(function), inputs)
            with suppress(Exception):
                details = replace(details, kernel_seconds=profiling.kernel_seconds(call))
            if details.timer == "graph":
                with suppress(Exception):
                    details = replace(details, kernel_usage=profiling.kernel_usage(call))
        results.append(replace(measurement, details=details))
    return results


class _InterpretedError(Exception):
    """A user's function has launched a kernel on a CPU."""


class _Ready(NamedTuple):
    entry: Entry
    contender: Contender
    judge_a_sample: Callable[[Judge], Judgement]  # runs what was timed once more, and judges what that leaves


def _prepare(
    entry: Entry, values: Values, expectation: Judge, stopwatch: Stopwatch, device: torch.device, culprit_file: Path
) -> _Ready:
    implementation = resolve_for_timing(entry.impl, device, entry.operator)
    operator, inputs, latest = operator_of(entry.case), values.given, list[Any]()
    with running(entry, device) as whole:
        function = _as_timed(whole)
        call = partial(operator.call, function, inputs)

        def keeping_its_result() -> None:
            latest.clear()
            latest.append(storage.unpacked(call()))

        try:
            with interpreters.without_launches():
                call()  # compiles, so that no later call does
        except interpreters.LaunchError:
            raise _InterpretedError("its kernels can only be timed on a GPU.") from None
        values.restore()
        with PoisonedMemory():
            result = call()
        outcome = expectation.judge(result, implementation.tf32)
        own = operator.floor_bytes
        floor_bytes = own(entry.case, inputs) if own else storage.distinct_bytes([*inputs.values(), result])
        del result
        last = implementation.autotuner and implementation.autotuner.last_configuration
        if entry.source == OWN_AUTOTUNER and implementation.space and last:
            [kernels] = implementation.space.families(operator.shape_of(entry.case), gpu_of(device))
            entry = replace(entry, configuration=last(kernels))
        (eager, loop), peak = _eager_seconds(call, device), _peak_bytes(call, device)
        kept = _kept_bytes(operator.harness, function, inputs) if operator.harness and peak is not None else None
        timed = stopwatch.prepare(keeping_its_result)
    details = Details(
        timer=timed.timer,
        how=implementation.how,
        family=entry.case.family,
        length=getattr(entry.case, entry.case.SCALE),
        floor_bytes=floor_bytes,
        error=outcome.error if math.isfinite(outcome.error) else None,
        fault=outcome.fault,
        eager_seconds=eager,
        peak_bytes=peak,
        configuration=entry.configuration,
        configuration_source=entry.source,
        rest=entry.rest,
        loop_seconds=loop,
        kept_bytes=kept,
    )

    def sample(count: int, warm: bool, change: Callable[[], None] = values.vary) -> list[float]:
        def before() -> None:
            change()
            if isinstance(function, Held):
                function.refresh()

        culprit_file.write_text(entry.name, encoding="utf-8")
        with nullcontext() if timed.timer == "graph" else running(entry, device):
            return stopwatch.samples(timed, count, warm, before)

    def judge_a_sample(expectation: Judge) -> Judgement:
        sample(1, False, lambda: None)
        how = "Replayed from the CUDA graph that was timed" if timed.timer == "graph" else "Called as it was timed"
        return expectation.judge(latest[0], implementation.tf32).during(f"{how}, on new values")

    return _Ready(entry, Contender(Measurement(*entry.pair, [], details), sample), judge_a_sample)


def _as_timed(function: Function) -> Function:
    return Held(function) if isinstance(function, Prepared) else function


def _eager_seconds(call: Callable[[], Any], device: torch.device) -> tuple[list[float], float]:
    """The host's time for each of a loop's calls, and the loop's time per call until the GPU has finished."""
    finish: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    call()  # the check has emptied the host's caches
    finish()
    samples = [host_seconds(call) for _ in range(EAGER_CALLS)]
    return samples, (math.fsum(samples) + host_seconds(finish)) / EAGER_CALLS


def _peak_bytes(call: Callable[[], Any], device: torch.device) -> int | None:
    """Of the results and the intermediates, as asked for: what the allocator rounds up depends on its history."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


def _kept_bytes(harness: Harness[Any], function: Function, inputs: Inputs) -> int:
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = [each for each in harness.forward(function, inputs).listed() if isinstance(each, torch.Tensor)]
    held = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    return max(0, int(held) - sum(each.untyped_storage().nbytes() for each in results))


@contextmanager
def _skipping(entries: list[Entry], results: dict[str, Measurement | Skip], device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_healthy(device):  # after an illegal access, everyone who came later would be blamed too
            raise
        for entry in entries:
            results.setdefault(entry.name, skip_for(entry, error))


def skip_for(entry: Entry, error: Exception) -> Skip:
    if isinstance(error, _InterpretedError):
        return Skip(*entry.pair, "interpreted", str(error))
    if lack := interpreters.lacks(error):
        return Skip(*entry.pair, "unavailable", f"{lack}: {described(error)}")
    if isinstance(error, UnavailableError):
        return Skip(*entry.pair, "unavailable", str(error))
    if is_misfit(error):
        return Skip(*entry.pair, "unavailable", f"its signature does not fit: {error}")
    if is_refusal(error):
        return Skip(*entry.pair, "unsupported", str(error) or "NotImplementedError")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Skip(*entry.pair, "out-of-memory", ". ".join(str(error).split(". ")[:2]))
    return Skip(*entry.pair, "error", described(error))
