"""Running a job: compile in parallel workers, then time in one new process that has the GPU to itself."""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from mambatile.runtime.tuning import trial
from mambatile.runtime.tuning.search import TIMEOUT, default_workers
from mambatile.runtime.tuning.space import Space
from mambatile.runtime.workers import Pool, Worker
from mambatile.ssd.problem import Shape
from mambatile_suites.benchmarks.job import Entry, Job
from mambatile_suites.cases.inputs import shape_of
from mambatile_suites.gate.runfile import parse_run, read_document, write_document
from mambatile_suites.implementations import resolve
from mambatile_suites.progress import Progress
from mambatile_suites.status import CannotJudgeError

HERE = Path(__file__).parent


def precompile(entries: list[Entry], device: torch.device) -> None:
    """Fill the compilers' disk caches. Whatever fails here fails again when it is timed, and is reported there."""
    probes = {
        (space, space.probe(shape_of(entry.case)), repr(entry.configuration)): entry.configuration
        for entry in entries
        if entry.configuration and (space := resolve(entry.impl, device).space)
    }
    if len(probes) < 3:  # starting workers would take longer
        return

    def compile_one(worker: Worker, key: tuple[Space, Shape, str]) -> None:
        worker.call(trial.find_fault, key[0], [key[1]], probes[key], device, timeout=TIMEOUT)

    with Pool(min(len(probes), default_workers(device))) as pool, Progress("Compiling", len(probes)) as progress:
        for key, _ in pool.map(compile_one, probes):
            progress.advance(key[0].name)


def time_job(job: Job) -> None:
    """Write the run file, in one step: a process that dies leaves the previous file whole."""
    with tempfile.TemporaryDirectory() as folder:
        request, draft, log = (Path(folder, name) for name in ("job.pickle", "run.json", "log.txt"))
        request.write_bytes(pickle.dumps(replace(job, out=draft)))
        command = [sys.executable, "-m", "pytest", str(HERE / "test_speed.py"), "-c", str(HERE / "pytest.ini")]
        command += ["-p", "pytest_benchmark.plugin", "-p", f"{__package__}.plugin", "-p", "no:cacheprovider"]
        command += ["-qs", "--noconftest", f"--job={request}", f"--benchmark-json={draft}"]
        command += [f"--benchmark-storage={folder}", "--benchmark-quiet"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        # Entries carry their configurations, so a user's function that calls ours gets the policy.
        environment |= {"MAMBATILE_TUNE": "off"}
        with log.open("wb") as output, subprocess.Popen(command, stdout=output, env=environment) as process:
            try:
                process.wait()
            except KeyboardInterrupt:  # pytest got it too, and is saving what it has
                process.wait()
        if not draft.exists() or not draft.stat().st_size:
            printed = log.read_text(encoding="utf-8", errors="replace")[-2000:]
            raise CannotJudgeError(f"The benchmark process died with status {process.returncode}.\n{printed}".strip())
        document = read_document(draft)
        write_document(job.out, document, parse_run(document, draft).header)
