"""The step loop, which keeps the device one step ahead of the host."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor, as_completed

from tokenizers import Tokenizer

from hybridserve import console
from hybridserve.cache.coordinator import Coordinator
from hybridserve.cache.marks import Mark
from hybridserve.cache.tree import Namespace
from hybridserve.engine.guide import Guide
from hybridserve.engine.request import Progress, Request
from hybridserve.engine.scheduler import Scheduler, Step
from hybridserve.engine.sequence import Sequence
from hybridserve.engine.text import ReplyText
from hybridserve.outputs import RequestOutput, Stats
from hybridserve.runner.runner import Launched, Runner

_COMPILER_THREADS = 8


class Engine:
    """Not thread-safe: `EngineThread` is its only caller."""

    def __init__(self, runner: Runner, coordinator: Coordinator, tokenizer: Tokenizer | None) -> None:
        self.runner, self.coordinator = runner, coordinator
        self.scheduler = Scheduler(
            coordinator, runner.sizes.buckets.max_rows, runner.sizes.buckets.max_tokens
        )
        self._tokenizer = tokenizer
        self._requests: dict[str, Progress] = {}
        self._in_flight: tuple[Step, Launched] | None = None

    def add(self, request: Request) -> None:
        sequences = [self._sequence(request, sample) for sample in range(request.params.n)]
        self._requests[request.id] = Progress(request, sequences, self._tokenizer)
        for sequence in sequences:
            self.scheduler.add(sequence)

    def abort(self, request_id: str) -> RequestOutput | None:
        """Returns the request's last output, or None if it has finished already."""
        if (progress := self._requests.pop(request_id, None)) is None:
            return None
        for sequence in progress.sequences:
            self.scheduler.abort(sequence)
        return progress.output()

    def step(self) -> list[RequestOutput]:
        """Launches the next step, and then waits for the one before it.

        A guided row's masks depend on that step's tokens, so they are made while the forward pass runs.
        """
        step, previous, self._in_flight = self.scheduler.schedule(), self._in_flight, None
        if step is None:
            return self._complete(previous)
        forwarded = self.runner.launch(step.plan)
        guided = [
            s for s, advance in step.rows if s.guide and s.guide.active and advance.end >= s.prefill_end
        ]
        outputs = self._complete(previous) if guided else []
        masks = {s.seat: s.guide.masks(s.drafts) for s in guided if s.guide and not s.finish_reason}
        self._in_flight = step, self.runner.finish(step.plan, forwarded, masks)
        return outputs if guided else self._complete(previous)

    def stats(self) -> Stats:
        return dataclasses.replace(self.scheduler.stats, compilations=self.runner.compiler.compilations)

    def warm_up(self) -> None:
        programs = self.runner.compiler.everything()
        pool = ThreadPoolExecutor(_COMPILER_THREADS)
        try:
            with console.progress("Compiling", len(programs)) as bar:
                for compiled in as_completed([pool.submit(program) for program in programs]):
                    compiled.result()
                    bar.update()
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C or an error, the rest are not wanted

    def _complete(self, in_flight: tuple[Step, Launched] | None) -> list[RequestOutput]:
        if in_flight is None:
            return []
        step, launched = in_flight
        advanced = self.scheduler.complete(step, launched.result())
        if guided := [sequence for sequence in advanced if sequence.guide and sequence.guide.active]:
            drafts = launched.next_drafts()
            for sequence in guided:
                sequence.drafts = drafts.get(sequence.seat, [])
        outputs = []
        for request_id in dict.fromkeys(sequence.request_id for sequence in advanced):
            progress = self._requests[request_id]
            progress.note_token()
            if progress.finished:
                del self._requests[request_id]
            if progress.finished or progress.request.streams:
                outputs.append(progress.output())
        return outputs

    def _sequence(self, request: Request, sample: int) -> Sequence:
        scores_prompt = sample == 0 and request.params.prompt_logprobs is not None
        first_scored = request.params.first_scored
        marks = self.coordinator.marks_for(len(request.tokens), request.landmarks)
        if scores_prompt and first_scored < len(request.tokens):
            marks.add(first_scored - 1, Mark.SHARED)  # other continuations of this context resume there
        return Sequence(
            request_id=request.id,
            tokens=list(request.tokens),
            sampling=dataclasses.replace(request.sampling, sample=sample),
            marks=marks,
            namespace=Namespace(request.salt),
            text=ReplyText(self._tokenizer, request.tokens, request.params) if self._tokenizer else None,
            prompt_scores=[] if scores_prompt else None,
            first_scored=first_scored,
            guide=Guide(request.rules) if request.rules else None,
        )
