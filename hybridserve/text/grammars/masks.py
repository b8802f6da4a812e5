"""Says which tokens a reply may take next, under a grammar or a budget for its reasoning."""

import dataclasses
import functools
import time
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from hybridserve.text.grammars.vocabulary import Vocabulary

_TAIL_BYTES = 32
_LONGEST_CALL = 256
"""The most tokens by which a call that seems to be under way may overrun a budget."""
_MOST_MASK_SECONDS = 1


class Thought(NamedTuple):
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
class Budget:
    vocabulary: "Vocabulary"
    tokens: int
    opened: bool
    """Whether the prompt opened the reasoning. If not, the reply may start with `opener`."""
    opener: bytes
    closer: bytes
    closing_tokens: tuple[int, ...]
    call_markers: tuple[bytes, bytes] | None
    """If the reasoning can hold a tool call, which counts towards the budget but is given time to end."""

    def after(self, thought: Thought, token: int) -> Thought:
        if thought.over:
            return thought
        text = thought.tail + self.vocabulary.pieces[token]
        if not thought.opened:
            if (text := text.lstrip()).startswith(self.opener):
                return Thought(opened=True, tail=text.removeprefix(self.opener))
            return Thought(opened=False, over=not self.opener.startswith(text), tail=text)
        opens, closes = map(text.rfind, self.call_markers) if self.call_markers else (-1, -1)
        in_call = thought.in_call if opens == closes else opens > closes
        forced = thought.forced + 1 if token == self.due(thought) else 0
        return Thought(True, self.closer in text, thought.tokens + 1, text[-_TAIL_BYTES:], in_call, forced)

    def due(self, thought: Thought) -> int | None:
        """The token that must come next, if the budget is spent."""
        allowed = self.tokens + _LONGEST_CALL * thought.in_call
        spent = thought.opened and not thought.over and thought.tokens >= allowed
        return self.closing_tokens[thought.forced % len(self.closing_tokens)] if spent else None


@dataclasses.dataclass
class Constraints:
    """What a request's samples share."""

    vocabulary: "Vocabulary"
    grammar: "LLMatcher | None"
    budget: Budget | None
    too_slow: bool = False
    """Set by the first sample to find out, since every request waits while a mask is made."""


class TokenMasker:
    """One sample's place in its rules. A grammar that fails allows only an end token, and says why."""

    def __init__(self, rules: Constraints) -> None:
        self._rules, self._budget, self._vocabulary = rules, rules.budget, rules.vocabulary
        self._thought = Thought(opened=rules.budget.opened) if rules.budget else Thought(False, over=True)

    @property
    def active(self) -> bool:
        return self._rules.grammar is not None or not self._thought.over

    @property
    def error(self) -> str | None:
        if self._rules.too_slow:
            return f"The grammar failed: one token took it over {_MOST_MASK_SECONDS} s"
        if self._matcher and self._matcher.is_error():
            return f"The grammar failed: {self._matcher.get_error().splitlines()[0]}"
        return None

    def accept(self, token: int) -> None:
        if self._budget:
            self._thought = self._budget.after(self._thought, token)
        if self._matcher and token not in self._vocabulary.end_tokens:
            self._matcher.consume_token(token)

    def masks(self, drafts: list[int]) -> list[bytes]:
        """For the next token, and the one after each draft, for as long as the drafts could be drawn."""
        masks, thought, matcher = [self._mask(self._thought)], self._thought, self._matcher
        for draft in drafts:
            if not _allows(masks[-1], draft) or (matcher and draft in self._vocabulary.end_tokens):
                break
            if matcher:
                matcher.consume_token(draft)
            thought = self._budget.after(thought, draft) if self._budget else thought
            masks.append(self._mask(thought))
        if matcher and len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        return masks

    @functools.cached_property
    def _matcher(self) -> "LLMatcher | None":
        return self._rules.grammar.deep_copy() if self._rules.grammar else None

    def _mask(self, thought: Thought) -> bytes:
        vocabulary, mask = self._vocabulary, self._vocabulary.everything
        if self._matcher and not self.error:
            start = time.thread_time()
            mask = self._matcher.compute_bitmask()
            self._rules.too_slow = time.thread_time() - start > _MOST_MASK_SECONDS
        if self.error:
            return vocabulary.only(*vocabulary.end_tokens)
        # In the middle of a character, a grammar makes the marker wait.
        due = self._budget.due(thought) if self._budget else None
        return vocabulary.only(due) if due is not None and _allows(mask, due) else mask


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)
