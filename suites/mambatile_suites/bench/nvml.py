"""What NVML says of the GPU. Every answer is optional: containers and some cards refuse some questions."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import pynvml
import torch

from mambatile_suites.gate.model import Device

# The bits of nvmlClocksEventReasons.
POWER_CAP = 0x4
THROTTLES = {0x8: "hardware slowdown", 0x20: "thermal slowdown", 0x40: "hardware thermal slowdown", 0x80: "power brake"}
IDLE_PERCENT = 5  # of utilisation; a desktop's own drawing stays under it
# NVML averages utilisation over up to a second, so our own work can take two such periods to leave it.
IDLE_STEP, IDLE_STEPS = 0.05, 50


class Reading(NamedTuple):
    sm_clock_mhz: int | None = None
    power_capped: bool = False
    other_processes: int = 0
    throttled: tuple[str, ...] = ()


def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device("cpu", "CPU")
    card = torch.cuda.get_device_properties(device)
    milliwatts = _ask(_card, device, pynvml.nvmlDeviceGetEnforcedPowerLimit)
    return Device(
        kind="cuda",
        name=card.name,
        capability=f"{card.major}.{card.minor}",
        memory_bytes=card.total_memory,
        max_sm_clock_mhz=_ask(_card, device, pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
        max_memory_clock_mhz=_ask(_card, device, pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_MEM),
        power_limit_watts=milliwatts and milliwatts / 1000,
    )


def read(device: torch.device) -> Reading:
    """For a process that is itself using the GPU."""
    if device.type != "cuda":
        return Reading()
    clock = _ask(_card, device, pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
    reasons = _ask(_card, device, pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
    # Counted, not named: in a container NVML's process ids are the host's.
    processes = _ask(_instance, device, pynvml.nvmlDeviceGetComputeRunningProcesses) or []
    throttled = tuple(name for bit, name in THROTTLES.items() if reasons & bit)
    return Reading(clock, bool(reasons & POWER_CAP), max(0, len(processes) - 1), throttled)


def stays_busy(device: torch.device, sleep: Callable[[float], None] = time.sleep) -> bool:
    """Return whether the GPU keeps working while this process idles.

    That finds the neighbours which NVML does not list: those in another container, and graphics processes.
    """
    for _ in range(IDLE_STEPS if device.type == "cuda" else 0):
        rates = _ask(_instance, device, pynvml.nvmlDeviceGetUtilizationRates)
        if rates is None or rates.gpu <= IDLE_PERCENT:
            return False
        sleep(IDLE_STEP)
    return device.type == "cuda"


def _ask(handle: Callable[[torch.device], Any], device: torch.device, question: Callable[..., Any], *more: Any) -> Any:
    try:
        return question(handle(device), *more)
    except pynvml.NVMLError:
        return None


@cache
def _instance(device: torch.device) -> Any:
    """Return the handle of the GPU or MIG instance. By UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES."""
    pynvml.nvmlInit()
    uuid = torch.cuda.get_device_properties(device).uuid
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


@cache
def _card(device: torch.device) -> Any:
    """Return the handle of the whole card, which has the clocks."""
    instance = _instance(device)
    is_part = _ask(_instance, device, pynvml.nvmlDeviceIsMigDeviceHandle)
    return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance) if is_part else instance
