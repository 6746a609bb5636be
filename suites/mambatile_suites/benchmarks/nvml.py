"""What NVML says of the GPU. Every answer is optional: containers and some cards refuse some questions."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import pynvml
import torch

from mambatile_suites.gate.model import Device

POWER_CAP = 0x4  # nvmlClocksEventReasonSwPowerCap


class Reading(NamedTuple):
    sm_clock_mhz: int | None = None
    power_capped: bool = False
    other_processes: int = 0


def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device("cpu", "CPU")
    card = torch.cuda.get_device_properties(device)
    milliwatts = _ask(device, pynvml.nvmlDeviceGetEnforcedPowerLimit)
    return Device(
        kind="cuda",
        name=card.name,
        capability=f"{card.major}.{card.minor}",
        memory_bytes=card.total_memory,
        max_sm_clock_mhz=_ask(device, pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
        max_memory_clock_mhz=_ask(device, pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_MEM),
        power_limit_watts=milliwatts and milliwatts / 1000,
    )


def read(device: torch.device) -> Reading:
    """For a process that is itself using the GPU."""
    if device.type != "cuda":
        return Reading()
    clock = _ask(device, pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
    reasons = _ask(device, pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
    # Counted, not named: in a container NVML's process ids are the host's.
    processes = _ask(device, pynvml.nvmlDeviceGetComputeRunningProcesses) or []
    return Reading(clock, bool(reasons & POWER_CAP), max(0, len(processes) - 1))


def _ask(device: torch.device, question: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return question(_handle(device), *arguments)
    except pynvml.NVMLError:
        return None


@cache
def _handle(device: torch.device) -> Any:
    pynvml.nvmlInit()
    # By UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES.
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
