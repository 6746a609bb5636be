"""Which code a run measures: the working folder's commit, and a digest of the files that git may not know."""

import hashlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from mambatile_suites.core import project
from mambatile_suites.gate.model import Commit

CODE = {".py", ".so", ".pyd", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".ptx", ".cubin"}
INSTALLED = {"site-packages", "dist-packages"}


def current_commit() -> Commit:
    """Return the working folder's commit: in a user's project it is their kernel that changes."""

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", *arguments], capture_output=True, check=True).stdout.strip()

    try:
        patch = git("diff", "--no-ext-diff", "--no-color", "HEAD", "--")
        digest = hashlib.sha256(patch).hexdigest()[:16] if patch else None
        return Commit(git("rev-parse", "HEAD").decode(), bool(patch), digest)
    except (OSError, subprocess.CalledProcessError):
        return Commit(None)


def source_digest(impls: list[str]) -> str:
    """Return a digest of our kernels' files and of those that a user's function may import. It must be loaded."""
    theirs = set(filter(None, map(project.current().module_of, impls)))
    files: set[Path] = set()
    for module in (sys.modules[name] for name in {"mambatile", *theirs}):
        folders = getattr(module, "__path__", [])
        files.update(path for folder in folders for path in Path(folder).rglob("*"))
        files.update([Path(module.__file__)] if module.__file__ else [])
    files.update(_not_installed() if theirs else ())
    digests = set()
    for path in (path for path in files if path.suffix in CODE and path.is_file()):
        with path.open("rb") as file:
            digests.add(f"{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()}")
    return hashlib.sha256(ascii(sorted(digests)).encode()).hexdigest()[:16]


def _not_installed() -> Iterator[Path]:
    """Yield the files of the modules and packages on `sys.path` that neither Python nor pip put there."""
    library = Path(hashlib.__file__).resolve().parent
    for root in (Path(entry).resolve() for entry in sys.path):
        if INSTALLED.isdisjoint(root.parts) and not root.is_relative_to(library):
            yield from root.glob("*")
            for package in root.glob("*/__init__.py"):
                yield from package.parent.rglob("*")
