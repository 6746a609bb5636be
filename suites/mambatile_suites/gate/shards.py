"""Splitting a grid over machines, and joining the parts into the run that one machine would have made."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.changes import changes, provenance
from mambatile_suites.gate.model import Header, Machine, Run, Shard, Stage
from mambatile_suites.gate.runfile import parse_run, read_document
from mambatile_suites.gate.wording import counted, listed


def split(cases: list[NamedCase], text: str, narrowed: bool) -> tuple[Shard, list[NamedCase]]:
    """The cases of `--shard I/N`. A case stays whole, because its implementations must be interleaved on one card."""
    numbers = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    index, count = map(int, numbers.groups()) if numbers else (0, 0)
    if not 1 <= index <= count:
        raise CannotJudgeError(f"--shard is {text!r}. Give I/N with I from 1 to N, such as 2/4.")
    if count > len(cases):
        raise CannotJudgeError(f"--shard asks for {count} shards of {counted(len(cases), 'case')}. Use fewer shards.")
    # Dealt like cards, smallest first, so that each shard gets its share of the large ones.
    by_size = sorted(cases, key=lambda case: case.bulk)
    own = set(by_size[index - 1 :: count])
    return Shard(index, count, [case.name for case in cases], narrowed), [case for case in cases if case in own]


@dataclass(frozen=True)
class Part:
    path: Path
    document: dict[str, Any]
    run: Run
    shard: Shard

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(case for _, case in self.run.header.planned))

    @property
    def identity(self) -> dict[str, str]:
        """What the shards of one run have in common."""
        header = self.run.header
        return {
            "number of shards": str(self.shard.count),
            "grid": header.grid,
            "device": header.device.name,
            "stack": header.stack.name,
            "commit": provenance(header).get("Commit", "none"),
            "uncommitted changes": header.commit.patch or "none",
            "implementations": ", ".join(sorted({impl for impl, _ in header.planned})),
            "gated implementations": ", ".join(sorted(header.gated)),
        }


def read_part(path: Path) -> Part:
    document = read_document(path)
    run = parse_run(document, path)
    if run.header.shard is None:
        raise CannotJudgeError(f"{path} is a whole run, not a shard. Give only what `--shard I/N` wrote.")
    return Part(path, document, run, run.header.shard)


def join(parts: list[Part]) -> tuple[dict[str, Any], Header]:
    """The document and the header of the whole run. Raises unless these are all the shards of one run, each once."""
    parts = sorted(parts, key=lambda part: part.shard.index)
    _require_one_run(parts)
    _require_each_once(parts)
    first, headers = parts[0], [part.run.header for part in parts]
    place = {case: index for index, case in enumerate(first.shard.cases)}
    benchmarks = [each for part in parts for each in part.document["benchmarks"]]
    header = replace(
        first.run.header,
        planned=sorted((pair for each in headers for pair in each.planned), key=lambda pair: place[pair[1]]),
        skipped=[skip for each in headers for skip in each.skipped],
        checked=[checked for each in headers for checked in each.checked],
        steps=[*(step for each in headers for step in each.steps), _merge_step(parts)],
        accepted=None,
        shard=None,
        machines=[Machine(part.cases, part.run.header.calibration) for part in parts],
    )
    benchmarks.sort(key=lambda each: place[each["params"]["case"]])
    return first.document | {"benchmarks": benchmarks}, header


def _require_one_run(parts: list[Part]) -> None:
    first, *others = parts
    for part in others:
        foreign = f"{part.path} and {first.path} are shards of different runs"
        again = "Measure every shard with the same code, stack and options."
        for name, value in part.identity.items():
            if value != first.identity[name]:
                raise CannotJudgeError(f"{foreign}. Their {name}: {value} against {first.identity[name]}. {again}")
        if replace(part.shard, index=first.shard.index) != first.shard:
            raise CannotJudgeError(f"{foreign}: they split different lists of cases. {again}")


def _require_each_once(parts: list[Part]) -> None:
    whole, seen = parts[0].shard, dict[int, Path]()
    for part in parts:
        if part.shard.index in seen:
            raise CannotJudgeError(f"Shard {part.shard} is there twice: {seen[part.shard.index]} and {part.path}.")
        seen[part.shard.index] = part.path
    if absent := [f"{index}/{whole.count}" for index in range(1, whole.count + 1) if index not in seen]:
        raise CannotJudgeError(
            f"Missing {'shard' if len(absent) == 1 else 'shards'}: {listed(absent)}. "
            f"Measure with --shard {absent[0]}, and merge again."
        )
    stray = any(each.case not in part.cases for part in parts for each in part.run.measurements)
    if stray or sorted(case for part in parts for case in part.cases) != sorted(whole.cases):
        raise CannotJudgeError("The shards do not hold each case of their grid once. Measure them again.")


def _merge_step(parts: list[Part]) -> Stage:
    """The merged header describes the first shard's machine, so this keeps how the others differ from it."""
    found = [(part, each) for part in parts[1:] for each in changes(part.run.header, parts[0].run.header)]
    notes = [f"{each.name}: {each.after} on shard {part.shard}, {each.before} on the first" for part, each in found]
    names = list(dict.fromkeys(each.name for _, each in found))
    differing = f", whose machines differ in: {listed(names)}" if names else ""
    return Stage("merge", Status.PASSED, counted(len(parts), "shard") + differing, notes)
