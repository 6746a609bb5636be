"""`mambatile tune`: search for this GPU's fastest configurations, ours and the peers'."""

from typing import Annotated

import typer

from mambatile_suites.cli import options
from mambatile_suites.core import project
from mambatile_suites.core.device import usable_device
from mambatile_suites.core.status import Status


def command(
    impls: options.Impls = None,
    operators: options.Operators = None,
    grid: options.Grid = None,
    cases: options.Cases = None,
    force: Annotated[bool, typer.Option("--force", help="Search again where a record exists.")] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Processes.", show_default="by cores and GPU memory")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="For one candidate.")] = 90.0,
) -> Status:
    """Search each implementation's candidates on this GPU, and keep the winners as records."""
    project.offer(operators or [])
    from mambatile_suites.core.grids import workload

    work = workload(impls or [], grid, cases or [], operators or [], on_gpu=True)
    device = usable_device(require_gpu=True)
    from mambatile.runtime.tuning import records
    from mambatile_suites.bench import tuning

    studies = list(tuning.plan(work, not impls, device, force))
    tuning.search(studies, device, workers, timeout)
    print(f"The records are in {records.cache_folder()}. To benchmark them: mambatile run --tuned")
    return Status.PASSED if all(len(study.winners) == len(study.shapes) for study in studies) else Status.CANNOT_JUDGE
