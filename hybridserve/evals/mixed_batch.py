"""Runs a file's raw prompts and chats as one batch."""

import functools

from hybridserve.batch.prompt_files import PROMPT_FIELDS, Entry
from hybridserve.engine.request import Request
from hybridserve.llm import LLM, BadPromptError
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams


class MixedBatchLLM(LLM):
    def answer(
        self, entries: list[Entry], params: list[SamplingParams], *, as_chat: bool
    ) -> list[RequestOutput]:
        try:
            return self._run(
                functools.partial(self._request, as_chat=as_chat), entries, params, show_progress=True
            )
        except BadPromptError as error:
            raise ValueError(f"{entries[error.index].place}: {error.cause}") from None

    def _request(self, request_id: str, entry: Entry, params: SamplingParams, *, as_chat: bool) -> Request:
        fields = entry.fields
        messages = fields.get("messages")
        if as_chat and fields.get("prompt"):
            messages = [{"role": "user", "content": fields["prompt"]}]
        if messages is None:
            return self._intake.from_prompt(
                request_id, {k: v for k, v in fields.items() if k in PROMPT_FIELDS}, params
            )
        extras = (fields.get(name) for name in ("tools", "chat_template_kwargs", "cache_salt"))
        return self._intake.from_chat(request_id, messages, params, *extras)
