"""vLLM's `/tokenize`, `/detokenize` and `/tokenizer_info`. These run on worker threads."""

from typing import Any

import pydantic

from hybridserve.server.openai_api import TemplatedBody
from hybridserve.server.protocol import Body
from hybridserve.text.chat import Chat
from hybridserve.text.input_processor import InputProcessor


class TokenizeBody(TemplatedBody):
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[int] = pydantic.Field(fail_fast=True)
    skip_special_tokens: bool = False


def tokenize(
    input_processor: InputProcessor, body: TokenizeBody, template_defaults: dict[str, Any]
) -> dict[str, Any]:
    if (body.prompt is None) == (body.messages is None):
        raise ValueError("Give either prompt or messages.")
    if body.prompt is not None:
        tokens = input_processor.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
    elif body.add_special_tokens:
        raise ValueError("add_special_tokens is for a prompt; a chat's template adds its own.")
    else:
        chat = Chat(
            input_processor.tokenizer, body.messages, body.tools, body.template_kwargs(template_defaults)
        )
        tokens = input_processor.expand(chat.rendered(with_hints=False).tokens, chat.images).tokens
    token_strs = (
        list(map(input_processor.require_backend().id_to_token, tokens)) if body.return_token_strs else None
    )
    return {
        "count": len(tokens),
        "max_model_len": input_processor.limits.context,
        "tokens": tokens,
        "token_strs": token_strs,
    }


def detokenize(input_processor: InputProcessor, body: DetokenizeBody) -> dict[str, Any]:
    input_processor.require_in_vocabulary("tokens", body.tokens)
    return {"prompt": input_processor.decode(body.tokens, skip_special_tokens=body.skip_special_tokens)}


def tokenizer_info(input_processor: InputProcessor) -> dict[str, Any]:
    """Returns what lm-eval asks of a remote tokenizer."""
    names = "bos_token", "eos_token", "pad_token", "chat_template"
    return {name: getattr(input_processor.tokenizer, name) for name in names}
