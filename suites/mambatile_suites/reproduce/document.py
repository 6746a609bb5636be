"""A page as a list of blocks, and its two forms: Markdown with its plots, and text for a terminal."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from mambatile.runtime.atomic import write_text
from mambatile_suites.report import markdown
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
