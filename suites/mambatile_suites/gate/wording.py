"""How numbers and names are spelled, the same in every verdict and report."""

import re

from mambatile_suites.gate.interval import Ratio

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def one_line(text: str) -> str:
    """Without line breaks, terminal escapes, changes of direction or what XML cannot hold."""
    return _UNPRINTABLE.sub(" ", text)


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def percent(ratio: float) -> str:
    return f"{100 * (ratio - 1):+z.1f}%"


def interval(ratio: Ratio) -> str:
    return f"{percent(ratio.low)[:-1]}..{percent(ratio.high)}"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
