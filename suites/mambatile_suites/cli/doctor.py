"""`mambatile doctor`."""

from typing import Annotated

import typer

from mambatile_suites.core.status import Status
from mambatile_suites.doctor.diagnosis import as_json, as_text, diagnose


def command(json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> Status:
    """Check the driver, torch, cuTile and its compiler, try a small kernel, and say how to fix each problem."""
    diagnosis = diagnose()
    print(as_json(diagnosis) if json else as_text(diagnosis))
    return Status.CANNOT_JUDGE if diagnosis.problems else Status.PASSED
