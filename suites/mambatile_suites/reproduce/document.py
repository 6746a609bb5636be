"""A page as a list of blocks, and its two forms: Markdown with its plots, and text for a terminal."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mambatile.runtime.atomic import write_text
from mambatile_suites.core.claim import ANNOUNCED
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.report import charts, markdown, page
from mambatile_suites.report.tables import Table
from mambatile_suites.report.terminal import Page

WIDTH = 120


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Plot:
    name: str  # of its file
    description: str
    svg: str


Block = Heading | str | list[str] | Table | Plot  # a paragraph and a list's items are Markdown; cells are plain text


def write_markdown(path: Path, blocks: list[Block]) -> list[Path]:
    texts = {path: "\n\n".join(filter(None, map(_markdown, blocks))) + "\n"}
    texts |= {path.with_name(each.name): each.svg for each in blocks if isinstance(each, Plot)}
    for target, text in texts.items():
        write_text(target, text)
    return list(texts)


def print_blocks(blocks: list[Block]) -> None:
    page = Page(verbose=True)
    for block in blocks:
        if isinstance(block, Table):
            page.table(block)
        elif isinstance(block, list):
            for item in block:
                page.prose(f"- {item}", indent="  ")
        elif not isinstance(block, Plot):
            page.line()
            page.prose(*((block.text, "bold") if isinstance(block, Heading) else (block, "")))
    page.show()


def _markdown(block: Block) -> str:
    if isinstance(block, Heading):
        return f"{'#' * block.level} {block.text}"
    if isinstance(block, Plot):
        return f"![{markdown.escape(block.description)}]({block.name})"
    if isinstance(block, Table):
        return "\n\n".join(filter(None, [markdown.grid(block), _wrapped(block.footnote)]))
    if isinstance(block, list):
        return "\n".join(_wrapped(f"- {item}", "  ") for item in block)
    return _wrapped(block)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def speedup_plot(name: str, title: str, curves: Mapping[str, Mapping[Case, float]]) -> list[Plot]:
    """Nothing where no dstate has two lengths."""
    cases = {case for curve in curves.values() for case in curve}
    span = (ANNOUNCED.high, *(value for curve in curves.values() for value in curve.values()))
    panels = []
    for dstate in sorted({case.dstate for case in cases}):
        labels = {math.log2(case.length): charts.tokens(case.length) for case in cases if case.dstate == dstate}
        series = [
            charts.Series(label, style, [(math.log2(at.length), y) for at, y in curve.items() if at.dstate == dstate])
            for style, (label, curve) in enumerate(curves.items())
        ]
        if len(labels) > 1:
            panels.append(charts.line_chart(f"dstate {dstate}", series, labels, 1, "x", span))
    template = page.environment().get_template("speedups.svg")
    svg = template.render(title=title, panels=panels, names=list(curves), claim=ANNOUNCED)
    return [Plot(name, title, svg + "\n")] if panels else []
