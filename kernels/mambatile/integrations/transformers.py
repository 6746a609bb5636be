"""Making a Hugging Face Transformers model call our operators, and every use of Transformers' private parts."""

import inspect
from functools import cache
from typing import Any

from torch import Tensor, nn

from mambatile.conv1d.api import causal_conv1d_fn, causal_conv1d_update
from mambatile.conv1d.problem import ACTIVATIONS
from mambatile.integrations import patching
from mambatile.integrations.patching import OURS, Function, Methods, Operators, Patch
from mambatile.mixer.api import mamba_split_conv1d_scan_combined
from mambatile.runtime.sequences import labels_of
from mambatile.ssd.api import mamba_chunk_scan_combined
from mambatile.ssd.problem import check_boundaries
from mambatile.step.api import selective_state_update

__all__ = ["OURS", "Operators", "Patch", "patch_transformers"]

# Functions of a layer's own module. In training it first offers all its work to the shortcut.
SCAN, STEP, SHORTCUT = "mamba2_chunk_scan", "mamba2_selective_state_update", "mamba2_split_conv1d_scan_combined"
CONVOLUTION, CONVOLUTION_STEP = "causal_conv1d_fn", "causal_conv1d_update"
SCAN_RELAY, CONVOLUTION_RELAY = "mamba2_scan_forward", "causal_conv1d_forward"  # in 5.27 a layer calls through these
TESTED = "5.17 and 5.27"


def patch_transformers(model: nn.Module, operators: Operators = OURS) -> Patch:
    """Make this model's Mamba-2 layers use our operators. Its weights are not touched."""
    methods: Methods = {}
    for layer in filter(_is_mamba2, patching.modules_of(model)):
        methods[layer, "forward"] = _layer_forward(type(layer).forward, operators, layer.activation in ACTIVATIONS)
        if norm := _gated_norm(layer):
            methods[norm, "forward"] = _norm_forward(operators.norm)
    if not methods:
        raise ValueError(
            f"model is a {type(model).__name__}, and none of its layers calls {SCAN} and {STEP}. "
            f"It must be one of Transformers' own Mamba-2 models or hybrids. Versions {TESTED} are known to work."
        )
    return Patch(methods)


def _is_mamba2(module: nn.Module) -> bool:
    caller = inspect.unwrap(type(module).forward)
    caller = inspect.isfunction(caller) and inspect.unwrap(_relay(caller, SCAN_RELAY) or caller)
    return inspect.isfunction(caller) and {SCAN, STEP} <= set(caller.__code__.co_names)


def _relay(function: Any, name: str) -> Any:
    relay = function.__globals__.get(name) if name in function.__code__.co_names else None
    if isinstance(relay, nn.Module):  # into which Hugging Face's `kernels` package wraps a function
        return inspect.getclosurevars(type(relay).forward).nonlocals.get("func")
    return relay


@cache
def _layer_forward(original: Function, operators: Operators, known_activation: bool) -> Function:
    meanings = {
        SCAN: _ignoring_strangers(operators.scan, mamba_chunk_scan_combined),
        STEP: _ignoring_strangers(operators.step, selective_state_update),
    }
    if known_activation:
        meanings[CONVOLUTION] = _ignoring_strangers(operators.conv, causal_conv1d_fn)
        meanings[CONVOLUTION_STEP] = _ignoring_strangers(operators.conv_update, causal_conv1d_update)
    for name in (SCAN_RELAY, CONVOLUTION_RELAY):
        if relay := _relay(inspect.unwrap(original), name):
            meanings[name] = patching.rebound(relay, meanings)
    mixer = _ignoring_strangers(patching.mixer_on(operators), mamba_split_conv1d_scan_combined)
    at_once = patching.rebound(original, meanings | {SHORTCUT: mixer})
    part_by_part = patching.rebound(original, meanings | {SHORTCUT: lambda *_, **__: None})

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("cu_seqlens") is not None:  # the convolution and the shortcut know only seq_idx
            cu_seqlens, tokens = kwargs.pop("cu_seqlens"), (args[0] if args else kwargs["hidden_states"])
            check_boundaries(tokens[..., None], cu_seqlens, kwargs.get("seq_idx"))
            if kwargs.get("seq_idx") is None:
                kwargs["seq_idx"] = labels_of(cu_seqlens, tokens.shape[1])
        mask = args[2] if len(args) > 2 else kwargs.get("attention_mask")
        exact = self.training and known_activation and mask is None and _shortcut_fits(self)
        return (at_once if exact else part_by_part)(self, *args, **kwargs)

    return forward


def _shortcut_fits(layer: Any) -> bool:
    """Whether the shortcut computes what the rest of the layer would, so that a model trains as it is evaluated.

    It is told of no mask and of one kind of norm, and reads the projection's weights past any adapter or hook.
    """
    projection, norm = layer.out_proj, _gated_norm(layer)
    hooked = projection._forward_hooks or projection._forward_pre_hooks or "forward" in projection.__dict__
    if hooked or type(projection) is not nn.Linear:
        return False
    channels = projection.in_features
    if norm is None:
        return not getattr(layer, "mamba_rms_norm", True)  # Falcon-H1 may have none; any other is a stranger's
    return _norm_options(norm, channels) == (channels // layer.n_groups, False)


def _ignoring_strangers(function: Function, like: Function) -> Function:
    """A layer passes on whatever keywords the model got."""
    known = tuple(inspect.signature(like).parameters)
    return lambda *args, **kwargs: function(*args, **{name: kwargs[name] for name in kwargs if name in known})


def _gated_norm(layer: nn.Module) -> nn.Module | None:
    norm = getattr(layer, "norm", None)
    return norm if type(norm).__name__.endswith("RMSNormGated") else None


def _norm_options(norm: Any, channels: int) -> tuple[int, bool]:
    # Nemotron-H and Zamba2 name the size of a group, Falcon-H1 their number, and the others have one.
    size = getattr(norm, "group_size", channels // getattr(norm, "n_groups", 1))
    return size, getattr(norm, "norm_before_gate", False)


@cache
def _norm_forward(norm: Function) -> Function:
    def forward(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
        size, last = _norm_options(self, hidden_states.shape[-1])
        return norm(hidden_states, self.weight, None, gate, self.variance_epsilon, size, last)

    return forward
