"""Finding tileiras as cuTile does, and ptxas and libnvvm as tileiras does. Neither needs cuTile to import."""

import mmap
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

CHOICE = "CUTILE_TILEIRAS_PATH"
PIP_PACKAGES = ("nvidia-cuda-tileiras", "nvidia-cuda-nvcc", "nvidia-nvvm")
# tileiras takes ptxas and libnvvm from the first of these that is set, even to nothing, and else from its own toolkit.
TOOLKIT_VARIABLES = ("CUDA_ROOT", "CUDA_HOME", "CUDA_PATH")
HOME_VARIABLES = ("CUDA_PATH", "CUDA_HOME") if sys.platform == "win32" else ("CUDA_HOME",)
TOOLKITS = Path("C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA" if sys.platform == "win32" else "/usr/local")
LIBNVVM = ("nvvm/lib64/libnvvm.so", "lib/libnvvm.so.4")
BANNER = re.compile(r"Cuda compilation tools, release [\d.]+, V(\d+\.\d+\.\d+)")
UNKNOWN = "unknown"
ANSWER_SECONDS = 60
# Tile IR 13.1 bytecode with no function in it. Even that takes libnvvm and ptxas to compile.
EMPTY_PROGRAM = bytes.fromhex(
    "7f54696c654952000d010000820108cb00840808cbcbcbcb00cbcbcbcbcbcbcb831108cbcbcbcbcb00cbcbcb00cbcbcb01cbcbcb"
    "0000000000850e0402cbcbcb00000000010000000003810404cbcbcb00cbcbcb00"
)


@dataclass(frozen=True)
class Part:
    """A program or library that tileiras loads."""

    name: str
    path: Path | None  # None: not where tileiras looks
    version: str


@dataclass(frozen=True)
class Tileiras:
    path: Path
    origin: str  # "pip", "PATH", "default toolkit", or the variable that names it
    version: str  # "13.4.92"; "unknown" if it does not run
    build: str  # identifies it and its parts, and holds no path
    archs: tuple[int, ...]  # what it compiles for; empty if it does not say
    toolkit: Path  # where it looks for its parts
    toolkit_variables: tuple[str, ...]  # those that reach it; the first has set `toolkit`
    parts: tuple[Part, ...]  # empty if it works with parts that we cannot find, as a wrapper script does


@cache
def find_tileiras() -> Tileiras | None:
    """The compiler that cuTile uses for our kernels. A choice that names no program is never replaced by another."""
    if chosen := os.environ.get(CHOICE):
        path = shutil.which(Path(chosen).expanduser().absolute())
        return _describe(Path(path), CHOICE) if path else None
    return default_tileiras()


def default_tileiras() -> Tileiras | None:
    """The compiler that cuTile finds by itself."""
    for origin, folders in _places():
        if path := shutil.which("tileiras", path=folders):
            return _describe(Path(path), origin)
    return None


def pip_versions() -> dict[str, str]:
    """The installed ones among the three packages that make up pip's compiler."""
    versions = {}
    for package in PIP_PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def program_version(program: Path) -> str:
    """The version of one of the CUDA toolkit's programs."""
    return _version(_answer(program, "--version"))


def release(version: str) -> tuple[int, ...]:
    """(13, 4) for "13.4.92"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _places() -> Iterator[tuple[str, str]]:
    versions = pip_versions()
    if len(versions) == len(PIP_PACKAGES) and len({release(version) for version in versions.values()}) == 1:
        # cuTile looks in the first folder of the namespace package nvidia.cu13 alone.
        for folder in [folder for entry in sys.path if (folder := Path(entry, "nvidia", "cu13")).is_dir()][:1]:
            yield "pip", str(folder / "bin")
    yield "PATH", os.environ.get("PATH", "")
    for variable in [variable for variable in HOME_VARIABLES if os.environ.get(variable)][:1]:
        yield variable, str(Path(os.environ[variable], "bin"))
    numbered = sorted(TOOLKITS.glob("v1*" if sys.platform == "win32" else "cuda-1*"), key=lambda p: release(p.name))
    for toolkit in [TOOLKITS / "cuda", *reversed(numbered)]:
        yield "default toolkit", str(toolkit / "bin")


def _describe(path: Path, origin: str) -> Tileiras:
    # cuTile hides CUDA_HOME and CUDA_PATH from a compiler that it did not find through the environment.
    passed = TOOLKIT_VARIABLES if origin in ("PATH", *HOME_VARIABLES) else TOOLKIT_VARIABLES[:1]
    variables = tuple(variable for variable in passed if variable in os.environ)
    toolkit = Path(os.environ[variables[0]]) if variables else path.resolve().parent.parent
    banner = _answer(path, "--version")
    version = _version(banner)
    parts: tuple[Part, ...] = (_ptxas(toolkit), _libnvvm(toolkit))
    if version != UNKNOWN and not all(part.path for part in parts) and _compiles(path, passed):
        parts = ()
    own = " ".join([version, *re.findall(r"^Build (\S+)", banner, re.MULTILINE)])
    build = ", ".join([own, *(f"{part.name} {part.version}" for part in parts)])
    listed = _answer(path, "--help") if version != UNKNOWN else ""
    archs = tuple(sorted({int(arch) for arch in re.findall(r"=sm_(\d+)", listed)}))
    return Tileiras(path, origin, version, build, archs, toolkit, variables, parts)


def _ptxas(toolkit: Path) -> Part:
    found = shutil.which("ptxas", path=toolkit / "bin") or shutil.which("ptxas")
    if not found:
        return Part("ptxas", None, UNKNOWN)
    return Part("ptxas", Path(found), program_version(Path(found)))


def _libnvvm(toolkit: Path) -> Part:
    windows = sorted(toolkit.glob("*/**/nvvm64*.dll")) if sys.platform == "win32" else []
    for path in [*windows, *(toolkit / name for name in LIBNVVM)]:
        try:
            # The library's own version call gives the IR's version, not the release, so read its banner.
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                start = data.rfind(b"Cuda compilation tools, release 1")
                return Part("libnvvm", path, _version(data[start : start + 80].decode(errors="replace")))
        except (OSError, ValueError):  # absent, or empty
            continue
    return Part("libnvvm", None, UNKNOWN)


def _compiles(tileiras: Path, passed: tuple[str, ...]) -> bool:
    env = {name: value for name, value in os.environ.items() if name in passed or name not in TOOLKIT_VARIABLES}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.tileirbc")
        source.write_bytes(EMPTY_PROGRAM)
        command = [str(tileiras), str(source), "-o", str(source.with_suffix(".cubin")), "--gpu-name", "sm_120"]
        try:
            return subprocess.run(command, env=env, capture_output=True, timeout=ANSWER_SECONDS).returncode == 0
        except (OSError, subprocess.TimeoutExpired):
            return False


def _answer(program: Path, option: str) -> str:
    try:
        done = subprocess.run([program, option], stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def _version(banner: str) -> str:
    match = BANNER.search(banner)
    return match[1] if match else UNKNOWN
