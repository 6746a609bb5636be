"""How this run's times stand among those of a folder of runs."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import geometric_mean

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.wording import percent
from mambatile_suites.report.charts import Chart, Series, line_chart
from mambatile_suites.report.speed import by_impl, speedup
from mambatile_suites.report.tables import NONE, Table, day


@dataclass(frozen=True)
class Entry:
    moment: datetime
    cells: list[str]  # date, commit, stack
    times: dict[str, tuple[float, int]]  # by implementation: its time over this run's, and the cases behind that


@dataclass(frozen=True)
class History:
    entries: list[Entry]  # oldest first, this run among them
    left_out: list[str]

    @property
    def impls(self) -> list[str]:
        return list(dict.fromkeys(impl for entry in self.entries for impl in entry.times))

    def table(self) -> Table:
        def cell(time: tuple[float, int] | None) -> str:
            return f"{percent(time[0])} ({time[1]})" if time else NONE

        impls = self.impls
        rows = [[*entry.cells, *(cell(entry.times.get(impl)) for impl in impls)] for entry in reversed(self.entries)]
        footnote = "In brackets: the number of cases shared with this run."
        return Table("", ["Date", "Commit", "Stack", *impls], "nnn" + "r" * len(impls), rows, footnote)

    def chart(self, styles: dict[str, int]) -> Chart | None:
        if len(self.entries) < 2:
            return None
        series = [
            Series(
                impl, style, [(x, 100 * (e.times[impl][0] - 1)) for x, e in enumerate(self.entries) if impl in e.times]
            )
            for impl, style in styles.items()
        ]
        labels: dict[float, str] = {x: entry.moment.strftime("%m-%d") for x, entry in enumerate(self.entries)}
        return line_chart("Time against this run's", series, labels, level=0, unit="%")


def read_history(folder: Path, run: Run) -> History:
    if not folder.is_dir():
        raise CannotJudgeError(f"--history names {folder}, which is not a folder. Give a folder of run files.")
    entries, left_out = {}, []
    for path in sorted(folder.rglob("*.json")):
        name = path.relative_to(folder).as_posix()
        try:
            other = read_run(path)
            entries[other.date] = _entry(other, run)  # by date, so that a run and its accepted copy count once
        except CannotJudgeError as error:
            left_out.append(f"{name}: {str(error).replace(str(path), 'it')}")
    try:
        entries[run.date] = _entry(run, run)
    except CannotJudgeError as error:
        left_out.append(f"this run: {error}")
    return History(sorted(entries.values(), key=lambda entry: entry.moment), left_out)


def _entry(other: Run, run: Run) -> Entry:
    if other.header.device.name != run.header.device.name:
        raise CannotJudgeError(f"it is from {other.header.device.name}.")
    try:
        moment = datetime.fromisoformat(other.date)
    except ValueError:
        raise CannotJudgeError(f"its date, {other.date!r}, is not ISO 8601.") from None
    theirs, times = by_impl(other), {}
    for impl, ours in by_impl(run).items():
        ratios = [ratio for case, each in ours.items() if (ratio := speedup(each, theirs.get(impl, {}).get(case)))]
        if ratios:
            times[impl] = geometric_mean(ratios), len(ratios)
    if not times:
        raise CannotJudgeError("it has no measurement to compare.")
    commit = (other.header.commit.id or NONE)[:12]
    cells = [day(other) + (" (this run)" if other is run else ""), commit, other.header.stack.name]
    return Entry(moment if moment.tzinfo else moment.replace(tzinfo=UTC), cells, times)
