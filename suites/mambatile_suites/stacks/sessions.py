"""What a nox session does: get a stack, run commands in it, and hand their exit status on."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import nox

from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.stacks.environment import present_python, say, stack_python
from mambatile_suites.stacks.gpu_lock import gpu_turn
from mambatile_suites.stacks.plan import FILES, make_plan
from mambatile_suites.stacks.request import StackRequest, choose_flavour, parse_request, require_gpu

SOURCE_ROOTS = ("kernels", "reference", "suites")
GPU_COMMANDS = ("run", "check", "tune", "bench", "versus", "bisect", "reproduce")
FILE_COMMANDS = ("merge", "compare", "accept", "report", "reproduce")


def run_mambatile(session: nox.Session, command: str) -> None:
    """`mambatile COMMAND`, with the arguments that do not choose the stack."""
    with exit_status():
        request = parse_request(session.posargs)
        if request.stack == FILES and command not in FILE_COMMANDS:
            raise CannotJudgeError(f"--stack {FILES} has no torch. It serves only {', '.join(FILE_COMMANDS)}.")
        python = prepare(session, request, uses_gpu=command in GPU_COMMANDS)
        # A Python that dies while importing exits with 1, which would read as "wrong or slower".
        if execute(
            python, ["python", "-c", f"import mambatile_suites.cli.app, mambatile_suites.cli.{command}"], request
        ):
            raise CannotJudgeError(
                f"{python} cannot import mambatile's commands. Give it what they need: pip install -e ."
            )
        # The driver's word is not enough: the command also checks that torch can use the GPU.
        flags = ["--require-gpu"] if request.require_gpu and command in GPU_COMMANDS and command != "tune" else []
        say("Where a message says `mambatile COMMAND ARGUMENTS`, that is `nox -s COMMAND -- ARGUMENTS` here.")
        finish(python, [["python", "-m", "mambatile_suites", command, *flags, *request.rest]], request)


def run_tools(session: nox.Session, *commands: list[str]) -> None:
    """Every command, also after one has failed. The first gets the arguments that do not choose the stack."""
    with exit_status():
        request = parse_request(session.posargs)
        python = prepare(session, request, uses_gpu=False)
        finish(python, [[*commands[0], *request.rest], *commands[1:]], request)


@contextmanager
def exit_status() -> Iterator[None]:
    """nox turns every failure into status 1, but lets SystemExit through."""
    try:
        yield
    except (CannotJudgeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(int(Status.CANNOT_JUDGE)) from None


def prepare(session: nox.Session, request: StackRequest, *, uses_gpu: bool) -> Path:
    """The Python to run. nox gives each session an environment of its own, so we keep the shared ones ourselves."""
    options = session._runner.global_config  # a session that has no environment has no public way to ask
    if request.require_gpu:
        require_gpu()
    if options.force_venv_backend == "none":
        if request.chosen:
            raise CannotJudgeError("--no-venv installs nothing, so it cannot go with --stack or --with.")
        python = present_python()
        say(f"Using the present environment: {python}")
    else:
        plan = make_plan(request, choose_flavour(request, uses_gpu=uses_gpu), Path.cwd())
        python = stack_python(plan, Path(options.envdir or ".nox").resolve())
    if options.install_only:
        session.skip("--install-only: the stack is ready, and nothing was run")
    return python


def finish(python: Path, commands: list[list[str]], request: StackRequest) -> None:
    statuses = []
    with gpu_turn() if request.wait_for_gpu else nullcontext():
        for command in commands:
            say(shlex.join(command))
            statuses.append(execute(python, command, request))
    status = next(filter(None, statuses), 0)
    if not 0 <= status <= 255:  # a signal, or a crash on Windows
        raise CannotJudgeError(f"The command was killed (status {status}). Did the machine run out of memory?")
    if status:
        raise SystemExit(status)


def execute(python: Path, command: list[str], request: StackRequest) -> int:
    roots = [*(str(Path.cwd() / root) for root in SOURCE_ROOTS), os.environ.get("PYTHONPATH", "")]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, roots))}
    if request.no_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = "-1"
    name, *arguments = command
    program = python if name == "python" else shutil.which(name, path=python.parent) or shutil.which(name)
    if program is None:
        raise CannotJudgeError(f"{name} is not installed for {python}. Leave --no-venv out, and nox installs it.")
    return subprocess.run([program, *arguments], env=variables, check=False).returncode
