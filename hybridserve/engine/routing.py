"""Which data-parallel rank serves a request."""

from hybridserve.engine.scheduler import Scheduler
from hybridserve.engine.sequence import Sequence

_SHARE, _SLACK = 1.25, 8
"""A rank is overloaded with more than this share of the idlest one's load, plus this many requests."""


def choose_rank(ranks: list[Scheduler], sequence: Sequence) -> Scheduler:
    """The one that holds most of its prefix, unless that one is overloaded. Ties go to the emptiest."""
    if len(ranks) == 1:
        return ranks[0]
    most = _SHARE * min(rank.load for rank in ranks) + _SLACK

    def merit(rank: Scheduler) -> tuple[int, ...]:
        cache = rank.coordinator
        hit = cache.lookup(sequence.namespace, sequence.tokens, sequence.limit()).position
        # Under a page counts for nothing, or the tokens that begin every chat would draw all to one rank.
        return hit * (hit >= cache.layout.page_size), -rank.load, cache.attention.pool.free

    return max((rank for rank in ranks if rank.load <= most), key=merit)
