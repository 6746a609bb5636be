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
from mambatile_suites.core import registry
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.implementation import OURS, UnavailableError
from mambatile_suites.core.progress import Progress
from mambatile_suites.core.registry import DEFAULT, operator_of, resolve
from mambatile_suites.core.status import CannotJudgeError

PEER_REACH = 4  # a peer's record serves lengths up to this many times shorter or longer


def spaces(impls: list[str], device: torch.device, operator: str = DEFAULT) -> Iterator[Space]:
    """The named implementations' spaces; with no name, ours and those of the peers that are installed."""
    for name in impls or [OURS, *registry.load(operator).peers]:
        try:
            space = resolve(name, device, operator).space
        except UnavailableError as error:
            if impls or name == OURS:
                raise
            print(f"Not tuned: {error}")
            continue
        if space is None:
            raise CannotJudgeError(f"{name} has no candidates to search. Tune {OURS}, {' or '.join(PEERS)}.")
        yield space


def plan(impls: list[str], cases: Sequence[NamedCase], device: torch.device, force: bool) -> Iterator[Study]:
    if other := next((case for case in cases if not operator_of(case).tuning), None):
        tunable = " and ".join(operator.name for operator in registry.everything() if operator.tuning)
        raise CannotJudgeError(f"{other.name} has nothing to tune: only {tunable} have candidates.")
    for operator in registry.names():
        own = [case for case in cases if operator_of(case).name == operator]
        for space in dict.fromkeys(spaces(impls, device, operator)) if own else ():
            yield from studies(space, own, device, force)


def studies(space: Space, cases: Sequence[NamedCase], device: torch.device, force: bool = False) -> Iterator[Study]:
    """One for each kind of shape that is supported and, unless forced, lacks a record."""
    gpu, kinds = gpu_of(device), dict[str, list[Any]]()
    for case in cases:
        shape = operator_of(case).shape_of(case)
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
            space.families(shape := operator_of(case).shape_of(case), gpu)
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
        yield f"  length {shape.length}: {outcome}"
