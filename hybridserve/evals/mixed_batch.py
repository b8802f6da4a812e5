"""Runs a file's raw prompts and chats as one batch."""

import functools

from hybridserve.batch.entries import Entry
from hybridserve.batch.prompt_rows import request_for
from hybridserve.llm import LLM, BadPromptError
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams


class MixedBatchLLM(LLM):
    def answer(
        self, entries: list[Entry], params: list[SamplingParams], *, as_chat: bool
    ) -> list[RequestOutput]:
        prepare = functools.partial(request_for, self._intake, as_chat=as_chat)
        try:
            return self._run(prepare, entries, params, show_progress=True)
        except BadPromptError as error:
            raise ValueError(f"{entries[error.index].place}: {error.cause}") from None
