"""Filling the compilers' disk caches in parallel, so that the timing process compiles nothing."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from mambatile.runtime.cute.kernels import CuteKernel, digest, launcher
from mambatile.runtime.launch import gpu_of
from mambatile.runtime.tuning import records
from mambatile.runtime.tuning.search import TIMEOUT, default_workers
from mambatile.runtime.workers import Pool, Worker, WorkerError
from mambatile_suites.bench import measure
from mambatile_suites.bench.configurations import OWN_AUTOTUNER, POLICY
from mambatile_suites.bench.job import Entry
from mambatile_suites.bench.spaces import KEYWORDS
from mambatile_suites.core.progress import Progress
from mambatile_suites.core.recording import cute_kernels
from mambatile_suites.core.registry import operator_of, resolve

FEWEST = 3  # for fewer, starting workers would take longer


def precompile(entries: list[Entry], device: torch.device) -> None:
    """Whatever fails here fails again when it is timed, and is reported there."""
    if len(tasks := compile_tasks(entries, device)) < FEWEST:
        return
    with Pool(min(len(tasks), default_workers(device))) as pool, Progress("Compiling", len(tasks)) as progress:
        for _ in pool.map(lambda worker, task: task(worker), tasks):
            progress.advance()


def compile_tasks(entries: list[Entry], device: torch.device) -> list[Callable[[Worker], None]]:
    """Return a task for each set of kernels that these entries need and that has not been compiled before."""
    wanted: dict[Path, Callable[[], object]] = {}
    for entry in entries:
        tuning = operator_of(entry.case).tuning
        is_plain = not entry.configuration and entry.source != OWN_AUTOTUNER
        # The Hopper kernel alone needs no inputs to compile. A backward pass has cuTile kernels too.
        if is_plain and entry.source == POLICY and not operator_of(entry.case).is_gradients:
            kernels = cute_kernels(entry.case, gpu_of(device))
            wanted |= {_mark([digest(each)]): partial(_compile_cute, each) for each in kernels}
        elif (
            not tuning or is_plain or KEYWORDS in (entry.configuration or {})
        ):  # with no probe, the call itself compiles
            key = [entry.impl, entry.case.name, entry.configuration, torch.__version__, device.type]
            wanted[_mark(key)] = partial(measure.call_once, entry, device)
        elif entry.configuration and (space := resolve(entry.impl, device, entry.operator).space):
            probe = space.probe(tuning.shape_of(entry.case))
            small = tuning.resized(entry.case, probe)  # the case's options choose kernels too
            mark = _mark([records.key_of(space, probe, gpu_of(device)), small.name, entry.configuration])
            wanted[mark] = partial(measure.call_once, replace(entry, case=small), device)
    # In the order of their digests: neighbouring entries share kernels, which two workers would compile twice.
    return [partial(_compile, call=wanted[mark], mark=mark) for mark in sorted(wanted) if not mark.exists()]


def _compile_cute(kernel: CuteKernel) -> None:
    launcher(kernel)


def _compile(worker: Worker, call: Callable[[], object], mark: Path) -> None:
    try:
        worker.call(call, timeout=TIMEOUT)
    except WorkerError:
        worker.renew()  # a CUDA error would stick to it, and be blamed on its next call
        raise
    with contextlib.suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def _mark(parts: Sequence[object]) -> Path:
    """An empty file that says "compiled before". A stale one costs time and no more: the timing process compiles."""
    key = json.dumps(parts, sort_keys=True)
    return records.cache_folder().with_name("compiled") / hashlib.sha256(key.encode()).hexdigest()[:24]
