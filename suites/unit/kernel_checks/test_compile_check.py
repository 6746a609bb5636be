import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from stand_in_toolkits import linux_only, script, toolkit
from typer.testing import CliRunner

from mambatile.runtime.toolchain import compile_obstacle
from mambatile_suites.cli.app import application
from mambatile_suites.kernel_checks.compilation import step
from mambatile_suites.kernel_checks.compilation.build import Failed
from mambatile_suites.kernel_checks.compilation.judge import judge
from mambatile_suites.kernel_checks.compilation.launches import built_in_launches, distinct_launches
from mambatile_suites.kernel_checks.compilation.resources import Reader, Resources
from mambatile_suites.kernel_checks.compilation.step import CompileRequest
from mambatile_suites.kernel_checks.compilation.stored import stored_path, write_stored
from mambatile_suites.kernel_checks.compilation.targets import TARGETS, Row
from mambatile_suites.operators.scan.grids import COMPILED
from mambatile_suites.stacks.current import current_stack

pytestmark = linux_only
ROW = Row(90, "case", "square")
USED = Resources(128, 200, 4096, {"HGMMA": 8}, {"UTMALDG": 2})


@pytest.fixture(scope="module")
def planted():
    import planted_launches

    return planted_launches


@pytest.fixture(scope="module")
def cubins(planted):
    from mambatile.runtime.export import export

    return {arch: export(planted.launch_of(planted.square), arch, "cubin") for arch in (80, 90, 103)}


@pytest.mark.parametrize(
    ("before", "now", "kind"),
    [
        ({}, {}, "same"),
        ({}, {"spill_bytes": 252}, "changed"),  # 200, and 32, and a tenth of 200
        ({}, {"spill_bytes": 253}, "worse"),
        ({"spill_bytes": 0}, {"spill_bytes": 40}, "worse"),
        ({}, {"spill_bytes": 0}, "changed"),
        ({}, {"registers": 255}, "changed"),
        ({}, {"shared_bytes": 8192}, "changed"),
        ({}, {"bulk_copy": {}}, "changed"),
        ({}, {"tensor_core": {"HGMMA": 4}}, "changed"),
        ({}, {"tensor_core": {}}, "worse"),
        ({}, {"tensor_core": {"HMMA": 64}}, "worse"),
        ({}, {"tensor_core": {"HGMMA": 4, "HMMA": 32}}, "worse"),
        ({"tensor_core": {"UTCHMMA": 8}}, {"tensor_core": {"HMMA": 64}}, "worse"),
        ({"tensor_core": {"UTCHMMA": 8, "HMMA": 8}}, {"tensor_core": {"HMMA": 64}}, "worse"),
        ({"tensor_core": {"HMMA": 64}}, {"tensor_core": {"UTCHMMA": 4, "HMMA": 32}}, "changed"),
        ({"tensor_core": {}}, {"tensor_core": {"HMMA": 64}}, "changed"),
    ],
)
def test_only_spills_past_the_allowance_and_older_tensor_cores_are_worse(before, now, kind):
    (verdict,) = judge({ROW: replace(USED, **now)}, {ROW: replace(USED, **before)})
    assert verdict.kind == kind
    assert bool(verdict.reasons) == (kind != "same")


@pytest.mark.parametrize(("arch", "instruction"), [(80, "HMMA"), (90, "HGMMA"), (103, "UTCHMMA")])
def test_a_real_product_shows_its_targets_own_instruction(cubins, arch, instruction):
    used = Reader.find().read(cubins[arch], arch)
    assert list(used.tensor_core) == [instruction]
    assert ("UTMALDG" in used.bulk_copy) == (arch >= 90)
    assert 16 <= used.registers <= 255
    assert used.shared_bytes >= 64 * 64 * 2


def test_a_disassembler_older_than_sm_103_reads_the_same(cubins, tmp_path):
    reader = Reader.find()
    refusal = f'[ $(od -An -tu1 -j49 -N1 "$2") = 103 ] && exit 1; exec "{reader.nvdisasm}" "$@"'
    older = replace(reader, nvdisasm=script(tmp_path / "nvdisasm", refusal))
    assert older.read(cubins[103], 103).tensor_core.keys() == {"UTCHMMA"}


