"""Which configuration each implementation is timed in. Nothing is searched for here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mambatile.runtime.cute.toolchain import PREFIX
from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning import choice, records
from mambatile.runtime.tuning.space import Configuration, Family, Space
from mambatile_reference.peers import MAMBA_SSM, TILEGYM
from mambatile_suites.bench.job import Entry
from mambatile_suites.bench.spaces import shape_of
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import UnavailableError
from mambatile_suites.gate.changes import stack_changes
from mambatile_suites.gate.model import Run, Stack

POLICY = "built-in policy"
OWN_AUTOTUNER = "its own autotuner"
RECORD = "tuning record"
COMPILERS = {MAMBA_SSM.name: ("Triton",), TILEGYM.name: ("cuTile", "tileiras")}  # among a stack's components


@dataclass(frozen=True)
class Sources:
    gpu: Gpu
    stack: Stack
    baseline: Run | None
    stored: list[Path]  # folders of tuning records beside the baselines
    tuned: bool  # the user's own records come first

    def entry(self, impl: str, space: Space, case: NamedCase, has_autotuner: bool = False) -> Entry:
        """Raises NotImplementedError for a case that is not supported, and UnavailableError for an untuned peer."""
        shape = shape_of(space, case)
        families = space.families(shape, self.gpu)
        replayed = self._replayed(impl, case)
        if policy := space.policy(shape, self.gpu):
            record = choice.recorded(space, shape, self.gpu, records.cache_folder()) if self.tuned else None
            if record and record.configuration != policy:
                return Entry(impl, case, record.configuration, _describe(record, shape))
            # The policy is code under test: replaying its old choice would hide a commit that makes it worse.
            if replayed and replayed[1] != POLICY and not record and _fits(replayed[0], families):
                return Entry(impl, case, *replayed)
            return Entry(impl, case, policy, POLICY)

        own = records.nearest([records.cache_folder()], space, shape, self.gpu)
        others = self._other_compilers(impl)
        if replayed and not others and not (self.tuned and own):
            return Entry(impl, case, *replayed)
        # A peer has no policy, and an untuned one would flatter us, so here the user's records are the last resort.
        if record := own if self.tuned and own else records.nearest(self.stored, space, shape, self.gpu) or own:
            return Entry(impl, case, record.configuration, _describe(record, shape))
        if replayed:
            return Entry(impl, case, replayed[0], f"nearest {RECORD} ({others})")
        if found := records.of_other_compilers([*self.stored, records.cache_folder()], space, shape, self.gpu):
            others, record = min(found.items(), key=lambda each: records.distance(shape, each[1]))
            length = f", length {record.length}" * (record.length != shape.length)
            return Entry(impl, case, record.configuration, f"nearest {RECORD} ({others}{length})")
        if has_autotuner:
            return Entry(impl, case, None, OWN_AUTOTUNER)
        raise UnavailableError(f"not tuned for this GPU and shape. Run: mambatile tune --impl {impl} --grid GRID")

    def ran_on_cute(self, impl: str, case: NamedCase) -> bool:
        """Return whether the baseline timed the Hopper kernel, against which cuTile's time would say nothing."""
        stored = [
            e.details
            for e in (self.baseline.measurements if self.baseline else [])
            if (e.impl, e.case) == (impl, case.name)
        ]
        return any(PREFIX in name for each in stored for name in (*each.kernel_usage, *each.kernel_seconds))

    def _other_compilers(self, impl: str) -> str:
        """Return the versions that compiled a peer in the baseline, where they are not the present ones."""
        moved = stack_changes(self.stack, self.baseline.header.stack) if self.baseline else []
        return ", ".join(f"{each.name} {each.before}" for each in moved if each.name in COMPILERS.get(impl, ()))

    def _replayed(self, impl: str, case: NamedCase) -> tuple[Configuration, str] | None:
        for each in self.baseline.measurements if self.baseline else []:
            if (each.impl, each.case) == (impl, case.name) and each.details.configuration:
                return each.details.configuration, each.details.configuration_source or RECORD
        return None


def _describe(record: records.Record, shape: Any) -> str:
    return RECORD if record.length == shape.length else f"nearest {RECORD} (length {record.length})"


def _fits(stored: Configuration, families: list[Family]) -> bool:
    """A configuration from before the kernels' parameters changed cannot be replayed."""
    fields = {kernel: parameters.keys() for kernel, parameters in stored.items()}
    return any(fields == {kernel: each[0].keys() for kernel, each in family.items()} for family in families)
