import os
import signal
import subprocess
import sys
import time

import pytest

from mambatile.runtime.workers import Worker, WorkerError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers fork on Linux alone")


@pytest.fixture
def worker():
    worker = Worker(preload="json")
    yield worker
    worker.close()


def test_a_death_or_a_renewal_gives_a_new_fork_of_the_same_process(worker):
    def family():
        return worker.call(os.getpid, timeout=60), worker.call(os.getppid, timeout=60)

    seen = [family()]
    with pytest.raises(WorkerError, match=r"crashed \(Killed\)"):
        worker.call(signal.raise_signal, signal.SIGKILL, timeout=60)
    seen.append(family())
    worker.renew()
    forks, parents = zip(*seen, family(), strict=True)
    assert (len(set(forks)), len(set(parents))) == (3, 1)


def test_a_fork_that_dies_while_idle_does_not_shift_the_answers(worker):
    os.kill(worker.call(os.getpid, timeout=60), signal.SIGKILL)
    time.sleep(0.2)
    with pytest.raises(WorkerError, match="crashed"):
        worker.call(str, 1, timeout=60)
    assert [worker.call(str, number, timeout=60) for number in (2, 3)] == ["2", "3"]


def test_the_suites_preloaded_module_leaves_cuda_alone():
    script = """
import sys, torch
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None
import mambatile_suites.check.subject
assert not {"cuda.tile", "triton"} & sys.modules.keys()
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )
