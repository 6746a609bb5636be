"""Other people's Mamba-2 kernels, installed and called behind mamba_ssm's signature.

This file imports nothing heavy: `doctor` reads it where torch is broken.
"""

import sys
from dataclasses import dataclass
from importlib import metadata


@dataclass(frozen=True)
class Peer:
    name: str  # as `--impl` and `import` spell it
    distribution: str
    version: str  # the one that the adapter was written for
    install: str
    is_compiled: bool = False  # it is a CUDA extension, which a stack has only on request
    is_engine: bool = False  # only its Triton kernels are used. Of the shipped stacks, `engines` alone has it.

    def installed_version(self) -> str | None:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    def absence(self) -> str | None:
        """Why this peer cannot be used, with the way out; None if it is installed."""
        if self.installed_version():
            return None
        if sys.platform != "linux" and not self.is_compiled:
            return f"{self.name} is not installed, and it needs Triton, which has wheels for Linux alone."
        return f"{self.name} is not installed. Install it with: {self.install}"


MAMBA_SSM = Peer(
    "mamba_ssm",
    "mamba-ssm",
    "2.3.2.post1",
    "pip install setuptools wheel && MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE "
    "pip install --no-deps --no-build-isolation mamba-ssm==2.3.2.post1",
)
TILEGYM = Peer("tilegym", "tilegym", "1.5.1", "pip install --no-deps tilegym==1.5.1")
CAUSAL_CONV1D = Peer(
    "causal_conv1d",
    "causal-conv1d",
    "1.7.0",
    "pip install setuptools wheel ninja && pip install --no-deps --no-build-isolation causal-conv1d==1.7.0",
    is_compiled=True,
)
VLLM = Peer("vllm", "vllm", "0.36.0", "pip install --no-deps vllm==0.36.0", is_engine=True)
SGLANG = Peer("sglang", "sglang", "1.0.1", "pip install --no-deps sglang==1.0.1", is_engine=True)
PEERS = {peer.name: peer for peer in (MAMBA_SSM, TILEGYM, CAUSAL_CONV1D, VLLM, SGLANG)}
