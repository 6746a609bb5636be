"""Implementations that test the suite itself, for `--impl zoo:NAME`: subtly faulty ones, and differently sound ones.

`python -m zoo` runs the default cases on them all.
"""

from pathlib import Path

from zoo import backward_edits, faults, production
from zoo.faults import GATE, SOFTPLUS, START, SUM
from zoo.others import OTHERS

FAULTS = faults.FAULTS | production.FAULTS
OPERAND = "def operand(tensor, like):\n    return tensor"
SOUND_EDITS = {
    "plain_chunks": (),
    "chunks_of_13": (START, "size = 13"),
    "chunks_of_512": (START, "size = 512"),
    "bfloat16_operands": (OPERAND, OPERAND + ".bfloat16().float() if like.dtype == torch.bfloat16 else tensor"),
    "rounded_to_tf32": (OPERAND, OPERAND.replace("return tensor", "return truncated(tensor * (1 + 3.5e-4))")),
    "truncated_to_tf32": (OPERAND, OPERAND.replace("return tensor", "return truncated(tensor)")),
    "bfloat16_at_every_turn": (
        OPERAND, OPERAND + ".bfloat16().float() if like.dtype == torch.bfloat16 else tensor",
        "mixing = scores", "mixing = operand(scores, x)",
        "y = y * F", "y = operand(y, x) * F",
    ),
    "running_sum_in_order": (SUM, "g = InOrder.apply(dc * rate[:, None], -1)"),
    "short_formulas": (
        SOFTPLUS, "d = torch.where(d <= 20, (d.clamp(max=20).exp() + 1).log(), d)",
        GATE, "(wide := z.float()) * (0.5 + 0.5 * torch.tanh(wide / 2))",
    ),
}  # fmt: skip
SOUND = [*SOUND_EDITS, *OTHERS]
GRADIENT_FAULTS = backward_edits.FAULTS
SOUND_GRADIENTS = [*backward_edits.SOUND, *SOUND]  # autograd differentiates the latter


def __getattr__(name):
    if name in OTHERS:
        return OTHERS[name]
    for file, animals in (("plain.py", SOUND_EDITS | FAULTS), ("backward.py", backward_edits.SOUND | GRADIENT_FAULTS)):
        if name in animals:
            return _edited(name, Path(__file__).with_name(file).read_text(), animals[name])
    raise AttributeError(name)


def _edited(name, source, edits):
    namespace = {}
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    exec(compile(source, name, "exec"), namespace)
    return namespace["forward"]
