"""What a call is made of: each kernel's time, registers and spills, for any implementation."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from mambatile_suites.gate.model import Usage

CALLS = 3


def kernel_seconds(call: Callable[[], object]) -> dict[str, float]:
    """The profiler slows every later launch of the process, so this comes after all timing."""
    call()
    torch.cuda.synchronize()
    # torch.profiler wraps this one, and takes seconds to import the compiler besides.
    profiler = torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
    with warnings.catch_warnings(action="ignore", category=UserWarning), profiler:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    seconds = defaultdict[str, float](float)
    for event in profiler.function_events or []:
        if event.device_type.name == "CUDA":
            seconds[short_name(event.name)] += event.device_time / 1e6 / CALLS
    return dict(seconds)


def kernel_usage(call: Callable[[], object]) -> dict[str, Usage]:
    """From the nodes of the call's CUDA graph, so these are the very binaries that ran."""
    from cuda.bindings import driver  # comes with torch's CUDA builds

    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        call()
    return read_graph(driver, driver.CUgraph(graph.raw_cuda_graph()))


def read_graph(driver: Any, graph: Any) -> dict[str, Usage]:
    """Of two kernels with one short name, the hungrier counts."""

    def ask(question: str, *arguments: Any) -> Any:
        status, *answers = getattr(driver, question)(*arguments)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{question} answered {status!r}")
        return answers[0] if len(answers) == 1 else answers

    found = defaultdict[str, list[Usage]](list)
    nodes, _ = ask("cuGraphGetNodes", graph, ask("cuGraphGetNodes", graph, 0)[1])
    for node in nodes:
        if ask("cuGraphNodeGetType", node) == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
            launch = ask("cuGraphKernelNodeGetParams", node)
            function = launch.func if int(launch.func) else ask("cuKernelGetFunction", launch.kern)
            registers, spills, shared = (
                ask("cuFuncGetAttribute", getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), function)
                for name in ("NUM_REGS", "LOCAL_SIZE_BYTES", "SHARED_SIZE_BYTES")
            )
            name = short_name(ask("cuFuncGetName", function).decode(errors="replace"))
            found[name].append(Usage(registers, spills, shared + launch.sharedMemBytes))
    return {name: max(each, key=lambda used: (used.spill_bytes, used.registers)) for name, each in found.items()}


def short_name(name: str) -> str:
    """Without cuTile's or CuTe DSL's signature, or C++'s namespaces and arguments, mangled or not."""
    if mangled := re.match(r"_ZN?L?(?=\d)", name):
        rest = name[mangled.end() :]
        while size := re.match(r"\d+", rest):
            end = size.end() + int(size[0])
            name, rest = rest[size.end() : end], rest[end:]
        return name
    if in_cute := re.match(r"kernel_cutlass_(\w+?)_(?:cutlass|tensor)", name):
        return in_cute[1]
    plain = re.split(r"_Kt\d|[<(]", name.replace("(anonymous namespace)::", ""))[0]
    return plain.removeprefix("void ").rpartition("::")[2].strip() or name
