"""One call's arguments, checked once."""

from typing import NamedTuple

import torch
from torch import Tensor

from mambatile.runtime.arguments import INTEGERS, expect, expect_out, require_dtype, require_writable, sizes_of
from mambatile.runtime.drafts import PLAIN, Drafts
from mambatile.runtime.pools import Requests

X_AXES = ("batch", "dim", "length")
POOL_AXES = ("slots", "dim", "state_len")
ACTIVATIONS = (None, "silu", "swish")


class Shape(NamedTuple):
    """What the speed of a call depends on."""

    batch: int
    dim: int
    length: int
    width: int
    itemsize: int
    channel_last: bool
    packed: bool


class ConvProblem(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    seq_idx: Tensor | None
    initial_states: Tensor | None
    return_final_states: bool
    silu: bool

    @property
    def shape(self) -> Shape:
        x = self.x
        return Shape._make((*x.shape, self.weight.shape[1], x.itemsize, is_channel_last(x), self.seq_idx is not None))

    @property
    def is_empty(self) -> bool:
        return not self.x.numel()

    def new_final_states(self) -> Tensor:
        """Return them channel-last, as causal-conv1d does. If they are not wanted, they have no batch row."""
        x, (dim, width) = self.x, self.weight.shape
        sizes = (x.shape[0] if self.return_final_states else 0, dim, width - 1)
        return x.new_empty_strided(sizes, (dim * (width - 1), 1, dim))

    def check(self) -> None:
        x, weight, bias, seq_idx, initial_states, return_final_states, _ = self
        batch, dim, length = sizes_of("x", x, X_AXES)
        width = check_filter(x, dim, weight, bias)
        if seq_idx is not None:
            expect("seq_idx", seq_idx, ("batch", "length"), (batch, length), x.device, INTEGERS)
            if return_final_states:
                raise ValueError("seq_idx is given, and a packed row has no one final state to return.")
        if initial_states is not None:
            expect("initial_states", initial_states, ("batch", "dim", "width - 1"), (batch, dim, width - 1), x.device)


class UpdateProblem(NamedTuple):
    conv_state: Tensor
    x: Tensor  # (batch, dim) or (batch, dim, length)
    weight: Tensor
    bias: Tensor | None
    silu: bool
    cache_seqlens: Tensor | None
    conv_state_indices: Tensor | None
    out: Tensor | None = None
    drafts: Drafts = PLAIN

    @property
    def batch(self) -> int:
        return self.x.shape[0] if self.drafts.cu_seqlens is None else len(self.drafts.cu_seqlens) - 1

    @property
    def tokens(self) -> int | None:
        """Return the size of x's axis of tokens, if it has one."""
        return self.x.shape[2] if self.x.ndim == 3 else None

    @property
    def is_window(self) -> bool:
        """Return whether num_accepted_tokens counts within a slot, and does not choose one."""
        return self.drafts.num_accepted_tokens is not None and getattr(self.conv_state_indices, "ndim", 1) == 1

    @property
    def room(self) -> int | None:
        """Return the most tokens that a request may have, if anything limits them."""
        if self.is_window:
            return self.conv_state.shape[2] - self.weight.shape[1] + 2
        return self.drafts.room(self.conv_state_indices)

    @property
    def is_empty(self) -> bool:
        return not (self.x.numel() and self.conv_state.numel() and self.batch)

    def check(self) -> None:
        state, x, weight, bias, _, cache_seqlens, indices, out, drafts = self
        axes = X_AXES[:2] if getattr(x, "ndim", 0) == 2 else X_AXES
        batch, dim = sizes_of("x", x, axes)[:2]
        width, device = check_filter(x, dim, weight, bias), x.device
        slots = check_pool("conv_state", state, dim, width, device)
        if out is not None:
            expect_out(out, axes, x)
        if cache_seqlens is not None:
            expect("cache_seqlens", cache_seqlens, X_AXES[:1], (batch,), device, INTEGERS)
        if drafts is not PLAIN:
            self._check_drafts()
        elif indices is not None:
            expect("conv_state_indices", indices, X_AXES[:1], (batch,), device, INTEGERS)
        elif slots < batch:
            raise ValueError(f"conv_state has {slots} slots, but x has batch {batch}. Each row needs its own slot.")

    def _check_drafts(self) -> None:
        state, drafts, width = self.conv_state, self.drafts, self.weight.shape[1]
        if self.cache_seqlens is not None:
            raise ValueError("cache_seqlens makes the state a ring, which of the later keywords takes only out.")
        drafts.check("conv_state_indices", self.conv_state_indices, state, self.x, self.tokens)
        if self.is_window and (width < 2 or drafts.room(self.conv_state_indices) is not None):
            raise ValueError(
                "num_accepted_tokens with one slot for each request keeps a chain of tokens in that slot. It needs a "
                "width of 2 or more, and no tree or state for each token."
            )
        if self.is_window and state.shape[2] < (needed := width - 2 + (self.tokens or 1)):
            raise ValueError(f"conv_state holds {state.shape[2]} tokens; with num_accepted_tokens it needs {needed}.")


class VarlenProblem(NamedTuple):
    x: Tensor  # (tokens, dim)
    weight: Tensor
    bias: Tensor | None
    silu: bool
    requests: Requests
    out: Tensor | None

    @property
    def is_empty(self) -> bool:
        return not (self.x.numel() and self.requests.states.numel())

    def check(self) -> None:
        x, axes = self.x, ("tokens", "dim")
        dim = sizes_of("x", x, axes)[1]
        check_pool("states", self.requests.states, dim, check_filter(x, dim, self.weight, self.bias), x.device)
        self.requests.check(x)
        if self.out is not None:
            expect_out(self.out, axes, x)


def check_pool(name: str, pool: Tensor, dim: int, width: int, device: torch.device) -> int:
    """Return its number of slots."""
    slots, _, kept = sizes_of(name, pool, POOL_AXES)
    expect(name, pool, POOL_AXES, (slots, dim, kept), device)
    if kept < width - 1:
        raise ValueError(f"{name} holds {kept} tokens, and a weight of width {width} needs {width - 1}.")
    require_writable(name, pool)
    return slots


def check_filter(x: Tensor, dim: int, weight: Tensor, bias: Tensor | None) -> int:
    """Return its width."""
    require_dtype("x", x)
    width = sizes_of("weight", weight, ("dim", "width"))[1]
    expect("weight", weight, ("dim", "width"), (dim, width), x.device)
    if not width:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; its width must be 1 or more.")
    if bias is not None:
        expect("bias", bias, ("dim",), (dim,), x.device)
    return width


def is_silu(activation: object) -> bool:
    if activation not in ACTIVATIONS:
        raise ValueError(f'activation is {activation!r}; it must be "silu", "swish" or None.')
    return activation is not None


def is_channel_last(tensor: Tensor) -> bool:
    """Return whether a (batch, dim, length) tensor has its channels side by side, as a layer's projection has."""
    _, across, along = tensor.stride()
    return across == 1 and (along != 1 or tensor.shape[2] == 1)


def new_like(tensor: Tensor) -> Tensor:
    """Return an empty result or gradient. One with three axes is channel-last if this is."""
    sizes = tensor.shape
    if len(sizes) == 3 and is_channel_last(tensor):
        return tensor.new_empty_strided(sizes, (sizes[1] * sizes[2], 1, sizes[1]))
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
