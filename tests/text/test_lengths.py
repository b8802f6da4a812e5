"""A text far over the context is refused after little work, and one that would fit never is."""

import functools
import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from hybridserve.errors import ContextLengthError
from hybridserve.text import lengths
from hybridserve.text.lengths import LengthGuard
from hybridserve.text.truncation import Truncation

WORDS = (
    "otter",
    " heron",
    " 907",
    "100",
    "\n\n",
    "    ",
    "é",
    "e\u0301",
    "水獭",
    "🦦",
    "=" * 16,
    "ab",
    "<end>",
    "\0",
)
SPLIT = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LONG_TOKEN = "<" + "long token " * 300 + ">"


def text_of(rng, size, longest_run):
    parts = []
    while sum(map(len, parts)) < size:
        parts.append("".join(rng.choices(WORDS, k=50)) + rng.choice(WORDS) * rng.randrange(longest_run))
    return "".join(parts)


@functools.cache
def tokenizer(kind):
    """A small trained tokenizer, with the steps of one of the published kinds."""
    made, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, max_token_length=64)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLIT), "isolated"), as_bytes])
    match kind:
        case "bytes":
            made.normalizer = normalizers.NFC()
        case "no words":
            made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            made.pre_tokenizer = None
        case "unknowns":
            made = Tokenizer(models.WordPiece(unk_token="?"))
            made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.Whitespace()
            trainer = trainers.WordPieceTrainer(vocab_size=100, special_tokens=["?"])
        case "strips":
            made.normalizer = normalizers.Strip()
        case "drops comments":
            made.normalizer = normalizers.Replace(Regex("#[^#]*#"), "")
        case "splits at comments":
            made.pre_tokenizer = pre_tokenizers.Split(Regex("#[^#]*#"), "removed")
    made.train_from_iterator([text_of(random.Random(0), 5000, 20)], trainer)
    made.add_tokens(["<end>", AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)])
    made.add_tokens([LONG_TOKEN] * (kind == "long token"))
    return made


class Metered:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self, backend):
        self.backend, self.characters = backend, 0

    def encode_batch(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self.backend.encode_batch(texts, **options)

    encode_batch_fast = encode_batch


@pytest.fixture
def no_slack(monkeypatch):
    """Checks a text with a limit of exactly its own tokens, in many small windows."""
    monkeypatch.setattr(lengths, "_MIN_MARGIN", 128)
    monkeypatch.setattr(lengths, "_MARGINS_IN_WINDOW", 4)

    def check(kind, text, share=1):
        count = len(tokenizer(kind).encode_batch_fast([text])[0])
        monkeypatch.setattr(lengths, "MIN_COUNTED", int(share * count))
        LengthGuard(tokenizer(kind), context=0).check(text)

    return check


@pytest.mark.parametrize("kind", ["bytes", "no words", "unknowns", "strips"])
@pytest.mark.parametrize("longest_run", [2, 1000])
def test_windows_never_count_more_tokens_than_the_text_has_nor_far_fewer(no_slack, kind, longest_run):
    for seed in range(3):
        text = text_of(random.Random(seed), 20_000, longest_run)
        no_slack(kind, text)
        with pytest.raises(ContextLengthError):
            no_slack(kind, text, share=0.2)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("bytes", "=" * 50_000),
        ("bytes", "100" * 20_000),
        ("bytes", "a" + " \t" * 20_000 + "<left>"),
        ("bytes", "<right>" + " \t" * 20_000 + "a"),
        ("long token", LONG_TOKEN * 40),
        ("unknowns", "otter" * 10_000),
        ("unknowns", "a" + "\0 " * 20_000 + "b"),
        ("strips", " \t" * 20_000 + "a" + " \t" * 20_000),
        ("drops comments", "a#" + "otter 907 " * 5000 + "#"),
        ("splits at comments", "a#" + "otter 907 " * 5000 + "#"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_a_huge_text_of_few_tokens_is_not_refused(no_slack, kind, text):
    no_slack(kind, text)


@pytest.mark.parametrize(
    ("kind", "piece", "context"),
    [("bytes", "1 otter, 2 yaks. ", 262_144), ("bytes", "xyz", 32_768), ("no words", "otter ab ", 32_768)],
)
def test_8_mb_is_refused_after_work_that_depends_only_on_the_context(kind, piece, context):
    metered = Metered(tokenizer(kind))
    with pytest.raises(ContextLengthError, match=f"no room for a reply in a context of {context:,}"):
        LengthGuard(tokenizer(kind), context).check(piece * (8_000_000 // len(piece)), metered)
    assert metered.characters < 8 * context


def test_an_ordinary_text_that_fits_is_not_tokenised_twice():
    metered = Metered(tokenizer("bytes"))
    LengthGuard(tokenizer("bytes"), 262_144).check(" heron" * 170_000, metered)
    assert metered.characters == 0


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["bytes", "no words", "unknowns", "strips", "drops comments"])
def test_a_text_that_is_shortened_keeps_the_tokens_that_its_truncation_keeps(kind, side, no_slack):
    backend, text = tokenizer(kind), text_of(random.Random(1), 20_000, 20) + "<right>" + " " * 3000 + "ab"
    whole = backend.encode(text).ids
    for length in 1, 300, 1000, len(whole) - 1:
        shorter = LengthGuard(backend, 0).shortened(text, Truncation(length, side))
        tokens, kept = backend.encode(shorter).ids, slice(-length, None) if side == "left" else slice(length)
        assert len(tokens) > length and tokens[kept] == whole[kept]


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncating_a_huge_text_tokenises_little_of_it(side):
    metered = Metered(backend := tokenizer("bytes"))
    shorter = LengthGuard(backend, 1000).shortened("otter 907 " * 800_000, Truncation(1000, side), metered)
    assert metered.characters + len(shorter) < 100_000
