"""The two operators, for mambatile: their formulas, inputs and sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mambatile_suites.testing import define_operator


def dispatch(x: Tensor, choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    is_padding = (choices < 0) | (choices >= experts)
    bins, order = choices.masked_fill(is_padding, experts).flatten().sort(stable=True)
    rows = torch.where(bins[:, None] < experts, x[order // choices.shape[1]], 0)
    offsets = torch.searchsorted(bins, torch.arange(experts + 1, dtype=bins.dtype, device=x.device))
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device)).view(choices.shape)
    return rows, offsets.int(), torch.where(is_padding, ~places, places).int()


def combine(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    terms = rows[places.clamp(min=0)] * weights[..., None]
    return torch.where(places[..., None] >= 0, terms, 0).sum(1).to(rows.dtype)


def choices_of(case: Any) -> Tensor:
    scores = torch.rand(case.tokens, case.experts)
    if "sparse" in case.options:  # most experts get no token
        scores += torch.rand(case.experts) < 0.25
    choices = scores.topk(case.top).indices.int()
    if "crowded" in case.options:  # one expert gets them all
        choices[:] = choices[0, 0].item()
    if "padded" in case.options:  # whole tokens, and single choices of experts that another GPU has
        choices[torch.rand(case.tokens) < 0.25] = -1
        choices[torch.rand(choices.shape) < 0.1] = case.experts
    return choices


def dispatch_inputs(case: Any, dtype: torch.dtype) -> dict[str, Any]:
    x, choices = torch.randn(case.tokens, case.hidden, dtype=dtype), choices_of(case)
    x[(choices < 0).all(1)] = torch.nan
    return {"x": x, "choices": choices, "experts": case.experts}


def combine_inputs(case: Any, dtype: torch.dtype) -> dict[str, Any]:
    _, offsets, places = dispatch(torch.empty(case.tokens, 0), choices_of(case), case.experts)
    rows, weights = torch.randn(places.numel(), case.hidden, dtype=dtype), torch.rand(places.shape)
    rows[offsets[-1] :], weights[places < 0] = torch.nan, torch.nan
    return {"rows": rows, "places": places, "weights": weights}


def compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Return what `torch.compile` makes of a formula, for each shape on its own."""

    def peer(**inputs: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=256):  # by default it stops compiling at the ninth shape
            return torch.compile(formula, fullgraph=True, dynamic=False)(**inputs)

    return peer


CASES: dict[str, Any] = {
    "sizes": {"tokens": range(1, 1101), "hidden": range(1, 8201), "experts": range(1, 301), "top": range(1, 9)},
    "where": lambda case: case.top <= case.experts,
    "options": ["sparse", "crowded", "padded"],
    "models": [{"hidden": 4096, "experts": 128, "top": 6}],
}
DISPATCH = define_operator(
    "dispatch",
    reference=dispatch,
    inputs=dispatch_inputs,
    slack=0,
    peers={"torch.compile": compiled(dispatch)},
    **CASES,
)
COMBINE = define_operator(
    "combine", reference=combine, inputs=combine_inputs, peers={"torch.compile": compiled(combine)}, **CASES
)
