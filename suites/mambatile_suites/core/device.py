"""The device that a command runs on."""

from typing import TYPE_CHECKING

from mambatile.runtime.driver import driver_problem, find_driver
from mambatile_suites.core.status import CannotJudgeError

if TYPE_CHECKING:
    import torch


def default_device() -> "torch.device":
    import torch

    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def usable_device(require_gpu: bool) -> "torch.device":
    """The first visible GPU, or else the CPU. A GPU that torch cannot use is an error, not a quiet CPU run."""
    try:
        import torch
    except Exception as error:
        raise CannotJudgeError(f"torch does not import ({error}). For the fix, run: mambatile doctor") from None
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    driver = find_driver()
    if problem := driver_problem(driver):
        raise CannotJudgeError(str(problem))
    if driver and driver.cards:
        raise CannotJudgeError(
            f"torch {torch.__version__} cannot use the {driver.cards[0].name}. For the fix, run: mambatile doctor. "
            "To work without the GPU, set CUDA_VISIBLE_DEVICES=-1."
        )
    if require_gpu:
        raise CannotJudgeError("A GPU is required, and none is visible. To see why, run: mambatile doctor")
    return torch.device("cpu")
