"""`/tokenize`, `/detokenize` and `/tokenizer_info`. These run on worker threads."""

from typing import Any

from hybridserve.server.protocol import DetokenizeBody, TokenizeBody
from hybridserve.text.chat import Chat
from hybridserve.text.input_processor import InputProcessor


def tokenize(
    input_processor: InputProcessor, body: TokenizeBody, template_defaults: dict[str, Any]
) -> dict[str, Any]:
    if (body.prompt is None) == (body.messages is None):
        raise ValueError("Give either prompt or messages.")
    if body.prompt is not None:
        tokens = encode(input_processor, body.prompt, add_special_tokens=body.add_special_tokens is not False)
    elif body.add_special_tokens:
        raise ValueError("add_special_tokens is for a prompt; a chat's template adds its own.")
    else:
        chat = Chat(
            input_processor.tokenizer, body.messages, body.tools, body.template_kwargs(template_defaults)
        )
        tokens = input_processor.expand(chat.rendered(with_hints=False).tokens, chat.images).tokens
    spellings = list(map(_backend(input_processor).id_to_token, tokens)) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": input_processor.limits.context,
        "tokens": tokens,
        "token_strs": spellings,
    }


def detokenize(input_processor: InputProcessor, body: DetokenizeBody) -> dict[str, Any]:
    input_processor.require_in_vocabulary("tokens", body.tokens)
    return {"prompt": decode(input_processor, body.tokens, skip_special_tokens=body.skip_special_tokens)}


def tokenizer_info(input_processor: InputProcessor) -> dict[str, Any]:
    """What lm-eval asks of a remote tokenizer."""
    names = "bos_token", "eos_token", "pad_token", "chat_template"
    return {name: getattr(input_processor.tokenizer, name) for name in names}


def encode(input_processor: InputProcessor, text: str, *, add_special_tokens: bool) -> list[int]:
    # Of the library's methods, only those for batches release the GIL.
    return _backend(input_processor).encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def decode(input_processor: InputProcessor, tokens: list[int], *, skip_special_tokens: bool = False) -> str:
    return _backend(input_processor).decode_batch([tokens], skip_special_tokens)[0]


def _backend(input_processor: InputProcessor) -> Any:
    if input_processor.tokenizer is None:
        raise ValueError("This checkpoint has no tokenizer, so it serves only token ids.")
    return input_processor.tokenizer.backend_tokenizer
