"""Repeating a call's launches on other tensors of the same sizes, without working them out again."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mambatile.runtime import launch
from mambatile.runtime.launch import Launch

KEPT = 1024
REPLAYED = "cuda"  # the interpreter runs the launchers each time, as they stand

_replays: dict[Hashable, "Replay"] = {}


class _Step(NamedTuple):
    launch: Launch  # without its arguments
    pick: Callable[[list[Any]], tuple[Any, ...]]
    made: list[tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]]  # place, sizes, strides
    dropped: list[int]


class Replay:
    """It keeps no tensor. Each one that is not an input must be uninitialised, and share its memory with no other.

    Such a tensor is made before its first launch and dropped after its last, so that later ones can take its memory.
    """

    def __init__(self, launches: list[Launch], inputs: Sequence[Tensor | None], results: Sequence[Tensor]) -> None:
        """The inputs must be different objects, since each is known by its identity."""
        places = {id(tensor): place for place, tensor in enumerate(inputs) if tensor is not None}
        last = {id(argument): number for number, each in enumerate(launches) for argument in each.arguments}
        self._rest: list[Any] = []  # after the inputs: constants, and None for what is made
        self._steps = [_Step(each._replace(arguments=()), tuple, [], []) for each in launches]

        def place_of(argument: Any, step: _Step) -> int:
            if not isinstance(argument, Tensor):
                self._rest.append(argument)
                return len(inputs) + len(self._rest) - 1
            if id(argument) not in places:
                place = places[id(argument)] = place_of(None, step)
                step.made.append((place, tuple(argument.shape), argument.stride(), argument.dtype))
                if not any(argument is each for each in results):
                    self._steps[last[id(argument)]].dropped.append(place)
            return places[id(argument)]

        for number, (each, step) in enumerate(zip(launches, self._steps, strict=True)):
            self._steps[number] = step._replace(pick=itemgetter(*[place_of(one, step) for one in each.arguments]))
        self._results = [places[id(each)] for each in results]

    def run(self, inputs: Sequence[Tensor | None], device: torch.device) -> list[Tensor]:
        values: list[Any] = [*inputs, *self._rest]
        launch.run(self._launches(values, device), device)
        return [values[place] for place in self._results]

    def _launches(self, values: list[Any], device: torch.device) -> Iterator[Launch]:
        for (kernel, grid, _, occupancy, warps), pick, made, dropped in self._steps:
            for place, sizes, strides, dtype in made:
                values[place] = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
            yield Launch(kernel, grid, pick(values), occupancy, warps)
            for place in dropped:
                values[place] = None


def replayed(
    key: Hashable,
    plan: Callable[..., tuple[list[Launch], Sequence[Tensor]]],
    inputs: Sequence[Tensor | None],
    device: torch.device,
) -> list[Tensor]:
    """Run the launches that `plan` returns for these inputs, and return its results.

    `plan` gets meta tensors of the inputs' sizes and dtypes. `key` holds all else on which its launches depend.
    """
    if device.type != REPLAYED or not (replay := _replays.get(key)):
        twins = [None if each is None else torch.empty(each.shape, dtype=each.dtype, device="meta") for each in inputs]
        launches, results = plan(*twins)
        replay = Replay(launches, twins, results)
        if len(_replays) >= KEPT:
            _replays.clear()
        if device.type == REPLAYED:
            _replays[key] = replay
    return replay.run(inputs, device)
