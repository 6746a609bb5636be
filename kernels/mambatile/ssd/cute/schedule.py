"""Which block of the Hopper kernel takes which tokens. The kernel runs these very functions, so they do not branch.

A job is one team of tiles through one row. There are four ways to deal the jobs out:

- Whole, in waves. Neighbours run side by side, and find B and C in the L2 cache.
- In a relay, where the last wave would leave SMs idle. The chunks of the last two waves are shared evenly, by
  McNaughton's wrap-around rule: a shared job's start comes first in one block's share, and its end last in a later
  one's. Gangs of neighbours share alike, and so stay side by side.
- In segments, where there are far fewer jobs than SMs. A segment's block catches up from the row's start with the state
  alone, which is quicker than walking, so later segments are shorter.
- In a chain, for long unpacked rows. A segment's block catches up over the segment before alone, from a state of zero.
  That gives a link. The first block has nothing to catch up, and walks a lead of the row for its link. Each block then
  adds the earlier links to its own, and walks on.

The first three do the same arithmetic on each chunk of an unpacked row, so they give the same bits. A block waits only
for ones of a lower number, and blocks take their numbers as they start. So no wait depends on how many run at once.
"""

from typing import Any, NamedTuple

from mambatile.ssd.cute.config import L

MOST_SEGMENTS = 4
# A source or a target is a slot, or one of these.
ZERO, KEPT, RELAYED, INVALID, NOWHERE, LINK = range(-1, -7, -1)
SIGNAL = -1


class Plan(NamedTuple):
    blocks: Any
    teams: Any  # of one row
    jobs: Any
    chunks: Any  # of one row
    waves: Any = 0  # before those that are shared
    share: Any = 0  # chunks of a block, after those
    gang: Any = 1
    segments: Any = 1
    second: Any = 0  # the first chunks of the later segments
    third: Any = 0
    fourth: Any = 0
    lead: Any = 0  # chunks before a chain's segments

    @property
    def is_relay(self) -> bool:
        return bool(self.share % self.chunks)

    @property
    def is_chain(self) -> bool:
        return bool(self.lead)


class Item(NamedTuple):
    """Catch up from token `origin` to `begin`, then walk to `end`."""

    batch: Any
    team: Any
    origin: Any
    begin: Any
    end: Any
    source: Any  # of the state at `origin`
    target: Any  # for the state at `end`
    flag: Any
    sync: Any  # SIGNAL: raise the flag at the end. Else how many signals must come before `target` is written.
    links: Any = 0  # to add to the state first: those with the flags just below `flag`


