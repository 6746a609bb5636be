"""A serving engine's pool of sequences. However each was fed, its outputs and its state are those of one prefill."""

import itertools
import math
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from serving import PLACES, on

import mambatile
from mambatile_suites.operators.scan.expectation import Expectation

SLOTS, HEADS, GROUPS, HEADDIM, DSTATE = 4, 4, 2, 16, 16
TOKEN = {"x": (HEADS, HEADDIM), "z": (HEADS, HEADDIM), "dt": (HEADS,), "B": (GROUPS, DSTATE), "C": (GROUPS, DSTATE)}
LENGTHS = st.integers(1, 9) | st.sampled_from([63, 64, 65, 129])


@dataclass
class Sequence:
    fed: list = field(default_factory=list)  # each a dict of tensors (1, length, ...)
    outputs: list = field(default_factory=list)
    judged: int = 0


def joined(pieces, axis):
    return {name: torch.cat([piece[name] for piece in pieces], axis) for name in TOKEN}


class Engine(RuleBasedStateMachine):
    def __init__(self, device, dtype, tf32, step=mambatile.selective_state_update):
        super().__init__()
        self.device, self.dtype, self.tf32, self.step = device, dtype, tf32, step
        self.generator = torch.Generator().manual_seed(0)
        self.pool = torch.full((SLOTS, HEADS, HEADDIM, DSTATE), math.nan, device=device)
        self.live = {}
        # From no decay to a fast one, so that old tokens still matter in some heads.
        self.layer = {"A": -torch.tensor([0, 0.05, 0.5, 5], device=device), "D": self.random(HEADS)}
        self.layer |= {"dt_bias": self.random(HEADS) - 3, "dt_softplus": True}

    def random(self, *sizes):
        return torch.randn(sizes, generator=self.generator).to(self.device)

    def tokens(self, length):
        return {name: self.random(1, length, *sizes).to(self.dtype) for name, sizes in TOKEN.items()}

    def scan(self, tokens, **options):
        return mambatile.mamba_chunk_scan_combined(**tokens, **self.layer, chunk_size=64, **options)

    def record(self, slot, tokens, y):
        sequence = self.live.setdefault(slot, Sequence())
        sequence.fed.append(tokens)
        sequence.outputs.append(y)

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def advance(self, rows, slots, **options):
        per_head = {name: self.layer[name][:, None].expand(-1, HEADDIM) for name in ("D", "dt_bias")}
        per_head["A"] = self.layer["A"][:, None, None].expand(-1, HEADDIM, DSTATE)
        rows = rows | {"dt": rows["dt"][..., None].expand(*rows["dt"].shape, HEADDIM), "dt_softplus": True}
        return self.step(self.pool, **rows, **per_head, state_batch_indices=self.indices(slots), **options)

    def copy_history(self, parent, child):
        before = self.live.get(parent, Sequence())
        self.live[child] = Sequence(list(before.fed), list(before.outputs))

    @property
    def free(self):
        return [slot for slot in range(SLOTS) if slot not in self.live]

    @rule(slot=st.integers(0, SLOTS - 1), length=LENGTHS)
    def prefill(self, slot, length):
        """A new sequence, or more of one that has been decoding."""
        tokens, initial = self.tokens(length), self.pool[slot, None] if slot in self.live else None
        y, self.pool[slot, None] = self.scan(tokens, initial_states=initial, return_final_states=True)
        self.record(slot, tokens, y)

    @precondition(lambda self: self.free and self.dtype == torch.float32)  # packed states come in x's dtype
    @rule(lengths=st.lists(LENGTHS, min_size=2, max_size=3))
    def prefill_packed(self, lengths):
        slots, lengths = self.free[: len(lengths)], lengths[: len(self.free)]
        pieces = [self.tokens(length) for length in lengths]
        ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.device)
        labels = torch.repeat_interleave(ends.diff())[None]
        y, self.pool[slots] = self.scan(joined(pieces, 1), seq_idx=labels, cu_seqlens=ends, return_varlen_states=True)
        for each in zip(slots, pieces, y.split(lengths, 1), strict=True):
            self.record(*each)

    @precondition(lambda self: self.live)
    @rule(data=st.data(), steps=st.integers(1, 4))
    def decode(self, data, steps):
        """Some of the sequences in any order, among padding rows."""
        order = data.draw(st.permutations([*self.live, -1, -1]))
        slots = order[: data.draw(st.integers(1, len(order)))]
        for _ in range(steps):
            pieces = [self.tokens(1) for _ in slots]
            y = self.advance({name: tensor[:, 0] for name, tensor in joined(pieces, 0).items()}, slots)
            for slot, piece, row in zip(slots, pieces, y, strict=True):
                if slot >= 0:
                    self.record(slot, piece, row[None, None])

    @rule(data=st.data())
    def prefill_requests(self, data):
        """New requests and resumed ones, some with no token, in a padded row. One may leave a prefix to be hit."""
        slots = data.draw(st.permutations(range(SLOTS)))[: data.draw(st.integers(1, 3))]
        lengths = [data.draw(LENGTHS | st.just(0)) for _ in slots]
        pieces, ends = [*map(self.tokens, lengths)], [0, *itertools.accumulate(lengths)]
        padding = {name: tensor.fill_(math.nan) for name, tensor in self.tokens(3).items()}
        row = {name: tensor[0] for name, tensor in joined([*pieces, padding], 1).items()}
        spare, cached = [slot for slot in self.free if slot not in slots][: min(1, lengths[0])], {}
        if spare:
            count = data.draw(st.integers(1, lengths[0]))
            cached = {"checkpoint_tokens": self.indices([count - 1]), "checkpoint_indices": self.indices(spare)}
        has_state = torch.tensor([slot in self.live for slot in slots], device=self.device)
        pool = {"states": self.pool, "state_indices": self.indices(slots), "has_initial_state": has_state}
        y = mambatile.mamba_chunk_scan_varlen(**row, **self.layer, cu_seqlens=self.indices(ends), **pool, **cached)
        if spare:
            self.copy_history(slots[0], spare[0])
            self.record(spare[0], {name: each[:, :count] for name, each in pieces[0].items()}, y[None, :count])
        for slot, piece, out in zip(slots, pieces, y[None, : ends[-1]].split(lengths, 1), strict=True):
            if out.numel():
                self.record(slot, piece, out)

    @precondition(lambda self: self.live)
    @rule(data=st.data(), is_tree=st.booleans())
    def verify_drafts(self, data, is_tree):
        """Four drafts for each sequence. The path to one of them is accepted, and its state goes into the pool."""
        slots, pieces = list(self.live), [self.tokens(4) for _ in self.live]
        parents = [[data.draw(st.integers(0, t - 1)) if is_tree and t else t - 1 for t in range(4)] for _ in slots]
        kept = self.pool.new_full((SLOTS, 4, *self.pool.shape[1:]), math.nan)
        tree = {"parent_tokens": self.indices(parents)} if is_tree else {}
        y = self.advance(joined(pieces, 0), slots, draft_states=kept, **tree)
        for slot, piece, out, own in zip(slots, pieces, y, parents, strict=True):
            path = [data.draw(st.integers(0, 3))]
            while path[0]:
                path.insert(0, own[path[0]])
            self.pool[slot] = kept[slot, path[-1]]
            self.record(slot, {name: each[:, path] for name, each in piece.items()}, out[None, path])

    @precondition(lambda self: self.live and self.free)
    @rule(data=st.data())
    def fork(self, data):
        parent, child = data.draw(st.sampled_from(list(self.live))), self.free[0]
        self.pool[child] = self.pool[parent]
        self.copy_history(parent, child)

    @precondition(lambda self: len(self.live) > 1)
    @rule(data=st.data())
    def finish(self, data):
        slot = data.draw(st.sampled_from(list(self.live)))
        self.judge(slot)
        del self.live[slot]
        self.pool[slot] = math.nan

    @invariant()
    def each_sequence_that_moved_equals_one_prefill(self):
        assert self.pool[self.free].isnan().all()
        for slot, sequence in self.live.items():
            if sequence.judged < len(sequence.fed):
                self.judge(slot)

    def teardown(self):
        for slot in self.live:  # a write into the wrong slot shows even if its sequence never moves again
            self.judge(slot)

    def judge(self, slot):
        sequence = self.live[slot]
        whole, pieced = joined(sequence.fed, 1), (torch.cat(sequence.outputs, 1), self.pool[slot, None])
        expectation = Expectation({**whole, **self.layer, "chunk_size": 64, "return_final_states": True})
        assert expectation.judge(pieced, self.tf32).fault is None
        at_once = self.scan(whole, return_final_states=True)
        assert expectation.judge(pieced, self.tf32, other=at_once, widen=1.5).fault is None
        sequence.judged = len(sequence.fed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("place", PLACES)
def test_prefill_then_decode_equals_one_longer_prefill(place, dtype):
    with on(place) as device:
        few = settings(max_examples=8, stateful_step_count=10)
        run_state_machine_as_test(lambda: Engine(device, dtype, tf32=place != "torch"), settings=few)


def padding_goes_to_slot_zero(*args, state_batch_indices, **kwargs):
    return mambatile.selective_state_update(*args, state_batch_indices=state_batch_indices.clamp(min=0), **kwargs)


def the_state_passes_through_bfloat16(pool, **kwargs):
    return mambatile.selective_state_update(pool.copy_(pool.bfloat16()), **kwargs)


def a_tree_is_a_chain(*args, parent_tokens=None, **kwargs):
    return mambatile.selective_state_update(*args, **kwargs)


@pytest.mark.parametrize("step", [padding_goes_to_slot_zero, the_state_passes_through_bfloat16, a_tree_is_a_chain])
def test_the_machine_finds_an_engines_usual_faults(step):
    unshrunk = settings(max_examples=30, stateful_step_count=10, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError):
        run_state_machine_as_test(lambda: Engine("cpu", torch.float32, False, step), settings=unshrunk)
