"""A search space whose candidates misbehave on demand. Importable, because workers unpickle it."""

import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch


class ToyShape(NamedTuple):
    length: int


def step(does="works", ms=0):
    return {"does": does, "ms": ms}


@dataclass(frozen=True)
class ToySpace:
    """Doubles its input in two steps. Candidates are (does, ms) pairs."""

    first: tuple
    second: tuple = (("works", 0),)
    policy_ms: int | None = None
    source: Path = Path(__file__)
    build: str = "1"
    name = "toy"

    def kind(self, shape):
        return "any"

    def families(self, shape, gpu):
        return [{"first": [step(*each) for each in self.first], "second": [step(*each) for each in self.second]}]

    def policy(self, shape, gpu):
        return None if self.policy_ms is None else {"first": step(ms=self.policy_ms), "second": step()}

    def sources(self):
        return [self.source]

    def compilers(self):
        return {"toy": self.build}

    def searchable(self):
        return self

    @contextmanager
    def configured(self, configuration):
        def double(x):
            out = torch.empty_like(x)
            does = {each["does"] for each in configuration.values()}
            time.sleep(600 if "hangs" in does else sum(each["ms"] for each in configuration.values()) / 1000)
            if "crashes" in does:
                os._exit(3)
            if "raises" in does:
                raise MemoryError("out of shared memory")
            return out if "writes nothing" in does else out.copy_(x * (3 if "miscounts" in does else 2))

        yield double

    def probe(self, shape):
        return shape

    def inputs(self, shape, device):
        return {"x": torch.arange(float(shape.length))}

    def call(self, function, inputs):
        return function(**inputs)

    def expected(self, inputs):
        return inputs["x"] + inputs["x"]

    def fault(self, actual, expected):
        return None if torch.equal(actual, expected) else "it differs"
