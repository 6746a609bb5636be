"""One implementation on one case, against the scan and against Triton. This runs in a worker process."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch

import mambatile_reference
from mambatile.runtime.poison import PoisonedMemory
from mambatile_reference.peers import MAMBA_SSM, mamba
from mambatile_suites.cases.case import Case
from mambatile_suites.cases.inputs import make_inputs
from mambatile_suites.equivalence.expectation import Expectation, expect
from mambatile_suites.equivalence.results import Examination
from mambatile_suites.implementations import Implementation, default_device, resolve

# Two sound results each use part of the bounds, in directions of their own.
DIRECT_WIDENING = 1.5
# The interpreter plays one of these (architecture, multiprocessors), by the case's seed. That reaches each
# policy's code, and with few multiprocessors a persistent block takes several pieces even of a small case.
PLAYED_GPUS = ((90, 132), (90, 1), (100, 2), (80, 3))


def examine(name: str, case: Case, with_triton: bool) -> Examination:
    if with_triton:
        mamba.import_kernels()  # before the implementation can import Triton without its interpreter
    implementation = _resolved(name)
    try:
        result = _call(implementation, case)
    except NotImplementedError as error:
        return Examination(unsupported=str(error) or "NotImplementedError")
    expectation = _expectation(case)
    outcome = expectation.judge(result, implementation.tf32)
    found = Examination(outcome.fault, outcome.element_share, outcome.tensor_share)
    if outcome.fault or not with_triton or name == MAMBA_SSM.name:
        return found
    triton = _triton(case)
    if isinstance(triton, Exception):
        return found._replace(triton_error=f"{type(triton).__name__}: {triton}")
    if disagreement := expectation.judge(triton, True).fault:
        return found._replace(triton_disagreement=disagreement)
    fault = expectation.judge(result, True, other=triton, widen=DIRECT_WIDENING).fault
    return found._replace(fault=fault and f"Against Triton: {fault}", compared_with_triton=True)


def _call(implementation: Implementation, case: Case) -> Any:
    inputs = make_inputs(case, default_device())  # anew each time: an implementation may write into them
    machine: AbstractContextManager[object] = nullcontext()
    if implementation.interpreted:
        machine = mambatile_reference.interpret(*PLAYED_GPUS[case.seed % len(PLAYED_GPUS)])
    with implementation.ready() as function, machine, PoisonedMemory(), torch.no_grad():
        return function(**inputs)


@lru_cache(maxsize=64)
def _expectation(case: Case) -> Expectation:
    return expect(make_inputs(case, default_device()))


@lru_cache(maxsize=64)
def _triton(case: Case) -> Any:
    """Its result, or what it raised."""
    # chunk_size does not change the result, and Triton's interpreter takes a quarter of a second for each chunk.
    chunk_size = max(128, case.chunk_size) if mamba.is_interpreted() else case.chunk_size
    try:
        return _call(_resolved(MAMBA_SSM.name), replace(case, chunk_size=chunk_size))
    except Exception as error:
        return error.with_traceback(None)


@cache
def _resolved(name: str) -> Implementation:
    # A search for each drawn shape would take hours. Records that are there already are used, and so checked.
    if os.environ.get("MAMBATILE_TUNE") in ("on", "force"):
        del os.environ["MAMBATILE_TUNE"]
    return resolve(name, default_device())
