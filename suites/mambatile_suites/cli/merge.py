"""`mambatile merge`: join the shards of a run, judge the whole, and report on it."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mambatile_suites.cli import options
from mambatile_suites.cli.compare import DEFAULT_THRESHOLD, Threshold, parse_threshold
from mambatile_suites.gate.baselines import find_baseline, read_baseline
from mambatile_suites.gate.required import STEP, require_baseline_in
from mambatile_suites.gate.runfile import DEFAULT_RUN, read_run, write_document
from mambatile_suites.gate.shards import Part, join, read_part
from mambatile_suites.gate.verdict import LABELS, accept_command, judge
from mambatile_suites.gate.wording import one_line
from mambatile_suites.report import markdown, write_reports
from mambatile_suites.report.terminal import print_verdict
from mambatile_suites.status import CannotJudgeError, Status


def command(
    shards: Annotated[
        list[Path], typer.Argument(metavar="SHARD...", help="Run files, or folders that hold them at any depth.")
    ],
    out: options.OutFolder = DEFAULT_RUN.parent,
    baselines: options.Baselines = None,
    baseline: options.Baseline = None,
    baseline_stack: options.BaselineStack = None,
    threshold: Threshold = DEFAULT_THRESHOLD,
    require_baseline: options.RequireBaseline = False,
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append the Markdown report, or why there is none.")
    ] = None,
) -> Status:
    """Join what `--shard I/N` measured into one run file, judge it as `run` would, and write the reports."""
    path = out / DEFAULT_RUN.name
    try:
        share, parts = parse_threshold(threshold), _read_parts(shards, path)
        document, header = join(parts)
        stored = find_baseline(baselines, header.device.name, baseline_stack or header.stack.name, header.grid)
        only = header.planned if parts[0].shard.narrowed else None
        base = read_baseline(baseline or stored, only, named=baseline is not None)
    except CannotJudgeError as error:
        _append(summary, f"### {LABELS[Status.CANNOT_JUDGE]}\n\n{markdown.escape(str(error))}\n")
        raise CannotJudgeError(one_line(str(error))) from None

    # A shard that required a baseline and had none passes the demand on to the whole.
    steps = [step for step in header.steps if step.name != STEP]
    write_document(path, document, replace(header, steps=steps))
    accept = accept_command(path, baselines)
    if require_baseline or steps != header.steps:
        require_baseline_in(path, base, accept, baseline_stack)
    run = read_run(path)
    verdict = judge(run, base, share, accept=accept)
    written = write_reports(run, verdict, out)
    _append(summary, markdown.render(run, verdict))
    print_verdict(run, verdict)
    print(f"Wrote {', '.join(map(str, [path, *written]))}")
    return verdict.status


def _read_parts(given: list[Path], target: Path) -> list[Part]:
    paths = [path for each in given for path in (sorted(each.rglob("*.json")) if each.is_dir() else [each])]
    others = [path for path in paths if path.resolve() != target.resolve()]  # which may be an earlier merge's result
    if len(others) < len(paths) and read_run(target).header.shard:
        raise CannotJudgeError(f"The merged run would replace the shard {target}. Choose another folder with --out.")
    if not others:
        raise CannotJudgeError(f"There is no shard in {', '.join(map(str, given))}. `--shard I/N` writes them.")
    return [read_part(path) for path in others]


def _append(path: Path | None, text: str) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(text + "\n")
