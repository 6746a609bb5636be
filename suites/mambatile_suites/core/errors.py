"""What an implementation's exception means, and where it came from."""

import dis
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

# What is raised in these packages was stumbled into, and their frames are not the user's.
FRAMEWORKS = ("torch", "triton", "cuda", "cutlass", "numpy", "einops")
SUITE = ("mambatile_suites", "mambatile_reference", "mambatile.runtime")
LONGEST_LINE = 300


def is_refusal(error: BaseException) -> bool:
    """Return whether the implementation itself says, with `raise NotImplementedError`, that it does not take a call.

    PyTorch raises the same class for an operation that lacks a dtype or a device, and that is a crash.
    """
    if not isinstance(error, NotImplementedError) or not (last := error.__traceback__):
        return False
    while last.tb_next:
        last = last.tb_next
    is_statement = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_statement and not _is_in(last.tb_frame, FRAMEWORKS)


def is_misfit(error: BaseException) -> bool:
    """Return whether the function was never entered, because its signature does not take the call's arguments."""
    frames = [frame for frame, _ in _frames(error)]
    return isinstance(error, TypeError) and not any(map(_is_own, frames)) and _is_in(frames[-1], SUITE[:1])


def described(error: BaseException) -> str:
    """Return the error's class, the innermost line of the implementation's own that led to it, and its message."""
    frames = list(_frames(error))
    frame, line = ([(frame, line) for frame, line in frames if _is_own(frame)] or frames)[-1]
    first, *rest = str(error).strip().splitlines() or [""]
    # A compiler's error ends in its cause, and CUDA's in advice that is always the same.
    lines = [first, *([] if isinstance(error, torch.AcceleratorError) else rest[-1:])]
    message = "\n".join(each[:LONGEST_LINE] for each in lines)
    return f"{type(error).__name__} at {Path(frame.f_code.co_filename).name}:{line}: {message}"


def _frames(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """Yield the outermost frame first. Triton's interpreter wraps an error, whose cause then has the kernel's line."""
    yield from traceback.walk_tb(error.__traceback__)
    if error.__cause__:
        yield from _frames(error.__cause__)


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(tuple(f"{name}." for name in packages))


def _is_own(frame: FrameType) -> bool:
    """Return whether a frame is the implementation's, and not a framework's, the suite's or Python's."""
    return not _is_in(frame, (*FRAMEWORKS, *SUITE, *sys.stdlib_module_names))
