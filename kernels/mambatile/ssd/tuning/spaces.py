"""Our backends' tuning spaces: their candidates, joined with the scan's tuning task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mambatile.runtime.backends import backend
from mambatile.runtime.tuning.choice import policies_only
from mambatile.runtime.tuning.space import Configuration
from mambatile.ssd import space
from mambatile.ssd.api import mamba_chunk_scan_combined
from mambatile.ssd.backward import space as backward
from mambatile.ssd.backward.policy import Config
from mambatile.ssd.tuning.gradient_task import GradientTask
from mambatile.ssd.tuning.task import ScanTask


@dataclass(frozen=True)
class ForwardSpace(space.BackendCandidates, ScanTask):
    @contextmanager
    def configured(self, configuration: Configuration) -> Iterator[Callable[..., Any]]:
        with backend(self.backend), space.fixed(space.config_from(configuration)):
            yield mamba_chunk_scan_combined


@dataclass(frozen=True)
class BackwardSpace(backward.BackwardCandidates, GradientTask):
    @contextmanager
    def configured(self, configuration: Configuration) -> Iterator[Callable[..., Any]]:
        with backend(self.backend), policies_only(), backward.fixed(Config.from_dict(configuration)):
            yield mamba_chunk_scan_combined


SPACES = {name: ForwardSpace(name) for name in space.CANDIDATES}
BACKWARD_SPACES = {name: BackwardSpace(name) for name in space.CANDIDATES}
