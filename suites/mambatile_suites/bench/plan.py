"""From what the user asked for to a job, and to the baseline that answers for it."""

from dataclasses import replace
from pathlib import Path

import torch

from mambatile.runtime.backends import cute_obstacle
from mambatile.runtime.launch import gpu_of
from mambatile_suites.bench import nvml
from mambatile_suites.bench.configurations import OWN_AUTOTUNER, POLICY, Sources
from mambatile_suites.bench.job import BenchRequest, Entry, Job
from mambatile_suites.bench.measure import skip_for
from mambatile_suites.bench.sources import current_commit, source_digest
from mambatile_suites.bench.spaces import space_of
from mambatile_suites.core import registry, selection
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.errors import is_refusal
from mambatile_suites.core.grids import workload
from mambatile_suites.core.implementation import OURS, UnavailableError
from mambatile_suites.core.registry import operator_of, resolve_for_timing
from mambatile_suites.gate.baselines import Baseline, gpu_folder, search_path
from mambatile_suites.gate.model import Header, Skip, Stack
from mambatile_suites.gate.shards import split


def plan(request: BenchRequest, device: torch.device, stack: Stack) -> tuple[Job, Baseline | None]:
    on_gpu = device.type == "cuda"
    work, card = workload(request.impls, request.grid, request.cases, request.operators, on_gpu), nvml.describe(device)
    grid, gated, cases = work.grid, work.subjects, list(work.cases)
    narrowed = bool(request.impls or request.cases or request.operators)
    shard, cases = (None, cases) if request.shard is None else split(cases, request.shard, narrowed)
    alone = request.impls or not on_gpu
    peers = {name: request.peers if alone else selection.peers(registry.load(name)) for name in work.operators}
    pairs = [(impl, case) for case in cases for impl in [*work.cases[case], *peers[operator_of(case).name]]]
    planned = [(impl, case.name) for impl, case in pairs]

    header = Header(grid, planned, gated, card, stack, current_commit(), shard=shard)
    # `merge` looks for the cases that have vanished from all shards.
    base = request.lookup.find(header, whole=not narrowed and not shard)
    stored = stored_records(request.lookup.folder, device)
    replayable = base.run if base and base.run.header.device.name == card.name else None
    sources = Sources(gpu_of(device), stack, replayable, stored, request.tuned) if on_gpu else None

    outcomes = [_entry(impl, case, device, sources, impl in gated, request.declared) for impl, case in pairs]
    skipped = [each for each in outcomes if isinstance(each, Skip)]
    header = replace(header, skipped=skipped, sources=source_digest(gated))
    rests = {each.case: each.details.rest for each in replayable.measurements} if replayable else {}
    entries = [replace(each, rest=rests.get(each.case.name, 0.0)) for each in outcomes if isinstance(each, Entry)]
    return Job(entries, header, request.out, workload=work), base


def stored_records(baselines: Path | None, device: torch.device) -> list[Path]:
    """A record names the stack that it is valid for, so those beside any stack's baselines are worth a look."""
    pattern = f"{gpu_folder(nvml.describe(device).name)}/*/tuning"
    return [folder for root in search_path(baselines) for folder in sorted(root.glob(pattern))]


def _entry(
    impl: str, case: NamedCase, device: torch.device, sources: Sources | None, gated: bool, declared: str
) -> Entry | Skip:
    try:
        found = resolve_for_timing(impl, device, operator_of(case).name, declared if gated else "")
        if (registry.is_users(impl) or (declared and gated)) and not found.supports.allows(case):
            return Skip(impl, case.name, "unsupported", "It is outside what the implementation declares.")
        if sources and impl == OURS and sources.ran_on_cute(impl, case) and (reason := cute_obstacle(device)):
            return Skip(
                impl, case.name, "unavailable", f"The baseline ran the Hopper kernel, which cannot run: {reason}"
            )
        if sources and found.outside_space and found.outside_space(case, sources.gpu):
            return Entry(impl, case, None, POLICY)
        space = sources and space_of(found, operator_of(case).name)
        if sources and space:
            return sources.entry(impl, space, case, bool(found.autotuner))
        return Entry(impl, case, None, OWN_AUTOTUNER) if sources and found.autotuner else Entry(impl, case)
    except UnavailableError as error:
        if gated:
            raise UnavailableError(f"{impl} cannot be timed: {error}") from None
        return Skip(impl, case.name, "unavailable", str(error))
    except Exception as error:
        if gated and not is_refusal(error):
            raise
        return skip_for(Entry(impl, case), error)  # a peer that is broken on this stack is reported, and no more
