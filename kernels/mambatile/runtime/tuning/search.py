"""The search. Workers compile and check candidates in parallel, and take turns on the GPU to time them.

Kernels run one after another, so their times add up and each can be searched alone:

1. Find one configuration of each family that works.
2. Time it with each candidate of each kernel swapped in.
3. For each shape, race the combinations of the best against the policy, and record the winner.
"""

import itertools
import math
import statistics
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning import records, trial
from mambatile.runtime.tuning.records import Record
from mambatile.runtime.tuning.space import Configuration, Family, Space
from mambatile.runtime.workers import Pool, Worker, WorkerError, usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")
TIMEOUT = 90.0  # seconds for one candidate to compile and run
MARGIN = 0.02  # how much faster than the policy a winner has to be
WORKER_MEMORY = 4 * 2**30  # half of it is left for the one whose turn it is to time full-size inputs
MOST_WORKERS = 32
STARTS = 3  # how many configurations of a family may fail before it is given up


@dataclass(eq=False)
class Study:
    """The shapes of one kind, which share their compiled candidates, and what the search finds for them."""

    space: Space
    shapes: list[Any]
    timed: list[tuple[Configuration, list[float]]] = field(default_factory=list)  # median seconds by shape
    rejected: list[tuple[Configuration, str]] = field(default_factory=list)
    winners: dict[Any, Record] = field(default_factory=dict)  # by shape


@dataclass(frozen=True)
class Start:
    study: Study
    family: Family
    configuration: Configuration

    def variations(self, kernel: str) -> list[Configuration]:
        return [self.configuration | {kernel: parameters} for parameters in self.family[kernel]]


def default_workers(device: torch.device) -> int:
    # The card's size, not what is free: asking for that would make this process a second user of the GPU.
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf
    return max(1, int(min(usable_cores(), MOST_WORKERS, memory / WORKER_MEMORY)))


@dataclass
class Search:
    device: torch.device
    gpu: Gpu
    folder: Path
    workers: int
    timeout: float = TIMEOUT
    progress: Callable[[int, int, str], None] = lambda done, total, item: None

    def run(self, studies: list[Study]) -> None:
        """Fill in the studies, and write each record as soon as it is known."""
        families = [(study, family) for study in studies for family in study.space.families(study.shapes[0], self.gpu)]
        finals = [(study, index) for study in studies for index in range(len(study.shapes))]
        self._turn, self._done = threading.Lock(), 0
        self._total = len(finals) + sum(1 + sum(len(each) - 1 for each in family.values()) for _, family in families)
        with Pool(self.workers) as self._pool:
            starts = [start for start in self._each(self._find_start, families) if start]
            variations = [
                (start.study, variation)
                for start in starts
                for kernel in start.family
                for variation in start.variations(kernel)
                if variation != start.configuration
            ]
            list(self._each(self._screen, variations))
            races = [(study, (index, self._finalists(study, index, starts))) for study, index in finals]
            list(self._each(self._race, races))

    def _each(
        self, job: Callable[[Worker, Study, Item], Result], items: Iterable[tuple[Study, Item]]
    ) -> Iterator[Result]:
        for (study, _), outcome in self._pool.map(lambda worker, pair: job(worker, *pair), items):
            if isinstance(outcome, WorkerError):  # the jobs handle their own
                raise outcome
            self._done += 1
            self.progress(self._done, self._total, f"{study.space.name} {study.space.kind(study.shapes[0])}")
            yield outcome

    def _find_start(self, worker: Worker, study: Study, family: Family) -> Start | None:
        for index in range(min(STARTS, max(map(len, family.values())))):
            configuration = {kernel: candidates[index % len(candidates)] for kernel, candidates in family.items()}
            if self._screen(worker, study, configuration):
                return Start(study, family, configuration)
        return None

    def _screen(self, worker: Worker, study: Study, configuration: Configuration) -> bool:
        if not self._is_sound(worker, study, study.shapes, configuration):
            return False
        samples = self._measure(worker, study, study.shapes, [configuration], rounds=1)
        if samples:
            study.timed.append((configuration, [statistics.median(by_shape[0]) for by_shape in samples]))
        return bool(samples)

    def _finalists(self, study: Study, index: int, starts: list[Start]) -> list[Configuration]:
        ranked = [configuration for configuration, _ in sorted(study.timed, key=lambda pair: pair[1][index])]
        finalists = ranked[:1]
        for start in (start for start in starts if start.study is study):
            order = {}
            for kernel in start.family:
                variations = start.variations(kernel)
                order[kernel] = [configuration[kernel] for configuration in ranked if configuration in variations]
            best = {kernel: parameters[0] for kernel, parameters in order.items()}
            # One short timing can swap two close candidates, so each kernel's runner-up races too.
            finalists += [best, *(best | {kernel: second} for kernel in order for second in order[kernel][1:2])]
        return finalists

    def _race(self, worker: Worker, study: Study, heat: tuple[int, list[Configuration]]) -> None:
        shape = study.shapes[heat[0]]
        policy = study.space.policy(shape, self.gpu)
        entries = [*([policy] if policy else []), *heat[1]]
        entries = [entry for index, entry in enumerate(entries) if entry not in entries[:index]]
        entries = [entry for entry in entries if self._is_sound(worker, study, [shape], entry)]
        samples = entries and self._measure(worker, study, [shape], entries, rounds=4)
        if not samples:
            return
        of_policy = samples[0][0] if entries[0] == policy else None
        winner, seconds = min(zip(entries, samples[0], strict=True), key=lambda pair: statistics.median(pair[1]))
        if of_policy and not is_measurably_faster(seconds, of_policy):
            winner, seconds = entries[0], of_policy
        policy_seconds = statistics.median(of_policy) if of_policy else None
        record = Record(shape.length, winner, statistics.median(seconds), policy_seconds)
        records.write(self.folder, records.key_of(study.space, shape, self.gpu), record)
        study.winners[shape] = record

    def _is_sound(self, worker: Worker, study: Study, shapes: list[Any], configuration: Configuration) -> bool:
        arguments = (study.space, shapes, configuration, self.device)
        try:
            fault = worker.call(trial.find_fault, *arguments, timeout=self.timeout)
        except WorkerError as error:
            self._reject(worker, study, [configuration], error)
            return False
        if fault:
            study.rejected.append((configuration, f"wrong: {fault}"))
        return not fault

    def _measure(
        self, worker: Worker, study: Study, shapes: list[Any], configurations: list[Configuration], rounds: int
    ) -> list[list[list[float]]] | None:
        arguments = (study.space, shapes, configurations, self.device, rounds, 5)
        try:
            with self._turn:
                return worker.call(trial.measure, *arguments, timeout=self.timeout * len(configurations))
        except WorkerError as error:
            self._reject(worker, study, configurations, error)
            return None

    def _reject(self, worker: Worker, study: Study, configurations: list[Configuration], error: WorkerError) -> None:
        study.rejected += zip(configurations, itertools.repeat(error.reason))
        try:
            if not worker.call(trial.is_healthy, self.device, timeout=TIMEOUT):
                worker.stop()
        except WorkerError:
            worker.stop()


def is_measurably_faster(seconds: list[float], than: list[float]) -> bool:
    """By the margin, and with the middle halves of the two samples apart."""
    _, median, slow = statistics.quantiles(seconds)
    fast, other_median, _ = statistics.quantiles(than)
    return median < (1 - MARGIN) * other_median and slow < fast
