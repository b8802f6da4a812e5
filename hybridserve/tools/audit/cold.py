"""The audit's reference: an engine with no cache and no speculation, which runs one request at a time."""

import dataclasses
from collections import Counter

from hybridserve.engine.core import Engine
from hybridserve.engine.request import Request
from hybridserve.engine.scheduler import Scheduler
from hybridserve.options import NO_TIERS, EngineOptions
from hybridserve.text.input_processor import InputProcessor
from hybridserve.tools.audit.cases import Answer, Attempt, EngineFailure
from hybridserve.tools.audit.driver import step_allowance

_STEP_TOKENS = 64


def cold_options(options: EngineOptions) -> EngineOptions:
    """The cold engine's options. One request slot and short steps leave few programs to compile."""
    return dataclasses.replace(
        options,
        enable_prefix_caching=False,
        speculative_config=None,
        **NO_TIERS,
        max_num_seqs=1,
        max_num_batched_tokens=_STEP_TOKENS,
    )


class ColdEngine:
    def __init__(self, engine: Engine, input_processor: InputProcessor) -> None:
        self._engine, self._input_processor = engine, input_processor
        self._answers: dict[tuple[object, ...], Answer] = {}

    def answer(self, attempt: Attempt, start: int = 0) -> Answer:
        """Returns the cold reply from token `start` on, with the attempt's tokens forced before that."""
        request = self._request(attempt, start)
        if (key := (request.sampling, *request.tokens)) not in self._answers:
            self._answers[key] = self._run(request)
        return self._answers[key]

    def rechunked(self, attempt: Attempt, share: float, start: int = 0) -> Answer:
        """Answers again in odd-sized chunks, `share` of the usual size, so that only the rounding differs."""
        engine, usual, request = self._engine, self._engine.schedulers, self._request(attempt, start)
        chunk = int(share * min(len(request.tokens), _STEP_TOKENS)) | 1
        engine.schedulers = [Scheduler(coordinator, 1, chunk) for coordinator in engine.coordinators]
        try:
            return self._run(request)
        finally:
            engine.schedulers = usual

    def pick(self, attempt: Attempt, position: int, bias: dict[int, float]) -> int:
        """Returns the token that is sampled at `position` of the reply once `bias` is added to the logits."""
        request = self._request(attempt, position)
        biases = Counter(dict(request.sampling.logit_bias))
        biases.update(bias)
        length = len(request.tokens) + 1
        sampling = dataclasses.replace(request.sampling, logit_bias=tuple(biases.items()), max_length=length)
        return self._run(dataclasses.replace(request, sampling=sampling)).tokens[0]

    def _request(self, attempt: Attempt, start: int) -> Request:
        """Builds a request whose forced tokens count as output, so that seeded sampling stays aligned."""
        prompt = {"prompt_token_ids": attempt.prompt}
        request = self._input_processor.from_prompt("cold", prompt, attempt.params)
        return dataclasses.replace(request, tokens=attempt.prompt + attempt.answer.tokens[:start])

    def _run(self, request: Request) -> Answer:
        engine, outputs = self._engine, []
        try:
            engine.add(request)
            for _ in range(step_allowance(request)):
                outputs += engine.step()
                if outputs and not engine.has_work:
                    return Answer.of(outputs[0])
        except Exception as error:  # whatever the engine raises is a finding
            raise EngineFailure.caused_by(error) from error
        raise EngineFailure("did not finish a request")
