"""`LLM`, the blocking front end, and the base class that it shares with `AsyncLLM`."""

import dataclasses
import functools
import itertools
import os
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, Self, runtime_checkable

import jax
from flax import nnx

from hybridserve.engine.request import Request
from hybridserve.engine.thread import EngineThread
from hybridserve.errors import about_prompt, engine_stopped
from hybridserve.inputs import Array, Prompt, as_batch
from hybridserve.lora.request import LoRARequest
from hybridserve.options import EngineArgs, EngineOptions, with_signature_of
from hybridserve.outputs import RequestOutput, Stats
from hybridserve.runner.background import wait_for
from hybridserve.sampling_params import SamplingParams, with_tokenization
from hybridserve.setup.adapters import AdapterReader
from hybridserve.setup.devices import chosen_devices
from hybridserve.setup.startup import start
from hybridserve.text.template import with_ending
from hybridserve.utils import arrays, checks, console

type Messages = Sequence[Mapping[str, Any]]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Priorities = int | Sequence[int] | Array | None
type LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None

_WAKE_TAGS = "weights", "kv_cache"


@runtime_checkable
class HasWeights(Protocol):
    """A model from `load_model`."""

    def weights(self, *, stacked: bool) -> Mapping[str, Any]: ...


type Weights = Mapping[str, Any] | HasWeights
type Change = Callable[[], Future[None]]
"""An update, a sleep or a waking, with its arguments checked. Calling it queues it on the engine's thread."""


