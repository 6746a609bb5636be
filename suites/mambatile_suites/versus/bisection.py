"""`mambatile bisect`: the first commit that is slower than a good one, or wrong. The user's checkout is left alone."""

import enum
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.gate.model import Run
from mambatile_suites.gate.runfile import read_run
from mambatile_suites.gate.verdict import judge
from mambatile_suites.gate.wording import one_line
from mambatile_suites.versus.sides import Code, Side, clone_into, commit_of, git, open_side

TRIES = 3


class Answer(enum.Enum):
    GOOD = "good"
    SLOWER = "slower"
    WRONG = "wrong"
    UNKNOWN = "not judged"


Finding = tuple[Answer, str]  # with the verdict's line, or why there is none


@dataclass(frozen=True)
class Judge:
    """Times commits, and holds them against the good one."""

    code: Code
    options: Sequence[str]  # of `mambatile bench`
    threshold: float
    good: Path  # its run file

    def measure_the_good(self, commit: str) -> None:
        with self._opened(commit) as side:
            verdict = judge(side.bench(self.options, self.good), None)
        if verdict.status != Status.PASSED:
            raise CannotJudgeError(f"{commit} is not good. {verdict.headline}")

    def answer(self, commit: str) -> Finding:
        try:
            with self._opened(commit) as side:
                out = self.good.with_name("run.json")
                return answer_for(lambda: side.bench(self.options, out, self.good), read_run(self.good), self.threshold)
        except CannotJudgeError as error:
            return Answer.UNKNOWN, str(error).splitlines()[-1]

    @contextmanager
    def _opened(self, commit: str) -> Iterator[Side]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            yield open_side(commit, Path(scratch, "clone"), self.code)


def answer_for(measure: Callable[[], Run], good: Run, threshold: float) -> Finding:
    """One false "slower" sends the search the wrong way for good, so it takes two processes that agree."""
    slower = 0
    for _ in range(TRIES):
        run = measure()
        if (alone := judge(run, None)).status == Status.FAILED:
            return Answer.WRONG, alone.headline
        verdict = judge(run, good, threshold)
        slower += verdict.status == Status.FAILED
        if verdict.status == Status.PASSED or slower == 2:
            return Answer.GOOD if verdict.status == Status.PASSED else Answer.SLOWER, verdict.headline
        if verdict.status == Status.CANNOT_JUDGE:
            break
    return Answer.UNKNOWN, verdict.headline


def search(good: str, bad: str, answer: Callable[[str], Finding]) -> list[str]:
    """Return the first commit that is as `bad` is, or the candidates if commits next to it cannot be judged."""

    def told(commit: str) -> Answer:
        found, why = answer(commit)
        print(one_line(f"{title_of(commit)}: {found.value}. {why}"), flush=True)
        return found

    symptom = told(bad)
    if symptom not in (Answer.SLOWER, Answer.WRONG):
        raise CannotJudgeError(f"{bad[:12]} was not shown to be slower or wrong, so there is nothing to search for.")
    # A wrong result has no speed, and a slow one may be right.
    words = {Answer.GOOD: "good", Answer.SLOWER: "good", Answer.WRONG: "skip", Answer.UNKNOWN: "skip"} | {
        symptom: "bad"
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        clone_into(Path(scratch), bad)

        def bisect(*arguments: str) -> bool:
            return not subprocess.run(["git", "-C", scratch, "bisect", *arguments], capture_output=True).returncode

        def left() -> list[str]:
            return git(bad, "-C", scratch, "rev-list", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*").split()

        goes_on = bisect("start", "--no-checkout", bad, good)
        while goes_on and len(left()) > 1:
            commit = git(bad, "-C", scratch, "rev-parse", "BISECT_HEAD")
            goes_on = bisect(words[told(commit)], commit)  # it fails once only skipped commits are left
        return left()[::-1]


def ends(good: str, bad: str) -> tuple[str, str]:
    """Return the two revisions' commits."""
    first, last = commit_of(good), commit_of(bad)
    if first == last or git(good, "rev-list", first, "--not", last):
        raise CannotJudgeError(f"{good} is not an earlier commit of {bad}. Name the good one first.")
    return first, last


def title_of(commit: str) -> str:
    return git(commit, "log", "-1", "--format=%h %s", commit)
