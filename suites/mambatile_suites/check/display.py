"""The equivalence suite's result, for a terminal."""

import textwrap

from mambatile_suites.gate.model import Checked, Stage

WIDTH = 118
GLUE = "\0"  # stands for a space at which no line may break


def print_check(step: Stage, results: list[Checked], verbose: bool) -> None:
    """Print a line for each implementation, and end with the simplest failure of each."""
    for each in results:
        print(
            f"{each.impl} ({each.how}): {each.verdict}"
            + f"; not checked: {', '.join(each.unchecked)}" * bool(each.unchecked)
        )
        _print_counts(each)
        if verbose and each.passed:
            print(f"  closest to the bounds: {each.worst_element:.0%} per element, {each.worst_tensor:.0%} per tensor")
            _print_list("reached", [f"{name}: {count}" for name, count in each.reached.items() if count])
            _print_list("not reached", [name for name, count in each.reached.items() if not count])
    print_summary(step, verbose)
    for each in results:
        shown = each.failures[: None if verbose else 1]
        for number, failure in enumerate(shown, 1):
            count = f" ({number} of {len(each.failures)} failing cases)" * (len(each.failures) > 1)
            print(f"\n{each.impl} on {failure.case}{count}:\n{textwrap.indent(failure.message, '  ')}")
            print(f"  Replay: {failure.replay}", flush=True)


def print_summary(step: Stage, verbose: bool) -> None:
    print(*step.notes, *step.remarks * verbose, f"Check: {step.summary}", sep="\n", flush=True)


def _print_counts(checked: Checked) -> None:
    print(
        f"  {checked.passed} cases agree with the reference, {checked.compared_with_triton} of them with Triton too; "
        f"{checked.unsupported} unsupported"
        + "".join(f"; {'has' if has_it else 'lacks'} {name}" for name, has_it in checked.traits.items())
    )


def _print_list(title: str, items: list[str]) -> None:
    if items:
        text = ", ".join(item.replace(" ", GLUE) for item in items)
        lines = textwrap.fill(
            text, WIDTH, initial_indent=f"  {title}: ", subsequent_indent="    ", break_on_hyphens=False
        )
        print(lines.replace(GLUE, " "))
