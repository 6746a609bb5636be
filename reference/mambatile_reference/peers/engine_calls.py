"""From our serving functions' arguments to the calls that vLLM's and SGLang's Mamba-2 layers make.

Each has two parts. The first works out on the host what an engine works out once for all its layers, and is not timed.
The second takes the engine's functions, and does what the layer does around them: it gathers and scatters the states.
"""

from collections.abc import Callable
from itertools import accumulate, chain, pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Arguments = dict[str, Any]
CHUNK = 128  # as Nemotron-H sets it
CONV_BLOCK = 8  # tokens in a block of vLLM's convolution


class Call(NamedTuple):
    prepare: Callable[..., Arguments]
    run: Callable[..., Tensor]  # takes the engine's functions first


def _integers(like: Tensor, **lists: Any) -> Arguments:
    return {name: like.new_tensor(values, dtype=torch.int32) for name, values in lists.items()}


def _requests(
    cu_seqlens: Tensor, state_indices: Tensor | None = None, has_initial_state: Tensor | None = None, **others: Any
) -> Arguments:
    """Fill in the defaults, which an engine always passes."""
    numbers = torch.arange(len(cu_seqlens) - 1, dtype=torch.int32, device=cu_seqlens.device)
    slots = numbers if state_indices is None else state_indices
    has_state = numbers >= 0 if has_initial_state is None else has_initial_state
    return others | {"cu_seqlens": cu_seqlens, "slots": slots, "has_state": has_state}


def _gathered(states: Tensor, slots: Tensor, has_state: Tensor) -> Tensor:
    return torch.where(has_state[:, None, None, None], states[slots], 0)


def _vllm_chunks(checkpoint_tokens: Tensor | None = None, **given: Any) -> Arguments:
    """No chunk crosses a request or a checkpoint."""
    ends, wanted = given["cu_seqlens"].tolist(), [] if checkpoint_tokens is None else checkpoint_tokens.tolist()
    starts = [
        sorted({*range(begin, end, CHUNK), *(token + 1 for token in wanted if begin <= token < end - 1)})
        for begin, end in pairwise(ends)
    ]
    edges = [*chain(*starts), ends[-1]]
    return _requests(**given) | _integers(
        given["x"],
        cu_chunk_seqlens=edges,
        last_chunk_indices=[count - 1 for count in accumulate(map(len, starts))],
        seq_idx=[request for request, chunks in enumerate(starts) for _ in chunks],
        checkpoint_chunks=[edges.index(token + 1) - 1 for token in wanted],
    )


def _vllm_prefill(
    engine: Any, x: Tensor, states: Tensor, slots: Tensor, has_state: Tensor, checkpoint_chunks: Tensor,
    checkpoint_indices: Tensor | None = None, out: Tensor | None = None, **others: Any,
) -> Tensor:  # fmt: skip
    out = x.new_empty(x.shape) if out is None else out
    others |= {"initial_states": _gathered(states, slots, has_state), "state_dtype": states.dtype, "out": out}
    scan = engine.mamba_chunk_scan_combined_varlen
    if checkpoint_indices is None:
        scan(x=x, chunk_size=CHUNK, final_states_out=states, final_state_indices=slots, **others)
    else:
        by_chunk = scan(x=x, chunk_size=CHUNK, return_intermediate_states=True, **others)
        states[slots], states[checkpoint_indices] = by_chunk[others["last_chunk_indices"]], by_chunk[checkpoint_chunks]
    return out


def _sglang_chunks(checkpoint_tokens: Tensor | None = None, **given: Any) -> Arguments:
    """The chunks lie on one grid, and are cut again where a request starts."""
    cu_seqlens = given["cu_seqlens"]
    ends = cu_seqlens.tolist()
    starts = sorted({*range(0, ends[-1], CHUNK), *ends[:-1]})
    seq_idx = torch.repeat_interleave(cu_seqlens.diff()).int()[None]
    found = _requests(**given) | {"seq_idx": seq_idx}
    if checkpoint_tokens is not None:
        found |= {"track_seq_idx": seq_idx[0, checkpoint_tokens], "track_end_locs": checkpoint_tokens + 1}
    chunks, offsets = zip(*(divmod(start, CHUNK) for start in starts), strict=True)
    return found | _integers(cu_seqlens, chunk_indices=chunks, chunk_offsets=offsets)


def _sglang_prefill(
    engine: Any, x: Tensor, states: Tensor, slots: Tensor, has_state: Tensor, checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None, **others: Any,
) -> Tensor:  # fmt: skip
    out = x.new_empty(x.shape) if out is None else out
    others |= {name: others[name][None] for name in ("dt", "B", "C", "z") if name in others}
    others |= {"initial_states": _gathered(states, slots, has_state), "state_dtype": states.dtype, "out": out[None]}
    _, states[slots], tracked = engine.mamba_chunk_scan_combined(
        x=x[None], chunk_size=CHUNK, return_varlen_states=True, return_track_states=True, **others
    )
    if checkpoint_indices is not None:
        states[checkpoint_indices] = tracked[0]
    return out


def _padded_with_zeros(x: Tensor, D: Tensor | None = None, dt_bias: Tensor | None = None, **others: Any) -> Arguments:
    """Both engines' launchers need these two."""
    zeros = [x.new_zeros(()).expand(x.shape[-2:]) if each is None else each for each in (D, dt_bias)]
    return others | {"x": x, "D": zeros[0], "dt_bias": zeros[1]}


