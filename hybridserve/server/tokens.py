"""`/tokenize`, `/detokenize` and `/tokenizer_info`. These run on worker threads."""

from typing import Any

from hybridserve.server.protocol import DetokenizeBody, TokenizeBody
from hybridserve.text.chat import Chat
from hybridserve.text.input_processor import Intake


def tokenize(intake: Intake, body: TokenizeBody, template_defaults: dict[str, Any]) -> dict[str, Any]:
    if (body.prompt is None) == (body.messages is None):
        raise ValueError("Give either prompt or messages.")
    if body.prompt is not None:
        tokens = encode(intake, body.prompt, add_special_tokens=body.add_special_tokens is not False)
    elif body.add_special_tokens:
        raise ValueError("add_special_tokens is for a prompt; a chat's template adds its own.")
    else:
        chat = Chat(intake.tokenizer, body.messages, body.tools, body.template_kwargs(template_defaults))
        tokens = intake.expand(chat.rendered(with_landmarks=False).tokens, chat.images).tokens
    spellings = list(map(_backend(intake).id_to_token, tokens)) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": intake.limits.context,
        "tokens": tokens,
        "token_strs": spellings,
    }


def detokenize(intake: Intake, body: DetokenizeBody) -> dict[str, Any]:
    intake.require_in_vocabulary("tokens", body.tokens)
    return {"prompt": decode(intake, body.tokens, skip_special_tokens=body.skip_special_tokens)}


def tokenizer_info(intake: Intake) -> dict[str, Any]:
    """What lm-eval asks of a remote tokenizer."""
    names = "bos_token", "eos_token", "pad_token", "chat_template"
    return {name: getattr(intake.tokenizer, name) for name in names}


def encode(intake: Intake, text: str, *, add_special_tokens: bool) -> list[int]:
    # Of the library's methods, only those for batches release the GIL.
    return _backend(intake).encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def decode(intake: Intake, tokens: list[int], *, skip_special_tokens: bool = False) -> str:
    return _backend(intake).decode_batch([tokens], skip_special_tokens)[0]


def _backend(intake: Intake) -> Any:
    if intake.tokenizer is None:
        raise ValueError("This checkpoint has no tokenizer, so it serves only token ids.")
    return intake.tokenizer.backend_tokenizer
