"""What `mambatile tune` searches, and how it shows what it found."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from mambatile.runtime.launch import gpu_of
from mambatile.runtime.tuning import records
from mambatile.runtime.tuning.search import TIMEOUT, Search, Study, default_workers
from mambatile.runtime.tuning.space import Space
from mambatile_reference.peers import PEERS
from mambatile_suites.bench.spaces import KEYWORDS, shape_of, space_of
from mambatile_suites.core import registry, selection
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.grids import Workload
from mambatile_suites.core.implementation import UnavailableError
from mambatile_suites.core.progress import Progress
from mambatile_suites.core.registry import DEFAULT, operator_of, resolve
from mambatile_suites.core.status import CannotJudgeError

PEER_REACH = 4  # a peer's record serves lengths up to this many times shorter or longer


def spaces(impls: Sequence[str], device: torch.device, operator: str = DEFAULT, peers: bool = False) -> Iterator[Space]:
    """Yield the spaces of those implementations that have one. `peers` that cannot run here are left out."""
    for name in impls:
        try:
            space = space_of(resolve(name, device, operator), operator)
        except UnavailableError as error:
            if not peers:
                raise
            print(f"Not tuned: {error}")
            continue
        if space is None:
            print(f"Not tuned: {name} has no candidates for {operator}.")
        else:
            yield space


def plan(work: Workload, with_peers: bool, device: torch.device, force: bool) -> Iterator[Study]:
    found = False
    for operator in work.operators:
        own = [case for case in work.cases if operator_of(case).name == operator]
        peers = selection.peers(registry.load(operator)) * with_peers
        for space in (*spaces(work.cases[own[0]], device, operator), *spaces(peers, device, operator, peers=True)):
            found = True
            yield from studies(space, own, device, force)
    if not found:
        raise CannotJudgeError("There is nothing to tune. `testing.tunable` gives your own function candidates.")


def studies(space: Space, cases: Sequence[NamedCase], device: torch.device, force: bool = False) -> Iterator[Study]:
    """One for each kind of shape that is supported and, unless forced, lacks a record."""
    gpu, kinds = gpu_of(device), dict[str, list[Any]]()
    for case in cases:
        shape = shape_of(space, case)
        try:
            space.families(shape, gpu)
        except NotImplementedError as error:
            print(f"{space.name} on {case.name}: unsupported. {error}")
        else:
            kinds.setdefault(space.kind(shape), []).append(shape)
    for kind, found in kinds.items():
        shapes = sorted({shape.length: shape for shape in found}.values(), key=lambda shape: -shape.length)
        if space.name in PEERS and len(shapes) > 3:  # the rest take the nearest winner
            shapes = [shapes[len(shapes) * sixth // 6] for sixth in (1, 3, 5)]
        wanted = [shape for shape in shapes if force or not _has_record(space, shape, device)]
        if wanted:
            yield Study(space, wanted)
        else:
            print(f"{space.name} {kind}: tuned already")


def unserved(space: Space, cases: Sequence[NamedCase], stored: list[Path], device: torch.device) -> list[NamedCase]:
    """The cases that a peer supports, and for which it has no record near enough, of any compiler."""
    gpu, lacking = gpu_of(device), []
    for case in cases:
        with suppress(NotImplementedError):
            space.families(shape := shape_of(space, case), gpu)
            folders = [*stored, records.cache_folder()]
            found = [records.nearest(folders, space, shape, gpu)]
            found += records.of_other_compilers(folders, space, shape, gpu).values()
            if not any(each and 1 / PEER_REACH <= each.length / shape.length <= PEER_REACH for each in found):
                lacking.append(case)
    return lacking


def search(wanted: list[Study], device: torch.device, workers: int | None = None, timeout: float = TIMEOUT) -> None:
    """Fill in the studies, keep their winners as the user's records, and print them."""
    if not wanted:
        return
    folder = records.cache_folder()
    folder.mkdir(parents=True, exist_ok=True)  # fails now, not after minutes of searching
    with Progress("Tuning") as progress:
        Search(device, gpu_of(device), folder, workers or default_workers(device), timeout, progress.update).run(wanted)
    for study in wanted:
        print(*describe(study), sep="\n")


def _has_record(space: Space, shape: Any, device: torch.device) -> bool:
    record = records.nearest([records.cache_folder()], space, shape, gpu_of(device))
    return record is not None and record.length == shape.length


def describe(study: Study) -> Iterator[str]:
    title = f"{study.space.name} {study.space.kind(study.shapes[0])}"
    yield f"{title}: {len(study.timed)} candidates timed, {len(study.rejected)} rejected"
    for reason, count in Counter(reason.splitlines()[0][:100] for _, reason in study.rejected).most_common(3):
        yield f"  rejected {count}: {reason}"
    for shape in reversed(study.shapes):
        record = study.winners.get(shape)
        if record is None:
            outcome = "no candidate worked"
        elif record.policy_seconds is None:
            outcome = f"{record.seconds * 1e6:.1f} us"
        elif record.seconds == record.policy_seconds:
            outcome = f"{record.seconds * 1e6:.1f} us, the built-in policy stays"
        else:
            outcome = (
                f"{record.seconds * 1e6:.1f} us, {record.policy_seconds / record.seconds:.2f}x the built-in policy"
            )
        keywords = record.configuration.get(KEYWORDS, {}) if record else {}
        yield f"  length {shape.length}: {outcome}" + "".join(f", {key}={value!r}" for key, value in keywords.items())
