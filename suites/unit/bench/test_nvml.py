"""What is read from NVML, against a stand-in for its library."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from mambatile_suites.bench import nvml

GPU = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """A card whose only compute process is ours. A MIG instance has no clocks of its own."""
    state = SimpleNamespace(prefix="GPU", reasons=0, utilisation=iter([0]))

    def by_uuid(uuid):
        if uuid != f"{state.prefix}-1234":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return state.prefix

    def of_the_card(answer):
        def ask(handle, *_):
            if handle != "GPU":
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answer()

        return ask

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="1234"))
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceIsMigDeviceHandle": lambda handle: handle == "MIG",
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda handle: "GPU",
        "nvmlDeviceGetClockInfo": of_the_card(lambda: 1650),
        "nvmlDeviceGetCurrentClocksEventReasons": of_the_card(lambda: state.reasons),
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: ["ours"],
        "nvmlDeviceGetUtilizationRates": of_the_card(lambda: SimpleNamespace(gpu=next(state.utilisation))),
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    yield state
    nvml._instance.cache_clear()
    nvml._card.cache_clear()


@pytest.mark.parametrize(
    ("reason", "throttled"),
    [
        (pynvml.nvmlClocksEventReasonGpuIdle, False),
        (pynvml.nvmlClocksEventReasonApplicationsClocksSetting, False),
        (pynvml.nvmlClocksEventReasonSwPowerCap, False),
        (pynvml.nvmlClocksEventReasonHwSlowdown, True),
        (pynvml.nvmlClocksEventReasonSwThermalSlowdown, True),
        (pynvml.nvmlClocksEventReasonHwThermalSlowdown, True),
        (pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown, True),
    ],
)
def test_heat_and_the_hardwares_brakes_count_as_throttling(card, reason, throttled):
    card.reasons = reason
    assert bool(nvml.read(GPU).throttled) == throttled


@pytest.mark.parametrize(("prefix", "clock"), [("GPU", 1650), ("MIG", 1650), ("unknown", None)])
def test_a_mig_instance_has_its_cards_clock(card, prefix, clock):
    card.prefix = prefix
    assert nvml.read(GPU).sm_clock_mhz == clock
    assert not nvml.stays_busy(GPU)


@pytest.mark.parametrize(("readings", "busy"), [([90] * 20 + [40] * 20 + [2], False), ([60] * 100, True)])
def test_a_neighbour_that_is_not_listed_keeps_the_gpu_busy_after_our_own_work_has_faded(card, readings, busy):
    card.utilisation = iter(readings)
    assert nvml.read(GPU).other_processes == 0
    assert nvml.stays_busy(GPU, sleep=lambda seconds: None) == busy
