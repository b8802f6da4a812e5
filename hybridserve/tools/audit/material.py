"""What prompts are made of, and the ways in which replies are sampled."""

import enum
import random
from typing import Any

from hybridserve.sampling_params import SamplingParams
from hybridserve.text.input_processor import InputProcessor

LIKELIEST = 8
"""How many tokens' logprobs are compared in each place, beside the sampled one's."""

_NAMES = "otter", "heron", "yak", "puffin", "badger", "lynx", "walrus", "gecko", "bison", "falcon"
_OVERWHELMING_BIAS = 100


class Style(enum.Enum):
    """Between them, these get drafts both accepted and rejected, however good the drafter is."""

    GREEDY = enum.auto()
    HOT = enum.auto()
    """The noise, which a drafter shares, all but decides each token. Even a random head is mostly right."""
    SEEDED = enum.auto()
    """With penalties, which must count accepted drafts and no others."""
    REPETITIVE = enum.auto()
    """Two tokens in a random order, which gives prompt lookup something to find."""


class Material:
    def __init__(self, input_processor: InputProcessor, seed: int) -> None:
        self.random = random.Random(seed)
        self._tokenizer = input_processor.tokenizer.backend_tokenizer if input_processor.tokenizer else None
        self._vocab_size = input_processor.limits.vocab_size

    def notes(self, count: int) -> str:
        return " ".join(
            f"{self.random.choice(_NAMES)} {self.random.randrange(100, 1000)}." for _ in range(count)
        )

    def question(self) -> str:
        return f"What is the code for {self.random.choice(_NAMES)}?"

    def tokens(self, length: int) -> list[int]:
        """Text if there is a tokenizer, since a trained model pays little heed to random tokens."""
        if self._tokenizer and len(tokens := self._encode(self.notes(length))) >= length:
            return tokens[:length]
        return self.random.choices(range(self._vocab_size), k=length)

    def params(self, style: Style, length: int) -> SamplingParams:
        match style:
            case Style.GREEDY:
                return self._params(length, temperature=0)
            case Style.HOT:
                return self._params(length, temperature=20)
            case Style.SEEDED:
                return self._params(length, temperature=1, top_k=20, frequency_penalty=0.5)
            case Style.REPETITIVE:
                return self._params(length, **_only(self.random.sample(range(self._vocab_size), 2)))

    def ending_on_token(self, length: int, spare: int) -> SamplingParams:
        """A stop token ends the reply at `length`, with room for `spare` more tokens to be drafted."""
        stop, *others = self.random.sample(range(self._vocab_size), 3)
        bias = dict.fromkeys(others, _OVERWHELMING_BIAS / 2) | {stop: _OVERWHELMING_BIAS}
        return self._params(
            length + spare, temperature=3, logit_bias=bias, min_tokens=length - 1, stop_token_ids=[stop]
        )

    def ending_on_text(self, length: int, spare: int) -> SamplingParams | None:
        """A stop string, which only the host can see, ends the reply at `length` or soon after."""
        pair = [token for name in _NAMES[:2] for token in self._encode(f" {name}")[-1:]]
        if not (self._tokenizer and pair and (stop := self._tokenizer.decode(pair[:1]).strip())):
            return None
        return self._params(length + spare, **_only(pair), min_tokens=length, stop=[stop])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids if self._tokenizer else []

    def _params(self, length: int, **own: Any) -> SamplingParams:
        seed = self.random.getrandbits(31)
        return SamplingParams(max_tokens=length, ignore_eos=True, logprobs=LIKELIEST, seed=seed, **own)


def _only(tokens: list[int]) -> dict[str, Any]:
    return {"temperature": 5, "logit_bias": dict.fromkeys(tokens, _OVERWHELMING_BIAS)}
