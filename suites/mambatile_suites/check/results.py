"""What the equivalence suite finds, from one implementation's cases up to the whole step."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mambatile_suites.check.examine import REPEATS, RESCALED, REUSED, UNCHANGED, Examination, Outcome
from mambatile_suites.check.plan import words_of
from mambatile_suites.check.subject import Subject
from mambatile_suites.core import registry
from mambatile_suites.core.case import DTYPES, NamedCase
from mambatile_suites.core.implementation import KnownFault, recognise
from mambatile_suites.core.status import Status
from mambatile_suites.gate.model import CHECK, Checked, Failure, Stage

SHOWN_DISAGREEMENTS = 3
LEAST_CASES, LEAST_SHARE = 15, 0.1  # of a run's cases that must be supported, for a pass to mean something


class Finding(NamedTuple):
    case: NamedCase
    fault: str
    before: tuple[NamedCase, ...] = ()  # what its process had run
    needs_them: bool = False
    timed_out: bool = False


@dataclass
class Tally:
    """One implementation's examinations, for one operator."""

    subject: Subject
    how: str
    least: int = 1  # passing cases
    known: list[KnownFault] = field(default_factory=list)
    seen: dict[NamedCase, Examination] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)  # known faults aside
    notes: list[str] = field(default_factory=list)
    optional: bool = False  # gradients that nobody asked for by name: the function need not have any
    excluded: set[str] = field(default_factory=set)  # the dtypes and options that its declaration keeps out
    unfinished: bool = False  # the run was interrupted

    def expected(self, case: NamedCase, fault: str) -> KnownFault | None:
        return recognise(self.known, case, fault)

    def passed(self) -> dict[NamedCase, Examination]:
        return {case: each for case, each in self.seen.items() if not each.fault and not each.unsupported}

    def unjudged(self) -> list[Examination]:
        return [each for each in self.seen.values() if each.outcome is Outcome.NOT_JUDGED]

    def is_thin(self) -> bool:
        supported = sum(not each.unsupported for each in self.seen.values())
        # A function that works in place may still get through autograd on its shortest cases.
        lacks_gradients = any(each.outcome is Outcome.NO_GRADIENTS for each in self.seen.values())
        return lacks_gradients or supported < max(self.least, LEAST_SHARE * len(self.seen) * (self.least > 1))

    def is_unchecked(self) -> bool:
        return self.optional and self.is_thin() and not self.findings

    def checked(self) -> Checked:
        passed = self.passed().values()
        failures = {
            each.case: Failure(each.case.name, each.fault, self.replay(each), each.timed_out) for each in self.findings
        }
        return Checked(
            impl=self.subject.impl,
            how=self.how,
            passed=len(passed),
            unsupported=sum(bool(each.unsupported) for each in self.seen.values()),
            compared_with_triton=sum(each.compared_with_triton for each in passed),
            worst_element=max((each.element_share for each in passed), default=0.0),
            worst_tensor=max((each.tensor_share for each in passed), default=0.0),
            failures=list(failures.values()),
            reached=self._reached() if self.least > 1 else {},
            verdict=self._verdict(),
            unchecked=self._unchecked(),
            traits=self.traits(),
        )

    def traits(self) -> dict[str, bool]:
        held = {name for each in self.seen.values() for name in each.held}
        lacked = {name for each in self.seen.values() for name, _ in each.lacked}
        return {
            name: name not in lacked for name in registry.load(self.subject.operator).traits if name in held | lacked
        }

    def replay(self, finding: Finding) -> str:
        words = ["mambatile", "check", "--impl", self.subject.impl, *registry.options_for(self.subject.operator)]
        words += ["--supports", self.subject.declared] * bool(self.subject.declared)
        words += ["--configuration", str(self.subject.configuration)] * (self.subject.configuration is not None)
        words += ["--workers", "1"] * finding.needs_them
        for case in (*finding.before * finding.needs_them, finding.case):
            words += ["--case", case.name]
        return shlex.join(words)

    def _unchecked(self) -> list[str]:
        """Return the dtypes and options of which no case was judged, by the shortest names that a declaration has."""
        met = words_of(case for case, each in self.seen.items() if each.outcome is not Outcome.NOT_JUDGED)
        judged = words_of(case for case, each in self.seen.items() if not each.unsupported)
        left = (self.excluded | met) - judged
        kind = registry.load(self.subject.operator).case
        left -= {word for word, need in kind.NEEDS.items() if need in left}
        # The widest first, and an argument's name before the word that passes it.
        meanings = sorted(kind.declarable().items(), key=lambda each: (-len(each[1]), each[0] not in kind.ARGUMENTS))
        names = [dtype for dtype in DTYPES if dtype in left]
        for name, words in meanings:
            if left.intersection(words) and judged.isdisjoint(words):
                names.append(name)
                left.difference_update(words)
        return names

    def _verdict(self) -> str:
        if not all(each.timed_out for each in self.findings):
            return "WRONG"
        if self.findings or self.unfinished or self.is_thin() or self.unjudged():
            return "not judged"
        return "known faults" if any(each.fault for each in self.seen.values()) else "right"

    def _reached(self) -> dict[str, int]:
        operator = registry.load(self.subject.operator)
        kind = operator.case
        counts = Counter(name for each in self.seen.values() for name in each.held)
        for case in (case for case, each in self.seen.items() if not each.unsupported):
            counts.update(operator.reached_by(case))
        words = [word for values in kind.WORDS.values() for word in values]
        names = [*operator.features, *words, *kind.OPTIONS, UNCHANGED, REUSED, REPEATS, RESCALED, *operator.properties]
        names += operator.traits
        return {name: counts[name] for name in names}


