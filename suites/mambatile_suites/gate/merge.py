"""Two measurements of one thing: the second in place of the first, or both together."""

from dataclasses import replace
from pathlib import Path

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.findings import fault
from mambatile_suites.gate.model import Measurement
from mambatile_suites.gate.runfile import parse_run, read_document, write_document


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


def pool(first: Measurement, second: Measurement) -> Measurement:
    """The rounds of both. If either was wrong, so is this."""
    one, two = first.details, second.details
    details = replace(
        two if fault(second) else one,
        rounds=one.rounds + two.rounds,
        eager_seconds=one.eager_seconds + two.eager_seconds,
        sm_clock_mhz=one.sm_clock_mhz + two.sm_clock_mhz,
        power_capped=one.power_capped or two.power_capped,
        other_processes=max(one.other_processes, two.other_processes),
        throttled=sorted({*one.throttled, *two.throttled}),
    )
    return replace(first, seconds=first.seconds + second.seconds, details=details)
