"""NVIDIA's claim, as `claim.toml` has it."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Announcement:
    low: float
    high: float
    measure: str
    gpu: str
    capability: str
    clock_mhz: int
    power_watts: int
    stack: dict[str, str]

    @property
    def range(self) -> str:
        return f"{self.low:.2f}x to {self.high:.2f}x"


@dataclass(frozen=True)
class Benchmark:
    batch: int
    heads: int
    groups: int
    headdim: int
    chunk_size: int
    dtype: str
    dstates: list[int]
    lengths: list[int]

    def cases(self, lengths: Iterable[int] = (), dstates: Iterable[int] = (), chunk_size: int = 0) -> list[str]:
        """All its points, or some of them."""
        fixed = f"b{self.batch}-h{self.heads}-g{self.groups}-p{self.headdim}-c{chunk_size or self.chunk_size}"
        return [
            f"{fixed}-l{length}-n{dstate}-{self.dtype}-D-init"
            for length in lengths or self.lengths
            for dstate in dstates or self.dstates
        ]


_DATA = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
SOURCE: str = _DATA["source"]
ANNOUNCED = Announcement(**_DATA["announcement"])
BENCHMARK = Benchmark(**_DATA["benchmark"])
