"""What the equivalence suite finds, from one case up to the whole step."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mambatile_suites.cases.case import Case
from mambatile_suites.gate.model import Checked, Failure, Step
from mambatile_suites.status import Status

SHOWN_DISAGREEMENTS = 3


class Examination(NamedTuple):
    fault: str | None = None
    element_share: float = 0.0
    tensor_share: float = 0.0
    unsupported: str | None = None
    compared_with_triton: bool = False
    triton_disagreement: str | None = None  # how Triton departs from the scan
    triton_error: str | None = None


@dataclass
class Tally:
    """One implementation's examinations. `failures` are the shrunk ones among those with a fault."""

    impl: str
    how: str
    seen: dict[Case, Examination] = field(default_factory=dict)
    failures: list[Case] = field(default_factory=list)

    def checked(self) -> Checked:
        passed = [each for each in self.seen.values() if not each.fault and not each.unsupported]
        smallest_first = sorted(set(self.failures), key=lambda case: (len(case.options), case.length, case.name))
        return Checked(
            impl=self.impl,
            how=self.how,
            passed=len(passed),
            unsupported=sum(bool(each.unsupported) for each in self.seen.values()),
            compared_with_triton=sum(each.compared_with_triton for each in passed),
            worst_element=max((each.element_share for each in passed), default=0.0),
            worst_tensor=max((each.tensor_share for each in passed), default=0.0),
            failures=[
                Failure(case.name, self.seen[case].fault or "", replay(self.impl, case)) for case in smallest_first
            ],
        )


def replay(impl: str, case: Case) -> str:
    return shlex.join(["mambatile", "check", "--impl", impl, "--case", case.name])


def conclude(tallies: list[Tally], notes: list[str]) -> tuple[Step, list[Checked]]:
    results = [tally.checked() for tally in tallies]
    seen = [each for tally in tallies for each in tally.seen.values()]
    errors = {case: each.triton_error for tally in tallies for case, each in tally.seen.items() if each.triton_error}
    if errors:
        case, error = next(iter(errors.items()))
        notes = [*notes, f"Triton raised on {len(errors)} of the cases, such as {case.name}: {error}"]
    if wrong := [each.impl for each in results if each.failures]:
        status, summary = Status.FAILED, f"wrong results from {', '.join(wrong)}"
    elif idle := [each.impl for each in results if not each.passed]:
        status, summary = Status.CANNOT_JUDGE, f"{', '.join(idle)} supported none of the cases"
    elif errors and not any(each.compared_with_triton or each.triton_disagreement for each in seen):
        status, summary = Status.CANNOT_JUDGE, "mamba_ssm is installed but ran no case, so Triton was not compared"
    else:
        status, summary = Status.PASSED, "; ".join(f"{each.impl} passed {each.passed} cases" for each in results)
    return Step("check", status, summary, [*notes, *_unsupported(tallies), *_disagreements(tallies)]), results


def _unsupported(tallies: list[Tally]) -> Iterator[str]:
    for tally in tallies:
        reasons = Counter(each.unsupported for each in tally.seen.values() if each.unsupported)
        if reasons:
            [(reason, _)] = reasons.most_common(1)
            yield f"{tally.impl} did not support {reasons.total()} of the cases, most often: {reason}"


def _disagreements(tallies: list[Tally]) -> Iterator[str]:
    found = {
        case: each.triton_disagreement
        for tally in tallies
        for case, each in tally.seen.items()
        if each.triton_disagreement
    }
    if found:
        yield f"Triton and the scan disagree on {len(found)} of the cases. There the scan alone decided."
    for case in sorted(found, key=lambda case: (len(case.name), case.name))[:SHOWN_DISAGREEMENTS]:
        yield f"Triton on {case.name}: {found[case].splitlines()[-1]}"
