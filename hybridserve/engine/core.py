"""The step loop, which keeps the device one step ahead of the host."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor, as_completed

from tokenizers import Tokenizer

from hybridserve import console
from hybridserve.cache.coordinator import Coordinator
from hybridserve.cache.tree import Namespace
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
        """Launches the next step, and then waits for the one before it."""
        step = self.scheduler.schedule()
        previous, self._in_flight = self._in_flight, (step, self.runner.launch(step.plan)) if step else None
        if previous is None:
            return []
        advanced = self.scheduler.complete(previous[0], previous[1].result())
        outputs = []
        for request_id in dict.fromkeys(sequence.request_id for sequence in advanced):
            progress = self._requests[request_id]
            progress.note_token()
            if progress.finished:
                del self._requests[request_id]
            if progress.finished or progress.request.streams:
                outputs.append(progress.output())
        return outputs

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

    def _sequence(self, request: Request, sample: int) -> Sequence:
        scores_prompt = sample == 0 and request.params.prompt_logprobs is not None
        return Sequence(
            request_id=request.id,
            tokens=list(request.tokens),
            sampling=dataclasses.replace(request.sampling, sample=sample),
            marks=self.coordinator.marks_for(len(request.tokens), request.landmarks),
            namespace=Namespace(request.salt),
            text=ReplyText(self._tokenizer, request.tokens, request.params) if self._tokenizer else None,
            prompt_scores=[] if scores_prompt else None,
        )
