"""Computes the mask of tokens that a reply may take next, under a grammar or a thinking budget."""

import dataclasses
import functools
import time
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hybridserve.text.grammars.matchers import Matcher
    from hybridserve.text.grammars.vocabulary import Vocabulary

_TAIL_BYTES = 32
_MAX_CALL_OVERRUN = 256
"""How many tokens past the budget an open tool call in the reasoning may take."""
_MAX_MASK_SECONDS = 1
"""A slower mask fails its sample, since other slow masks wait for its worker."""


class ReasoningState(NamedTuple):
    """How far a reply's reasoning has come."""

    opened: bool
    over: bool = False
    tokens: int = 0
    tail: bytes = b""
    """Enough of the latest text to hold the start of a marker."""
    in_call: bool = False
    forced: int = 0
    """How many tokens of the closing marker have been forced."""


@dataclasses.dataclass(frozen=True)
class ThinkingBudget:
    """Enforces `thinking_token_budget`: once that many tokens are used, it forces the closing marker."""

    vocabulary: "Vocabulary"
    tokens: int
    opened: bool
    """Whether the prompt opened the reasoning. If not, the reply may start with `opener`."""
    opener: bytes
    closer: bytes
    closing_tokens: tuple[int, ...]
    call_markers: tuple[bytes, bytes] | None
    """The markers of a tool call, if the reasoning can hold one. An open call may overrun the budget."""

    def after(self, state: ReasoningState, token: int) -> ReasoningState:
        if state.over:
            return state
        text = state.tail + self.vocabulary.pieces[token]
        if not state.opened:
            if (text := text.lstrip()).startswith(self.opener):
                return ReasoningState(opened=True, tail=text.removeprefix(self.opener))
            return ReasoningState(opened=False, over=not self.opener.startswith(text), tail=text)
        opens, closes = map(text.rfind, self.call_markers) if self.call_markers else (-1, -1)
        in_call = state.in_call if opens == closes else opens > closes
        forced = state.forced + 1 if token == self.forced_token(state) else 0
        over = self.closer in text
        return ReasoningState(True, over, state.tokens + 1, text[-_TAIL_BYTES:], in_call, forced)

    def forced_token(self, state: ReasoningState) -> int | None:
        """Returns the closing marker's next token if the budget is used up, and otherwise None."""
        allowed = self.tokens + _MAX_CALL_OVERRUN * state.in_call
        exhausted = state.opened and not state.over and state.tokens >= allowed
        return self.closing_tokens[state.forced % len(self.closing_tokens)] if exhausted else None


@dataclasses.dataclass
class Constraints:
    """A request's compiled grammar and thinking budget, which its samples share."""

    vocabulary: "Vocabulary"
    grammar: "Matcher | None"
    budget: ThinkingBudget | None


class TokenMasker:
    """Tracks one sample's state in its constraints. If the grammar fails, only end tokens are allowed."""

    def __init__(self, constraints: Constraints) -> None:
        self._constraints, self._vocabulary = constraints, constraints.vocabulary
        self._budget = budget = constraints.budget
        self._state = ReasoningState(opened=budget.opened) if budget else ReasoningState(False, over=True)
        self._too_slow = False

    @property
    def grammar(self) -> Hashable | None:
        return self._constraints.grammar.compiled if self._constraints.grammar else None

    @property
    def active(self) -> bool:
        return self._constraints.grammar is not None or not self._state.over

    @property
    def error(self) -> str | None:
        if self._too_slow:
            return f"The grammar failed: one token took it over {_MAX_MASK_SECONDS} s"
        if self._matcher and self._matcher.is_error():
            return f"The grammar failed: {self._matcher.get_error().splitlines()[0]}"
        return None

    def accept(self, token: int) -> None:
        if self._budget:
            self._state = self._budget.after(self._state, token)
        if self._matcher and token not in self._vocabulary.end_tokens:
            self._matcher.consume_token(token)

    def masks(self, drafts: list[int]) -> list[bytes]:
        """Returns a bitmask for the next token, and one after each draft up to the first that is refused."""
        masks, state, matcher = [self._mask(self._state)], self._state, self._matcher
        for draft in drafts:
            if not _allows(masks[-1], draft) or (matcher and draft in self._vocabulary.end_tokens):
                break
            if matcher:
                matcher.consume_token(draft)
            state = self._budget.after(state, draft) if self._budget else state
            masks.append(self._mask(state))
        if matcher and len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        return masks

    @functools.cached_property
    def _matcher(self) -> "Matcher | None":
        return self._constraints.grammar.deep_copy() if self._constraints.grammar else None

    def _mask(self, state: ReasoningState) -> bytes:
        vocabulary, mask = self._vocabulary, self._vocabulary.everything
        if self._matcher and not self.error:
            start = time.thread_time()
            mask = self._matcher.compute_bitmask()
            self._too_slow = time.thread_time() - start > _MAX_MASK_SECONDS
        if self.error:
            return vocabulary.only(*vocabulary.end_tokens)
        # A grammar refuses the marker in the middle of a character, and then it is forced later.
        forced = self._budget.forced_token(state) if self._budget else None
        return vocabulary.only(forced) if forced is not None and _allows(mask, forced) else mask


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)
