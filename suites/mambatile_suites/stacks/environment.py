"""A stack's virtual environment: built once, shared by every session, and checked before each use."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.stacks.plan import Command, Plan, digest

RECEIPT = "mambatile-receipt.json"


def say(message: str) -> None:
    print(f"stack > {message}", file=sys.stderr, flush=True)


def present_python() -> Path:
    """The Python of `--no-venv`: nox's own, unless that has no torch, as when nox is installed as a separate tool."""
    on_path = None if find_spec("torch") else shutil.which("python") or shutil.which("python3")
    return Path(on_path or sys.executable)


def stack_python(plan: Plan, parent: Path) -> Path:
    """Make the plan's environment under `parent` hold what the plan says, and return its Python."""
    from filelock import FileLock  # comes with virtualenv, and `--no-venv` needs neither

    folder = parent / plan.name
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    parent.mkdir(parents=True, exist_ok=True)
    with FileLock(parent / f"{plan.name}.lock"):
        reason = staleness(plan, folder, python)
        if reason is None and not plan.floating:
            say(f"Reusing {folder}")
            return python
        # The receipt goes first and comes back last, so an interrupted install is never taken for a finished one.
        (folder / RECEIPT).unlink(missing_ok=True)
        if reason is not None:
            say(f"Building {folder}: {reason}")
            call([sys.executable, "-m", "virtualenv", "--quiet", "--clear", "--no-periodic-update", str(folder)], {})
        for number, step in enumerate(plan.steps, 1):
            say(f"[{number}/{len(plan.steps)}] Installing {step.title}")
            install(python, step)
        receipt = {"plan": fingerprint(plan), "installed": sorted(installed(folder))}
        (folder / RECEIPT).write_text(json.dumps(receipt, indent=1), encoding="utf-8")
    return python


def staleness(plan: Plan, folder: Path, python: Path) -> str | None:
    """Why the environment cannot be reused; None if it can. A package that the user has added may stay."""
    if not python.exists():
        return "it is new"
    try:
        receipt = json.loads((folder / RECEIPT).read_text(encoding="utf-8"))
        planned, lost = receipt["plan"], set(receipt["installed"]) - installed(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return "its last install did not finish"
    if planned != fingerprint(plan):
        return "its lock, its Python or the checkout's place has changed"
    return f"it no longer holds {', '.join(sorted(lost))}" if lost else None


def fingerprint(plan: Plan) -> str:
    calls = [(step.requirements, step.options, step.constraints, step.variables) for step in plan.steps]
    return digest(sys.version, sys.base_prefix, json.dumps(calls))


def installed(folder: Path) -> set[str]:
    """Each distribution as NAME-VERSION."""
    sites = [*folder.glob("lib/python*/site-packages"), folder / "Lib/site-packages"]
    return {found.stem for site in sites for found in site.glob("*.dist-info")}


def install(python: Path, step: Command) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        command = [str(python), "-m", "pip", "install", "--disable-pip-version-check", *step.options]
        for option, lines in (("requirement", step.requirements), ("constraint", step.constraints)):
            path = Path(scratch, f"{option}s.txt")
            path.write_text("\n".join(lines), encoding="utf-8-sig")  # without the mark, pip assumes the locale's
            command.append(f"--{option}={path}")
        call(command, step.variables)


def call(command: list[str], variables: dict[str, str]) -> None:
    # pip would count what it finds on PYTHONPATH as installed.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # Progress goes to stderr, so that `doctor --json` can be piped.
    status = subprocess.run(command, env=inherited | variables, stdout=sys.stderr, check=False).returncode
    if status:
        raise CannotJudgeError(
            f"`{shlex.join(command[2:4])}` ended with status {status}; its output above says why. "
            "Mend that and run again, or use the packages that you already have: nox --no-venv"
        )
