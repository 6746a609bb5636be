"""What a cubin uses, as cuobjdump and nvdisasm read it."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mambatile.runtime.setup_fault import SetupFault, pip_install
from mambatile.runtime.tileiras import find_tileiras, program_version, release
from mambatile_suites.core.status import CannotJudgeError

PACKAGES = ("nvidia-cuda-cuobjdump", "nvidia-cuda-nvdisasm")
TOOL_FOLDERS = ("triton/backends/nvidia/bin", "nvidia/cu13/bin")  # under an entry of sys.path
OPCODE = re.compile(r"^\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][A-Z0-9_]*)", re.MULTILINE)
BULK_COPIES = ("UTMALDG", "UTMASTG", "UTMAREDG", "UBLKCP", "UBLKRED")
ELF_ARCH = 0x31  # the offset of the byte of e_flags that holds a CUDA 13 cubin's architecture
CODE_ONLY = ("--print-code", "--no-dataflow")
TOOL_SECONDS = 120


class UnreadableError(Exception):
    """The compiler's output is not a cubin that the tools can read."""


@dataclass(frozen=True)
class Resources:
    registers: int  # per thread
    spill_bytes: int  # a thread's stack frame and local memory
    shared_bytes: int  # per block
    tensor_core: dict[str, int]  # how often each instruction stands in the code
    bulk_copy: dict[str, int]


def generation(instruction: str) -> int:
    """3 for Blackwell's tcgen05 (UTCHMMA), 2 for Hopper's wgmma (HGMMA), 1 for a warp's mma.sync (HMMA)."""
    return 3 if instruction.startswith("UTC") else 2 if instruction.endswith("GMMA") else 1


@dataclass(frozen=True)
class Reader:
    cuobjdump: Path
    nvdisasm: Path

    @classmethod
    def find(cls) -> Self:
        return cls(_newest("cuobjdump"), _newest("nvdisasm"))

    def read(self, cubin: bytes, arch: int) -> Resources:
        usage = dict(re.findall(r"\b(REG|STACK|SHARED|LOCAL):(\d+)", _output(self.cuobjdump, cubin, "-res-usage")))
        try:
            code = _output(self.nvdisasm, cubin, *CODE_ONLY)
        except UnreadableError:
            if arch != 103 or cubin[ELF_ARCH] != arch:
                raise
            # Triton 3.6's nvdisasm is older than sm_103, whose instructions are encoded as sm_100's.
            code = _output(self.nvdisasm, cubin[:ELF_ARCH] + bytes([100]) + cubin[ELF_ARCH + 1 :], *CODE_ONLY)
        opcodes = sorted(Counter(OPCODE.findall(code)).items())
        if len(usage) < 4 or not opcodes:
            raise UnreadableError("cuobjdump and nvdisasm find no kernel in the compiler's output")
        return Resources(
            int(usage["REG"]),
            int(usage["STACK"]) + int(usage["LOCAL"]),
            int(usage["SHARED"]),
            {name: count for name, count in opcodes if name.endswith("MMA")},
            {name: count for name, count in opcodes if name in BULK_COPIES},
        )

    def scheduling_fault(self, cubin: bytes, used: Resources) -> str | None:
        """For a kernel whose registers are dealt out by hand, and which therefore has no excuse for either."""
        return scheduling_fault(used, _output(self.nvdisasm, cubin, *CODE_ONLY).count("WARPGROUP.DEPBAR"))


def scheduling_fault(used: Resources, waits: int) -> str | None:
    """Where registers run short, ptxas silently waits after every wgmma, and not after each group of four or more."""
    if used.spill_bytes:
        return f"it spills {used.spill_bytes} bytes"
    if 2 * waits > (count := used.tensor_core.get("HGMMA", 0)):
        return f"ptxas serialised its wgmma: it waits {waits} times for {count} of them"
    return None


def _newest(name: str) -> Path:
    tileiras = find_tileiras()
    folders = [Path(entry, folder) for entry in sys.path for folder in TOOL_FOLDERS]
    folders += [tileiras.toolkit / "bin"] if tileiras else []
    found = [Path(path) for folder in [*folders, None] if (path := shutil.which(name, path=folder))]  # None: PATH
    if not found:
        cause = f"The compile check reads cubins with {name}, which is neither in Triton's wheel nor on PATH."
        raise CannotJudgeError(str(SetupFault(cause, pip_install(*PACKAGES))))
    return max(found, key=lambda path: release(program_version(path)))


def _output(tool: Path, cubin: bytes, *options: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        try:
            done = subprocess.run(
                [tool.absolute(), *options, "kernel.cubin"], cwd=folder, capture_output=True, timeout=TOOL_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise UnreadableError(f"{tool.name} did not finish within {TOOL_SECONDS} s") from None
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())
        raise UnreadableError(f"{tool.name} cannot read the compiler's output: {said}")
    return done.stdout.decode(errors="replace")