def in_waves(teams: int, jobs: int, chunks: int, sms: int) -> Plan:
    blocks = min(jobs, sms)
    return Plan(blocks, teams, jobs, chunks, (jobs - 1) // blocks, chunks)


def in_a_relay(teams: int, jobs: int, chunks: int, sms: int) -> Plan:
    """For more jobs than SMs."""
    gang = next(size for size in (4, 2, 1) if teams % size == sms % size == 0)
    waves = jobs // sms - 1
    return Plan(sms, teams, jobs, chunks, waves, -(-(jobs - waves * sms) * chunks // sms), gang)


def in_segments(teams: int, jobs: int, chunks: int, segments: int, saving: float) -> Plan:
    """`saving` is the share of a chunk's time that catching up saves. All segments then end together."""
    shares = [(1 - saving**index) / (1 - saving**segments) for index in range(1, segments)]
    edges = [min(int(chunks * share), chunks - segments + index) for index, share in enumerate(shares, 1)]
    return Plan(jobs * segments, teams, jobs, chunks, 0, 0, 1, segments, *edges)


def in_a_chain(teams: int, jobs: int, chunks: int, segments: int, saving: float) -> Plan:
    """For more chunks than segments. The lead takes as long to walk as a segment to catch up."""
    lead = max(1, int(chunks * (1 - saving) / (segments + 1 - saving)))
    return Plan(jobs * segments, teams, jobs, chunks, segments=segments, lead=lead)


def count_items(plan: Plan, block: Any) -> Any:
    low, high = _share_of(plan, block)
    shared = _if(high > low, (high - 1) // plan.chunks - low // plan.chunks + 1, 0)
    return _if(plan.segments > 1, _if(plan.lead > 0, 2, 1), plan.waves + shared)


def item_of(plan: Plan, block: Any, index: Any, length: Any, has_initial_states: Any) -> Item:
    pairs = zip(*(each(plan, block, index, has_initial_states) for each in (_chained, _unchained)), strict=True)
    batch, team, origin, begin, end, *rest = (_if(plan.lead > 0, *pair) for pair in pairs)
    return Item(batch, team, origin * L, begin * L, _least(end * L, length), *rest)


def _chained(plan: Plan, block: Any, index: Any, has_initial_states: Any) -> Item:
    """In chunks, as is the next."""
    segment, job = block // plan.jobs, block % plan.jobs
    batch, is_link, is_last = job // plan.teams, index == 0, segment == plan.segments - 1
    origin, end = (plan.lead + (plan.chunks - plan.lead) * (segment + index + i) // plan.segments for i in (-1, 0))
    is_lead = is_link & (segment == 0)
    origin, begin = _if(is_lead, 0, origin), _if(is_lead, 0, _if(is_link, end, origin))
    source = _if(is_link, _if(is_lead & has_initial_states, batch, ZERO), KEPT)
    target = _if(is_link, _if(is_last, NOWHERE, LINK), _if(is_last, batch, NOWHERE))
    flag, sync = job * plan.segments + segment, _if(target == LINK, SIGNAL, 0)
    return Item(batch, job % plan.teams, origin, begin, end, source, target, flag, sync, segment * index)


def _unchained(plan: Plan, block: Any, index: Any, has_initial_states: Any) -> Item:
    (low, high), chunks = _share_of(plan, block), plan.chunks
    is_whole, turn = index < plan.waves, (high + chunks - 1) // chunks - 1 - (index - plan.waves)
    job = _if(is_whole, index * plan.blocks + block, plan.waves * plan.blocks + turn * plan.gang + block % plan.gang)
    begin = _if(is_whole, 0, low - _least(low, turn * chunks))
    end = _if(is_whole, chunks, _least(high - turn * chunks, chunks))
    origin, sync = begin, _if(begin > 0, 1, _if(end < chunks, SIGNAL, 0))

    is_cut, segment = plan.segments > 1, block // plan.jobs
    job, origin, sync = _if(is_cut, block % plan.jobs, job), _if(is_cut, 0, origin), _if(is_cut, 0, sync)
    begin, end = _if(is_cut, _edge(plan, segment), begin), _if(is_cut, _edge(plan, segment + 1), end)

    batch = job // plan.teams
    source = _if(origin > 0, RELAYED, _if(has_initial_states, batch, ZERO))
    target = _if(is_cut & (end < chunks), NOWHERE, batch)  # a relay's state travels through the final states
    flag = _if(sync > 0, block - plan.gang, block)
    return Item(batch, job % plan.teams, origin, begin, end, source, target, flag, sync)


def _share_of(plan: Plan, block: Any) -> tuple[Any, Any]:
    total = (plan.jobs - plan.waves * plan.blocks) // plan.gang * plan.chunks
    low = _least(block // plan.gang * plan.share, total)
    return low, _least(low + plan.share, total)


def _edge(plan: Plan, segment: Any) -> Any:
    later = _if(segment == 1, plan.second, _if(segment == 2, plan.third, plan.fourth))
    return _if(segment == 0, 0, _if(segment == plan.segments, plan.chunks, later))


def _if(condition: Any, then: Any, otherwise: Any) -> Any:
    return otherwise + (then - otherwise) * condition


def _least(one: Any, other: Any) -> Any:
    return _if(one < other, one, other)
