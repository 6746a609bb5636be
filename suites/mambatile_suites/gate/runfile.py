"""Run files: pytest-benchmark's JSON, with our header under the key "mambatile"."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from mambatile.runtime.atomic import write_text
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.model import Details, Header, Measurement, Run, Samples
from mambatile_suites.gate.wording import one_line

KEY = "mambatile"
FORMAT = 1
MEND = "Restore the file or measure again."
T = TypeVar("T")
DEFAULT_RUN = Path("results/run.json")
MAX_BYTES = 128 * 2**20
DEEPEST_LINE = 3  # anything nested deeper stays on its parent's line


class _Versioned(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


class _File(msgspec.Struct):
    datetime: str
    mambatile: Header
    benchmarks: list[Any]


class _Params(msgspec.Struct):
    impl: str
    case: str


class _Named(msgspec.Struct):
    params: _Params


class _Stats(msgspec.Struct):
    data: Samples


class _Benchmark(msgspec.Struct):
    stats: _Stats
    extra_info: Details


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
    version = converted(document[KEY], _Versioned, path, KEY).format
    if version > FORMAT:
        raise CannotJudgeError(f"{path} has format {version}, and this mambatile reads {FORMAT}. Upgrade it.")
    file, found = converted(document, _File, path), dict[tuple[str, str], Measurement]()
    if (shard := file.mambatile.shard) and not 1 <= shard.index <= shard.count <= len(shard.cases):
        raise CannotJudgeError(f"{path}: {shard} is not a shard of its cases. {MEND}")
    for index, benchmark in enumerate(file.benchmarks):
        params = converted(benchmark, _Named, path, f"benchmarks[{index}]").params
        place = f"for {params.impl!r} on {params.case!r}, benchmarks[{index}]"
        if (params.impl, params.case) in found:
            raise CannotJudgeError(f"{path}: {place} measures it a second time. {MEND}")
        each = converted(benchmark, _Benchmark, path, place)
        found[params.impl, params.case] = Measurement(params.impl, params.case, each.stats.data, each.extra_info)
    return Run(file.datetime, file.mambatile, list(found.values()))


def converted(value: Any, kind: type[T], path: Path, place: str = "the file") -> T:
    """Return parsed JSON as this type. Unknown keys are ignored, so a new field needs no new format version."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:  # JSON can spell half of a surrogate pair
        raise CannotJudgeError(one_line(f"{path}: {place} is malformed. {error}. {MEND}")) from None
