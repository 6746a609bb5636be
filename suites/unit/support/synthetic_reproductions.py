"""Made-up runs of the published grid, with chosen ratios. Nothing here was measured."""

from dataclasses import replace

from synthetic_runs import measurement, run

from mambatile_suites.core.grids import select
from mambatile_suites.gate.model import Device, Stack
from mambatile_suites.stacks.current import component

B300 = Device("cuda", "NVIDIA B300 SXM6 AC", "10.3", 288 * 2**30, 1920, 3996, 1100.0)
VERSIONS = {"mamba_ssm": "2.3.2.post1", "Triton": "3.7.1", "cuTile": "1.5.0", "tileiras": "13.4.92"}
VERSIONS |= {"PyTorch": "2.13.0+cu130", "Python": "3.12.3", "CUDA": "13.3", "OS": "Ubuntu 24.04.4"}


def stack(**changes):
    return Stack("disclosed", [component(*each) for each in (VERSIONS | changes).items()], {})


def exact(impl, case, seconds, **details):
    return replace(measurement(impl, case, seconds, **details), seconds=[seconds] * 64)


def published(low=1.14, high=1.82, **header):
    """TileGym's speed-up rises evenly from `low` to `high`. Our three kernels match it, and `auto` is twice as fast."""
    measurements = []
    for index, case in enumerate(select("published")):
        theirs = 1e-3 / (low + (high - low) * index / 35)
        times = {"mambatile": theirs / 2, "mambatile-three-kernel": theirs, "mamba_ssm": 1e-3, "tilegym": theirs}
        measurements += [exact(impl, case.name, seconds, loop_seconds=2e-3) for impl, seconds in times.items()]
    return run(*measurements, **{"grid": "published", "stack": stack()} | header)
