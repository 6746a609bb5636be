"""`mambatile merge`: join the shards of a run, judge the whole, and report on it."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mambatile_suites.cli import options
from mambatile_suites.cli.compare import DEFAULT_THRESHOLD, Threshold, parse_threshold
from mambatile_suites.core.replacing import replacing
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.baselines import Lookup
from mambatile_suites.gate.comparison import BASELINE_STAGE, comparison_with, require_baseline_in
from mambatile_suites.gate.runfile import DEFAULT_RUN, read_run, write_document
from mambatile_suites.gate.shards import join, read_part
from mambatile_suites.gate.verdict import LABELS, accept_command
from mambatile_suites.gate.wording import one_line
from mambatile_suites.report import markdown, publish, report_paths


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
    verbose: options.Verbose = False,
) -> Status:
    """Join what `--shard I/N` measured into one run file, judge it as `run` would, and write the reports."""
    path = out / DEFAULT_RUN.name
    with ExitStack() as stack:
        try:
            paths = _shard_paths(shards, path)
            stack.enter_context(replacing(path, *report_paths(out)))
            if not paths:
                raise CannotJudgeError(
                    f"There is no shard in {', '.join(map(str, shards))}. `--shard I/N` writes them."
                )
            share, parts = parse_threshold(threshold), list(map(read_part, paths))
            document, header = join(parts)
            found = Lookup(baselines, baseline, baseline_stack).find(header, whole=not parts[0].shard.narrowed)
        except CannotJudgeError as error:
            _append(summary, f"### {LABELS[Status.CANNOT_JUDGE]}\n\n{markdown.escape(str(error))}\n")
            raise CannotJudgeError(one_line(str(error))) from None

        # A shard that required a baseline and had none passes the demand on to the whole.
        steps = [step for step in header.steps if step.name != BASELINE_STAGE]
        write_document(path, document, replace(header, steps=steps))
        comparison, accept = comparison_with(found, share), accept_command(path, baselines)
        comparison.store(path)
        if require_baseline or steps != header.steps:
            require_baseline_in(path, comparison.base, accept)
        run = read_run(path)
        verdict = comparison.judge(run, accept)
        _append(summary, markdown.render(run, verdict))
        return publish(run, verdict, out, verbose)


def _shard_paths(given: list[Path], target: Path) -> list[Path]:
    paths = [path for each in given for path in (sorted(each.rglob("*.json")) if each.is_dir() else [each])]
    others = [path for path in paths if path.resolve() != target.resolve()]  # which may be an earlier merge's result
    if len(others) < len(paths) and read_run(target).header.shard:
        raise CannotJudgeError(f"The merged run would replace the shard {target}. Choose another folder with --out.")
    return others


def _append(path: Path | None, text: str) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(text + "\n")
