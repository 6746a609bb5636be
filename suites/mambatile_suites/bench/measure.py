"""The timing process's side: each implementation's output is checked, and then they take turns being timed."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mambatile.runtime.launch import gpu_of
from mambatile.runtime.poison import PoisonedMemory
from mambatile.runtime.timing import Stopwatch, host_seconds
from mambatile.runtime.tuning.trial import is_healthy
from mambatile_suites.bench import nvml, profiling
from mambatile_suites.bench.configurations import OWN_AUTOTUNER
from mambatile_suites.bench.job import Entry
from mambatile_suites.bench.rounds import Contender, race
from mambatile_suites.core.implementation import Function
from mambatile_suites.core.inputs import Inputs
from mambatile_suites.core.operator import Judge
from mambatile_suites.core.registry import operator_of, resolve_for_timing
from mambatile_suites.core.storage import distinct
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
        inputs = operator.make_inputs(entries[0].case, device)
        expectation, stopwatch = operator.expect(inputs), Stopwatch(device)
        contenders = []
        for entry in entries:
            culprit_file.write_text(entry.name, encoding="utf-8")
            with _skipping([entry], results, device):
                contenders.append(_prepare(entry, inputs, expectation, stopwatch, device, culprit_file))
        measured = race(contenders, partial(nvml.read, device))
        unlisted = int(nvml.stays_busy(device))
        for each in measured:
            others = max(each.details.other_processes, unlisted)
            results[each.impl] = replace(each, details=replace(each.details, other_processes=others))
    return [results[entry.name] for entry in entries]


def running(entry: Entry, device: torch.device) -> AbstractContextManager[Function]:
    implementation = resolve_for_timing(entry.impl, device, entry.operator)
    if implementation.space and entry.configuration:
        return implementation.space.configured(entry.configuration)
    if entry.source == OWN_AUTOTUNER and implementation.autotuner:
        return nullcontext(implementation.autotuner.function)
    return implementation.ready()


def call_once(entry: Entry, device: torch.device) -> None:
    operator = operator_of(entry.case)
    with running(entry, device) as function, torch.no_grad():
        operator.work(function, operator.make_inputs(entry.case, device))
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
            call = partial(operator_of(case).work, function, inputs)
            with suppress(Exception):
                details = replace(details, kernel_seconds=profiling.kernel_seconds(call))
            if details.timer == "graph":
                with suppress(Exception):
                    details = replace(details, kernel_usage=profiling.kernel_usage(call))
        results.append(replace(measurement, details=details))
    return results


def _prepare(
    entry: Entry, inputs: Inputs, expectation: Judge, stopwatch: Stopwatch, device: torch.device, culprit_file: Path
) -> Contender:
    implementation = resolve_for_timing(entry.impl, device, entry.operator)
    operator = operator_of(entry.case)
    with running(entry, device) as function:
        call = partial(operator.work, function, operator.fresh(inputs))
        call()  # compiles, so that no later call does
        with PoisonedMemory():
            result = operator.call(function, operator.fresh(inputs))
            outcome = expectation.judge(result, implementation.tf32)
        floor_bytes = _distinct_bytes([*inputs.values(), result])
        del result
        if entry.source == OWN_AUTOTUNER and implementation.space and implementation.autotuner:
            [kernels] = implementation.space.families(operator.shape_of(entry.case), gpu_of(device))
            entry = replace(entry, configuration=implementation.autotuner.last_configuration(kernels))
        (eager, loop), peak = _eager_seconds(call, device), _peak_bytes(call, device)
        timed = stopwatch.prepare(call)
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
    )

    def sample(count: int, warm: bool) -> list[float]:
        culprit_file.write_text(entry.name, encoding="utf-8")
        with nullcontext() if timed.timer == "graph" else running(entry, device):
            return stopwatch.samples(timed, count, warm)

    return Contender(Measurement(*entry.pair, [], details), sample)


def _distinct_bytes(value: Any) -> int:
    """Of the tensors among nested lists and tuples. An expanded axis counts once."""
    if isinstance(value, tuple | list):
        return sum(map(_distinct_bytes, value))
    return distinct(value).nbytes if isinstance(value, torch.Tensor) else 0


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
    if isinstance(error, NotImplementedError):
        return Skip(*entry.pair, "unsupported", str(error) or "NotImplementedError")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Skip(*entry.pair, "out-of-memory", ". ".join(str(error).split(". ")[:2]))
    return Skip(*entry.pair, "error", f"{type(error).__name__}: {error}")
