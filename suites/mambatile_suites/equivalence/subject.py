"""What is being checked, and examining it by name. `examine` runs in a worker process."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import torch

import mambatile_reference
from mambatile.runtime.launch import Gpu, gpu_of
from mambatile_reference.peers import MAMBA_SSM, mamba
from mambatile_suites import operators
from mambatile_suites.cases.case import Case
from mambatile_suites.cases.inputs import shape_of
from mambatile_suites.cases.names import NamedCase
from mambatile_suites.cases.supports import parse_supports
from mambatile_suites.equivalence.examine import OUT_OF_MEMORY, Depth, Examination, Examiner
from mambatile_suites.implementations import BACKENDS, OURS, TORCH, Implementation, default_device, resolve
from mambatile_suites.operators.operator import Function
from mambatile_suites.status import CannotJudgeError

# The interpreter plays one of these (architecture, multiprocessors), by the case's seed. That reaches each
# policy's code, and with few multiprocessors a persistent block takes several pieces even of a small case.
PLAYED_GPUS = ((90, 132), (90, 3), (100, 2), (80, 3))
PINNED_GPU = (90, 3)  # for a configuration that is given


@dataclass(frozen=True)
class Subject:
    impl: str
    operator: str = operators.SCAN
    declared: str = ""  # as `--supports` takes it; it replaces the implementation's own declaration
    configuration: int | None = None  # which of `configurations` our scan is to run

    def resolve(self, device: torch.device) -> Implementation:
        implementation = resolve(self.impl, device, self.operator)
        if self.declared:
            declared = parse_supports(self.declared)
            implementation = replace(implementation, supports=declared, tf32=implementation.tf32 and declared.tf32)
        if self.configuration is not None:
            if (self.impl, self.operator) != (OURS, operators.SCAN):
                raise CannotJudgeError(f"Only the scan of {OURS} has configurations to choose from, not {self.impl}.")
            implementation = replace(implementation, how=f"{implementation.how}, configuration {self.configuration}")
        implementation.supports.check(operators.load(self.operator).case)
        return implementation


def configurations(case: NamedCase, device: torch.device) -> list[Any]:
    """All that the policy may choose for this case's dtype and state, at any batch, length and head count."""
    from mambatile.ssd import policy

    assert isinstance(case, Case)
    return policy.choices(shape_of(case), gpu_of(device) if device.type == "cuda" else Gpu("interpreter", *PINNED_GPU))


def backend_chosen(case: NamedCase, device: torch.device) -> str:
    """Return the pinned backend, by its `--impl` name, whose kernels the built-in policy of `mambatile` runs."""
    from mambatile.ssd import policy, three_kernel

    assert isinstance(case, Case)
    gpu = gpu_of(device) if device.type == "cuda" else Gpu("interpreter", *_played(case))
    is_three = isinstance(policy.built_in(BACKENDS[OURS], shape_of(case), gpu), three_kernel.Config)
    return f"{OURS}-{'three-kernel' if is_three else 'fused'}"


def _played(case: NamedCase) -> tuple[int, int]:
    return PLAYED_GPUS[case.seed % len(PLAYED_GPUS)]


def examine(subject: Subject, case: NamedCase, depth: Depth, with_triton: bool) -> Examination:
    mamba.choose_interpreter()  # before the implementation can import Triton
    implementation, device = _resolved(subject), default_device()
    complete = subject.impl in BACKENDS and subject.impl != TORCH
    with _running(implementation, case, subject.configuration) as function:
        examiner = Examiner(function, implementation.supports, implementation.tf32, device, complete)
        found = examiner.examine(case, depth, _triton if with_triton else None)
    if device.type == "cuda" and not found.raised:
        _release_memory()
        if found.unsupported == OUT_OF_MEMORY:
            free, total = torch.cuda.mem_get_info()
            found = found._replace(unjudged=free < total / 2)  # our other workers hold far less than half
    return found


def warm_up() -> None:
    """Do what the first case of our own kernels would wait for: import them, and start CUDA."""
    mamba.choose_interpreter()
    _resolved(Subject(OURS))
    torch.zeros(1, device=default_device())


def _release_memory() -> None:
    """The other workers share the card."""
    if torch.cuda.memory_allocated() > 2**30:
        gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def _running(implementation: Implementation, case: NamedCase, configuration: int | None) -> Iterator[Function]:
    with ExitStack() as stack:
        played = _played(case) if configuration is None else PINNED_GPU
        if implementation.interpreted:
            stack.enter_context(mambatile_reference.interpret(*played))
        if configuration is not None:
            from mambatile.ssd.space import fixed

            stack.enter_context(fixed(configurations(case, default_device())[configuration]))
        yield stack.enter_context(implementation.ready())


@lru_cache(maxsize=1)  # for the next implementation; no large case is compared
def _triton(case: NamedCase) -> Any:
    operator = operators.operator_of(case)
    inputs = operator.make_inputs(case, default_device())
    if mamba.is_interpreted() and "chunk_size" in inputs:  # it pays by the chunk, and the result is the same
        inputs["chunk_size"] = max(128, inputs["chunk_size"])
    with _resolved(Subject(MAMBA_SSM.name, operator.name)).ready() as function, torch.no_grad():
        return operator.call(function, inputs)


@cache
def _resolved(subject: Subject) -> Implementation:
    # A search for each drawn shape would take hours. Records that are there already are used, and so checked.
    if os.environ.get("MAMBATILE_TUNE") in ("on", "force"):
        del os.environ["MAMBATILE_TUNE"]
    return subject.resolve(default_device())
