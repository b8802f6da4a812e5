"""Divides a step's token budget among prefills."""

from hybridserve.engine.request import Sequence


class TokenBudget:
    """Prefills take tokens in order, but a long one lends half of its chunk to other callers' short ones.

    A borrower has at most half as many tokens left as its lender, and no worse a priority.
    """

    def __init__(self, tokens: int) -> None:
        self.free = tokens
        self.chunks: dict[Sequence, int] = {}
        """How many tokens each sequence prefills in this step."""
        self._lenders: dict[Sequence, tuple[int, int]] = {}  # its tokens left, and those that it can lend

    @property
    def is_spent(self) -> bool:
        return not (self.free or self._lenders)

    def longest_borrower(self, sequence: Sequence) -> int:
        """The most tokens that `sequence` may have left to prefill, if it is to get a loan."""
        return max((self._lenders[lender][0] // 2 for lender in self._lenders_to(sequence)), default=0)

    def take(self, sequence: Sequence, left: int) -> None:
        """Gives a chunk, if it can, to a sequence that has `left` tokens to prefill."""
        chunk = min(self.free, left)
        self.free -= chunk
        for lender in self._lenders_to(sequence) if chunk < left else ():
            its_left, spare = self._lenders[lender]
            if left <= its_left // 2:
                loan = min(spare, left - chunk)
                self.chunks[lender] -= loan
                self._offer(lender, its_left, spare - loan)
                chunk += loan
        if chunk:
            self.chunks[sequence] = chunk
        if chunk < left:
            self._offer(sequence, left, chunk // 2)

    def _lenders_to(self, sequence: Sequence) -> list[Sequence]:
        return [s for s in self._lenders if s.caller != sequence.caller and s.priority >= sequence.priority]

    def _offer(self, lender: Sequence, left: int, spare: int) -> None:
        if spare:
            self._lenders[lender] = left, spare
        else:
            self._lenders.pop(lender, None)
