"""Where a request's tokens lie and its states go, for the cases of both decode steps."""

import math
import random
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mambatile_suites.core.inputs import Inputs, placed
from mambatile_suites.core.pools import bytes_moved, index_dtype

OPTIONS = {
    "tokens": "x has an axis of tokens even if there is one",
    "ragged": "cu_seqlens, with requests of any number of tokens up to the most, or none",
    "tree": "parent_tokens",
    "moved": "the last state goes to another slot than is read",
    "each": "a table of slots keeps the state after each token, and num_accepted_tokens says which one is read",
    "blocks": "that, and each request's slots follow each other",
    "buffer": "draft_states takes the state after each token",
    "padding": "every third request is padding",
    "slot0": "pad_slot_id is 0",
    "out": "the output goes to `out`",
    "int64": "the indices in int64",
}
TABLES = ("each", "blocks")
KEEPING = ("moved", *TABLES, "buffer")
ARGUMENTS = {
    "cu_seqlens": ("ragged",),
    "parent_tokens": ("tree",),
    "num_accepted_tokens": TABLES,
    "draft_states": ("buffer",),
    "pad_slot_id": ("slot0",),
    "out": ("out",),
}
BATCHES = (1, 4, 16, 64, 256)  # of the grids


def rows_of(case: Any) -> tuple[int, ...]:
    """Return the sizes of x's batch and tokens, as one axis or two."""
    if "ragged" in case.options:
        return (case.batch * case.tokens,)
    return (case.batch, case.tokens) if case.tokens > 1 or "tokens" in case.options else (case.batch,)


def slots_of(case: Any) -> int:
    """Return the size of the pool. No request has its first slot, or its first block of them."""
    each = 2 if "moved" in case.options else 1 if case.options.isdisjoint(TABLES) else case.tokens
    return int((case.batch + 1) * each)


def floor_bytes(pool: str, case: Any, inputs: Inputs) -> int:
    """A request reads one slot, and writes one, or one for each token."""
    written = 1 if case.options.isdisjoint({*TABLES, "buffer"}) else case.tokens
    return bytes_moved(inputs, pool, case.batch * (1 + written))


def routes(case: Any, name: str, pool: Tensor, x: Tensor) -> Inputs:
    """Return the keywords, and the indices under this name."""
    options, batch, tokens, chance = case.options, case.batch, case.tokens, random.Random(case.seed)
    slots, requests = chance.sample(range(1, len(pool)), len(pool) - 1), range(batch)
    sources: list[Any] = slots[:batch]
    lists: dict[str, Any] = {name: sources}
    if "blocks" in options:
        sources[:] = [[*range(n * tokens, (n + 1) * tokens)] for n in chance.sample(range(1, batch + 1), batch)]
    elif "each" in options:
        sources[:] = [slots[row * tokens :][:tokens] for row in requests]
    elif options & {"moved", "buffer"}:
        lists[f"dst_{name}"] = (
            slots[batch:][:batch] if "moved" in options else chance.sample(range(1, batch + 1), batch)
        )
    if options & {*TABLES, "window"}:
        lists["num_accepted_tokens"] = [chance.randint(1, tokens) for _ in requests]
    if "ragged" in options:
        lists["cu_seqlens"] = [0, *accumulate(chance.randint(0, tokens) if row else tokens for row in requests)]
    if "tree" in options:
        lists["parent_tokens"] = [[chance.randrange(max(1, t)) for t in range(tokens)] for _ in requests]
    indices = {each: torch.tensor(values) for each, values in lists.items()}
    if "padding" in options:
        indices[name][1::3] = 0 if "slot0" in options else -1

    found: Inputs = {each: placed(each, values, case, x.device, index_dtype(case)) for each, values in indices.items()}
    if "buffer" in options:
        found["draft_states"] = placed(
            "", pool.new_ones(batch + 1, tokens + 1, *pool.shape[1:]), case, x.device, pool.dtype
        )
    if "out" in options:
        found["out"] = placed("out", torch.full_like(x, math.nan), case, x.device, x.dtype)
    return found | ({"pad_slot_id": 0} if "slot0" in options else {})


def padding_of(name: str, inputs: Inputs) -> Tensor:
    """Return a mask over x's first axis."""
    slots = inputs[name].reshape(len(inputs[name]), -1)[:, 0]
    is_padding: Tensor = (slots < 0) | (slots == inputs.get("pad_slot_id", -1))
    if "cu_seqlens" not in inputs:
        return is_padding
    by_token = is_padding.repeat_interleave(inputs["cu_seqlens"].diff())
    return torch.nn.functional.pad(by_token, (0, len(inputs["x"]) - len(by_token)))
