"""`python -m zoo [SEED [scan|grad]]`, in suites/unit: a default run's cases, in its order, on every animal."""

import sys
import time

import torch

import zoo
from mambatile_suites.check.examine import Depth, Examiner, Outcome
from mambatile_suites.check.plan import MOST_DRAWS, draw
from mambatile_suites.core import registry
from mambatile_suites.core.kept import REGRESSIONS, read_kept
from mambatile_suites.core.supports import declared_by

# For each operator: the faulty and the sound.
ANIMALS = {"scan": (zoo.FAULTS, zoo.SOUND), "grad": (zoo.GRADIENT_FAULTS, zoo.SOUND_GRADIENTS)}


def examiner(function):
    return Examiner(function, declared_by(function), True, torch.device("cpu"))


def is_right(operator, seed):
    faulty, sound = ANIMALS[operator.name]
    kept = [case for case in read_kept(REGRESSIONS) if type(case) is operator.case]
    cases = [*operator.fixed, *kept, *draw(operator, MOST_DRAWS, seed)]
    depths = dict.fromkeys(operator.covering(), Depth.ONE_CALL)
    cases += depths
    passing = {name: examiner(getattr(zoo, name)) for name in [*faulty, *sound]}
    seconds = dict.fromkeys(passing, 0.0)
    for number, case in enumerate(cases, 1):
        for name in list(passing):
            start = time.process_time()
            found = passing[name].examine(case, depths.get(case, Depth.FULL))
            seconds[name] += time.process_time() - start
            if found.fault or found.outcome is Outcome.NO_GRADIENTS:
                del passing[name]
                print(f"{name} fails case {number}, after {seconds[name]:.0f} s: {case.name}", flush=True)

    missed, accused = passing.keys() - set(sound), set(sound) - passing.keys()
    print(f"{operator.name}: {len(cases)} cases, of which {MOST_DRAWS} were drawn.")
    print(f"Of {len(faulty)} faulty, missed: {', '.join(missed) or 'none'}.")
    print(f"Of {len(sound)} sound, failed: {', '.join(accused) or 'none'}.")
    return not missed and not accused


verdicts = [is_right(registry.load(name), int((sys.argv[1:] or [0])[0])) for name in sys.argv[2:] or ANIMALS]
sys.exit(not all(verdicts))
