"""The equivalence suite's result, for a terminal."""

import textwrap

from mambatile_suites.gate.model import Checked, Step

SHOWN_FAILURES = 3


def print_check(step: Step, results: list[Checked]) -> None:
    for each in results:
        print(f"{each.impl} ({each.how}): {'WRONG' if each.failures else 'right' if each.passed else 'not judged'}")
        print(
            f"  {each.passed} cases agree with the scan, {each.compared_with_triton} of them with Triton too; "
            f"{each.unsupported} unsupported"
        )
        if each.passed:
            print(f"  closest to the bounds: {each.worst_element:.0%} per element, {each.worst_tensor:.0%} per tensor")
        for failure in each.failures[:SHOWN_FAILURES]:
            print(f"  {failure.case}\n{textwrap.indent(failure.message, '    ')}\n    Replay: {failure.replay}")
        if len(each.failures) > SHOWN_FAILURES:
            print(f"  and {len(each.failures) - SHOWN_FAILURES} larger failing cases")
    print(*step.notes, f"Check: {step.summary}", sep="\n", flush=True)
