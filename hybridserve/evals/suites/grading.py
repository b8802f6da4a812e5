"""Extracts a reply's final answer, as opposed to its working or what it only mentions, and grades it."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hybridserve.evals.suites import numerals
from hybridserve.evals.suites.numerals import Numeral


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.MULTILINE)


_IN_WORD = r"(?:(?=\w)[0-9A-Za-z\u00c0-\u052f])"
"""A digit, or a Latin, Greek or Cyrillic letter. Other scripts may put no space between words."""
_EMPHASIS = re.compile(r"(?<![\w)])\*+(?=\S)|(?<=\S)\*+(?![\w(])|`")
_NEXT_QUESTION = _words(r"\n(?:Q|Question|Problem):")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b(?:St|Mr|Ms|Dr|Mt|Rs|vs)\.) (?![a-z])|\n|。")
_EXPLANATION = _words(r"^[ #]*(?:explanation|steps|here's (?:how|why))\b")
_LIST_NUMBER = _words(r"^[ #]*(?:step \d+[.:)]?|\d+[.)](?= +\S))")
_BOX = re.compile(r"\\(?:boxed|fbox)\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}|<answer>([^<]*)</answer>")
_MARKER = _words(
    r"(?:\b(?:the|my|final|correct|right|best) answer(?: to [^.:\n]{1,40}?)?"
    r"|\b(?:correct|right|best) (?:option|choice)) (?:is|would be|must be|should be)\b:?"
    r"|\banswer(?: is)?\"? ?[:=]|^[ #]*(?:final )?answer$|答案[是为:]+"
    r"|\bI(?:'d|'ll| would| will)? (?:pick|choose|go with)\b"
    r"|#### *(?=\S*\d\S* *$|.{1,30}\Z)"  # GSM8K's mark, but not a Markdown heading
)
_MOST_MARKERS = 8
"""A model that loops can write thousands."""
_NO_ANSWER_YET = _words(
    r"\W*(?:\w+ )?(?:easy|simple|clear|obvious|straightforward|below|follows|following)\W*"
)
_SECOND_THOUGHT = _words(r"\b(?:wait|actually|correction|oops|on second thoughts?)[,:.!]")
_CHECKING = _words(
    r"^\W*(?:(?:let's|let me|to|we can) )?(?:double[- ])?(?:check|verif(?:y|ication)|note)\b.*"
)
_CONCLUSION = _words(r"[=≈]|\b(?:so|therefore|thus|hence|equals|leaves|gives)\b")
_ASIDE = _words(r"\([^()]*\)|\b(?:because|since)\b(?:[^,]|,(?=\d))*")
_DENIED_BEFORE = _words(r"(?:\bnot|n't|\bnever|\brather than|\binstead of)(?: be)?(?: option| choice)? \(?\Z")
_DENIED_AFTER = _words(r"\)? is(?: (?:wrong|incorrect)|(?: not|n't) (?:right|correct|the answer))\b")
_AFFIRMED_AFTER = _words(r"\)? is (?:the )?(?:correct|right|best|answer)\b")
_COMPARED = _words(r"\b(?:than|compared (?:to|with))(?: the| an?)? \Z")
_CIRCUMSTANCE = _words(r"\b(?:for|from|per|after)(?: the| all| his| her| their)? \Z")
_OPERATOR = r" ?(?:[-+*/\u00d7÷]|\b(?:x|plus|minus|times|divided by|multiplied by)\b) ?"
_OPERAND_BEFORE = _words(rf"[\d)]{_OPERATOR}\(?\Z")
_OPERAND_AFTER = _words(rf"\)?{_OPERATOR}[($]?(?:\d|[a-z]\b)")
_HEDGE = _words(r"\)?,? or (?:maybe |perhaps )?\(?")
_ALONE_AT_THE_START = re.compile(r"\)?(?: [a-z]+){0,2} *(?:[.,!)](?:\s|$)|$)|(?::| -) [^\W\d]")

_LETTER = re.compile(
    rf"(?<!{_IN_WORD})(?<![°'.-])(?:[A-Z]|(?<=\()[a-z](?=\))|^[a-z](?=[.)]|$)|(?<=ption )[a-z])"
    rf"(?!{_IN_WORD}|['+#]|[.-]\w)"
)
_ARTICLE_OR_PRONOUN = re.compile(r"[AI] (?!(?:is|and|or|but|because|since|as|seems|looks|fits)\b)[a-z]")
_VERDICTS = {"yes": True, "true": True, "no": False, "false": False}
_VERDICT = _words(r"\b(?:yes|true|false|no(?![ -](?!(?:because|since|it|they|he|she|that|there|I)\b)\w))\b")


class _Match(NamedTuple):
    start: int
    end: int
    value: str | bool


type _Span = Numeral | _Match
type _Finder[Found] = Callable[[str], Sequence[Found]]


def answers(reply: str, expected: str, question: str) -> bool:
    """Whether the reply's answer is the expected one."""
    reply = _NEXT_QUESTION.split(reply.rpartition("</think>")[2])[0]  # a base model goes on to ask its own
    reply, expected = _bare(reply), _bare(re.sub(r"(?s)\A(?:.*\n)?#### *(?=\S+\s*\Z)", "", expected))
    if number := numerals.only_number(expected):
        return any(found.gives(number) for found in _numbers(reply, _bare(question)))
    if letter := re.fullmatch(r"\(?([A-Za-z])[.)]?", expected):
        return _choice(reply, lambda text: _letters(text, letter[1].upper())) == letter[1].upper()
    if expected.lower() in _VERDICTS:
        return _choice(reply, _verdicts) == _VERDICTS[expected.lower()]
    # An answer of several sentences, or with initials, runs past the end of the first.
    parts = _marked(reply, sentences=len(_SENTENCE_END.split(expected)))
    part = next((part for part in parts if not _NO_ANSWER_YET.fullmatch(part)), reply)
    return _picks(part, expected, _rivals(_bare(question), expected))


