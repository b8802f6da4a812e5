"""Makes the request for a row that holds a prompt or a chat, and the record of its result."""

import dataclasses
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.text.images.placeholders import images_in
from hybridserve.text.input_processor import InputProcessor
from hybridserve.tools.batch.entries import PROMPT_FIELDS, Entry


@dataclasses.dataclass(frozen=True)
class PromptRow:
    entry: Entry
    defaults: SamplingParams
    as_chat: bool

    def requests(self, input_processor: InputProcessor, request_id: str, seed: int) -> list[Request]:
        params = dataclasses.replace(self.defaults, **{"seed": seed, **self.entry.sampling})
        return [request_for(input_processor, request_id, self.entry, params, as_chat=self.as_chat)]

    def answered(self, outputs: list[RequestOutput]) -> dict[str, Any]:
        record = dataclasses.asdict(outputs[0])
        for name in "request_id", "finished", "time_to_first_token":
            del record[name]
        return record | {"extra": self.entry.extra}

    def refused(self, error: Exception) -> dict[str, Any]:
        return {"error": {"message": str(error)}, "extra": self.entry.extra}


def request_for(
    input_processor: InputProcessor, request_id: str, entry: Entry, params: SamplingParams, *, as_chat: bool
) -> Request:
    fields = entry.fields
    messages = _as_chat(fields) if as_chat and fields.get("prompt") else fields.get("messages")
    if messages is None:
        return input_processor.from_prompt(
            request_id, {k: v for k, v in fields.items() if k in PROMPT_FIELDS}, params
        )
    extras = (fields.get(name) for name in ("tools", "chat_template_kwargs", "cache_salt"))
    return input_processor.from_chat(request_id, messages, params, *extras)


def _as_chat(fields: dict[str, Any]) -> list[dict[str, Any]]:
    if "prompt_token_ids" in fields:
        raise ValueError('--chat would send "prompt" and drop "prompt_token_ids"; give one of them.')
    content = fields["prompt"]
    if images := images_in(fields.get("multi_modal_data")):
        parts = [{"type": "image", "image": image} for image in images]
        content = [*parts, {"type": "text", "text": content}]
    return [{"role": "user", "content": content}]
