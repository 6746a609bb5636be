"""Made-up runs with an H100's orders of magnitude, for testing the gate and the reports. Nothing here was measured."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from mambatile_suites.gate.model import Calibration, Commit, Component, Details, Device, Header, Measurement, Run, Stack
from mambatile_suites.gate.runfile import header_json

H100 = Device("cuda", "NVIDIA H100 80GB HBM3", "9.0", 80 * 2**30, 1980, 2619, 700.0)
STACK = Stack(
    "disclosed",
    [Component("cuTile", "1.5.0", "1.5.0", True), Component("Driver", None, "580.65", None)],
    {"cuda-tile": "1.5.0", "numpy": "2.3.0"},
)
TICK = 32e-9


def samples(seconds, seed=0, rounds=8, each=8):
    """Correlated rounds, a 0.3% spread, one outlier in twenty, and the steps of a CUDA event."""
    random = np.random.default_rng(seed)
    values = seconds * (1 + random.normal(0, 0.002, (rounds, 1)) + random.normal(0, 0.003, (rounds, each)))
    values *= np.where(random.random(values.shape) < 0.05, random.uniform(1.05, 2, values.shape), 1)
    return (np.round(values / TICK) * TICK).ravel().tolist()


def measurement(impl="mambatile", case="short", seconds=100e-6, seed=0, **changes):
    details = Details(
        timer="graph",
        how="cuTile three-kernel" if impl.startswith("mambatile") else "Triton",
        family="n128",
        length=1024,
        floor_bytes=60_000_000,
        error=2e-3,
        fault=None,
        eager_seconds=samples(100e-6, seed + 1, 1, 20),
        peak_bytes=200 * 2**20,
        configuration={"tile": 64},
        configuration_source="built-in policy",
        rounds=8,
        sm_clock_mhz=[1980] * 8,
        kernel_seconds={"chunk_cumsum": seconds * 0.1, "compute_out": seconds * 0.9},
    )
    return Measurement(impl, case, samples(seconds, seed), replace(details, **changes))


def calibration(copy=1.0, matmul=1.0):
    return Calibration(2**31, samples(720e-6 * copy, 1), 2 * 8192**3, samples(1500e-6 * matmul, 2))


def run(*measurements, date="2026-01-02T03:04:05+00:00", **changes):
    planned = [(each.impl, each.case) for each in (*measurements, *changes.get("skipped", ()))]
    header = Header("quick", planned, ["mambatile"], H100, STACK, Commit("0123abcd" * 5), calibration())
    return Run(date, replace(header, **changes), list(measurements))


def typical(slowdown=1.0, seed=0, **changes):
    """Ours and a peer on two lengths, with our long case scaled by `slowdown`."""
    return run(
        measurement("mambatile", "short", 30e-6, seed),
        measurement("mamba_ssm", "short", 60e-6, seed + 10),
        measurement("mambatile", "long", 300e-6 * slowdown, seed + 20, length=16384),
        measurement("mamba_ssm", "long", 450e-6, seed + 30, length=16384),
        **changes,
    )


def document(run):
    benchmarks = [
        {
            "name": f"test_speed[{each.impl}-{each.case}]",
            "params": {"impl": each.impl, "case": each.case},
            "extra_info": asdict(each.details),
            "stats": {"median": float(np.median(each.seconds)), "data": each.seconds},
        }
        for each in run.measurements
    ]
    return {"version": "5.1.0", "datetime": run.date, "benchmarks": benchmarks, "mambatile": header_json(run.header)}


def save(path: Path, run) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document(run)), encoding="utf-8")
    return path
