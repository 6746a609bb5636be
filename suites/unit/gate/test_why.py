"""What the gate says of a slower case, and where it gets that from."""

from types import SimpleNamespace

import pytest
from synthetic_runs import measurement, run, save

from mambatile_suites.bench.profiling import read_graph, short_name
from mambatile_suites.gate.model import Usage
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.verdict import judge
from mambatile_suites.versus.resources import compare_usage

LEAN = {"chunk_cumsum": Usage(40, 0, 1024), "compute_out": Usage(168, 0, 65536)}
SPILLING = LEAN | {"compute_out": Usage(255, 312, 32768)}


def test_a_slower_case_shows_each_kernels_time_registers_and_spills_and_the_configuration(tmp_path):
    slower = measurement(
        seconds=150e-6,
        kernel_seconds={"chunk_cumsum": 10e-6, "compute_out": 140e-6},
        kernel_usage=SPILLING,
        configuration={"tile": 128},
    )
    new, base = (read_run(save(tmp_path / "run.json", run(each))) for each in (slower, measurement(kernel_usage=LEAN)))
    assert judge(new, base).findings[0].details[2:] == [
        "kernel chunk_cumsum: 10.0 µs -> 10.0 µs (+0.0%); registers 40 -> 40, spill bytes 0 -> 0",
        "kernel compute_out: 90.0 µs -> 140.0 µs (+55.6%); "
        "registers 168 -> 255, spill bytes 0 -> 312, shared bytes 65536 -> 32768",
        "configuration: tile 64 -> 128 (built-in policy)",
    ]


@pytest.mark.parametrize(
    ("now", "line"),
    [
        ({"out": {"warps": 4, "swap": False}}, "configuration: out.warps 8 -> 4 (built-in policy)"),
        ({"walk": {"segments": 2}}, 'configuration after: {"walk": {"segments": 2}} (built-in policy)'),
    ],
)
def test_a_configuration_shows_what_changed_or_all_of_it_if_the_kernels_did(now, line):
    base = run(measurement(configuration={"out": {"warps": 8, "swap": False}}))
    assert judge(run(measurement(seconds=150e-6, configuration=now)), base).findings[0].details[-1] == line


def test_a_baseline_without_registers_gets_a_question_mark():
    details = judge(run(measurement(seconds=150e-6, kernel_usage=LEAN)), run(measurement())).findings[0].details
    assert details[2].endswith("registers ? -> 40, spill bytes ? -> 0")


def test_versus_lists_the_kernels_whose_resources_changed():
    before, after = (run(measurement(kernel_usage=each)) for each in (LEAN, SPILLING))
    step = compare_usage(after, before)
    assert step.summary == "1 of the 2 kernels that ran changed"
    assert "compute_out: registers 168 -> 255" in step.notes[0]
    assert compare_usage(after, run(measurement())) is None


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("compute_out_Kt1_A4bf16_1v4l0", "compute_out"),
        ("kernel_cutlass_hopper_walk_cutlasscuteatomCopyAtomobjectattensor00000o6411101_0", "hopper_walk"),
        ("_chunk_scan_fwd_kernel", "_chunk_scan_fwd_kernel"),
        ("void at::native::(anonymous namespace)::fill_kernel<4, float>(int, float)", "fill_kernel"),
        ("_ZN2at6native11fill_kernelILi4EfEEviT0_", "fill_kernel"),
    ],
)
def test_the_profiler_and_the_driver_agree_on_a_kernels_name(name, short):
    assert short_name(name) == short


def test_a_graph_gives_the_resources_of_its_kernel_nodes_alone():
    attributes = {"CU_FUNC_ATTRIBUTE_NUM_REGS": 96, "CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES": 8}
    driver = SimpleNamespace(
        CUresult=SimpleNamespace(CUDA_SUCCESS=0),
        CUgraphNodeType=SimpleNamespace(CU_GRAPH_NODE_TYPE_KERNEL="kernel"),
        CUfunction_attribute=SimpleNamespace(**attributes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES=1000),
        cuGraphGetNodes=lambda graph, count: (0, graph[:count], len(graph)),
        cuGraphNodeGetType=lambda node: (0, node),
        cuGraphKernelNodeGetParams=lambda node: (0, SimpleNamespace(func=0, kern=7, sharedMemBytes=24)),
        cuKernelGetFunction=lambda kernel: (0, kernel + 1),
        cuFuncGetAttribute=lambda value, function: (0 if function == 8 else 400, value),
        cuFuncGetName=lambda function: (0, b"walk_Kt1_A"),
    )
    assert read_graph(driver, ["memset", "kernel"]) == {"walk": Usage(96, 8, 1024)}
    driver.cuKernelGetFunction = lambda kernel: (400, None)
    with pytest.raises(RuntimeError, match="cuKernelGetFunction answered 400"):
        read_graph(driver, ["kernel"])
