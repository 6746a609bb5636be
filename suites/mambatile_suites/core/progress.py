"""Progress of a long step: a bar on a terminal, a line now and then in a log."""

import sys
import time
from typing import Self

import rich.console
import rich.progress

FIRST_INTERVAL, LONGEST_INTERVAL = 60.0, 300.0  # seconds between a log's lines; each wait is twice the last


class Progress:
    """`with Progress("Compiling", total) as progress:` and then `progress.advance(name)` for each finished item."""

    def __init__(self, title: str, total: int = 0) -> None:
        self._title, self._total, self._done = title, total, 0
        self._start = self._logged = time.monotonic()
        self._interval = FIRST_INTERVAL
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(title, markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=rich.console.Console(stderr=True),
            transient=True,
        )
        self._task = self._bar.add_task("", total=total)
        self._live = sys.stderr.isatty()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        else:
            print(f"{self._title} ...", file=sys.stderr, flush=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()
        self._log("")

    def advance(self, item: str = "") -> None:
        self.update(self._done + 1, self._total, item)

    def update(self, done: int, total: int, item: str = "") -> None:
        self._done, self._total = done, total
        self._bar.update(self._task, completed=done, total=total, description=item)
        if not self._live and time.monotonic() - self._logged >= self._interval:
            self._interval = min(2 * self._interval, LONGEST_INTERVAL)
            self._log(item)

    def _log(self, item: str) -> None:
        self._logged = time.monotonic()
        line = f"{self._title}: {self._done}/{self._total} in {self._logged - self._start:.0f} s  {item}"
        print(line.rstrip(), file=sys.stderr, flush=True)
