"""The interpreter's strictness and rounding, on kernels with planted faults."""

import pytest
import torch

ct = pytest.importorskip("cuda.tile")

from mambatile.runtime import launch  # noqa: E402
from mambatile_reference import interpret  # noqa: E402
from mambatile_reference.interpreter.tile import InterpreterError, Tile  # noqa: E402


def run(kernel, blocks, *tensors):
    with interpret():
        launch.run([launch.Launch(kernel, (blocks,), tensors)], torch.device("cpu"))


@ct.kernel
def copy(source, target):
    ct.store(target, (ct.bid(0),), ct.load(source, (ct.bid(0),), (4,)))


@ct.kernel
def copy_zero_padded(source, target):
    ct.store(target, (ct.bid(0),), ct.load(source, (ct.bid(0),), (4,), padding_mode=ct.PaddingMode.ZERO))


@ct.kernel
def all_write_the_first_tile(source, target):
    ct.store(target, (0,), ct.load(source, (ct.bid(0),), (4,)))


@ct.kernel
def read_the_other_blocks_tile(source, target):
    ct.store(target, (ct.bid(0),), ct.load(target, (1 - ct.bid(0),), (4,)))


@ct.kernel
def read_before_the_start(source, target):
    ct.store(target, (ct.bid(0),), ct.load(source, (ct.bid(0) - 1,), (4,)))


@ct.kernel
def unknown_function(source, target):
    ct.cosh(ct.load(source, (0,), (4,)))


@ct.kernel
def unknown_keyword(source, target):
    ct.load(source, (0,), (4,), memory_order=ct.MemoryOrder.RELAXED)


@ct.kernel
def unknown_method(source, target):
    ct.load(source, (0,), (4,)).bitcast(ct.int32)


@ct.kernel
def odd_tile(source, target):
    ct.load(source, (0,), (3,))


@ct.kernel
def gather_the_other_blocks_tile(source, target):
    ct.store(target, (ct.bid(0),), ct.gather(target, ct.arange(4, dtype=ct.int32) + 5 - 5 * ct.bid(0)))


