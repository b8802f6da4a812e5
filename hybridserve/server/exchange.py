"""What the two completion routes share: a call's choices, its chunks and its usage.

A whole reply is built as a stream's single chunk would be, so the two cannot differ.
"""

import abc
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from hybridserve.engine.request import Request
from hybridserve.outputs import CompletionOutput, RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.protocol import Generation
from hybridserve.text.input_processor import InputProcessor

type Json = dict[str, Any]


class Choice(abc.ABC):
    """One reply, and how much of it has been sent."""

    def __init__(self, index: int) -> None:
        self.index, self.sent_tokens = index, 0
        self.started = self.ended = False

    @abc.abstractmethod
    def news(self, output: RequestOutput, reply: CompletionOutput) -> Json | None:
        """The route's own fields for what has not been sent, or None if that can wait."""

    def advance(self, output: RequestOutput, reply: CompletionOutput, *, with_ids: bool) -> Json | None:
        if self.ended or not (reply.token_ids or reply.finish_reason):
            return None
        if (news := self.news(output, reply)) is None:
            return None
        called = reply.finish_reason == "stop" and reply.tool_calls
        news |= {"index": self.index, "finish_reason": "tool_calls" if called else reply.finish_reason}
        if reply.finish_reason:
            news["stop_reason"] = reply.stop_reason
        if with_ids:
            news["token_ids"] = reply.token_ids[self.sent_tokens :]
        self.started, self.ended, self.sent_tokens = True, bool(reply.finish_reason), len(reply.token_ids)
        return news


class Exchange(abc.ABC):
    """One call, with `n` choices for each of its prompts."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Generation, model: str, params: SamplingParams, prompts: int) -> None:
        self.body, self.params, self.prompts = body, params, prompts
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        kind = self.chunk_object if body.stream else self.whole_object
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._choices: dict[int, Choice] = {}
        self._outputs: dict[int, RequestOutput] = {}

    @abc.abstractmethod
    def requests(self, input_processor: InputProcessor, params: list[SamplingParams]) -> list[Request]:
        """One for each prompt. This tokenises, so it runs on a worker thread."""

    @abc.abstractmethod
    def choice(self, index: int) -> Choice: ...

    def shown(self, output: RequestOutput) -> RequestOutput:
        """The output as the client is to see it."""
        return output

    def about_prompt(self) -> Json:
        """Further fields for the first chunk."""
        return {}

    def chunks(self, outputs: dict[int, RequestOutput]) -> Iterator[Json]:
        options, first = self.body.stream_options, not self._outputs
        for news in self._advance(outputs):
            chunk = {**self._head, "choices": [news]}
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            if first:
                chunk, first = chunk | self.about_prompt(), False
            yield chunk

    def closing_chunks(self) -> list[Json]:
        wanted = self.body.stream_options.include_usage
        return [{**self._head, "choices": [], "usage": self._usage()}] if wanted else []

    def whole(self, outputs: dict[int, RequestOutput]) -> Json:
        choices = list(self._advance(dict(sorted(outputs.items()))))
        return {**self._head, "choices": choices, "usage": self._usage(), **self.about_prompt()}

    def _advance(self, outputs: dict[int, RequestOutput]) -> Iterator[Json]:
        for prompt, output in outputs.items():
            self._outputs[prompt] = output = self.shown(output)
            for reply in output.outputs:
                index = prompt * self.body.n + reply.index
                if index not in self._choices:
                    self._choices[index] = self.choice(index)
                if news := self._choices[index].advance(output, reply, with_ids=self.body.return_token_ids):
                    yield news

    def _usage(self) -> Json:
        def total(count: Callable[[CompletionOutput], int]) -> int:
            return sum(count(reply) for output in outputs for reply in output.outputs)

        outputs = self._outputs.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        completion = total(lambda reply: len(reply.token_ids))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(output.num_cached_tokens for output in outputs)},
            "completion_tokens_details": {
                "reasoning_tokens": total(lambda reply: reply.num_reasoning_tokens)
            },
        }
