"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Impls = Annotated[
    list[str] | None,
    typer.Option(
        "--impl",
        metavar="NAME",
        help="mambatile, mambatile-BACKEND, a peer, a project's or module:function. Repeatable.",
    ),
]
Cases = Annotated[list[str] | None, typer.Option("--case", metavar="NAME", help="Only this case. Repeatable.")]
Grid = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE",
        help="quick, published, models, options, dtypes, smoke, an operator's name, or your own FILE.toml.",
        show_default="the project's, or the operator's own",
    ),
]
Baselines = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Look for baselines only here.",
        show_default="the project's or ./baselines, then the shipped ones",
    ),
]
Baseline = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The baseline.", show_default="the stored one for this GPU, stack and grid"),
]
BaselineStack = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this stack's stored baseline.", show_default="the run's own")
]
RequireBaseline = Annotated[bool, typer.Option("--require-baseline", help="Exit 2 where a gated case has no baseline.")]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Measure only part I of N. `mambatile merge` joins the parts.")
]
OutFolder = Annotated[Path, typer.Option(metavar="DIR", help="For run.json and the reports.")]
Tuned = Annotated[bool, typer.Option("--tuned", help="Run what `mambatile tune` found, not the stored configurations.")]
RequireGpu = Annotated[bool, typer.Option("--require-gpu", help="Exit 2 where there is no usable GPU.")]
Resume = Annotated[bool, typer.Option("--resume", help="Keep the run file's finished cases, and measure the rest.")]
Examples = Annotated[
    int | None,
    typer.Option(
        min=0, metavar="N", help="How many cases each operator draws.", show_default="100, or fewer with many operators"
    ),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print every table, count and finding.")]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Another seed draws other cases.")]
Declared = Annotated[
    list[str] | None,
    typer.Option(
        "--supports", metavar="KEY=VALUES", help="What the kernel takes: 'dtypes=bf16 headdim=64,128 without=z,views'."
    ),
]
Operators = Annotated[
    list[str] | None,
    typer.Option(
        "--operator",
        metavar="NAME",
        help="Such as scan, grad, step, prefill, decode, norm, conv, layer, yours or module:OBJECT. Repeatable.",
        show_default="each implementation's own",
    ),
]
Keep = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        dir_okay=False,
        help="Replay this list of cases too, and add new failures.",
        show_default="the project's",
    ),
]
Source = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", help="A folder that holds your packages. Repeatable.", show_default="the project's"),
]
Build = Annotated[
    str | None,
    typer.Option(
        metavar="COMMAND", help="A shell command that builds a checkout in place.", show_default="the project's"
    ),
]
CASE_SECONDS = 180.0