def conclude(tallies: list[Tally], notes: list[str]) -> tuple[Stage, list[Checked]]:
    results = [tally.checked() for tally in tallies if not tally.is_unchecked()]
    seen = [each for tally in tallies for each in tally.seen.values()]
    errors = {case: each.triton_error for tally in tallies for case, each in tally.seen.items() if each.triton_error}
    raised = [f"Triton raised on {len(errors)} of the cases, such as {case.name}: {errors[case]}" for case in errors][
        :1
    ]
    failures = [(each.impl, failure) for each in results for failure in each.failures]
    if wrong := dict.fromkeys(impl for impl, failure in failures if not failure.timed_out):
        status, summary = Status.FAILED, f"wrong results from {', '.join(wrong)}"
    elif failures:
        status, summary = Status.CANNOT_JUDGE, f"no answer in time from {', '.join(dict(failures))}"
    elif any(tally.unfinished for tally in tallies):
        status, summary = Status.CANNOT_JUDGE, f"it was interrupted after {len(seen)} cases, of which none had failed"
    elif unjudged := [(tally.subject.impl, each.message) for tally in tallies for each in tally.unjudged()]:
        status, summary = Status.CANNOT_JUDGE, "{} was not judged. {}".format(*min(unjudged))
    elif thin := [tally for tally in tallies if tally.is_thin() and not tally.optional]:
        status, summary = Status.CANNOT_JUDGE, "; ".join(map(_too_few, thin))
    elif errors and not any(each.compared_with_triton or each.triton_disagreement for each in seen):
        status, summary = Status.CANNOT_JUDGE, f"mamba_ssm is installed but ran no case. {raised[0]}"
    else:
        counts = {each.impl: sum(other.passed for other in results if other.impl == each.impl) for each in results}
        status, summary = Status.PASSED, "; ".join(f"{impl} passed {count} cases" for impl, count in counts.items())
        if expected := sum(bool(each.fault) for each in seen):
            summary += f"; {expected} failed by known faults"
        if unsupported := sum(each.unsupported for each in results):
            summary += f"; {unsupported} unsupported"
        if words := dict.fromkeys(word for each in results for word in each.unchecked):
            summary += f"; not checked: {', '.join(words)}"
        if unchecked := [tally.subject.impl for tally in tallies if tally.is_unchecked()]:
            summary += f"; the gradients of {', '.join(unchecked)} were not checked"
    notes = [
        *notes,
        *(note for tally in tallies for note in (*tally.notes, *_unsupported(tally), *_known(tally), *_lacked(tally))),
    ]
    return Stage(CHECK, status, summary, notes, [*raised, *_disagreements(tallies)]), results


def _too_few(tally: Tally) -> str:
    if why := next((each.unsupported for each in tally.seen.values() if each.outcome is Outcome.NO_GRADIENTS), None):
        return f"{tally.subject.impl} has no gradients to check. {why}"
    if not tally.seen and registry.load(tally.subject.operator).is_gradients:
        return f"{tally.subject.impl} is declared to have no gradients on any of the cases"
    if not (supported := sum(not each.unsupported for each in tally.seen.values())):
        return f"{tally.subject.impl} supported none of the cases"
    return (
        f"{tally.subject.impl} supported only {supported} of {len(tally.seen)} cases; a verdict needs {tally.least} "
        f"and {LEAST_SHARE:.0%}. Declare what it takes with --supports, as widely as it does, or raise --examples"
    )


def _unsupported(tally: Tally) -> Iterator[str]:
    if tally.is_unchecked():
        yield f"Gradients were not checked: {_too_few(tally).removesuffix('.')}."
    reasons = Counter(
        each.unsupported
        for each in tally.seen.values()
        if each.unsupported and each.outcome not in (Outcome.NO_GRADIENTS, Outcome.NOT_JUDGED)
    )
    if reasons:
        [(reason, _)] = reasons.most_common(1)
        cases = "the gradients' cases" if registry.load(tally.subject.operator).is_gradients else "the cases"
        yield f"{tally.subject.impl} did not support {reasons.total()} of {cases}, most often: {reason}"


def _known(tally: Tally) -> Iterator[str]:
    for known in tally.known:
        shown = {
            case: each.fault for case, each in tally.seen.items() if tally.expected(case, each.fault or "") is known
        }
        if shown:
            case = min(shown, key=lambda case: (case.name != known.case, len(case.name)))
            last_line = (shown[case] or "").splitlines()[-1]
            yield (
                f"Known fault of {known.peer} {known.version}, in {len(shown)} of the cases: {known.title}.\n"
                f"  {case.name}: {last_line}"
            )
        elif known.case in {case.name for case in tally.passed()}:
            yield f"A known fault of {known.peer} {known.version} did not show on {known.case}: {known.title}."


def _lacked(tally: Tally) -> Iterator[str]:
    for name in (name for name, has_it in tally.traits().items() if not has_it):
        shown = {case: how for case, each in tally.seen.items() for trait, how in each.lacked if trait == name}
        case = min(shown, key=lambda case: (case.bulk, case.name))
        yield f"{tally.subject.impl} lacks {name}, which is no fault. On {case.name}: {shown[case].splitlines()[-1]}"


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
