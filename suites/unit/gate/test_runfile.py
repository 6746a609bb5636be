import json
from dataclasses import replace
from pathlib import Path

import pytest
from synthetic_runs import document, run, save, typical

from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.gate import baselines, runfile
from mambatile_suites.gate.model import Checked, Failure, Skip, Stage
from mambatile_suites.gate.runfile import read_run, rewrite_header

FULL = typical(
    skipped=[Skip("tilegym", "short", "unsupported", "2 heads")],
    checked=[Checked("mambatile", "cuTile", 9, 0, 9, 0.5, 0.4, [Failure("short", "a\nb", "mambatile check")])],
    steps=[Stage("check", 1, "1 failed", ["a note"])],
)


@pytest.mark.parametrize("written", [FULL, run()], ids=["full", "empty"])
def test_a_run_reads_back_as_it_was_written(tmp_path, written):
    assert read_run(save(tmp_path / "run.json", written)) == written


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_read_the_same(tmp_path, encoding):
    path = tmp_path / "run.json"
    path.write_bytes(json.dumps(document(FULL), indent=2).replace("\n", "\r\n").encode(encoding))
    assert read_run(path) == FULL


def test_rewriting_the_header_keeps_all_else(tmp_path):
    path = save(tmp_path / "run.json", FULL)
    rewrite_header(path, replace(FULL.header, grid="models"))
    expected = document(FULL)
    expected["mambatile"]["grid"] = "models"
    assert json.loads(path.read_text()) == expected


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("benchmarks", 0, "stats", "data", 3), float("nan"), r"'short'.*`float` >= .*stats.data\[3\]"),
        (("benchmarks", 0, "stats", "data", 3), 0, r"`float` >= .*data\[3\]"),
        (("benchmarks", 0, "stats", "data", 3), "1e-5", "Expected `float`, got `str`"),
        (("benchmarks", 0, "stats", "data"), [], "length >= 1.*stats.data"),
        (("benchmarks", 0, "stats"), {"median": 1e-5}, "missing required field `data`"),
        (("benchmarks", 0, "params"), None, "Expected `object`, got `null`.*params"),
        (("benchmarks", 0, "params", "case"), "long", "a second time"),
        (("benchmarks", 0, "extra_info", "timer"), "sundial", "'sundial'.*timer"),
        (("benchmarks", 0, "extra_info", "rounds"), 0, ">= 1.*rounds"),
        (("benchmarks", 0, "extra_info", "rounds"), "\ud800", "malformed"),
        (("mambatile", "format"), 2, "format 2.*Upgrade"),
        (("mambatile", "gated"), "mambatile", "Expected `array`, got `str`.*gated"),
        (("mambatile", "calibration", "copy_seconds"), [], "length >= 1.*copy_seconds"),
    ],
)
def test_a_bad_value_is_named_in_one_line(tmp_path, keys, value, message):
    content = place = json.loads(json.dumps(document(FULL)))
    for key in keys[:-1]:
        place = place[key]
    place[keys[-1]] = value
    (tmp_path / "run.json").write_text(json.dumps(content))
    with pytest.raises(CannotJudgeError, match=message) as caught:
        read_run(tmp_path / "run.json")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short"),
        (json.dumps(document(FULL)).encode()[:900], "cut short"),
        (b"\x89PNG\xff", "not JSON"),
        (b"[]", "not a run file"),
        (b'{"benchmarks": []}', 'no "mambatile" header'),
    ],
    ids=["empty", "truncated", "binary", "list", "plain-pytest-benchmark"],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "run.json").write_bytes(content)
    with pytest.raises(CannotJudgeError, match=message):
        read_run(tmp_path / "run.json")


def test_a_file_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(runfile, "MAX_BYTES", 1000)
    with pytest.raises(CannotJudgeError, match="larger than"):
        read_run(save(tmp_path / "run.json", FULL))


def test_the_shipped_baselines_come_after_the_local_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert baselines.search_path(None) == [Path("baselines"), Path(__file__).resolve().parents[3] / "baselines"]


@pytest.mark.parametrize("name", ["..", "../up", "", "a\\b"])
def test_a_name_cannot_lead_out_of_the_baseline_folder(name):
    with pytest.raises(CannotJudgeError, match="cannot name a baseline"):
        baselines.baseline_path(Path("baselines"), "CPU", name, "quick")
