"""flash-linear-attention's gated delta rule, as an operator of one's own. With that package, in this folder:

mambatile check --operator delta_rule:DELTA --impl fla.ops.gated_delta_rule:chunk_gated_delta_rule
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from mambatile_suites.testing import define_operator


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    output_final_state: bool,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    batch, length, heads, keydim = k.shape
    state = v.new_zeros(batch, heads, keydim, v.shape[-1]) if initial_state is None else initial_state
    outputs = []
    for t in range(length):
        state = state * g[:, t, :, None, None].exp()
        update = beta[:, t, :, None] * (v[:, t] - (k[:, t, :, :, None] * state).sum(2))
        state = state + k[:, t, :, :, None] * update[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(2) * keydim**-0.5)
    return torch.stack(outputs, 1), state


def inputs(case: Any, dtype: torch.dtype) -> dict[str, Any]:
    tokens = (case.batch, case.length, case.heads)
    given = {name: normalize(torch.randn(*tokens, case.keydim), dim=-1).to(dtype) for name in "qk"}
    given |= {"v": torch.randn(*tokens, case.valuedim, dtype=dtype), "beta": torch.rand(tokens, dtype=dtype)}
    given["g"] = logsigmoid(torch.randn(tokens)) / (100 if "slow" in case.options else 1)
    if "init" in case.options:
        given["initial_state"] = torch.randn(case.batch, case.heads, case.keydim, case.valuedim)
    return given | {"output_final_state": True}


DELTA = define_operator(
    "delta",
    reference=gated_delta_rule,
    inputs=inputs,
    sizes={
        "length": range(1, 301),
        "batch": range(1, 4),
        "heads": range(1, 5),
        "keydim": range(1, 257),
        "valuedim": range(1, 257),
    },
    options=["slow", "init"],
    models=[{"keydim": 128, "valuedim": 128}],
    differentiable=["q", "k", "v", "g", "beta", "initial_state"],
)