def mentions(reply: str, expected: str) -> bool:
    """Whether the expected answer is anywhere in the reply, as whole words or a whole number."""
    reply, expected = _bare(reply), _bare(expected)
    if number := numerals.only_number(expected):
        return any(found.gives(number) for found in numerals.in_digits(reply))
    return bool(_phrases(reply, expected))


def _bare(text: str) -> str:
    plain = _EMPHASIS.sub("", numerals.plain(text))
    lines = (" ".join(line.split()) for line in plain.splitlines())
    return "\n".join(filter(None, lines)) or text.strip()


def _rivals(question: str, expected: str) -> list[str]:
    """Returns the other options that the question offers, as in "Earth or Jupiter?"."""
    answer, joint = re.escape(expected), r",? or (?:the |an? )?"
    pairs = _words(rf"\b(\w+){joint}{answer}\b|\b{answer}{joint}(\w+)").findall(question)
    return [rival for pair in pairs if (rival := "".join(pair)) and not _phrases(expected, rival)]


def _picks(part: str, expected: str, rivals: list[str]) -> bool:
    """Whether `part` names the expected option. With rivals, the first sentence to name only one decides."""

    def names(text: str, option: str) -> bool:
        found = _asserted(text, lambda within: _phrases(within, option))
        return any(not (rivals and _follows(_COMPARED, text, each)) for each in found)

    if not any(names(part, rival) for rival in rivals):
        return names(part, expected)
    sentences = _SENTENCE_END.split(part)
    named = ([name for name in (expected, *rivals) if names(each, name)] for each in sentences)
    return next((options == [expected] for options in named if len(options) == 1), False)


def _numbers(reply: str, question: str) -> list[Numeral]:
    if in_steps := len(_LIST_NUMBER.findall(reply)) > 1:
        reply = _LIST_NUMBER.sub("", reply)
    given = {found.value for found in numerals.in_digits(question) + numerals.in_words(question)}

    def find(text: str) -> list[Numeral]:
        return _asserted(text, numerals.in_digits) or numerals.in_words(text)

    reply = _after_second_thoughts(reply, find)
    if boxes := _boxes(reply):  # all that is in it counts: 2 + i is not 2
        found = _stated(boxes[0], find)
        return found if len(found) == 1 and not _is_operand(boxes[0], found[0]) else []
    for part in _marked(reply):
        if found := _stated(part, find):
            return found[:1]
    if opening := _opening(reply, find):
        return [opening]
    before = _EXPLANATION.split(reply)[0]
    if any(found.value not in given for found in numerals.in_digits(before)):
        reply = before
    # Beside digits, a number in words is seldom the answer.
    sentences = _sentences(reply, numerals.in_digits) or _sentences(reply, numerals.in_words)
    if not sentences:
        return []
    last = _stated(sentences[-1], find)
    last = [found for found in last if found.value not in given] or last
    if len(sentences) == 1 or in_steps or _CONCLUSION.search(reply):
        return last
    # With no working, a reply may give its answer and then add to it.
    return last + [found for found in _stated(sentences[0], find) if found.value not in given]


def _choice(reply: str, find: _Finder[_Match]) -> str | bool | None:
    reply = _after_second_thoughts(reply, find)
    for part in _marked(reply):
        if found := _stated(part, find):
            return None if _enumerates(part, find) else found[0].value
    affirmed = [found for found in find(reply) if _AFFIRMED_AFTER.match(reply, found.end)]
    if len({found.value for found in affirmed}) == 1:
        return affirmed[0].value
    listed = {line: label.value for line in reply.splitlines() if (label := _opening(line, find))}
    values = list(listed.values())
    if len(values) > 1 and values[0] == "A" and values.count("A") == 1:  # it goes through the options
        reply = "\n".join(line for line in reply.splitlines() if line not in listed)
    if opening := _opening(reply, find):
        return opening.value
    sentences = _sentences(reply, find)
    chosen = {found.value for found in _stated(sentences[-1], find)} if sentences else set()
    return chosen.pop() if len(chosen) == 1 else None


def _enumerates(part: str, find: _Finder[_Match]) -> bool:
    """Whether the text only lists options, as "A, B and C" does, but not "A, and B is too small"."""
    found = _asserted(part, find)
    rest = re.sub(r"\b(?:[A-Z]|and|both)\b|\W", "", part)
    return len({each.value for each in found}) > 1 and not rest


