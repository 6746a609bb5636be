"""Run files: pytest-benchmark's JSON, with our header under the key "mambatile"."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mambatile.runtime.atomic import write_text
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.decode import MalformedError, decoder, member, require
from mambatile_suites.gate.model import Details, Header, Measurement, Run

KEY = "mambatile"
FORMAT = 1
DEFAULT_RUN = Path("results/run.json")
MAX_BYTES = 128 * 2**20
DEEPEST_LINE = 3  # anything nested deeper stays on its parent's line


def read_run(path: Path) -> Run:
    return parse_run(read_document(path), path)


def header_json(header: Header) -> dict[str, Any]:
    return {"format": FORMAT, **asdict(header), "planned": [list(pair) for pair in header.planned]}


def document_of(run: Run) -> dict[str, Any]:
    """Return all that our own commands read of a run file. pytest-benchmark's tools need its statistics too."""
    benchmarks = [
        {
            "params": {"impl": each.impl, "case": each.case},
            "extra_info": asdict(each.details),
            "stats": {"data": each.seconds},
        }
        for each in run.measurements
    ]
    return {"benchmarks": benchmarks, "datetime": run.date, KEY: header_json(run.header)}


def rewrite_header(path: Path, header: Header) -> None:
    write_document(path, read_document(path), header)


def write_document(path: Path, document: dict[str, Any], header: Header) -> None:
    write_text(path, _laid_out({**document, KEY: header_json(header)}) + "\n")


def _laid_out(value: Any, depth: int = 0) -> str:
    """Return JSON in which a benchmark has a line for each member, so that a baseline's diff can be reviewed."""
    if depth == DEEPEST_LINE or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, dict):
        (start, end), lines = "{}", [f"{json.dumps(key)}: {_laid_out(each, depth + 1)}" for key, each in value.items()]
    else:
        (start, end), lines = "[]", [_laid_out(each, depth + 1) for each in value]
    indent = "\n" + " " * depth
    return f"{start}{indent} " + f",{indent} ".join(lines) + f"{indent}{end}"


def read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CannotJudgeError(f"Cannot read {path}: {error.strerror}. `mambatile bench` writes a run file.") from None
    if len(content) > MAX_BYTES:
        raise CannotJudgeError(f"{path} is larger than the {MAX_BYTES // 2**20} MiB that a run file may be.")
    try:
        document = json.loads(content)  # given bytes, json itself deals with byte-order marks and UTF-16
    except (ValueError, RecursionError) as error:
        raise CannotJudgeError(f"{path} is cut short or is not JSON ({error}). Restore it or measure again.") from None
    if not isinstance(document, dict) or "benchmarks" not in document:
        raise CannotJudgeError(f'{path} is not a run file: it has no "benchmarks". `mambatile bench` writes one.')
    return document


def parse_run(document: dict[str, Any], path: Path) -> Run:
    if KEY not in document:
        raise CannotJudgeError(f'{path} is not a run file: it has no "{KEY}" header. `mambatile bench` writes one.')
    try:
        version = decoder(int)(member(document[KEY], KEY, "format"), f"{KEY}.format")
        if version > FORMAT:
            raise CannotJudgeError(f"{path} has format {version}, and this mambatile reads {FORMAT}. Upgrade it.")
        require(version == FORMAT, version, f"{KEY}.format", str(FORMAT))
        return Run(
            date=decoder(str)(member(document, "the file", "datetime"), "datetime"),
            header=_header(document[KEY]),
            measurements=_measurements(document["benchmarks"]),
        )
    except MalformedError as error:
        raise CannotJudgeError(f"{path}: {error}. Restore the file or measure again.") from None


def _header(value: Any) -> Header:
    header: Header = decoder(Header)(value, KEY)
    machines = {f"{KEY}.machines[{index}]": each.calibration for index, each in enumerate(header.machines)}
    for place, calibration in ({KEY: header.calibration} | machines).items():
        if calibration:
            _require_times(calibration.copy_seconds, f"{place}.calibration.copy_seconds")
            _require_times(calibration.matmul_seconds, f"{place}.calibration.matmul_seconds")
            if calibration.host_seconds:
                _require_times(calibration.host_seconds, f"{place}.calibration.host_seconds")
    if shard := header.shard:
        require(1 <= shard.index <= shard.count <= len(shard.cases), str(shard), f"{KEY}.shard", "a shard of its cases")
    return header


def _measurements(benchmarks: Any) -> list[Measurement]:
    require(isinstance(benchmarks, list), benchmarks, "benchmarks", "a list")
    found: dict[tuple[str, str], Measurement] = {}
    for index, benchmark in enumerate(benchmarks):
        place = f"benchmarks[{index}]"
        params = member(benchmark, place, "params")
        impl, case = (
            decoder(str)(member(params, f"{place}.params", key), f"{place}.params.{key}") for key in ("impl", "case")
        )
        try:
            if (impl, case) in found:
                raise MalformedError(f"{place} measures it a second time")
            found[impl, case] = Measurement(impl, case, _samples(benchmark, place), _details(benchmark, place))
        except MalformedError as error:
            raise MalformedError(f"for {impl!r} on {case!r}, {error}") from None
    return list(found.values())


def _samples(benchmark: Any, place: str) -> list[float]:
    data = member(member(benchmark, place, "stats"), f"{place}.stats", "data")
    seconds: list[float] = decoder(list[float])(data, f"{place}.stats.data")
    _require_times(seconds, f"{place}.stats.data")
    return seconds


def _details(benchmark: Any, place: str) -> Details:
    details: Details = decoder(Details)(member(benchmark, place, "extra_info"), f"{place}.extra_info")
    require(details.rounds >= 1, details.rounds, f"{place}.extra_info.rounds", "1 or more")
    if details.best:
        _require_times([details.best.seconds], f"{place}.extra_info.best.seconds")
    return details


def _require_times(seconds: list[float], place: str) -> None:
    require(bool(seconds), seconds, place, "one sample or more")
    for sample in (min(seconds), max(seconds)):
        require(1e-12 <= sample <= 1e6, sample, f"{place}[{seconds.index(sample)}]", "a time in seconds")
