"""`LLM`, the blocking front end, and the base class that it shares with `AsyncLLM`."""

import functools
import itertools
import os
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from hybridserve.engine.core import EngineThread
from hybridserve.engine.request import Request
from hybridserve.errors import about_prompt, engine_stopped
from hybridserve.inputs import Array, Prompt, as_batch
from hybridserve.options import EngineArgs, EngineOptions, with_signature_of
from hybridserve.outputs import RequestOutput, Stats
from hybridserve.runner.background import wait_for
from hybridserve.sampling_params import SamplingParams, with_tokenization
from hybridserve.setup.startup import start
from hybridserve.text.template import with_ending
from hybridserve.utils import arrays, console

type Messages = Sequence[Mapping[str, Any]]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Priorities = int | Sequence[int] | Array | None


class BaseLLM:
    """Starts an engine on its thread, and has the methods that are the same in `LLM` and `AsyncLLM`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        EngineOptions.drop_idle(options)
        EngineOptions.check_names(options)
        # Not `from_keywords`: editors that use jedi list the options by following this `**`.
        self._engine, self._input_processor = start(model, EngineOptions(**options))
        self._model, self._thread = os.fspath(model), EngineThread(self._engine)

    def get_default_sampling_params(self) -> SamplingParams:
        """A new `SamplingParams` with the checkpoint's values, to change and pass."""
        return self._input_processor.default_params()

    def get_tokenizer(self) -> Any | None:
        """The checkpoint's transformers tokenizer, if it has one."""
        return self._input_processor.tokenizer_for_users

    def stats(self) -> Stats:
        """Totals since start-up."""
        return self._engine.stats()

    def close(self) -> None:
        """Aborts the requests that are running, and frees the devices' memory."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _or_default[Given](self, params: Given | None, *, chat: bool = False) -> Given | SamplingParams:
        """With no params, a call gets the checkpoint's, and a chat's reply has no length limit."""
        if params is not None:
            return params
        return self._input_processor.default_params(**{"max_tokens": None} if chat else {})

    def _finish_compiling(self) -> None:
        """For measurements: waits for any programs that compile in the background, but starts none."""
        wait_for(self._engine.executor.runner.under_way())

    def _forget_every_prefix(self) -> None:
        self._thread.call(self._engine.forget_every_prefix).result()


class LLM(BaseLLM):
    """A model, loaded and ready. `model` is a hub name, a folder or "demo"; see `EngineOptions` for the rest.

    Bad input raises `ValueError` before any of its batch starts. Several threads may call one `LLM`.
    """

    @with_signature_of(EngineArgs)
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._ids = itertools.count()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: Priorities = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues each prompt: text, token ids, or a dict with "prompt" or "prompt_token_ids".

        A dict may also have "cache_salt", and images as in "multi_modal_data": {"image": [...]}.
        `priority` is one for all prompts or one for each, and needs `scheduling_policy="priority"`.
        `tokenization_kwargs` may set `truncate_prompt_tokens`, `truncation_side` and `add_special_tokens`.
        """
        params = with_tokenization(self._or_default(sampling_params), tokenization_kwargs)
        return self._run(self._input_processor.from_prompt, as_batch(prompts), params, priority, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        priority: Priorities = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answers one chat, or each of a list. With no `sampling_params`, a reply runs to its end.

        `chat_template` is Jinja text or a file, in place of the engine's template. The prompt opens a new
        reply unless `add_generation_prompt` is False, or `continue_final_message` goes on with the last one.
        """
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        prepare = functools.partial(
            self._input_processor.from_chat,
            tools=tools,
            template=chat_template,
            template_kwargs=with_ending(chat_template_kwargs, add_generation_prompt, continue_final_message),
            salt=cache_salt,
        )
        params = with_tokenization(self._or_default(sampling_params, chat=True), tokenization_kwargs)
        return self._run(prepare, messages if several else [messages], params, priority, use_tqdm)

    def warm_up(self) -> None:
        """Waits until every program is compiled, while other threads' requests go on.

        Without it, an accelerator compiles most in the background, and a CPU compiles each at its first use.
        """
        wait_for(self._thread.call(self._engine.executor.warm_up).result())

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache on the devices. Host memory and storage keep theirs."""
        self._thread.call(self._engine.reset_prefix_cache).result()

    def _run(
        self,
        prepare: Callable[[str, Any, Any], Request],
        batch: Sequence[Any],
        params: Any,
        priority: Any,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        """Makes a request of each item, and runs them only if all are valid. Returns the outputs in order."""
        params = _one_for_each(batch, params, "SamplingParams")
        priorities = _one_for_each(batch, 0 if priority is None else priority, "priorities")
        requests = []
        for index, item in enumerate(batch):
            try:
                request = prepare(str(next(self._ids)), item, params[index])
                requests.append(self._input_processor.with_priority(request, priorities[index]))
            except ValueError as error:
                raise about_prompt(error, index, len(batch)) from None
        outputs = dict(self._as_they_finish(requests, use_tqdm))
        return [outputs[index] for index in range(len(batch))]

    def _as_they_finish(
        self, requests: list[Request], show_progress: bool
    ) -> Iterator[tuple[int, RequestOutput]]:
        """Submits the requests, and yields each one's index and output when it finishes."""
        unfinished = {request.id: index for index, request in enumerate(requests)}
        outputs: queue.SimpleQueue[RequestOutput | Exception] = queue.SimpleQueue()
        show_progress = show_progress and len(requests) > 1
        try:
            self._thread.submit(requests, outputs.put).result()
            with console.progress("Generating", len(requests), show=show_progress) as bar:
                while unfinished:
                    if isinstance(output := outputs.get(), Exception):
                        raise engine_stopped(output) from output
                    index = unfinished.pop(output.request_id)
                    yield index, self._input_processor.reader(requests[index]).read(output)
                    bar.update()
        except BaseException:  # such as Ctrl-C, after which the engine must stay usable
            self._thread.abort(list(unfinished))
            raise


def _one_for_each(batch: Sequence[Any], given: Any, name: str) -> Sequence[Any]:
    given = arrays.plain(name, given)
    values = given if isinstance(given, list | tuple | range) else [given] * len(batch)
    if len(values) != len(batch):
        raise ValueError(f"There are {len(batch)} prompts but {len(values)} {name}.")
    return values