def _after_second_thoughts[Found: _Span](reply: str, find: _Finder[Found]) -> str:
    return next((part for part in reversed(_SECOND_THOUGHT.split(reply)) if _asserted(part, find)), reply)


def _boxes(reply: str) -> list[str]:
    """Returns the boxed answers, last first. An empty box only quotes the instruction to use one."""
    return [box for groups in reversed(_BOX.findall(reply)) if (box := "".join(groups).strip())]


def _marked(reply: str, sentences: int = 1) -> Iterator[str]:
    """Yields the parts that the reply marks as its answer, the most explicit first."""
    yield from _boxes(reply)
    for marker in reversed(list(_MARKER.finditer(reply))[-_MOST_MARKERS:]):
        rest = reply[marker.end() :].lstrip()
        yield " ".join(_SENTENCE_END.split(rest, maxsplit=sentences)[:sentences])


def _opening[Found: _Span](reply: str, find: _Finder[Found]) -> Found | None:
    """Finds an answer that stands alone at the start, as in "B) Jupiter" or "18 eggs. She had ..."."""
    line = re.sub(r"^ *(?:- )?\(?", "", reply.partition("\n")[0])
    found = _asserted(line, find)
    if not found or found[0].start or re.match(r"[^.]* or ", line):
        return None
    return found[0] if _ALONE_AT_THE_START.match(line, found[0].end) else None


def _sentences[Found: _Span](reply: str, find: _Finder[Found]) -> list[str]:
    """Returns the sentences that state a candidate answer."""
    for text in _CHECKING.sub("", reply), reply:
        if sentences := [sentence for sentence in _SENTENCE_END.split(text) if _asserted(sentence, find)]:
            without_asides = [each for each in sentences if _asserted(_ASIDE.sub("", each), find)]
            return without_asides or sentences
    return []


def _stated[Found: _Span](sentence: str, find: _Finder[Found]) -> list[Found]:
    """Returns the values that a sentence concludes with, ignoring asides. It is empty if it hedges."""
    if _asserted(without_asides := _ASIDE.sub("", sentence), find) and not _opening(sentence, find):
        sentence = without_asides
    sentence = next((part for part in reversed(_CONCLUSION.split(sentence)) if _asserted(part, find)), "")
    found = _asserted(sentence, find)
    for one, other in itertools.pairwise(found):
        if _HEDGE.fullmatch(sentence, one.end, other.start) and not _alike(one, other):
            return []
    results = [each for each in found if not _is_operand(sentence, each)] or found
    return [each for each in results if not _follows(_CIRCUMSTANCE, sentence, each)] or results


def _is_operand(text: str, found: _Span) -> bool:
    return _follows(_OPERAND_BEFORE, text, found) or bool(_OPERAND_AFTER.match(text, found.end))


def _alike(one: _Span, other: _Span) -> bool:
    """Whether two numbers are equal, as in "3/4, or 75%"."""
    return isinstance(one, Numeral) and isinstance(other, Numeral) and one.gives(other)


def _asserted[Found: _Span](text: str, find: _Finder[Found]) -> list[Found]:
    not_denied = (found for found in find(text) if not _follows(_DENIED_BEFORE, text, found))
    return [found for found in not_denied if not _DENIED_AFTER.match(text, found.end)]


def _follows(pattern: re.Pattern[str], text: str, found: _Span) -> bool:
    return bool(pattern.search(text, max(found.start - 30, 0), found.start))


def _letters(text: str, expected: str) -> list[_Match]:
    """Finds multiple-choice letters, from A to J or on to the expected letter."""
    choices = []
    for found in _LETTER.finditer(text):
        letter = found[0].strip().upper()
        before = text[max(found.start() - 3, 0) : found.start()].rstrip(' "')
        # Within a sentence the article has no capital, but the pronoun has.
        may_be_a_word = letter == "I" or not before or before[-1] in ".!?:\n"
        if letter <= max("J", expected) and not (
            may_be_a_word and _ARTICLE_OR_PRONOUN.match(text, found.start())
        ):
            choices.append(_Match(*found.span(), letter))
    return choices


def _verdicts(text: str) -> list[_Match]:
    return [_Match(*found.span(), _VERDICTS[found[0].casefold()]) for found in _VERDICT.finditer(text)]


def _phrases(text: str, phrase: str) -> list[_Match]:
    # "5 km" is not in "45 km", "4.5 km" or "-5 km", nor "no" in "not".
    before = rf"(?<!{_IN_WORD})" * phrase[0].isalnum() + r"(?<!\d[.,/])(?<!(?<!\w)-)" * phrase[0].isdigit()
    after = rf"(?!{_IN_WORD})" * phrase[-1].isalnum() + r"(?![.,/]\d)" * phrase[-1].isdigit()
    pattern = before + r"\s+".join(map(re.escape, phrase.split())) + after
    return [_Match(*found.span(), phrase) for found in re.finditer(pattern, text, re.IGNORECASE)]
