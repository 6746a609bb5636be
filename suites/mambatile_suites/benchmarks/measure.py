"""Measuring one case: each implementation's output is checked, and then they take turns being timed."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from mambatile.runtime.poison import PoisonedMemory
from mambatile.runtime.timing import Stopwatch, Timed, host_seconds
from mambatile_reference.peers import mamba
from mambatile_suites.benchmarks import nvml
from mambatile_suites.benchmarks.configurations import OWN_AUTOTUNER
from mambatile_suites.benchmarks.job import Entry
from mambatile_suites.cases.inputs import Inputs, make_inputs
from mambatile_suites.equivalence.expectation import Expectation, expect
from mambatile_suites.gate.model import Calibration, Details, Measurement, Skip
from mambatile_suites.implementations import Function, resolve_for_timing

ROUNDS, SAMPLES = 8, 8  # samples in each round
EAGER_CALLS = 15


@dataclass
class _Contender:
    entry: Entry
    details: Details
    timed: Timed
    seconds: list[float] = field(default_factory=list)
    readings: list[nvml.Reading] = field(default_factory=list)

    def measurement(self) -> Measurement:
        details = replace(
            self.details,
            sm_clock_mhz=[reading.sm_clock_mhz for reading in self.readings if reading.sm_clock_mhz],
            power_capped=any(reading.power_capped for reading in self.readings),
            other_processes=max(reading.other_processes for reading in self.readings),
        )
        return Measurement(self.entry.impl, self.entry.case.name, self.seconds, details)


def measure_case(entries: list[Entry], device: torch.device) -> dict[str, Measurement | Skip]:
    """By implementation. Whatever goes wrong becomes a skip that says so."""
    results: dict[str, Measurement | Skip] = {}
    with _skipping(entries, results), torch.no_grad():
        inputs = make_inputs(entries[0].case, device)
        expectation, stopwatch = expect(inputs), Stopwatch(device)
        contenders = []
        for entry in entries:
            with _skipping([entry], results):
                contenders.append(_prepare(entry, inputs, expectation, stopwatch, device))
        for turn in range(ROUNDS):
            first = turn % max(1, len(contenders))  # nobody always follows the same rival
            for contender in contenders[first:] + contenders[:first]:
                with running(contender.entry, device):
                    contender.seconds += stopwatch.samples(contender.timed, SAMPLES)
                contender.readings.append(nvml.read(device))
        results |= {contender.entry.impl: contender.measurement() for contender in contenders}
    return results


def running(entry: Entry, device: torch.device) -> AbstractContextManager[Function]:
    implementation = resolve_for_timing(entry.impl, device)
    if implementation.space and entry.configuration:
        return implementation.space.configured(entry.configuration)
    return nullcontext(mamba.forward) if entry.source == OWN_AUTOTUNER else implementation.ready()


def calibrate(device: torch.device) -> Calibration:
    """A copy and a matrix product of fixed sizes. They also bring an idle GPU's clocks up."""
    on_gpu = device.type == "cuda"
    size, dtype = (4096, torch.bfloat16) if on_gpu else (256, torch.float32)
    source = torch.rand(2**27 if on_gpu else 2**21, device=device)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    stopwatch = Stopwatch(device)
    copy = stopwatch.samples(stopwatch.prepare(partial(torch.neg, source)), ROUNDS * SAMPLES)
    product = stopwatch.samples(stopwatch.prepare(partial(torch.mm, matrix, matrix)), ROUNDS * SAMPLES)
    return Calibration(2 * source.nbytes, copy, 2 * size**3, product)


def kernel_seconds(entry: Entry, device: torch.device, calls: int = 3) -> dict[str, float]:
    """Each kernel's time. The profiler slows every later launch of the process, so this comes after all timing."""
    inputs = make_inputs(entry.case, device)
    with running(entry, device) as function, torch.no_grad():
        function(**inputs)
        torch.cuda.synchronize()
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # about cycles, of which we have one
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
        ):
            for _ in range(calls):
                function(**inputs)
            torch.cuda.synchronize()
    seconds = defaultdict[str, float](float)
    for event in profile.events() or []:
        if event.device_type.name == "CUDA":
            # cuTile appends the signature to a kernel's name, and C++ its template arguments.
            seconds[re.split(r"_Kt\d|[<(]", event.name)[0] or event.name] += event.device_time / 1e6 / calls
    return dict(seconds)


def _prepare(
    entry: Entry, inputs: Inputs, expectation: Expectation, stopwatch: Stopwatch, device: torch.device
) -> _Contender:
    implementation = resolve_for_timing(entry.impl, device)
    with running(entry, device) as function:
        call = partial(function, **inputs)
        call()  # compiles, so that no later call does
        with PoisonedMemory():
            outcome = expectation.judge(call(), implementation.tf32)
        if entry.source == OWN_AUTOTUNER:
            entry = replace(entry, configuration=mamba.last_configuration())
        eager, peak = _eager_seconds(call, device), _peak_bytes(call, device)
        timed = stopwatch.prepare(call)
    tensors = [value for value in inputs.values() if isinstance(value, torch.Tensor)]
    results = inputs["x"].nbytes + 4 * math.prod(expectation.state_shape or [0])
    details = Details(
        timer=timed.timer,
        how=implementation.how,
        family=entry.case.family,
        length=entry.case.length,
        floor_bytes=sum(tensor.nbytes for tensor in tensors) + results,
        error=outcome.error if math.isfinite(outcome.error) else None,
        fault=outcome.fault,
        eager_seconds=eager,
        peak_bytes=peak,
        configuration=entry.configuration,
        configuration_source=entry.source,
        rounds=ROUNDS,
    )
    return _Contender(entry, details, timed)


def _eager_seconds(call: Callable[[], Any], device: torch.device) -> list[float]:
    samples = [host_seconds(call) for _ in range(EAGER_CALLS)]
    if device.type == "cuda":
        torch.cuda.synchronize()
    return samples


def _peak_bytes(call: Callable[[], Any], device: torch.device) -> int | None:
    """Of the results and the intermediates, as asked for: what the allocator rounds up depends on its history."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


@contextmanager
def _skipping(entries: list[Entry], results: dict[str, Measurement | Skip]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for entry in entries:
            results.setdefault(entry.impl, skip_for(entry, error))


def skip_for(entry: Entry, error: Exception) -> Skip:
    if isinstance(error, NotImplementedError):
        return Skip(entry.impl, entry.case.name, "unsupported", str(error) or "NotImplementedError")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Skip(entry.impl, entry.case.name, "out-of-memory", ". ".join(str(error).split(". ")[:2]))
    return Skip(entry.impl, entry.case.name, "error", f"{type(error).__name__}: {error}")
