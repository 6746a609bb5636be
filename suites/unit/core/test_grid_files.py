import re

import pytest
import torch
from synthetic_runs import STACK, measurement, run, save

from mambatile_suites.bench.job import BenchRequest
from mambatile_suites.bench.plan import plan
from mambatile_suites.core.grids import load, select
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate.baselines import Lookup, baseline_path
from mambatile_suites.operators.scan.grids import GRIDS

SHAPE = "[[shapes]]\nlength = 64\nheads = 4\ndstate = 16\n"
FULL = """# café
cases = ["b4-l4096-h80-n128-c256-bf16-D-init", "b2-l1024-h24-n64-fp16-D-init"]

[[shapes]]
batch = 2
length = [1024, 4096]
heads = 24
dstate = [64, 128]
dtype = "float16"
options = ["init", "D"]
"""


def written(folder, text, name="mine.toml", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return str(folder / name)


def names(path):
    return [case.name for case in select(path)]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_grid_is_its_names_and_every_combination_of_its_lists_each_once(tmp_path, encoding, newline):
    assert names(written(tmp_path, FULL.replace("\n", newline), encoding=encoding)) == [
        "b2-l1024-h24-n64-fp16-D-init",
        "b2-l4096-h24-n64-fp16-D-init",
        "b2-l1024-h24-n128-fp16-D-init",
        "b2-l4096-h24-n128-fp16-D-init",
        "b4-l4096-h80-n128-c256-bf16-D-init",
    ]


def test_a_grid_may_hold_gradients_and_other_operators(tmp_path):
    text = f'cases = ["norm-r2-w8-bf16"]\n{SHAPE}gradients = [false, true]'
    assert names(written(tmp_path, text)) == ["b1-l64-h4-n16-bf16", "grad-b1-l64-h4-n16-bf16", "norm-r2-w8-bf16"]
    with pytest.raises(CannotJudgeError, match='gradients has "yes"'):
        names(written(tmp_path, f'{SHAPE}gradients = "yes"'))


@pytest.mark.parametrize(
    "text",
    [
        SHAPE,
        "[shape]\nseqlen = [64]\nnheads = 4\nd_state = 16\nngroups = 1\nseed = 0",
        "shapes = [{length = 64, heads = 4, dstate = 16}]",
        'cases = "b1-l64-h4-n16-bf16"',
        SHAPE + 'cases = ["b1-l64-h4-n16-bf16"]',
    ],
)
def test_one_case_can_be_written_in_many_ways(tmp_path, text):
    assert names(written(tmp_path, text)) == ["b1-l64-h4-n16-bf16"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "It has no case"),
        (SHAPE + "dtype = bf16", "line 5"),
        ("length = 64", "Put the line [[shapes]] above it"),
        (SHAPE + SHAPE + "head_dim = 8", "shape 2: The key 'head_dim' is unknown. Did you mean headdim?"),
        (SHAPE + "seqlen = 8", "length is given twice"),
        ("[[shapes]]\nlength = 64", "lacks heads and dstate"),
        (SHAPE + "batch = []", "batch is an empty list"),
        (SHAPE + "batch = [1, 0]", "batch has 0"),
        (SHAPE + "batch = true", "batch has true"),
        (SHAPE + 'batch = "2"', "without quotes"),
        (SHAPE + 'dtype = "fp8"', "Choose from bf16"),
        (SHAPE + 'options = [["D"]]', 'options has ["D"]'),
        (SHAPE + "groups = 3", "does not divide its 4 heads"),
        (SHAPE + f"batch = {[*range(1, 51)]}\nseed = {[*range(50)]}", "make 2500 cases"),
        ('cases = ["b1-l64"]', "lacks its heads"),
        ("cases = [64]", "no name"),
        ("shapes = [64]", "64 is no table"),
        ('name = "形"\n' + SHAPE, "cannot name a baseline"),
        ('name = ".."\n' + SHAPE, "cannot name a baseline"),
    ],
)
def test_a_bad_grid_is_refused_with_its_file_and_the_cause(tmp_path, text, cause):
    with pytest.raises(CannotJudgeError, match=rf"mine\.toml.*{re.escape(cause)}"):
        select(written(tmp_path, text))


def test_a_file_that_is_absent_or_not_text_is_refused(tmp_path):
    with pytest.raises(CannotJudgeError, match=r"absent\.toml cannot be used"):
        select(str(tmp_path / "absent.toml"))
    with pytest.raises(CannotJudgeError, match="Save it as UTF-8"):
        select(written(tmp_path, FULL, encoding="latin-1"))


def test_a_grids_name_is_its_files_or_its_own_and_safe_in_any_folder(tmp_path):
    assert load(written(tmp_path, SHAPE, "My Shapes.v2.TOML"))[0] == "user-my-shapes-v2"
    assert load(written(tmp_path, 'name = "../a:b"\n' + SHAPE))[0] == "user-a-b"
    assert not any(name.startswith("user-") for name in GRIDS)


def test_a_file_named_like_a_built_in_grid_has_a_baseline_of_its_own(tmp_path):
    request = BenchRequest(
        [], written(tmp_path, SHAPE, "smoke.toml"), [], Lookup(tmp_path), False, tmp_path / "run.json"
    )
    save(baseline_path(tmp_path, "CPU", STACK.name, "smoke"), run(measurement()))
    job, base = plan(request, torch.device("cpu"), STACK)
    assert (job.header.grid, job.header.planned, base) == ("user-smoke", [("mambatile", "b1-l64-h4-n16-bf16")], None)
    save(baseline_path(tmp_path, "CPU", STACK.name, "user-smoke"), run(measurement(case="own")))
    assert plan(request, torch.device("cpu"), STACK)[1].run.measurements[0].case == "own"
