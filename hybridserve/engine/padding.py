"""Ends a step's prefills at a bucket's edge when the rest can wait a step, so that little is padding."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from hybridserve.engine.request import Sequence

type Chunks = dict[Sequence, int]
"""How many tokens each sequence prefills in a step."""

_STEP_TOKENS = 256
"""About how many tokens a GPU computes in the time that it takes to read a dense model's weights."""

_PROMPT_SHARE, _LEAST_SAVING = 32, 32
"""A cut need not pay for a whole step if it saves a 32nd of its prompt, and at least 32 tokens. That spends
some of what the prompt's larger cuts gained on time for the other requests."""

_BUSY = 128
"""With this many other sequences, the next step reads every expert anyway, and a wait is mostly queueing."""


class BucketEdges(NamedTuple):
    """Chooses a mixed step's bucket: the one that holds all its chunks, or the one before it."""

    sizes: Callable[[], list[int]]
    """The buckets that are ready, in tokens."""
    expert_ratio: int = 0
    """The routed experts' bytes over the other weights'. A further step reads them, and padding does not."""

    def size_for(self, decoded: int, chunks: Chunks, others: int) -> int:
        """`decoded` counts the step's decode tokens, and `others` the rank's unfinished sequences but one."""
        sizes, tokens, cuttable = self.sizes(), decoded + sum(chunks.values()), _cuttable(chunks)
        at = bisect.bisect_left(sizes, tokens)
        if at == 0 or tokens - sizes[at - 1] > sum(chunks[sequence] - 1 for sequence in cuttable):
            return sizes[at]
        step_cost = self._step_cost(cuttable[0], others)

        # Cut if some way to compute the rest, beside as many decodes, wastes less than this step's padding.
        edge, allowed = at, sizes[at] - tokens
        while edge > 0 and (allowed := allowed - step_cost) > 0 and sizes[edge - 1] > decoded:
            tokens += decoded - sizes[edge - 1]
            edge = bisect.bisect_left(sizes, tokens)
            if sizes[edge] - tokens < allowed:
                return sizes[at - 1]
        return sizes[at]

    def _step_cost(self, delayed: Sequence, others: int) -> int:
        """The tokens of padding that a further step must save."""
        share = (delayed.prefill_end - delayed.cached_tokens) // _PROMPT_SHARE
        for_experts = _STEP_TOKENS * self.expert_ratio * max(_BUSY - others, 0) // _BUSY
        return min(max(share, _LEAST_SAVING), _STEP_TOKENS) + for_experts


def cut_to(tokens: int, chunks: Chunks) -> None:
    """Shortens the chunks to `tokens` in all. Each keeps one, since the cache expects a row of it."""
    excess = sum(chunks.values()) - tokens
    for sequence in _cuttable(chunks) if excess > 0 else ():
        cut = min(excess, chunks[sequence] - 1)
        chunks[sequence] -= cut
        excess -= cut


def _cuttable(chunks: Chunks) -> list[Sequence]:
    """The least urgent and latest come first. A cut could make an image go through the vision tower twice."""
    return sorted((s for s in reversed(chunks) if not s.images), key=lambda sequence: -sequence.priority)