def test_spills_are_the_stack_frame_and_local_memory(cubins, tmp_path):
    usage = script(tmp_path / "cuobjdump", "echo '  REG:255 STACK:504 SHARED:1024 LOCAL:8 CONSTANT[0]:560'")
    used = replace(Reader.find(), cuobjdump=usage).read(cubins[80], 80)
    assert (used.registers, used.spill_bytes, used.shared_bytes) == (255, 512, 1024)


@pytest.mark.parametrize("arch", TARGETS)
def test_every_kernel_of_every_case_is_in_the_plan_once(arch, monkeypatch):
    monkeypatch.setenv("MAMBATILE_TUNE", "off")  # planning sets it, and this undoes that
    rows = [row for group in distinct_launches(built_in_launches, arch) for row in group]
    kernels = {"three-kernel": ("chunk_cumsum", "fwd_pass_state", "compute_out"), "fused": ("prepare", "walk")}
    kernels["cute"] = ("hopper_walk",) * (arch == 90 and sys.platform == "linux")
    assert {Row(arch, case, each) for case in COMPILED for name in COMPILED[case] for each in kernels[name]} <= set(
        rows
    )
    assert {"segment_gains", "sequence_states"} <= {row.kernel for row in rows}
    assert len(rows) == len(set(rows))


def test_a_kernel_that_loses_its_tensor_cores_fails_the_real_check(planted, cubins, tmp_path, capsys):
    write_stored(stored_path(tmp_path, current_stack().name, 90), {ROW: Reader.find().read(cubins[90], 90)}, "", "")
    result = step.check(CompileRequest(tmp_path, [90], source=planted.without_tensor_cores))
    assert result.status == 1
    assert "HGMMA to none" in result.notes[0]
    assert result.notes[0] in capsys.readouterr().out


def test_a_compilers_crash_hang_or_garbage_is_one_failed_row_with_its_log(
    planted, cubins, tmp_path, monkeypatch, capsys
):
    (tmp_path / "sound.cubin").write_bytes(cubins[90])
    compiling = f"""case "${{1##*/}}" in
crashing*) echo 'about to crash' >&2; kill -SEGV $$;;
hanging*) echo 'about to hang' >&2; exec sleep 600;;
garbled*) echo garbage > "$3";;
copy*) echo once >> {tmp_path}/calls; cp {tmp_path}/sound.cubin "$3";;
esac"""
    assert compile_obstacle(90) is None  # settled for this process, so only the workers take the stand-in
    monkeypatch.setenv("CUTILE_TILEIRAS_PATH", str(toolkit(tmp_path / "toolkit", compiling=compiling)))
    monkeypatch.setenv("CUDA_TILE_CACHE_DIR", "off")
    kept = tmp_path / "export/sm_90/case"
    kept.mkdir(parents=True)
    (kept / "crashing.cubin").write_bytes(b"from an earlier export")

    result = step.check(CompileRequest(tmp_path, [90], tmp_path / "export", 3, source=planted.troubled))

    assert (result.status, result.summary) == (1, "2 of 5 kernels compiled for sm_90: 3 failed; resources not gated")
    printed = capsys.readouterr().out
    for words in ("about to crash", "about to hang", "did not finish within 3 s", "cannot read the compiler's output"):
        assert words in printed
    assert (tmp_path / "calls").read_text(encoding="utf-8") == "once\n"
    assert (kept / "twin.cubin").read_bytes() == cubins[90]
    assert sorted(path.name for path in kept.glob("crashing.*")) == ["crashing.log", "crashing.tileirbc"]
    assert b"TileIR" in (kept / "crashing.tileirbc").read_bytes()[:8]


