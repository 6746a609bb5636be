"""Tracing the kernels once, and then running each mutant on the cases that reach its line, until one fails."""

import importlib
import inspect
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mambatile.runtime.workers import Ending, Pool, Worker, WorkerError, usable_cores
from mambatile_suites.check.examine import Depth
from mambatile_suites.check.plan import draw
from mambatile_suites.check.subject import Subject, configurations
from mambatile_suites.core import registry
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import FUSED, OURS, THREE_KERNEL
from mambatile_suites.core.kept import REGRESSIONS, read_kept
from mambatile_suites.core.progress import Progress
from mambatile_suites.core.recording import meta_inputs
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.kernel_checks.mutation import trials
from mambatile_suites.kernel_checks.mutation.mutants import Mutant, mutants_of
from mambatile_suites.kernel_checks.mutation.trials import Trace, Trial

DRAWS = 30  # for the operators that have few fixed cases; the scan has its fixed and kept ones alone
TRACE_SECONDS, LEAST_SECONDS, SLOWDOWN = 300.0, 40.0, 20  # a mutant that takes this much longer has hung


class Fate(NamedTuple):
    mutant: Mutant
    fault: str | None = None  # what the suite found
    test: str | None = None  # the unit test that killed it, where the suite did not


def run(count: int | None, seed: int, only: str, tests: dict[str, str]) -> list[Fate]:
    """`count` of the mutants whose name contains `only`, or all of them. `tests` names a unit test for some."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # a GPU would compile the source on disk, and not the mutant
    with Pool(usable_cores(), preload=trials.__name__) as pool:
        hunt = Hunt(_traces(pool), tests)
        mutants = [mutant for mutant in hunt.mutants() if only in mutant.name]
        if not mutants:
            raise CannotJudgeError(f"No mutant's name contains {only!r}. A name starts like ssd.fused.walk.mixing.")
        if count is not None and count < len(mutants):
            mutants = sorted(random.Random(seed).sample(mutants, count))
        fates = []
        with Progress("Mutating", len(mutants)) as progress:
            for mutant, fate in pool.map(hunt.fate, mutants):
                assert isinstance(fate, Fate)
                fates.append(fate)
                progress.advance(f"{mutant.module}.{mutant.function}")
    return sorted(fates, key=lambda fate: fate.mutant)


@dataclass
class Hunt:
    traces: dict[Trial, Trace]
    tests: dict[str, str]
    kills: defaultdict[str, Counter[Trial]] = field(default_factory=lambda: defaultdict(Counter))  # by function

    def mutants(self) -> Iterator[Mutant]:
        functions = defaultdict(set)
        for module, function, _ in set().union(*(trace.places for trace in self.traces.values())):
            functions[module].add(function)
        for module in sorted(functions):
            yield from mutants_of(module, inspect.getsource(importlib.import_module(module)), functions[module])

    def fate(self, worker: Worker, mutant: Mutant) -> Fate:
        try:
            return self._fate(worker, mutant)
        except WorkerError as error:
            if error.ending is Ending.RAISED:
                raise CannotJudgeError(f"The mutant {mutant.name} could not be run: {error.reason}") from None
            return Fate(mutant, f"It failed: {error.reason}")

    def _fate(self, worker: Worker, mutant: Mutant) -> Fate:
        """What has killed in the same function goes first, and then what is quickest."""
        kills, change = self.kills[mutant.function], (mutant.module, mutant.function, mutant.source)
        reaching = [trial for trial, trace in self.traces.items() if mutant[:3] in trace.places]
        for trial in sorted(reaching, key=lambda trial: self.traces[trial].seconds / (1 + 10 * kills[trial])):
            timeout = max(LEAST_SECONDS, SLOWDOWN * self.traces[trial].seconds)
            if fault := worker.call(trials.fault_of, change, trial, timeout=timeout):
                kills[trial] += 1
                return Fate(mutant, fault)
        if test := self.tests.get(mutant.name):
            failed = worker.call(trials.fails, change, test, timeout=TRACE_SECONDS)
            worker.renew()
            return Fate(mutant, test=test if failed else None)
        return Fate(mutant)


def _traces(pool: Pool) -> dict[Trial, Trace]:
    traces, wanted = {}, list(_trials())
    with Progress("Tracing", len(wanted)) as progress:
        for trial, trace in pool.map(
            lambda worker, trial: worker.call(trials.trace, trial, timeout=TRACE_SECONDS), wanted
        ):
            if isinstance(trace, WorkerError) or trace.fault:
                why = trace.reason if isinstance(trace, WorkerError) else trace.fault
                raise CannotJudgeError(f"Unmutated, {trial.subject.impl} already fails on {trial.case.name}: {why}")
            traces[trial] = trace
            progress.advance(trial.case.name)
    return traces


def _depth(case: NamedCase, kept: list[NamedCase]) -> Depth:
    """A packed case that is kept gets the properties too, since only its isolation brings NaNs and infinities."""
    return Depth.SAME_SHAPE if case in kept and meta_inputs(case).get("seq_idx") is not None else Depth.ONE_CALL


def _trials() -> Iterator[Trial]:
    """A part of what `mambatile check` runs, by default and with `--configuration all`."""
    kept = read_kept(REGRESSIONS)
    for operator in registry.built_in():
        own = [case for case in kept if type(case) is operator.case]
        if operator.name != registry.DEFAULT:
            cases = [*operator.fixed, *own, *draw(operator, DRAWS, seed=0)]
            yield from (Trial(Subject(OURS, operator.name), case, _depth(case, own)) for case in cases)
            continue
        for index, case in enumerate([*operator.fixed, *own]):
            yield from (Trial(Subject(impl), case, _depth(case, own)) for impl in (THREE_KERNEL, FUSED))
            count = len(configurations(Subject(OURS), case, torch.device("cpu")))
            pinned = range(count) if case in own else [count - 1 - index % count]
            yield from (Trial(Subject(OURS, configuration=each), case) for each in pinned)
