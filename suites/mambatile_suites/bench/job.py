"""What `run` and `bench` are asked to measure, and the job that is planned from that."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mambatile.runtime.tuning.space import Configuration
from mambatile_suites.core.case import DEFAULT, NamedCase
from mambatile_suites.gate.baselines import Lookup
from mambatile_suites.gate.model import Header

if TYPE_CHECKING:
    from mambatile_suites.core.grids import Workload

CASE_SECONDS = 600.0  # a peer's own autotuner alone can take a minute


@dataclass(frozen=True)
class Entry:
    impl: str
    case: NamedCase
    configuration: Configuration | None = None
    source: str | None = None  # of the configuration
    variant: str = ""  # tells apart the configurations of one implementation that race on one case
    rest: float = 0.0  # as the baseline took; with less, a power cap could slow the same code

    @property
    def name(self) -> str:
        """What the run file calls the implementation."""
        return f"{self.impl} ({self.variant})" if self.variant else self.impl

    @property
    def operator(self) -> str:
        return self.case.PREFIX or DEFAULT

    @property
    def pair(self) -> tuple[str, str]:
        return self.name, self.case.name


@dataclass(frozen=True)
class Job:
    entries: list[Entry]
    header: Header  # with the skips that are known beforehand
    out: Path
    timeout: float = CASE_SECONDS  # for one case, with all its implementations
    profiled: bool = True  # whether each kernel's time and resources are recorded
    workload: "Workload | None" = None  # of all shards together


@dataclass(frozen=True)
class BenchRequest:
    impls: list[str]  # none: the project's or ours, gated, beside their peers
    grid: str | None
    cases: list[str]
    lookup: Lookup
    tuned: bool
    out: Path
    shard: str | None = None  # "I/N"
    operators: Sequence[str] = ()
    declared: str = ""
    peers: Sequence[str] = ()  # to time beside `impls`, and not to gate

    def options(self) -> list[str]:
        """Return those that a command needs besides `--impl` and `--case`, to measure one of its cases again."""
        operators = (word for each in self.operators for word in ("--operator", each))
        return [*operators, *["--supports", self.declared] * bool(self.declared), *["--tuned"] * self.tuned]