@pytest.fixture
def command(tmp_path, monkeypatch):
    """`mambatile compile` in an empty folder with nothing shipped, where compiling gives these outcomes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(step, "search_path", lambda explicit: [explicit or Path("baselines")])
    stack = current_stack()
    monkeypatch.setattr(step, "current_stack", lambda: replace(stack, name="mine"))

    def run(*options, outcomes=None):
        def compile_all(source, archs, export, timeout):
            return {row: used for row, used in (outcomes or {ROW: USED}).items() if row.arch in archs}

        monkeypatch.setattr(step, "compile_all", compile_all)
        result = CliRunner().invoke(application(("compile",)), ["compile", *options])
        return result.exit_code, result.output

    return run


ACCEPT = ("--accept", "--reason", "first")
STORED = Path("baselines/compile/mine/sm_90.json")


def test_with_nothing_stored_the_check_says_so_until_results_are_accepted(command):
    status, output = command()
    assert status == 0
    assert "resources not gated" in output
    assert 'mambatile compile --accept --reason "..."' in output
    assert command("--require-baseline")[0] == 2
    assert command(*ACCEPT)[0] == 0
    assert json.loads(STORED.read_text(encoding="utf-8"))["accepted"]["reason"] == "first"
    status, output = command("--require-baseline")
    assert (status, "1 same" in output, "not gated" in output) == (0, True, False)


def test_a_small_change_is_reported_and_passes(command):
    command(*ACCEPT)
    status, output = command(outcomes={ROW: replace(USED, registers=130)})
    assert status == 0
    assert "changed: sm_90 case square: registers 128 -> 130" in output


def test_a_new_row_a_vanished_row_or_an_unstored_target_is_no_pass(command):
    other, ampere = ROW._replace(kernel="other"), ROW._replace(arch=80)
    command(*ACCEPT, "--target", "sm_90", outcomes={ROW: USED, other: USED})
    for rows, words in [
        ([ROW], "vanished: sm_90 case other"),
        ([ROW, other, ROW._replace(case="more")], "new: sm_90 more square"),
        ([ROW, other, ampere], "new: sm_80 case square"),
    ]:
        status, output = command(outcomes=dict.fromkeys(rows, USED))
        assert (status, words in output) == (2, True)


def test_one_target_is_judged_and_accepted_without_touching_the_others(command):
    both = {ROW: USED, ROW._replace(arch=80): USED}
    command(*ACCEPT, outcomes=both)
    before = STORED.read_bytes()
    assert command("--target", "sm_80", outcomes=both)[0] == 0
    assert command("--target", "sm_80", "--accept", "--reason", "second", outcomes=both)[0] == 0
    assert STORED.read_bytes() == before


def test_a_failure_to_compile_is_never_accepted(command):
    assert command(*ACCEPT, outcomes={ROW: Failed("crashed", "")})[0] == 1
    assert not Path("baselines").exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [('"format": 1', '"format": 2'), ("128", '"many"'), ('"sm_90"', '"sm_80"'), ('"cases"', '"rows"'), ("{", "[")],
)
def test_a_damaged_stored_file_is_named_and_left_alone(command, old, new):
    command(*ACCEPT)
    damaged = STORED.read_text(encoding="utf-8").replace(old, new)
    STORED.write_text(damaged, encoding="utf-8")
    for options in ((), ACCEPT):
        status, output = command(*options)
        assert (status, f"{STORED} cannot be used" in output) == (2, True)
    assert STORED.read_text(encoding="utf-8") == damaged
    assert step.compile_step(None).status == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--target", "sm_75"], "none of sm_80, sm_90"),
        (["--accept"], "go together"),
        (["--accept", "--reason", " "], "go together"),
        (["--reason", "why"], "go together"),
        (["--timeout", "nan"], "--timeout is nan"),
        (["--baselines", "typo"], "not a folder"),
    ],
)
def test_bad_options_are_refused_by_name(command, options, words):
    status, output = command(*options)
    assert (status, words in output) == (2, True)


def test_where_cutile_has_no_wheel_the_step_is_labelled_not_run(monkeypatch):
    monkeypatch.setattr(step, "cutile_has_wheel", lambda: False)
    assert step.compile_step(None).summary.startswith("not run: cuTile has no wheel")