class BaseLLM:
    """Starts an engine on its thread, and has the methods that are the same in `LLM` and `AsyncLLM`."""

    def __init__(
        self, model: str | os.PathLike[str], *, devices: Any = None, mesh: Any = None, **options: Any
    ) -> None:
        EngineOptions.drop_idle(options)
        EngineOptions.check_names(options)
        devices = chosen_devices(devices, mesh, options)
        with jax.set_mesh(None):  # a trainer's mesh may have other devices
            # Not `from_keywords`: editors that use jedi list the options by following this `**`.
            self._engine, self._input_processor = start(model, EngineOptions(**options), devices)
        self._model, self._thread = os.fspath(model), EngineThread(self._engine)
        executor = self._engine.executor
        assert executor.catalogue
        self._read_adapter = AdapterReader(executor.runner.shapes.lora, executor.catalogue.bodies)

    def get_default_sampling_params(self) -> SamplingParams:
        """A new `SamplingParams` with the checkpoint's values, to change and pass."""
        return self._input_processor.default_params()

    def get_tokenizer(self) -> Any | None:
        """The checkpoint's transformers tokenizer, if it has one."""
        return self._input_processor.tokenizer_for_users

    def stats(self) -> Stats:
        """Totals since start-up."""
        return self._engine.stats()

    def weight_specs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and type of each tensor that `update_weights` takes, by its name in the checkpoint."""
        return self._engine.weights.specs()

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

    def _updating(self, weights: Weights) -> Change:
        live = self._engine.weights
        if isinstance(weights, HasWeights):
            arrays = weights.weights(stacked=True)
        elif isinstance(weights, Mapping) and not isinstance(weights, nnx.State):
            arrays = dict(weights) if isinstance(weights, dict) else weights
        else:
            raise ValueError(
                "update_weights takes a model from load_model, or a dict of arrays by the names in "
                f"weight_specs(), not {type(weights).__name__}."
            )
        if isinstance(arrays, dict):  # any other mapping may make each array as it is read
            live.check_forms(arrays)
        return lambda: self._thread.call_in_turn(lambda: self._engine.update_weights(arrays), when_idle=True)

    def _sleeping(self, level: int) -> Change:
        sleep = functools.partial(self._engine.sleep, drop_weights=checks.integer("level", level, 1, 2) == 2)
        return lambda: self._thread.call_in_turn(sleep, when_idle=True)

    def _waking(self, tags: Sequence[str] | None) -> Change:
        tags = _WAKE_TAGS if tags is None else [tags] if isinstance(tags, str) else tags
        for tag in tags:
            checks.one_of("Each of tags", tag, _WAKE_TAGS)
        wake = functools.partial(self._engine.wake_up, weights="weights" in tags, pools="kv_cache" in tags)
        return lambda: self._thread.call_in_turn(wake)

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
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: Priorities = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues each prompt: text, token ids, or a dict with "prompt" or "prompt_token_ids".

        A dict may also have "cache_salt", and images as in "multi_modal_data": {"image": [...]}.
        `lora_request` is one for all prompts or one for each, and needs `enable_lora`.
        So is `priority`, which needs `scheduling_policy="priority"`.
        `tokenization_kwargs` may set `truncate_prompt_tokens`, `truncation_side` and `add_special_tokens`.
        """
        params = with_tokenization(self._or_default(sampling_params), tokenization_kwargs)
        prepare = self._input_processor.from_prompt
        return self._run(prepare, as_batch(prompts), params, lora_request, priority, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        lora_request: LoRARequests = None,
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
        return self._run(
            prepare, messages if several else [messages], params, lora_request, priority, use_tqdm
        )

    def warm_up(self) -> None:
        """Waits until every program is compiled, while other threads' requests go on.

        Without it, an accelerator compiles most in the background, and a CPU compiles each at its first use.
        """
        wait_for(self._thread.call(self._engine.executor.warm_up).result())

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache on the devices. Host memory and storage keep theirs."""
        self._thread.call(self._engine.reset_prefix_cache).result()

    def update_weights(self, weights: Weights) -> None:
        """Replaces some or all of the weights: by a model from `load_model`, or by arrays with their names.

        Requests that were sent earlier finish first, on the old weights. Bad weights raise `ValueError`, and
        change nothing. The engine keeps copies, so the arrays may be donated once it has returned.
        """
        _unless_interrupted(self._updating(weights))

    def sleep(self, level: int = 1) -> None:
        """Frees the devices' memory, once the requests sent so far have finished.

        Level 1 moves the weights to host memory. Level 2 drops them, until `update_weights` gives others.
        """
        _unless_interrupted(self._sleeping(level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes the devices' memory back: all of it, or only that for "weights" or for the "kv_cache"."""
        _unless_interrupted(self._waking(tags))

    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    def _run(
        self,
        prepare: Callable[[str, Any, Any], Request],
        batch: Sequence[Any],
        params: Any,
        lora_request: Any,
        priority: Any,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        """Makes a request of each item, and runs them only if all are valid. Returns the outputs in order."""
        params = _one_for_each(batch, params, "SamplingParams")
        priorities = _one_for_each(batch, 0 if priority is None else priority, "priorities")
        lora_requests = _one_for_each(batch, lora_request, "LoRA requests")
        # Once each, so that a batch has one version of an adapter that is being saved again.
        adapters = {
            key: self._read_adapter(each) for key, each in {_key(r): r for r in lora_requests}.items()
        }
        requests = []
        for index, item in enumerate(batch):
            try:
                request = prepare(str(next(self._ids)), item, params[index])
                if adapter := adapters[_key(lora_requests[index])]:
                    request = dataclasses.replace(request, adapter=adapter)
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


def _unless_interrupted(change: Change) -> None:
    """Queues it, and waits for it. After Ctrl-C, one that has not begun never does."""
    command = change()
    try:
        command.result()
    finally:
        command.cancel()


def _key(lora_request: Any) -> object:
    return lora_request.lora_path if isinstance(lora_request, LoRARequest) else id(lora_request)


def _one_for_each(batch: Sequence[Any], given: Any, name: str) -> Sequence[Any]:
    given = arrays.plain(name, given)
    values = given if isinstance(given, list | tuple | range) else [given] * len(batch)
    if len(values) != len(batch):
        raise ValueError(f"There are {len(batch)} prompts but {len(values)} {name}.")
    return values
