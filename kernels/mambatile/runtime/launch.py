"""The one road from a launcher to a GPU, or to whatever stands in for one."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from mambatile.runtime import wide
from mambatile.runtime.cute.kernels import CuteKernel, start
from mambatile.runtime.scoped import setting


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: int  # 90 for sm_90
    multiprocessors: int


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    occupancy: int | None = None  # None leaves a hint to the compiler
    warps: int | None = None

    def hinted_kernel(self) -> Any:
        return _with_hints(self.kernel, self.occupancy, self.warps)


@dataclass(frozen=True)
class StandIn:
    """Takes the launches on tensors of one device type: the interpreter for "cpu", a recorder for "meta"."""

    device_type: str
    gpu: Gpu
    run: Callable[[Launch], None]


_stand_in: ContextVar[StandIn | None] = ContextVar("stand_in", default=None)


def standing_in(stand_in: StandIn) -> AbstractContextManager[None]:
    return setting(_stand_in, stand_in)


def stand_in_for(device: torch.device) -> StandIn | None:
    stand_in = _stand_in.get()
    return stand_in if stand_in and stand_in.device_type == device.type else None


def gpu_of(device: torch.device) -> Gpu:
    """The GPU whose policy applies to tensors on this device."""
    if stand_in := stand_in_for(device):
        return stand_in.gpu
    index = device.index
    return _cuda_gpu(torch.cuda.current_device() if index is None else index)


def run(launches: Iterable[Launch], device: torch.device) -> None:
    """Queue the launches, in order, on the device's current stream."""
    if stand_in := stand_in_for(device):
        for launch in launches:
            is_wide = type(launch.kernel) is not CuteKernel and any(map(wide.is_wide, launch.arguments))
            stand_in.run(_widened(launch) if is_wide else launch)
        return

    current = torch.cuda.current_device()
    if device.index not in (None, current):
        with torch.cuda.device(device):
            run(launches, device)
        return
    # torch.cuda.current_stream() builds an object, which takes as long as a launch.
    stream, launcher = torch._C._cuda_getCurrentRawStream(current), _launcher()
    for launch in launches:
        kernel, grid, arguments, occupancy, warps = launch
        if type(kernel) is CuteKernel:
            start(kernel, current, (*kernel.bind(*arguments), grid[0], stream))
            continue
        try:
            launcher(stream, grid, _with_hints(kernel, occupancy, warps), arguments)
        except OverflowError:  # cheaper than a look at every stride
            launch = _widened(launch)
            launcher(stream, grid, launch.hinted_kernel(), launch.arguments)


def _widened(launch: Launch) -> Launch:
    """Return a launch that takes strides of 2^31 and more."""
    arguments = tuple(map(wide.narrowed, launch.arguments))
    places = tuple(place for place, argument in enumerate(arguments) if wide.is_wide(argument))
    kernel = wide.with_wide_indices(launch.kernel, places) if places else launch.kernel
    return launch._replace(kernel=kernel, arguments=arguments)


@cache
def _launcher() -> Any:
    import cuda.tile as ct

    return ct.launch


@cache
def _cuda_gpu(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    return Gpu(card.name, card.major * 10 + card.minor, card.multi_processor_count)


@cache  # each result of replace_hints() compiles anew
def _with_hints(kernel: Any, occupancy: int | None, warps: int | None) -> Any:
    return kernel.replace_hints(occupancy=occupancy, num_worker_warps=warps)
