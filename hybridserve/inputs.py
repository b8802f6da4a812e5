"""The forms that a prompt can take, under vLLM's names."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, Protocol, TypedDict

from hybridserve.utils import arrays


class Array(Protocol):
    """A NumPy or JAX array."""

    def tolist(self) -> Any: ...


class TextPrompt(TypedDict):
    """A prompt that is text."""

    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt that is already tokenised."""

    prompt_token_ids: Sequence[int] | Array
    prompt: NotRequired[str]
    """Its text, which is only copied to the output."""
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


type Prompt = str | Sequence[int] | Array | TextPrompt | TokensPrompt | Mapping[str, Any]


def is_token_ids(prompt: Any) -> bool:
    """Whether this is one prompt's bare token ids. They are checked later, so only the first is looked at."""
    if arrays.is_array(prompt):
        return len(prompt.shape) == 1 and "int" in str(prompt.dtype)
    if not (isinstance(prompt, list | tuple) and prompt):
        return False
    return isinstance(first := prompt[0], numbers.Integral) or (arrays.is_array(first) and not first.shape)


def as_batch(prompts: Any) -> Sequence[Any]:
    """Returns one prompt or several as a list. Each row of an array is a prompt."""
    prompts = arrays.plain("prompts", prompts)
    return prompts if isinstance(prompts, list | tuple) and not is_token_ids(prompts) else [prompts]
