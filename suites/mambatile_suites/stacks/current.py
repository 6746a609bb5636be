"""The stack that this process runs on, beside the one that NVIDIA disclosed.

Versions come from package metadata, never from an import: `doctor` calls this where torch is broken.
"""

import platform
import re
from collections.abc import Mapping
from importlib import metadata

from packaging.utils import canonicalize_name

from mambatile.runtime.driver import find_driver
from mambatile.runtime.toolchain import find_tileiras
from mambatile_suites.core.claim import ANNOUNCED
from mambatile_suites.gate.model import Component, Stack
from mambatile_suites.stacks.locks import lock_names, lock_path, read_lock

TILEIRAS = "nvidia-cuda-tileiras"
# The distributions that decide a stack's name, and how a name made from versions spells them.
NAMING = {"torch": "torch", "triton": "triton", "cuda-tile": "cutile", TILEIRAS: "tileiras", "mamba-ssm": "mamba"}


def current_stack() -> Stack:
    packages = installed_packages()
    tileiras, driver = find_tileiras(), find_driver()
    actual = {
        "mamba_ssm": packages.get("mamba-ssm"),
        "Triton": packages.get("triton"),
        "cuTile": packages.get("cuda-tile"),
        "tileiras": tileiras.version if tileiras else None,
        "PyTorch": packages.get("torch"),
        "TileGym": packages.get("tilegym"),
        "Python": platform.python_version(),
        "CUDA": ".".join(map(str, driver.cuda)) if driver and driver.cuda else None,
        "driver": driver.version if driver else None,
        "OS": operating_system(),
    }
    components = [component(name, version) for name, version in actual.items()]
    # The binary that cuTile runs counts, which need not be pip's.
    return Stack(stack_name({**packages, TILEIRAS: actual["tileiras"]}), components, packages)


def print_stack(stack: Stack, verbose: bool) -> None:
    """Print the stack's name and what in it is not the disclosed version, or with `verbose` its whole table."""
    differing = ", ".join(each.name for each in stack.components if each.matches is False)
    brief = f"Stack: {stack.name}" + f" (not as disclosed: {differing})" * bool(differing)
    print(*(stack_lines(stack) if verbose else [brief]), sep="\n", flush=True)


def stack_lines(stack: Stack) -> list[str]:
    """A heading with the stack's name, then disclosed against actual as an aligned table."""
    verdicts = {True: "same", False: "differs", None: ""}
    rows = [("component", "disclosed", "actual", "")]
    rows += [
        (c.name, c.disclosed or "not disclosed", c.actual or "absent", verdicts[c.matches]) for c in stack.components
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"Stack: {stack.name}", *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]


def component(name: str, actual: str | None) -> Component:
    disclosed = ANNOUNCED.stack.get(name)
    if disclosed is None:
        return Component(name, None, actual, None)
    found = public(actual or "")
    # Of tileiras only major.minor was disclosed, so any build of that release matches.
    return Component(
        name, disclosed, actual, found == disclosed or (name == "tileiras" and found.startswith(f"{disclosed}."))
    )


def stack_name(versions: Mapping[str, str | None]) -> str:
    """The name of the lock that these versions match, or else one made from them."""
    found = {name: public(versions.get(name) or "") for name in NAMING}
    if not found["mamba-ssm"]:
        del found["mamba-ssm"]  # the peer is optional: without it our kernels still run on the same stack
    for lock in lock_names():
        if found.items() <= {(pin.name, pin.version) for pin in read_lock(lock_path(lock, "gpu"))}:
            return lock
    made = "-".join(NAMING[name] + version if version else f"no_{NAMING[name]}" for name, version in found.items())
    return re.sub(r"[^A-Za-z0-9._-]", "_", made)


def public(version: str) -> str:
    """A version without its local tag: 2.13.0+cpu is 2.13.0."""
    return version.partition("+")[0]


def installed_packages() -> dict[str, str]:
    """Names and versions alone. Of two copies, the one that an import finds counts."""
    packages: dict[str, str] = {}
    for distribution in metadata.distributions():
        try:
            fields = distribution.metadata.json
        except (OSError, TypeError, ValueError):  # what an interrupted install leaves behind
            continue
        if "name" in fields and "version" in fields:
            packages.setdefault(canonicalize_name(str(fields["name"])), str(fields["version"]))
    return dict(sorted(packages.items()))


def operating_system() -> str:
    if platform.system() == "Darwin":
        return f"macOS {platform.mac_ver()[0]}"
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return f"{platform.system()} {platform.release()}"
    # VERSION has the point release, "24.04.4 LTS (Noble Numbat)", which VERSION_ID lacks.
    return f"{release['NAME']} {release.get('VERSION', '').partition(' ')[0]}".strip()
