"""CUDA toolkits made of shell scripts, which answer as the real programs do."""

import sys
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in toolkits are laid out as on Linux")


def banner(version):
    return f"Cuda compilation tools, release {version.rpartition('.')[0]}, V{version}"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n", encoding="utf-8")
    path.chmod(0o755)
    return path


def toolkit(folder: Path, version="13.4.92", *, ptxas="", libnvvm="", compiling="exit 1"):
    """Returns its tileiras. A part is of the same version unless given; None leaves it out."""
    if ptxas is not None:
        script(folder / "bin/ptxas", f"echo '{banner(ptxas or version)}'")
    if libnvvm is not None:
        (folder / "lib").mkdir(parents=True, exist_ok=True)
        (folder / "lib/libnvvm.so.4").write_bytes(b"\x7fELF\0" + banner(libnvvm or version).encode() + b"\0")
    return script(
        folder / "bin/tileiras",
        f"""case "$1" in
--version) echo '{banner(version)}'; echo 'Build stand.in_';;
--help) echo =sm_80 =sm_90 =sm_100 =sm_103 =sm_120;;
*) {compiling};;
esac""",
    )
