"""Keeps special tokens that someone typed into a chat as text, so that they cannot start or end a turn.

A template returns one string, in which its own tokens and typed ones look alike. So the chat is rendered a
second time with a mark after each `<` of the user's strings, which shows who wrote each token, even one that
the template assembled from pieces. A mark stops a token from matching, and is dropped before BPE sees it.
"""

import bisect
import itertools
import re
import secrets
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from tokenizers import Tokenizer, normalizers

from hybridserve.cache.tree import common_length
from hybridserve.text.tokenizer import copy_with_flags, template_text

_MARK = str(10**17 + secrets.randbelow(10**17))
"""A random number, since digits come through Jinja's `tojson`, `trim` and `upper` unchanged."""
_OPENERS = "<", "["
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_REASONING_TAGS = frozenset({"<think>", "</think>"})
"""Left unmarked in an assistant's message, since templates cut its reasoning out at them."""


class Escaper:
    """Finds and escapes the special tokens that a user typed, for one tokenizer and its template."""

    def __init__(self, tokenizer: Any) -> None:
        backend, template = tokenizer.backend_tokenizer, template_text(tokenizer) or ""
        added = backend.get_added_tokens_decoder().values()
        named = {*tokenizer.all_special_tokens, *getattr(tokenizer, "kept_in_text", ())}
        special = {t.content for t in added if (t.special or t.content in named) and len(t.content) > 1}
        tags = {t.content for t in added if t.content.startswith(_OPENERS) and t.content in template}

        self._special, self._guarded = re.compile(_any_of(special)), re.compile(_any_of(special | tags))
        # A template looks for its own tags in messages, and clients rely on that.
        allowed = (tags | set(_TAG.findall(template))) - special
        self._in_text = _places_to_mark(special, allowed)
        self._in_reply = _places_to_mark(special, allowed | _REASONING_TAGS)
        self._in_result = _places_to_mark(special, ())
        self.backend = _dropping_marks(backend, special | tags)
        """The tokenizer for what `escaped` returns."""

    def marked_message(self, message: dict[str, Any]) -> dict[str, Any]:
        places = self._in_result if message["role"] == "tool" else self._in_text
        in_content = self._in_reply if message["role"] == "assistant" else places
        return {
            self._marked_key(key, places): self._marked(value, in_content if key == "content" else places)
            for key, value in message.items()
        }

    def marked(self, value: Any) -> Any:
        return self._marked(value, self._in_text)

    def has_typed_tokens(self, plain: str, marked: str) -> bool:
        """Whether the user wrote any special token, given the chat's plain and marked renderings."""
        return self._guarded.findall(plain) != self._guarded.findall(marked)

    def escaped(self, marked: str) -> str:
        """Keeps only the marks inside typed tokens, so that all other text has its usual ids."""
        pieces = marked.split(_MARK)
        text, marks = "".join(pieces), list(itertools.accumulate(map(len, pieces[:-1])))
        kept = []
        for token in self._guarded.finditer(text):
            kept += marks[bisect.bisect_right(marks, token.start()) : bisect.bisect_left(marks, token.end())]
        return _MARK.join(text[start:end] for start, end in itertools.pairwise([0, *kept, len(text)]))

    def _marked(self, value: Any, places: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return places.sub(rf"\g<0>{_MARK}", value)
        if isinstance(value, Mapping):
            return {self._marked_key(key, places): self._marked(item, places) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(item, places) for item in value]
        return value

    def _marked_key(self, key: Any, places: re.Pattern[str]) -> Any:
        """Marks a dict's key. Some templates write a schema's keys as tags, and add the `<` themselves."""
        if not isinstance(key, str):
            return key
        makes_token = self._special.match(f"<{key}>") or self._special.match(f"</{key}>")
        return (_MARK if makes_token else "") + self._marked(key, places)


_ESCAPERS: weakref.WeakKeyDictionary[Any, Escaper] = weakref.WeakKeyDictionary()


def escaper_for(tokenizer: Any) -> Escaper:
    if tokenizer not in _ESCAPERS:
        _ESCAPERS[tokenizer] = Escaper(tokenizer)
    return _ESCAPERS[tokenizer]


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


def _places_to_mark(special: Collection[str], allowed: Collection[str]) -> re.Pattern[str]:
    """Returns a pattern that matches each character after which a mark goes."""
    unusual = _any_of({token for token in special if not token.startswith(_OPENERS)})
    return re.compile(rf"(?=[<\[]|{unusual})(?!{_any_of(allowed)}).", re.DOTALL)


def _any_of(words: Collection[str]) -> str:
    """Returns a regex for the longest of these words. It is a trie, since there can be a thousand."""
    if not words:
        return "(?!)"
    shared = min(words)[: common_length(min(words), max(words))]
    rests = sorted(word[len(shared) :] for word in words)
    branches = [_any_of(list(group)) for first, group in itertools.groupby(rests, lambda r: r[:1]) if first]
    ending = f"(?:{'|'.join(branches)}){'?' * ('' in rests)}" if branches else ""
    return re.escape(shared) + ending


def _dropping_marks(backend: Tokenizer, guarded: Collection[str]) -> Tokenizer:
    """Returns a tokenizer that matches the guarded tokens first, and then drops the marks."""
    copied = copy_with_flags(backend, guarded, normalized=False)
    steps = normalizers.Replace(_MARK, ""), backend.normalizer
    copied.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return copied
