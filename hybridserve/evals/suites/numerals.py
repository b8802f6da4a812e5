"""Finds the numbers in a text, however they are written, and compares them by value."""

import dataclasses
import re
import unicodedata
from fractions import Fraction

_UNITS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"
_WORDS = dict(zip(_UNITS, range(20), strict=True)) | dict(zip(_TENS, range(20, 100, 10), strict=True))
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_WORD, _SCALE = "|".join(_WORDS), "|".join(_SCALES)

_SIGN = r"(?P<minus>(?<![\w)%])(?:-|negative\ |(?<![\d)]\ )minus\ ))?"
_IN_DIGITS = re.compile(
    rf"""{_SIGN} (?:[$€£¥₹]|\b(?:USD|EUR|GBP|Rs\.?)(?=\d))?
    (?:(?<![A-Za-z\d^√])(?<![A-Za-z]\.)|(?<=USD|EUR|GBP|Rs\.)|(?<=Rs))
    (?<!\d[.,:/-])  # not the end of a name, a date, a time or a range
    (?>
        (?:(?P<whole>\d{{1,9}})\ (?=\d+/\d))? (?P<above>\d{{1,30}}) \ ?/\ ? (?P<below>0*[1-9]\d{{0,30}})
      | (?P<decimal>(?:\d{{1,3}}(?:,\d{{2,3}}){{0,20}},\d{{3}}|\d{{1,300}})(?:\.\d{{1,300}})?|\.\d{{1,300}})
        (?:(?:e|\ ?[x*×]\ ?10\^)(?P<exponent>[-+]?\d{{1,3}}) | \^(?P<power>\d{{1,2}}))?
    )
    (?![.,:/-]?\d|\^|\ ?[π√]|[xy]\b|e\d)
    (?:\ (?P<scale>{_SCALE})\b)? (?P<percent>\ ?(?:%|per\ ?cent\b))?""",  # noqa: RUF001
    re.VERBOSE | re.IGNORECASE,
)
_IN_WORDS = re.compile(
    rf"{_SIGN}\b(?P<words>(?:{_WORD})"
    rf"(?:(?:[ -]|(?<=hundred) and |(?<=thousand) and )(?:{_WORD}|{_SCALE})\b)*)"
    r"\b(?!-\w| (?:half|thirds?|quarters?|fifths?)\b)(?P<percent> per ?cent\b)?",
    re.IGNORECASE,
)
_BEFORE_THE_PRONOUN_ONE = re.compile(
    r"\b(?:an? \w+|the(?: \w+)?|no|this|that|which|each|any) $", re.IGNORECASE
)
_SPELLINGS = (
    (r"[\u2212\u2013\u2011]", "-"),
    (r"(?<=\d)(?:\{,\}|,?\\[,!]|[\u00a0\u2009\u202f])(?=\d{3}\b)", ","),
    (r"[\u00a0\u2009\u202f]|\\[,;! ]", " "),
    (r"\\(?:text|math)(?:bf|rm|it)?\{([^{}]*)\}", r"\1"),
    (r"(?<=\d)(?=\\[dt]?frac|[¼-¾⅐-⅞])", " "),
    (r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"(\1)/(\2)"),
    (r"\^\{?\\circ\}?", "°"),
    (r"\^\{(-?\d+)\}", r"^\1"),
    (r"\\sqrt\{(\w+)\}", r"√\1"),
    (r"\\pi\b", "π"),
    (r"\\(?:times|cdot)\b", "\u00d7"),
    (r"\\div\b", "÷"),
    (r"\\approx\b", "≈"),
    (r"\\([$%])", r"\1"),
    (r"\\[][()]|\$\$", " "),
    ("\u2019", "'"),
    (r"\.{2,}", "… "),
    (r"(?i)\ba (?=(?:hundred|thousand|million|billion)\b)", "one "),
)


@dataclasses.dataclass(frozen=True)
class Numeral:
    start: int
    end: int
    value: Fraction
    """The value as written: 50 for 50%."""
    percent: bool = False
    places: int = 0
    """How many digits follow its decimal point."""

    def gives(self, expected: "Numeral") -> bool:
        """Whether this number matches. 50% matches both 0.5 and 50, since a question may ask for either."""
        return self._equals(expected) or (
            self.percent != expected.percent and self._as_share()._equals(expected._as_share())
        )

    def _as_share(self) -> "Numeral":
        if not self.percent:
            return self
        return dataclasses.replace(self, value=self.value / 100, places=self.places + 2)

    def _equals(self, other: "Numeral") -> bool:
        return self.value == other.value or self._rounds(other.value) or other._rounds(self.value)

    def _rounds(self, exact: Fraction) -> bool:
        """Whether this is a repeating decimal, such as a third, rounded to two places or more."""
        endless = pow(10, exact.denominator.bit_length(), exact.denominator) != 0
        return endless and self.places >= 2 and round(exact, self.places) == self.value


def plain(text: str) -> str:
    """Normalises LaTeX and Unicode spellings. The other functions here expect normalised text."""
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    # Fractions and full-width forms. All of NFKC would make 52 of a 5 squared.
    text = re.sub("[¼-¾⅐-⅞\uff01-\uff5e]", lambda found: unicodedata.normalize("NFKC", found[0]), text)
    text = re.sub("(?<=\\d)[²³]", lambda found: "^" + unicodedata.normalize("NFKC", found[0]), text)
    return text.replace("\u2044", "/")


def in_digits(text: str) -> list[Numeral]:
    return [_from_digits(found) for found in _IN_DIGITS.finditer(text)]


def in_words(text: str) -> list[Numeral]:
    """Finds the numbers that are written in English words."""
    return [
        _from_words(found)
        for found in _IN_WORDS.finditer(text)
        if found[0].lower() != "one"
        or not _BEFORE_THE_PRONOUN_ONE.search(text, max(found.start() - 30, 0), found.start())
    ]


def only_number(text: str) -> Numeral | None:
    """Parses a text that is exactly one number. With a leading zero it is a code, and not a number."""
    found = _IN_DIGITS.fullmatch(text.removeprefix("+"))
    return _from_digits(found) if found and not re.match(r"0\d", text) else None


def _from_digits(found: re.Match[str]) -> Numeral:
    places = 0
    if decimal := found["decimal"]:
        value = Fraction(decimal.replace(",", "")) ** int(found["power"] or 1)
        value *= Fraction(10) ** (exponent := int(found["exponent"] or 0))
        places = len(decimal.partition(".")[2]) - exponent
    else:
        value = int(found["whole"] or 0) + Fraction(int(found["above"]), int(found["below"]))
    value *= _SCALES.get((found["scale"] or "").lower(), 1)
    return Numeral(*found.span(), -value if found["minus"] else value, bool(found["percent"]), places)


def _from_words(found: re.Match[str]) -> Numeral:
    total = group = 0
    for word in re.findall(r"\w+", found["words"].casefold()):
        if word == "hundred":
            group *= 100
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        else:
            group += _WORDS.get(word, 0)
    value = Fraction(total + group)
    return Numeral(*found.span(), -value if found["minus"] else value, bool(found["percent"]))
