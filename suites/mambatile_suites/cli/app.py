"""The command table, and the one place where errors become exit statuses."""

import io
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TextIO

import typer

from mambatile_suites.cli import COMMANDS
from mambatile_suites.core.status import CannotJudgeError, Status


def exiting(command: Callable[..., Status]) -> Callable[..., None]:
    @wraps(command)
    def invoke(**options: Any) -> None:
        try:
            status = command(**options)
        except (CannotJudgeError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            status = Status.CANNOT_JUDGE
        except KeyboardInterrupt:
            print("error: interrupted.", file=sys.stderr)
            status = Status.CANNOT_JUDGE
        except Exception:  # Python's own status for a crash is 1, which here means "wrong or slower"
            traceback.print_exc()
            status = Status.CANNOT_JUDGE
        raise typer.Exit(int(status))

    return invoke


def application(commands: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def overview() -> None:
        """Check Mamba-2 GPU kernels for wrong numbers and lost speed.

        Exit status 0: passed. 1: wrong or slower. 2: could not judge. 3: too noisy to judge, try again.
        """

    for name in commands:
        app.command(name)(exiting(import_module(f"mambatile_suites.cli.{name}").command))
    return app


class _Pipe(io.FileIO):
    """Drops what is written once its reader has gone, so that `| head` changes neither the verdict nor the files."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _outliving_its_reader(stream: TextIO) -> TextIO:
    if stream.isatty():
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


def main() -> None:
    sys.stdout, sys.stderr = map(_outliving_its_reader, (sys.stdout, sys.stderr))
    # Loading only the command that was asked for keeps `doctor` alive when another one's imports are broken.
    asked = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    try:
        app = application(asked or COMMANDS)
    except Exception:
        traceback.print_exc()
        print("error: mambatile's installation is broken. For the fix, run: mambatile doctor", file=sys.stderr)
        sys.exit(Status.CANNOT_JUDGE)
    app(prog_name="mambatile")
