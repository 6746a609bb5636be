"""What `run` and `bench` are asked to measure."""

from dataclasses import dataclass
from pathlib import Path

from mambatile_suites.gate.baselines import Lookup


@dataclass(frozen=True)
class BenchRequest:
    impls: list[str]  # none: ours, gated, beside every peer
    grid: str | None
    cases: list[str]
    lookup: Lookup
    tuned: bool
    out: Path
    shard: str | None = None  # "I/N"