def _vllm_steps(pad_slot_id: int = -1, **given: Any) -> Arguments:
    """It takes several tokens only in a packed row."""
    x, found = given["x"], _padded_with_zeros(**given) | {"null_block_id": pad_slot_id}
    if x.ndim == 4:
        found["cu_seqlens"] = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
    return found


def _vllm_decode(engine: Any, out: Tensor | None = None, **others: Any) -> Tensor:
    x = others["x"]
    out = x.new_empty(x.shape) if out is None else out
    others["out"] = out
    if x.ndim == 4:
        others |= {name: others[name].flatten(0, 1) for name in ("x", "dt", "B", "C", "z", "out") if name in others}
    engine.selective_state_update(**others)
    return out


def _sglang_steps(num_accepted_tokens: Tensor | None = None, **given: Any) -> Arguments:
    """It keeps each token's state only in a buffer. If a table's rows are blocks of slots, the pool is that buffer."""
    found, table = _padded_with_zeros(**given), given.get("state_batch_indices")
    if table is not None and table.ndim == 2 and num_accepted_tokens is not None:
        pool, width = given["state"], table.shape[1]
        found["state_batch_indices"] = table.gather(1, num_accepted_tokens[:, None].long() - 1)[:, 0]
        found["draft_states"] = pool[: len(pool) // width * width].unflatten(0, (-1, width))
        found["dst_state_batch_indices"] = table[:, 0] // width
    return found


def _sglang_decode(
    engine: Any, out: Tensor | None = None, draft_states: Tensor | None = None, parent_tokens: Tensor | None = None,
    dst_state_batch_indices: Tensor | None = None, **others: Any,
) -> Tensor:  # fmt: skip
    out = others["x"].new_empty(others["x"].shape) if out is None else out
    others |= {"intermediate_states_buffer": draft_states, "intermediate_state_indices": dst_state_batch_indices}
    others |= {"disable_state_update": draft_states is not None, "retrieve_parent_token": parent_tokens}
    engine.selective_state_update(out=out, **others)
    return out


def _vllm_blocks(**given: Any) -> Arguments:
    counts = [-(-length // CONV_BLOCK) for length in given["cu_seqlens"].diff().tolist()]
    requests = [request for request, count in enumerate(counts) for _ in range(count)]
    blocks = _integers(given["x"], batch_ptr=requests, token_chunk_offset_ptr=[*chain(*map(range, counts))])
    return _requests(**given) | blocks


def _vllm_convolve(engine: Any, batch_ptr: Tensor, token_chunk_offset_ptr: Tensor, **others: Any) -> Tensor:
    tables = {"batch_ptr": batch_ptr, "token_chunk_offset_ptr": token_chunk_offset_ptr}
    counts = {"tot": len(batch_ptr), "mlist_len": len(batch_ptr), "mlist": None, "offsetlist": None}
    metadata = SimpleNamespace(nums_dict={CONV_BLOCK: tables | counts}, **tables)
    return _convolve(engine, metadata=metadata, null_block_id=-1, **others)


def _sglang_lengths(**given: Any) -> Arguments:
    return _requests(**given) | {"seq_lens_cpu": given["cu_seqlens"].diff().tolist()}


def _convolve(
    engine: Any, x: Tensor, states: Tensor, cu_seqlens: Tensor, slots: Tensor, has_state: Tensor,
    activation: str | None = None, **others: Any,
) -> Tensor:  # fmt: skip
    others |= {"conv_states": states, "query_start_loc": cu_seqlens, "cache_indices": slots}
    y: Tensor = engine.causal_conv1d_fn(x.T, has_initial_state=has_state, activation=activation, **others)
    return y.T


def _vllm_conv_step(
    engine: Any, x: Tensor, out: Tensor | None = None, pad_slot_id: int = -1, cu_seqlens: Tensor | None = None,
    **others: Any,
) -> Tensor:  # fmt: skip
    most = others["conv_state"].shape[2] - others["weight"].shape[1] + 2
    others |= {"null_block_id": pad_slot_id, "query_start_loc": cu_seqlens, "max_query_len": most}
    y: Tensor = engine.causal_conv1d_update(x, out=torch.empty_like(x) if out is None else out, **others)
    return y


def _sglang_conv_step(engine: Any, num_accepted_tokens: Tensor | None = None, **others: Any) -> Tensor:
    y: Tensor = engine.causal_conv1d_update(num_accept_tokens=num_accepted_tokens, **others)
    return y


CALLS = {  # by engine and operator
    ("vllm", "prefill"): Call(_vllm_chunks, _vllm_prefill),
    ("sglang", "prefill"): Call(_sglang_chunks, _sglang_prefill),
    ("vllm", "decode"): Call(_vllm_steps, _vllm_decode),
    ("sglang", "decode"): Call(_sglang_steps, _sglang_decode),
    ("vllm", "convprefill"): Call(_vllm_blocks, _vllm_convolve),
    ("sglang", "convprefill"): Call(_sglang_lengths, _convolve),
    ("vllm", "convdecode"): Call(lambda **given: given, _vllm_conv_step),
    ("sglang", "convdecode"): Call(lambda **given: given, _sglang_conv_step),
}
