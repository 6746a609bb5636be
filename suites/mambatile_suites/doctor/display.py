"""A diagnosis as text and as JSON. Lines are never wrapped, so that each command can be copied whole."""

import json
from dataclasses import asdict

from mambatile_suites.doctor.diagnosis import Diagnosis
from mambatile_suites.stacks.current import stack_lines

FORMAT = 1
LOG_LINES = 6


def as_text(diagnosis: Diagnosis) -> str:
    lines = []
    for finding in diagnosis.findings:
        first, *rest = finding.text.splitlines()
        rest += [f"| {line}" for line in (finding.log or "").strip().splitlines()[-LOG_LINES:]]
        rest += [f"fix: {finding.fix}"] if finding.fix else []
        state = finding.state.upper() if finding.state == "problem" else finding.state
        head = f"{state:<9}{finding.subject:<11}"
        lines += [head + first, *(" " * len(head) + line for line in rest)]
    lines.append("")
    for verdict in diagnosis.devices:
        name = f"{verdict.name}, sm_{verdict.arch}" if verdict.arch else verdict.name
        backend = f"the {verdict.backend} backend will run" if verdict.backend else "no backend will run"
        lines.append(f"{verdict.device} ({name}): {backend}. {verdict.why}")
    count = len(diagnosis.problems)
    closing = f"Problems: {count}. Each has its fix above." if count else "No problems."
    return "\n".join([*lines, "", *stack_lines(diagnosis.stack), "", closing])


def as_json(diagnosis: Diagnosis) -> str:
    return json.dumps({"format": FORMAT, "ok": not diagnosis.problems, **asdict(diagnosis)}, indent=2, default=str)
