"""The engine behind blocking calls."""

import functools
import itertools
import os
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from hybridserve.engine.request import Request
from hybridserve.engine.thread import EngineThread
from hybridserve.options import EngineArgs, EngineOptions, with_signature_of
from hybridserve.outputs import RequestOutput, Stats
from hybridserve.sampling_params import SamplingParams
from hybridserve.setup.startup import start
from hybridserve.text.input_processor import Prompt
from hybridserve.utils import console

type Messages = Sequence[Mapping[str, Any]]
type Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, loaded and ready. `model` is a hub name, a folder or "demo"; see `EngineOptions` for the rest.

    Bad input raises `ValueError` before any of its batch starts. Several threads may call one `LLM`.
    """

    @with_signature_of(EngineArgs)
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine, self._input_processor = start(model, EngineOptions.from_keywords(options))
        self._thread = EngineThread(self._engine)
        self._ids = itertools.count()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continues each prompt: text, or a dict with "prompt" or "prompt_token_ids".

        A dict may also have "cache_salt", and images as in "multi_modal_data": {"image": [...]}.
        """
        batch = prompts if isinstance(prompts, list | tuple) else [prompts]
        params = self._input_processor.default_params() if sampling_params is None else sampling_params
        return self._run(self._input_processor.from_prompt, batch, params, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answers one chat, or each of a list. With no `sampling_params`, a reply runs to its end."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        prepare = functools.partial(
            self._input_processor.from_chat,
            tools=tools,
            template_kwargs=chat_template_kwargs,
            salt=cache_salt,
        )
        params = (
            self._input_processor.default_params(max_tokens=None)
            if sampling_params is None
            else sampling_params
        )
        return self._run(prepare, messages if several else [messages], params, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """A new `SamplingParams` with the checkpoint's values, to change and pass."""
        return self._input_processor.default_params()

    def get_tokenizer(self) -> Any | None:
        """The checkpoint's transformers tokenizer, if it has one."""
        return self._input_processor.tokenizer_for_users

    def stats(self) -> Stats:
        return self._engine.stats()

    def warm_up(self) -> None:
        """Compiles every program now. An accelerator does at start-up; a CPU otherwise at first use."""
        self._thread.call(self._engine.warm_up).result()

    def reset_prefix_cache(self) -> None:
        self._thread.call(self._engine.reset_prefix_cache).result()

    def close(self) -> None:
        """Aborts what is running and frees the device."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        prepare: Callable[[str, Any, Any], Request],
        batch: Sequence[Any],
        params: Any,
        show_progress: bool,
    ) -> list[RequestOutput]:
        outputs = dict(self._as_they_finish(self._prepare(prepare, batch, params), show_progress))
        return [outputs[index] for index in range(len(batch))]

    def _as_they_finish(
        self, requests: list[Request], show_progress: bool
    ) -> Iterator[tuple[int, RequestOutput]]:
        """Yields each request's index with its output."""
        waiting = {request.id: index for index, request in enumerate(requests)}
        arrivals: queue.SimpleQueue[RequestOutput | Exception] = queue.SimpleQueue()
        try:
            self._thread.submit(requests, arrivals.put).result()
            with console.progress(
                "Generating", len(requests), show=show_progress and len(requests) > 1
            ) as bar:
                while waiting:
                    if isinstance(output := arrivals.get(), Exception):
                        raise RuntimeError(f"The engine has stopped: {output}") from output
                    index = waiting.pop(output.request_id)
                    yield index, self._input_processor.reader(requests[index]).read(output)
                    bar.update()
        except BaseException:  # after Ctrl-C, say, the engine stays usable
            self._thread.abort(list(waiting))
            raise

    def _prepare(
        self, prepare: Callable[[str, Any, Any], Request], batch: Sequence[Any], params: Any
    ) -> list[Request]:
        each = params if isinstance(params, list | tuple) else [params] * len(batch)
        if len(each) != len(batch):
            raise ValueError(f"There are {len(batch)} prompts but {len(each)} SamplingParams.")
        requests = []
        for index, (item, own) in enumerate(zip(batch, each, strict=True)):
            try:
                requests.append(prepare(str(next(self._ids)), item, own))
            except ValueError as error:
                place = f"Prompt at index {index}: " if len(batch) > 1 else ""
                raise ValueError(f"{place}{error}") from None
        return requests