@ct.kernel
def scatter_onto_one_element(source, target):
    ct.scatter(target, ct.arange(4, dtype=ct.int32) // 2, 1.0)


@ct.kernel
def unchecked_gather_past_the_end(source, target):
    ct.gather(source, ct.arange(4, dtype=ct.int32) + 5, check_bounds=False)


@ct.kernel
def gather_at_a_quotient(source, target):
    ct.gather(source, (ct.bid(0) / 2,))


@ct.kernel
def float_as_index(source, target):
    ct.load(source, (ct.load(source, (0,), ()),), (4,))


@ct.kernel
def loop_to_an_int64(source, target):
    for i in range(ct.full((), 2, ct.int64)):
        ct.load(source, (i,), (4,))


@ct.kernel
def slice_past_the_end(source, target):
    source.slice(0, 4, 9)


@ct.kernel
def sum_chosen_tiles(source, bounds, target):
    sums = (ct.zeros((2,), ct.float32), ct.zeros((2,), ct.float32))
    for i in range(ct.load(bounds, (0,), ()), ct.load(bounds, (1,), (1,)).item()):
        if ct.load(bounds, (2,), ()) != i:
            added = ()
            for half in ct.static_iter(range(2)):
                added += (sums[half] + ct.load(source, (2 * i + half,), (2,)),)
            sums = added
    ct.store(target, (0,), ct.cat(sums, 0))
    ct.store(target, (1,), ct.gather(source, (ct.arange(4, dtype=ct.int64) - 1) * 7, padding_value=-1.0))


def test_loaded_scalars_steer_loops_and_a_gather_pads_on_both_sides():
    target = torch.zeros(8)
    run(sum_chosen_tiles, 1, torch.arange(16.0)[:14], torch.tensor([0, 3, 1]).int(), target)
    assert target.tolist() == [0 + 8, 1 + 9, 2 + 10, 3 + 11, -1, 0, 7, -1]


def test_undetermined_padding_holds_nan_and_zero_padding_zero():
    source, loose, padded = torch.arange(6.0), torch.zeros(8), torch.ones(8)
    run(copy, 2, source, loose)
    run(copy_zero_padded, 2, source, padded)
    assert torch.equal(loose[:6], source)
    assert loose[6:].isnan().all()
    assert padded.tolist() == [0, 1, 2, 3, 4, 5, 0, 0]


def test_output_that_no_block_writes_holds_nan():
    source = torch.ones(8)
    with interpret():
        targets = [torch.empty(8), torch.empty_like(source), source.new_empty(8)]
    for target in targets:
        run(copy, 1, source, target)
        assert target.isnan().tolist() == [False] * 4 + [True] * 4


def test_a_store_stops_at_the_end_of_a_strided_view():
    memory = torch.zeros(16, dtype=torch.bfloat16)
    run(copy, 2, torch.arange(1.0, 9).bfloat16(), memory[1:11:2])
    assert memory.tolist() == [0, 1, 0, 2, 0, 3, 0, 4, 0, 5] + [0] * 6


@pytest.mark.parametrize(
    ("kernel", "blocks", "sizes", "message"),
    [
        (copy, 3, (8, 12), r"copy, block \(2,\): the tile \(2,\) of shape \(4,\) lies wholly outside source"),
        (copy, 3, (12, 8), r"copy, block \(2,\): .* lies wholly outside target"),
        (read_before_the_start, 1, (8, 8), r"read_before_the_start, block \(0,\): .* wholly outside source"),
        (all_write_the_first_tile, 2, (8, 8), r"first_tile, block \(1,\): it writes target\[0\], which block \(0,\)"),
        (read_the_other_blocks_tile, 2, (8, 8), r"blocks_tile, block \(0,\): it reads target\[4\], which block \(1,\)"),
        (unknown_function, 1, (8, 8), r"unknown_function, block \(0,\): .* does not implement ct.cosh"),
        (unknown_keyword, 1, (8, 8), "does not implement ct.load with memory_order"),
        (unknown_method, 1, (8, 8), "does not implement Tile.bitcast"),
        (gather_the_other_blocks_tile, 2, (8, 8), r"block \(0,\): it reads target\[5\], which block \(1,\)"),
        (scatter_onto_one_element, 1, (8, 8), "writes an element of target twice"),
        (unchecked_gather_past_the_end, 1, (8, 8), r"the unchecked index \[8\] lies outside source\(8,\)"),
        (gather_at_a_quotient, 1, (8, 8), "must be one integer, not the float 0.0"),
        (float_as_index, 1, (8, 8), "must be one integer, not float32"),
        (loop_to_an_int64, 1, (8, 8), "bound must be an int32"),
        (slice_past_the_end, 1, (8, 8), r"the slice 4:9 of axis 0 is not within source\(8,\)"),
        (odd_tile, 1, (8, 8), "powers of two"),
    ],
)
def test_a_planted_fault_is_an_error_that_names_the_kernel_and_the_block(kernel, blocks, sizes, message):
    with pytest.raises(InterpreterError, match=message):
        run(kernel, blocks, *map(torch.zeros, sizes))


def test_a_race_is_seen_through_two_views_of_one_memory():
    memory = torch.zeros(12)
    with pytest.raises(InterpreterError, match=r"block \(1,\): it reads source\[4\], which block \(0,\) writes"):
        run(copy, 2, memory[:8], memory[4:])
    with pytest.raises(InterpreterError, match=r"block \(1,\): it writes target"):
        run(copy, 2, memory, torch.zeros(1).expand(8))


def test_a_block_may_read_what_it_writes_itself_or_an_earlier_launch_wrote():
    memory = torch.arange(8.0)
    run(copy, 2, memory, memory)
    run(copy, 1, memory[4:], memory[:4])
    assert memory.tolist() == [4, 5, 6, 7] * 2


def test_a_store_of_another_dtype_is_refused():
    with pytest.raises(InterpreterError, match="float32 is stored into target, which holds bfloat16"):
        run(copy, 1, torch.zeros(4), torch.zeros(4, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_rounding_is_torchs(name):
    bits = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    values = torch.cat([bits, bits >> 12 << 12]).view(torch.float32)  # the second half is full of ties
    ours = torch.from_numpy(Tile(values.numpy(), getattr(ct, name)).data)
    torch.testing.assert_close(ours, values.to(getattr(torch, name)).float(), rtol=0, atol=0, equal_nan=True)


def test_tf32_has_float16s_digits_and_float32s_range():
    values = torch.rand(1024, generator=torch.Generator().manual_seed(0)) + 1
    assert torch.equal(torch.from_numpy(Tile(values * 2**40, ct.tfloat32).data), values.half().float() * 2**40)


def test_cutile_is_as_before_once_the_interpreter_is_left():
    run(copy, 1, torch.zeros(4), torch.zeros(4))
    with pytest.raises(RuntimeError, match="can only be called from"):
        ct.bid(0)
