"""Making mamba_ssm's own `Mamba2` modules call our operators, and every use of those modules' private parts."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from mambatile.integrations import patching
from mambatile.integrations.patching import OURS, Function, Methods, Operators, Patch
from mambatile.runtime.sequences import labels_of
from mambatile.ssd.problem import check_boundaries

MIXER, SCAN = "mamba_split_conv1d_scan_combined", "mamba_chunk_scan_combined"
STEP, NORM = "selective_state_update", "rmsnorm_fn"


def patch_mamba_ssm(model: nn.Module, operators: Operators = OURS) -> Patch:
    """Make a `Mamba2` module, or each one in a model, train, prefill and decode on our operators."""
    methods: Methods = {}
    for layer in patching.modules_of(model):
        if _calls(layer, "forward", MIXER) and _calls(layer, "forward", SCAN):
            parts = [(layer, "forward", MIXER), (layer, "step", STEP), (getattr(layer, "norm", layer), "forward", NORM)]
            for module, name, operator in parts:
                if _calls(module, name, operator):
                    methods[module, name] = _method(getattr(type(module), name), operators)
            methods[layer, "forward"] = _apart_by_cu_seqlens(methods[layer, "forward"])
    if not methods:
        raise ValueError(
            f"model is a {type(model).__name__}, and none of its layers calls {MIXER} and {SCAN}. "
            "It must be or hold mamba_ssm's Mamba2. For a Transformers model, use patch_transformers."
        )
    return Patch(methods)


def _calls(module: nn.Module, method: str, name: str) -> bool:
    function = inspect.unwrap(getattr(type(module), method, object))
    return inspect.isfunction(function) and name in function.__code__.co_names


@cache
def _method(original: Function, operators: Operators) -> Function:
    meanings = {MIXER: patching.mixer_on(operators), SCAN: operators.scan, STEP: operators.step, NORM: operators.norm}
    meanings |= {"causal_conv1d_fn": operators.conv, "causal_conv1d_update": operators.conv_update}
    return patching.rebound(original, meanings)


@cache
def _apart_by_cu_seqlens(forward: Function) -> Function:
    """The layer's convolution and its training path know only seq_idx."""
    if list(inspect.signature(forward).parameters)[1:5] != ["u", "seqlen", "seq_idx", "cu_seqlens"]:
        return forward

    def with_seq_idx(
        self: Any, u: Tensor, seqlen: Any = None, seq_idx: Any = None, cu_seqlens: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if seq_idx is None and cu_seqlens is not None:
            rows = u if seqlen is None else torch.unflatten(u, 0, (-1, seqlen))
            check_boundaries(rows[..., None], cu_seqlens, None)
            seq_idx = labels_of(cu_seqlens, rows.shape[1])
        return forward(self, u, seqlen, seq_idx, cu_seqlens, *args, **kwargs)

    return with_seq_idx
