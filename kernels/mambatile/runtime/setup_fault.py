"""A fault in the set-up, with the command that fixes it."""

import shlex
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec


@dataclass(frozen=True)
class SetupFault:
    cause: str  # whole sentences
    fix: str  # one shell command

    def __str__(self) -> str:
        return f"{self.cause} To fix it: {self.fix}"


def pip_install(*arguments: str) -> str:
    """The command that installs into this Python, whether or not its environment is activated."""
    if find_spec("pip"):
        words = [sys.executable, "-m", "pip", "install", *arguments]
    else:  # uv makes environments without pip
        words = ["uv", "pip", "install", "--python", sys.executable, *arguments]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def export_variable(name: str, value: str) -> str:
    return f'set "{name}={value}"' if sys.platform == "win32" else f"export {name}={shlex.quote(value)}"


def unset_variables(*names: str) -> str:
    if sys.platform == "win32":
        return " && ".join(export_variable(name, "") for name in names)
    return f"unset {' '.join(names)}"
