"""`mambatile reproduce`: does NVIDIA's figure hold on this machine, and where does it come from?"""

from pathlib import Path
from typing import Annotated

import typer

from mambatile_suites.cli import options
from mambatile_suites.cli.compare import DEFAULT_THRESHOLD, Threshold, parse_threshold
from mambatile_suites.core.claim import ANNOUNCED
from mambatile_suites.core.device import usable_device
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.runfile import DEFAULT_RUN
from mambatile_suites.report import tables
from mambatile_suites.report.markdown import escape, literal
from mambatile_suites.reproduce import evidence as parts
from mambatile_suites.reproduce import reproduction, results
from mambatile_suites.reproduce.document import Block, Heading, print_blocks, write_markdown
from mambatile_suites.reproduce.verdict import conclude
from mambatile_suites.stacks.current import current_stack

OUT = DEFAULT_RUN.parent / "reproduce"
STORED = "Stored result, from {}. `mambatile reproduce` wrote this from run files, and measured nothing."


def command(
    ablation: Annotated[bool, typer.Option("--ablation", help="Also measure each optimisation's worth.")] = False,
    sensitivity: Annotated[
        bool, typer.Option("--sensitivity", help="Also measure other chunk sizes, model shapes and options.")
    ] = False,
    repeat: Annotated[bool, typer.Option("--repeat", help="Measure the grid twice, and compare the runs.")] = False,
    resume: options.Resume = False,
    stored: Annotated[bool, typer.Option("--stored", help="Show the stored run, as with no GPU.")] = False,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="Show the run files in this folder.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the run files, pages and plots.")] = OUT,
    baselines: options.Baselines = None,
    tuned: options.Tuned = False,
    threshold: Threshold = DEFAULT_THRESHOLD,
    require_gpu: options.RequireGpu = False,
) -> Status:
    """Time mamba_ssm, TileGym and our kernels on the published grid, and judge NVIDIA's claim.

    With no GPU it shows a stored run, and says so.
    """
    share = parse_threshold(threshold)
    if (stored or source) and (require_gpu or resume):
        raise CannotJudgeError("--stored and --from measure nothing, so they cannot go with --require-gpu or --resume.")
    device = None if stored or source else usable_device(require_gpu)
    if device and device.type == "cuda":
        from mambatile_suites.reproduce.live import Setup

        wanted = {parts.PUBLISHED: True, parts.REPEAT: repeat, parts.ABLATION: ablation}
        asked = [part for part in parts.PARTS if wanted.get(part, sensitivity)]
        Setup(device, current_stack(), out, baselines, tuned, share).measure(asked, resume)
        evidence, label = parts.read_evidence(out, asked), "Measured by `mambatile reproduce`, on {}."
    else:
        evidence, label = parts.read_evidence(source or parts.stored_folder(baselines)), STORED

    conclusion = conclude(evidence, share)
    run = evidence[parts.PUBLISHED]
    label = label.format(escape(f"{run.header.device.name}, the stack {run.header.stack.name}, {tables.day(run)}"))
    title = Heading(f"Does NVIDIA's {ANNOUNCED.range} hold?", 1)
    follows: list[Block] = [Heading("What follows"), literal(conclusion.text)]
    body = list(reproduction.findings(evidence, conclusion, share))
    written = write_markdown(
        out / "reproduction.md", [title, label, *follows, *body, *reproduction.method(evidence, share)]
    )
    written += write_markdown(
        out / "results.md", [Heading("Our kernels' results", 1), label, *results.blocks(evidence)]
    )
    print_blocks([title, label, *body, *follows, label])
    print(f"Wrote {', '.join(map(str, written))}")
    return conclusion.status
