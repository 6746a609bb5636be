"""What one benchmark process is to measure. It travels there as a pickle that the parent has just written."""

from dataclasses import dataclass
from pathlib import Path

from mambatile.runtime.tuning.space import Configuration
from mambatile_suites.cases.case import Case
from mambatile_suites.gate.model import Header


@dataclass(frozen=True)
class Entry:
    impl: str
    case: Case
    configuration: Configuration | None = None
    source: str | None = None  # of the configuration


@dataclass(frozen=True)
class Job:
    entries: list[Entry]
    header: Header  # with the skips that are known beforehand
    out: Path
