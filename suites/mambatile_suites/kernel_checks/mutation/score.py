"""Whether enough mutants died, and whether each survivor is accounted for."""

import tomllib
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from mambatile_suites.core.status import Status

if TYPE_CHECKING:
    from mambatile_suites.kernel_checks.mutation.run import Fate

LEAST_KILLED = 0.95
SURVIVORS = Path(__file__).with_name("survivors.toml")


def listed(key: str) -> dict[str, str]:
    """By a mutant's name: the `test` that kills it, or why it is `equivalent`."""
    groups = tomllib.loads(SURVIVORS.read_text(encoding="utf-8"))["survivors"]
    return {name: group[key] for group in groups if key in group for name in group["mutants"]}


def score(fates: "list[Fate]", reasons: dict[str, str], is_whole: bool) -> tuple[Status, list[str]]:
    """The share counts only for the whole: a few mutants may well be mostly equivalent ones."""
    killed = [fate.mutant for fate in fates if fate.fault or fate.test]
    survivors = [fate.mutant for fate in fates if not fate.fault and not fate.test]
    unexplained = [mutant for mutant in survivors if mutant.name not in reasons]
    kinds, dead = Counter(fate.mutant.kind for fate in fates), Counter(mutant.kind for mutant in killed)
    faults = [fate.fault for fate in fates if fate.fault]
    errors = sum(fault.startswith(("It raised", "It failed")) for fault in faults)
    share = len(killed) / len(fates)
    lines = [
        *(f"{kind}: {dead[kind]} of {count} killed" for kind, count in kinds.most_common()),
        *(f"SURVIVED, line {mutant.line}: {mutant.name}" for mutant in unexplained),
        *(f"Listed as equivalent, but killed: {mutant.name}" for mutant in killed if mutant.name in reasons),
        f"Killed {len(killed)} of {len(fates)} mutants ({share:.1%}): {len(faults) - errors} by a wrong result, "
        f"{errors} by an error, and {len(killed) - len(faults)} only by a unit test.",
        f"Of the {len(survivors)} survivors, {len(survivors) - len(unexplained)} are known to be equivalent.",
    ]
    if unexplained:
        lines.append(f"For each, add a case that kills it to cases/regressions.txt, or an entry to {SURVIVORS.name}.")
    return Status.FAILED if unexplained or (is_whole and share < LEAST_KILLED) else Status.PASSED, lines
