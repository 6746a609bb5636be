"""Keeping a command's last results from passing for those of the one that is running."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def previous_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.previous")


@contextmanager
def replacing(*paths: Path) -> Iterator[None]:
    """Move these files aside, and delete them only once the block has ended without an error."""
    moved = [path.replace(previous_of(path)) for path in paths if path.is_file()]
    try:
        yield
    except BaseException:
        if moved:
            print(f"The last results were moved aside, and are kept: {moved[0]}", file=sys.stderr)
        raise
    for path in paths:
        previous_of(path).unlink(missing_ok=True)
