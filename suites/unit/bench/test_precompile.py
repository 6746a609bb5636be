import os
from functools import partial

import pytest

from mambatile.runtime.workers import Worker, WorkerError
from mambatile_suites.bench.precompile import _compile


def test_a_compilation_that_raises_leaves_no_mark_and_costs_its_process(tmp_path):
    worker, mark = Worker(), tmp_path / "mark"
    try:
        first = worker.call(os.getpid, timeout=60)
        with pytest.raises(WorkerError, match="ValueError"):
            _compile(worker, partial(int, "no number"), mark)
        assert (mark.exists(), worker.call(os.getpid, timeout=60) == first) == (False, False)
        _compile(worker, int, mark)
        assert mark.exists()
    finally:
        worker.close()
