"""From a failing case to the least that shows the fault in a new process.

Hypothesis can shrink only what it drew. This also takes the fixed cases, and stays inside a declaration.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from mambatile_suites.check.isolation import Session
from mambatile_suites.check.plan import Visit
from mambatile_suites.check.results import Finding
from mambatile_suites.check.subject import Subject
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.supports import Supports

SHRINK_SECONDS = 15.0


def shrink(case: NamedCase, supports: Supports, fails: Callable[[NamedCase], bool], deadline: float) -> NamedCase:
    """Each pass goes on from where the last simplification was found, so that little is tried twice."""
    tried, position, progress = {case}, 0, True
    while time.monotonic() < deadline:
        candidates = list(case.simpler())
        if position >= len(candidates):
            if not progress:
                break
            position, progress = 0, False
        simpler = candidates[position]
        if simpler not in tried and not simpler.flaw() and supports.allows(simpler):
            tried.add(simpler)
            if fails(simpler):
                case, progress = simpler, True
                continue
        position += 1
    return case


@dataclass
class Investigation:
    session: Session
    subject: Subject
    supports: Supports
    timeout: float
    is_known: Callable[[NamedCase, str], object]

    def explain(self, finding: Finding) -> Finding:
        if finding.timed_out:
            return finding  # each step would cost a timeout
        deadline, faults = time.monotonic() + SHRINK_SECONDS, {}

        def fails(case: NamedCase) -> bool:
            faults[case] = fault = self.session.examine(self.subject, Visit(case), self.timeout).fault
            return bool(fault) and not self.is_known(case, fault or "")

        self.session.restart()
        if not fails(finding.case):
            return self._after_others(finding, deadline)
        least = shrink(finding.case, self.supports, fails, deadline)
        if least != finding.case:
            self.session.restart()
            least = least if fails(least) else finding.case
        return Finding(least, faults[least] or finding.fault)

    def _after_others(self, finding: Finding, deadline: float) -> Finding:
        """It does not fail alone: run ever more of what its process had run before."""
        count = 1
        while count < 4 * len(finding.before) and time.monotonic() < deadline + SHRINK_SECONDS:
            self.session.restart()
            before = finding.before[-count:]
            *_, last = (
                self.session.examine(self.subject, Visit(case), self.timeout) for case in (*before, finding.case)
            )
            if last.fault:
                return Finding(finding.case, f"Only after other calls in the same process:\n{last.fault}", before, True)
            count *= 4
        return Finding(finding.case, f"{finding.fault}\nIt did not fail again when it was run alone.")
