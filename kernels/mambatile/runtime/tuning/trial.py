"""What a tuning worker does with one candidate."""

import functools
from typing import Any

import torch

from mambatile.runtime.poison import PoisonedMemory
from mambatile.runtime.timing import Stopwatch
from mambatile.runtime.tuning.space import Configuration, Space


def find_fault(space: Space, shapes: list[Any], configuration: Configuration, device: torch.device) -> str | None:
    """Compile the candidate by running it on small inputs, and check what it returns."""
    _select(device)
    try:
        for probe in dict.fromkeys(space.probe(shape) for shape in shapes):
            inputs, expected = _task(space, probe, device)
            with space.configured(configuration) as function, PoisonedMemory():
                actual = space.call(function, inputs)
            if fault := space.fault(actual, expected):
                return fault
        return None
    finally:
        _settle(device)


def measure(
    space: Space, shapes: list[Any], configurations: list[Configuration], device: torch.device, rounds: int, count: int
) -> list[list[list[float]]]:
    """Samples by shape and configuration. The configurations are interleaved."""
    _select(device)
    try:
        return [_race(space, shape, configurations, device, rounds, count) for shape in shapes]
    finally:
        _settle(device)


def is_healthy(device: torch.device) -> bool:
    """After an illegal access, every later CUDA call of the process fails."""
    try:
        _settle(device)
    except RuntimeError:
        return False
    return True


def _race(
    space: Space, shape: Any, configurations: list[Configuration], device: torch.device, rounds: int, count: int
) -> list[list[float]]:
    stopwatch, inputs = Stopwatch(device), space.inputs(shape, device)
    timed = []
    for configuration in configurations:
        with space.configured(configuration) as function:
            timed.append(stopwatch.prepare(functools.partial(space.call, function, inputs)))
    samples: list[list[float]] = [[] for _ in configurations]
    for _ in range(rounds):
        for configuration, one, seconds in zip(configurations, timed, samples, strict=True):
            with space.configured(configuration):
                seconds += stopwatch.samples(one, count)
    return samples


@functools.lru_cache(maxsize=2)
def _task(space: Space, probe: Any, device: torch.device) -> tuple[dict[str, Any], Any]:
    inputs = space.inputs(probe, device)
    return inputs, space.expected(inputs)


def _select(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)


def _settle(device: torch.device) -> None:
    """Finish all work, and give memory back: the other workers share this GPU."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
