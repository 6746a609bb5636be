"""What is being checked, and examining it by name. `examine` runs in a worker process."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import torch

import mambatile_reference
from mambatile.runtime.launch import Gpu, gpu_of
from mambatile.runtime.tuning.trial import is_healthy
from mambatile_reference.peers import MAMBA_SSM, triton_interpreter
from mambatile_suites.check.examine import Depth, Examination, Examiner, Outcome
from mambatile_suites.core import interpreters, registry
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.device import default_device
from mambatile_suites.core.implementation import BACKENDS, OURS, TORCH, Function, Implementation, Language
from mambatile_suites.core.registry import resolve
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.core.storage import tensors_of

# The interpreter plays one of these (architecture, SMs), by the case's seed. That reaches each
# policy's code, and with few SMs a persistent block takes several pieces even of a small case.
PLAYED_GPUS = ((90, 132), (90, 3), (100, 2), (80, 3))
PINNED_GPU = (90, 3)  # for a configuration that is given
# New objects between garbage collections. At Python's 700, these take two fifths of the time of cuTile's front end.
COLLECT_EVERY = 50_000


@dataclass(frozen=True)
class Subject:
    impl: str
    operator: str = registry.DEFAULT
    declared: str = ""  # as `--supports` takes it; it replaces the implementation's own declaration
    configuration: int | None = None  # which of `configurations` our scan is to run

    def resolve(self, device: torch.device) -> Implementation:
        implementation = resolve(self.impl, device, self.operator, self.declared)
        if self.configuration is not None:
            if implementation.configurations is None:
                raise CannotJudgeError(f"Only the scan of {OURS} has configurations to choose from, not {self.impl}.")
            implementation = replace(implementation, variant=f", configuration {self.configuration}")
        return implementation


def configurations(subject: Subject, case: NamedCase, device: torch.device) -> list[Any]:
    """Return all that the subject's policy may choose for a case like this one."""
    offered = subject.resolve(device).configurations
    gpu = gpu_of(device) if device.type == "cuda" else Gpu("interpreter", *PINNED_GPU)
    return offered.choices(case, gpu) if offered else []


def gpu_for(case: NamedCase, device: torch.device) -> Gpu:
    """Return the GPU whose policy applies to a case."""
    return gpu_of(device) if device.type == "cuda" else Gpu("interpreter", *_played(case))


def _played(case: NamedCase) -> tuple[int, int]:
    return PLAYED_GPUS[case.seed % len(PLAYED_GPUS)]


def examine(subject: Subject, case: NamedCase, depth: Depth, with_triton: bool) -> Examination:
    triton_interpreter.choose()  # before the implementation can import Triton
    implementation, device = _resolved(subject), default_device()
    complete = subject.impl in BACKENDS and subject.impl != TORCH
    try:
        with _running(subject, case) as function:
            examiner = Examiner(
                function, implementation.supports, implementation.tf32, device, complete, subject.impl in BACKENDS
            )
            found = examiner.examine(case, depth, _triton if with_triton else None)
    except Exception as error:
        if is_healthy(device):
            raise
        found = Examination(Outcome.CRASHED, f"It failed: {type(error).__name__}: {error}", raised=True)
    if device.type != "cuda":
        return found
    if found.raised:  # a failed capture leaves no error behind, but an allocator that still records
        return found._replace(spoiled="graph" in case.options or not is_healthy(device))
    _release_memory()
    if found.outcome is Outcome.OUT_OF_MEMORY:
        free, total = torch.cuda.mem_get_info()
        return found._replace(crowded=free < total / 2)  # our other workers hold far less than half
    return found


def survives_triton(case: NamedCase) -> bool:
    """Run Triton alone, and return whether the device is still usable."""
    triton_interpreter.choose()
    with suppress(Exception):
        _triton(case)
    return is_healthy(default_device())


def launches_kernels(subject: Subject, cases: Sequence[NamedCase]) -> bool:
    """Return whether a function needs an interpreter on any of these cases. No kernel is run to find out."""
    implementation, device = _resolved(subject), default_device()
    try:
        with implementation.ready() as function, interpreters.without_launches(), torch.no_grad():
            for case in cases:
                operator = registry.operator_of(case)
                with suppress(Exception):  # the check itself meets this again, and reports it
                    operator.call(function, operator.make_inputs(case, device))
    except interpreters.LaunchError:
        return True
    return False


def warm_up() -> None:
    """Do what the first case of our own kernels would wait for: import them, and start CUDA."""
    triton_interpreter.choose()
    with _resolved(Subject(OURS)).ready():
        torch.zeros(1, device=default_device())


def _release_memory() -> None:
    """The other workers share the card."""
    if torch.cuda.memory_allocated() > 2**30:
        gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def _running(subject: Subject, case: NamedCase) -> Iterator[Function]:
    implementation, index = _resolved(subject), subject.configuration
    with ExitStack() as stack:
        if implementation.interpreted and implementation.language is Language.CUTILE:
            stack.enter_context(mambatile_reference.interpret(*(_played(case) if index is None else PINNED_GPU)))
        if index is not None and implementation.configurations:
            chosen = configurations(subject, case, default_device())[index]
            stack.enter_context(implementation.configurations.fixed(chosen))
        yield stack.enter_context(implementation.ready())


@lru_cache(maxsize=1)  # for the next implementation; no large case is compared
def _triton(case: NamedCase) -> Any:
    operator = registry.operator_of(case)
    inputs = operator.make_inputs(case, default_device())
    # mamba_ssm's step ignores the stride of its indices, and would write outside the state.
    inputs |= {name: each.contiguous() for name, each in tensors_of(inputs).items() if not each.is_floating_point()}
    if triton_interpreter.is_needed():
        inputs = operator.for_tritons_interpreter(inputs)
    with _resolved(Subject(MAMBA_SSM.name, operator.name)).ready() as function, torch.no_grad():
        return operator.call(function, inputs)


@cache
def _resolved(subject: Subject) -> Implementation:
    # A search for each drawn shape would take hours. Records that are there already are used, and so checked.
    if os.environ.get("MAMBATILE_TUNE") in ("on", "force"):
        del os.environ["MAMBATILE_TUNE"]
    gc.set_threshold(COLLECT_EVERY)
    return subject.resolve(default_device())
