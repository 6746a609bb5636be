"""The Mamba kernels of vLLM and SGLang, from their wheels. Every use of the engines' private parts is here.

A whole engine needs gigabytes of other packages. Its kernels need Triton and a few facts about the platform, so they
are imported beside stand-ins that answer as the engine does with its default settings.
"""

import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import metadata
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from mambatile_reference.peers import SGLANG, VLLM, triton_interpreter

StandIns = Mapping[str, Mapping[str, Any]]  # by module: its names


@cache
def vllm() -> SimpleNamespace:
    """Return its functions, under the names that `mambatile.integrations.vllm` has too."""
    triton_interpreter.choose()
    import triton

    platform = SimpleNamespace(
        is_cuda=torch.cuda.is_available,
        is_cpu=lambda: False,  # for which it has other code
        is_rocm=lambda: False,
        is_device_capability=lambda arch: _arch() == arch,
        is_arch_support_pdl=lambda: _arch() >= 90,
    )
    descriptors = dict.fromkeys(("use_tensor_descriptor", "tensor_descriptor_compatible"), lambda *_: False)
    stand_ins: StandIns = {
        "vllm.envs": {"VLLM_TUNED_CONFIG_FOLDER": None},
        "vllm.logger": {"init_logger": lambda _: mock.Mock()},
        "vllm.platforms": {"current_platform": platform},
        "vllm.triton_utils": {"HAS_TRITON": True, "triton": triton, "tl": triton.language, **descriptors},
        "vllm.triton_utils.allocation": {"set_triton_allocator": None},
        "vllm.utils.platform_utils": {"get_device_name_as_file_name": _device_name},
        "vllm.v1.attention.backends.utils": {"NULL_BLOCK_ID": 0, "PAD_SLOT_ID": -1},
    }
    functions = {
        "ssd_combined": ["mamba_chunk_scan_combined_varlen"],
        "mamba_ssm": ["selective_state_update"],
        "causal_conv1d": ["causal_conv1d_fn", "causal_conv1d_update"],
    }
    return _load(VLLM.name, "vllm.model_executor.layers.mamba.ops", functions, stand_ins)


@cache
def sglang() -> SimpleNamespace:
    """Return its functions, under the names that `mambatile.integrations.sglang` has too."""
    triton_interpreter.choose()

    class FusedOp:
        def __call__(self, *arguments: Any, **keywords: Any) -> Any:
            return self.forward_triton(*arguments, **keywords)  # type: ignore[attr-defined]

    stand_ins: StandIns = {
        "sglang.kernels.fused_op": {"BaseFusedOp": FusedOp},
        "sglang.kernels.jit.utils": {"is_arch_support_pdl": lambda: _arch() >= 90},
        # SGLang keeps its autotuner's winners on disk. One that a busy worker had timed would slow it in a benchmark.
        "sglang.kernels.ops.attention.fla.utils": {"autotune_cache_kwargs": {}},
        "sglang.kernels.spec": {"CapabilityRequirement": mock.Mock(), "KernelBackend": mock.Mock()},
        "sglang.srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": lambda: False},
    }
    functions = {
        "triton_ops.ssd_combined": ["mamba_chunk_scan_combined"],
        "triton_ops.mamba_ssm": ["selective_state_update"],
        "causal_conv1d_triton": ["causal_conv1d_fn", "causal_conv1d_update"],
    }
    return _load(SGLANG.name, "sglang.kernels.ops.mamba", functions, stand_ins)


@contextmanager
def untuned(engine: SimpleNamespace) -> Iterator[None]:
    """Give each kernel one of its configurations, since a search for every drawn shape would take hours."""
    # The smallest tiles fit every GPU, and the interpreter pays for each block.
    extreme = max if triton_interpreter.is_needed() else min
    with ExitStack() as stack:
        for tuner in engine.autotuners:
            chosen = extreme(tuner.configs, key=lambda config: sum(config.kwargs.values()))
            stack.enter_context(mock.patch.object(tuner, "configs", [chosen]))
        if triton_interpreter.is_needed():
            stack.enter_context(mock.patch.object(torch.accelerator, "device_index", torch.cpu.device))  # type: ignore[attr-defined]
        yield


def _load(name: str, package: str, functions: Mapping[str, list[str]], stand_ins: StandIns) -> SimpleNamespace:
    """Afterwards `sys.modules` is as it was, so the user's own import of the engine gets the whole."""
    from triton.runtime.autotuner import Autotuner

    def imported() -> list[str]:
        return [each for each in sys.modules if each.partition(".")[0] == name]

    before = {each: sys.modules.pop(each) for each in imported()}
    try:
        for module in (*(f"{package}.{each}".rpartition(".")[0] for each in functions), *stand_ins):
            vars(_bare(name, module)).update(stand_ins.get(module, {}))
        modules = {each: importlib.import_module(f"{package}.{each}") for each in functions}
        everything = [value for each in imported() for value in vars(sys.modules[each]).values()]
    finally:
        for each in imported():
            del sys.modules[each]
        sys.modules.update(before)
    found = {function: getattr(modules[each], function) for each, names in functions.items() for function in names}
    return SimpleNamespace(autotuners=[each for each in everything if isinstance(each, Autotuner)], **found)


def _bare(distribution: str, name: str) -> ModuleType:
    """Return a package whose `__init__` has not run, inside others like it."""
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__path__ = [str(metadata.distribution(distribution).locate_file(name.replace(".", "/")))]
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(_bare(distribution, parent), own, module)
    return sys.modules[name]


def _arch() -> int:
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    return 10 * major + minor


def _device_name() -> str:
    return re.sub(r"[\s/]+", "_", torch.cuda.get_device_name()) if torch.cuda.is_available() else "CPU"
