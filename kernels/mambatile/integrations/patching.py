"""Making the layers of one model call our operators.

A patched layer runs its own code, in which a few global names mean something else, so other models in the process
stay as they are.
"""

from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType
from typing import Any, Self

from torch import Tensor, nn

from mambatile.mixer import api as mixer
from mambatile.mixer.composed import Operators as Operators
from mambatile.norm.api import rmsnorm_fn
from mambatile.ssd.api import mamba_chunk_scan_combined
from mambatile.step.api import selective_state_update

Function = Callable[..., Any]
Methods = dict[tuple[nn.Module, str], Function]


def _scan_of_rows(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any) -> Any:
    """A layer's own convolution may leave the tokens innermost, and the scan's kernels load channels side by side."""
    x, B, C = (each if each.stride(-1) == 1 else each.contiguous() for each in (x, B, C))
    return mamba_chunk_scan_combined(x, dt, A, B, C, **options)


OURS = Operators(_scan_of_rows, selective_state_update, rmsnorm_fn)


class Patch:
    """What a `patch_` function did. As a context manager it undoes that at the end."""

    def __init__(self, methods: Methods) -> None:
        for module, name in methods:
            if getattr(getattr(module, _slot(module, name)), "__func__", None) is not getattr(type(module), name):
                raise ValueError(
                    f"model's {type(module).__name__} has had its {name} replaced already. Undo that first."
                )
        self._before: list[tuple[nn.Module, str, Function, object]] = []
        for (module, name), method in methods.items():
            self._before.append((module, name, method, vars(module).get(_slot(module, name))))
            setattr(module, _slot(module, name), MethodType(method, module))

    def undo(self) -> None:
        while self._before:
            module, name, method, before = self._before.pop()
            slot = _slot(module, name)  # accelerate may have come or gone since
            if getattr(vars(module).get(slot), "__func__", None) is method:
                if before is None and slot == name:
                    delattr(module, slot)
                else:
                    setattr(module, slot, before or MethodType(getattr(type(module), name), module))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _slot(module: nn.Module, name: str) -> str:
    """With a `device_map`, accelerate owns `forward`, and calls the module's own under another name."""
    return "_old_forward" if name == "forward" and "_old_forward" in vars(module) else name


def modules_of(model: nn.Module) -> Iterable[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}; it must be a torch.nn.Module.")
    return model.modules()


def rebound(function: Any, meanings: dict[str, Function]) -> Function:
    """A copy, inside copies of its decorators, in which these global names have these meanings."""
    names, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells or ()):
            raise ValueError(f"{function.__qualname__} has a decorator that mambatile cannot see through.")
        cells = tuple(CellType(rebound(inner, meanings)) if cell.cell_contents is inner else cell for cell in cells)
    else:  # torch.compile would look the names up in the module that `__name__` gives
        names = {name: value for name, value in names.items() if name != "__name__"} | meanings
    copy = FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def mixer_on(operators: Operators) -> Function:
    """Return `mamba_split_conv1d_scan_combined` on these operators. On a mix of them it runs part by part."""
    if operators.layer or operators == OURS:
        return operators.layer or mixer.mamba_split_conv1d_scan_combined
    return rebound(mixer.mamba_split_conv1d_scan_combined, {"compute": mixer.on(operators)})
