import json
import threading
from dataclasses import replace

import pytest
import torch
from toy_space import ToyShape, ToySpace, step

from mambatile.runtime.launch import Gpu
from mambatile.runtime.tuning import choice, records
from mambatile.runtime.tuning.records import DamagedRecordWarning, Record
from mambatile.runtime.tuning.search import Search, Study, is_measurably_faster

CPU, GPU, SHAPE = torch.device("cpu"), Gpu("Toy", 90, 4), ToyShape(64)
SPACE = ToySpace((("works", 1), ("works", 2)))
CONFIGURATION = {"first": step(ms=2), "second": step()}


def store(length=64, space=SPACE):
    record = Record(length, CONFIGURATION, 1e-3, None)
    records.write(records.cache_folder(), records.key_of(space, SHAPE, GPU), record)
    return record


def lookup(space=SPACE, shape=SHAPE, gpu=GPU):
    return records.nearest([records.cache_folder()], space, shape, gpu)


@pytest.mark.slow
def test_the_fastest_sound_candidates_win_whatever_the_others_do(tmp_path):
    bad = tuple((does, 0) for does in ("writes nothing", "miscounts", "raises", "crashes", "hangs"))
    space = ToySpace((bad[1], ("works", 60), ("works", 10), *bad[:1], *bad[2:]), (("works", 50), ("works", 5)))
    study, reports = Study(space, [SHAPE]), []
    Search(CPU, GPU, tmp_path, workers=2, timeout=15, progress=lambda *each: reports.append(each)).run([study])

    assert study.winners[SHAPE].configuration == {"first": step(ms=10), "second": step(ms=5)}
    assert records.nearest([tmp_path], space, SHAPE, GPU) == study.winners[SHAPE]
    assert {configuration["first"]["does"]: reason for configuration, reason in study.rejected} == {
        "writes nothing": "wrong: it differs",
        "miscounts": "wrong: it differs",
        "raises": "MemoryError: out of shared memory",
        "crashes": "crashed (exit status 3)",
        "hangs": "no answer within 15 s",
    }
    assert reports[-1][:2] == (9, 9)


def test_the_policy_stays_unless_it_is_beaten_and_a_space_of_wrong_candidates_leaves_no_record(tmp_path):
    kept, beaten = (Study(ToySpace((("works", 30),), policy_ms=ms), [SHAPE]) for ms in (1, 90))
    hopeless = Study(ToySpace((("miscounts", 0),)), [SHAPE])
    Search(CPU, GPU, tmp_path, workers=1).run([kept, beaten, hopeless])
    assert [study.winners[SHAPE].configuration["first"]["ms"] for study in (kept, beaten)] == [1, 30]
    assert hopeless.winners == {}
    assert records.nearest([tmp_path], hopeless.space, SHAPE, GPU) is None


@pytest.mark.parametrize(
    ("seconds", "faster"),
    [([90, 91, 92, 93], True), ([99, 99, 99.5, 99.5], False), ([60, 90, 95, 130], False), ([110, 111, 112], False)],
)
def test_a_win_takes_both_a_margin_and_samples_that_are_apart(seconds, faster):
    assert is_measurably_faster(seconds, than=[100, 100.2, 100.4, 100.6]) is faster


def test_a_record_is_never_used_once_anything_in_its_key_has_changed(tmp_path):
    source = tmp_path / "kernel.py"
    source.write_text("one")
    space = replace(SPACE, source=source)
    record = store(space=space)
    assert lookup(space) == record
    assert lookup(space, gpu=replace(GPU, name="Other")) is None
    assert lookup(replace(space, build="2")) is None
    assert lookup(replace(space, first=(*space.first, ("works", 3)))) is None
    source.write_text("two")
    assert lookup(space) is None


def test_the_nearest_length_is_by_ratio_and_ours_reaches_a_factor_of_two():
    short, long = store(100), store(1600)
    assert [lookup(shape=ToyShape(length)) for length in (1, 390, 410, 10**6)] == [short, short, long, long]
    found = [choice.recorded(SPACE, ToyShape(length), GPU, records.cache_folder()) for length in (49, 50, 200, 201)]
    assert found == [None, short, short, None]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"Toy"', '"Other"'),
        lambda text: text.replace('"length": 64', '"length": 0'),
        lambda text: text.replace('"ms": 2', '"ms": 7'),
        lambda text: text.replace('"ms": 2', '"ms": 2.0'),
        lambda text: json.dumps(json.loads(text) | {"configuration": None}),
    ],
)
def test_a_damaged_record_is_reported_and_ignored(damage):
    store()
    [path] = records.cache_folder().iterdir()
    path.write_text(damage(path.read_text()))
    sound = store(4096)
    with pytest.warns(DamagedRecordWarning, match=path.name):
        assert lookup() == sound


@pytest.mark.filterwarnings("error")
@pytest.mark.skipif("sys.platform == 'win32'", reason="Windows cannot replace a file that is being read")
def test_a_reader_never_sees_half_a_record_while_others_write():
    record = store()
    writers = [threading.Thread(target=lambda: [store() for _ in range(30)]) for _ in range(3)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert lookup() == record
    assert len(list(records.cache_folder().iterdir())) == 1


@pytest.mark.parametrize(
    ("mode", "stored", "searches", "tuned"),
    [
        ("", False, 0, False),
        ("", True, 0, True),
        ("off", True, 0, False),
        ("on", True, 0, True),
        ("on", False, 1, True),
        ("force", True, 1, True),
    ],
)
def test_the_variable_says_when_a_call_reads_records_and_when_it_searches(monkeypatch, mode, stored, searches, tuned):
    searched = []

    def search(self, studies):
        searched.append(studies)
        studies[0].winners[SHAPE] = store()

    monkeypatch.setattr(Search, "run", search)
    monkeypatch.setenv("MAMBATILE_TUNE", mode)
    if stored:
        store()
    found = [choice.tuned_configuration(SPACE, SHAPE, GPU, CPU) for _ in range(2)]
    assert found == [CONFIGURATION if tuned else None] * 2
    assert len(searched) == searches


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("MAMBATILE_TUNE", "yes")
    with pytest.raises(ValueError, match="MAMBATILE_TUNE is 'yes'"):
        choice.tuned_configuration(SPACE, SHAPE, GPU, CPU)
