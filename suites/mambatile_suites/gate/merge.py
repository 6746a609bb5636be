"""Putting a suspect's second measurement in place of its first."""

from pathlib import Path

from mambatile_suites.gate.findings import fault
from mambatile_suites.gate.runfile import parse_run, read_document, write_document
from mambatile_suites.status import CannotJudgeError


def replace_measurements(path: Path, second_path: Path) -> None:
    """The first measurement stands where the second run has none, and where it was wrong: a race may not recur."""
    document, second_document = read_document(path), read_document(second_path)
    first, second = parse_run(document, path), parse_run(second_document, second_path)
    if first.header.device.name != second.header.device.name:
        raise CannotJudgeError(
            f"{second_path} is from {second.header.device.name}, and {path} from {first.header.device.name}."
        )
    again = {
        (each.impl, each.case): benchmark
        for each, benchmark in zip(second.measurements, second_document["benchmarks"], strict=True)
    }
    for index, each in enumerate(first.measurements):
        if (benchmark := again.get((each.impl, each.case))) and not fault(each):
            benchmark["extra_info"]["attempt"] = each.details.attempt + 1
            document["benchmarks"][index] = benchmark
    write_document(path, document, first.header)
