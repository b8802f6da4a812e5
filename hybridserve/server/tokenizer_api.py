"""vLLM's `/tokenize` and `/detokenize`: their fields, and their answers, which run on worker threads."""

from typing import Any

import pydantic

from hybridserve.server.billing_header import without_billing_header
from hybridserve.server.openai_api.bodies import TemplatedBody
from hybridserve.server.protocol import Body, Json
from hybridserve.text.input_processor import InputProcessor


class TokenizeBody(TemplatedBody):
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def answer(self, processor: InputProcessor, template_defaults: Json) -> Json:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("Give either prompt or messages.")
        if self.prompt is not None:
            tokens = processor.encode(self.prompt, add_special_tokens=self.add_special_tokens is not False)
        else:
            variables, adds = self.template_kwargs(template_defaults), bool(self.add_special_tokens)
            messages = without_billing_header(self.messages or ())
            tokens = processor.chat_tokens(messages, self.tools, variables, add_special_tokens=adds)
        strs = list(map(processor.require_backend().id_to_token, tokens)) if self.return_token_strs else None
        context = processor.limits.longest
        return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": strs}


class DetokenizeBody(Body):
    tokens: list[int] = pydantic.Field(fail_fast=True)
    skip_special_tokens: bool = False

    def answer(self, processor: InputProcessor) -> Json:
        processor.require_in_vocabulary("tokens", self.tokens)
        return {"prompt": processor.decode(self.tokens, skip_special_tokens=self.skip_special_tokens)}
