"""Turns a step's scheduled batches, one for each data-parallel rank, into calls of compiled programs."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from hybridserve.models.checkpoint.updates import Catalogue
from hybridserve.runner import images
from hybridserve.runner.batch import (
    Masks,
    NewRequest,
    PlacedImage,
    SamplerKind,
    ScheduledBatch,
    Scores,
    StepResult,
)
from hybridserve.runner.model_runner import ModelRunner, ProgramCall
from hybridserve.runner.packing import (
    NO_REQUEST,
    Sizes,
    for_no_request,
    pack,
    pack_commits,
    pack_new_request,
    pack_placements,
    pack_seen,
    padded_commits,
)
from hybridserve.runner.programs import NOTHING, SCORED_AT_ONCE
from hybridserve.runner.sampling import ScoreArrays
from hybridserve.runner.weights import LiveWeights
from hybridserve.sampling_params import MAX_LOGPROBS


class Launched(NamedTuple):
    """A step that the devices may still be running. Lists are by rank, and arrays join all the ranks."""

    sampled_requests: list[list[int]]
    tokens: Any
    """If nothing was sampled, any array that is ready once the step has run."""
    scores: ScoreArrays | None
    score_width: int
    """How many of each row's `top_logprobs` any request wants."""
    scored_requests: list[list[int]]
    """The request slot of each prompt token that was scored."""
    prompt_scores: list[ScoreArrays]
    proposed: Any = None

    def next_drafts(self, rank: int) -> dict[int, list[int]]:
        """The drafts that the next step verifies, by request slot. It blocks, so only grammars ask."""
        rows = [] if self.proposed is None else self._of(rank, self.proposed).tolist()
        return {slot: _unpadded(row) for slot, row in zip(self.sampled_requests[rank], rows, strict=False)}

    def result(self, rank: int) -> StepResult:
        """Waits for the devices, and returns one rank's tokens and scores."""
        result, slots = StepResult({}, {}, {}, {}), self.sampled_requests[rank]
        sampled, rows = self._of(rank, self.tokens), len(slots)  # a sampler may have many more rows
        for slot, tokens, drafts in zip(slots, *sampled[:, :rows].tolist(), strict=True) if slots else ():
            if tokens[0] != NOTHING:
                result.tokens[slot] = _unpadded(tokens)
                if drafts[0] != NOTHING:
                    result.drafts[slot] = _unpadded(drafts)
        if self.scores is not None:
            *arrays, logprobs = (array[:, :rows] for array in self._scores_of(rank, self.scores))
            by_offset = map(_by_row, zip(*arrays, logprobs[..., : self.score_width], strict=True))
            result.scores.update(zip(slots, map(list, zip(*by_offset, strict=True)), strict=True))
        scored = itertools.chain.from_iterable(_by_row(self._scores_of(rank, s)) for s in self.prompt_scores)
        for slot, scores in zip(self.scored_requests[rank], scored, strict=False):
            result.prompt_scores.setdefault(slot, []).append(scores)
        return result

    def _of(self, rank: int, array: Any) -> np.ndarray:
        length = len(array) // len(self.sampled_requests)
        return np.asarray(array)[rank * length : (rank + 1) * length]

    def _scores_of(self, rank: int, arrays: ScoreArrays) -> tuple[np.ndarray, ...]:
        return tuple(self._of(rank, array) for array in arrays)


def _unpadded(row: list[int]) -> list[int]:
    return row[: row.index(NOTHING)] if row[-1] == NOTHING else row


def _by_row(arrays: tuple[np.ndarray, ...]) -> list[Scores]:
    return [Scores(*row) for row in zip(*(array.tolist() for array in arrays), strict=True)]


def _joined(by_rank: Sequence[np.ndarray | None], idle: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    example = next(upload for upload in by_rank if upload is not None)
    return np.concatenate([idle(example) if upload is None else upload for upload in by_rank])


class Executor:
    """What the engine calls to run a step: `commit`, `launch` and `finish`, none of which waits."""

    def __init__(
        self, runner: ModelRunner, sizes: Sizes | None = None, catalogue: Catalogue | None = None
    ) -> None:
        """`sizes` limit the scheduler and the cache. With shared programs, they can be below the runner's."""
        self.runner, self.compiler, self.device = runner, runner.compiler, runner.mesh.local_devices[0]
        self.model, self.sizes, self.kernels = runner.model, sizes or runner.sizes, runner.kernels
        self._buckets, self._samplers = runner.sizes.buckets.all(), runner.sizes.buckets.samplers()
        self.catalogue = catalogue
        self.weights = catalogue and LiveWeights(runner.state, runner.shapes, catalogue)
        self.has_pools = True
        self.forward_passes = self.images_encoded = 0
        self._held_images: dict[int, tuple[int, str | None]] = {}
        """By rank, the identity of the image whose vectors it has."""
        self._held_adapters: dict[tuple[int, int], str] = {}
        """By rank and adapter slot, the digest of the adapter that is there."""
        self._sampler_kinds: dict[tuple[int, int], SamplerKind] = {}
        self._score_widths: dict[tuple[int, int], int] = {}
        """Both are by rank and request slot. A width is 0 if the request wants no logprobs."""

    def commit(self, batches: Sequence[ScheduledBatch]) -> None:
        """Applies accepted drafts to the recurrent states that the step, or a tier, is about to read."""
        uploads = [pack_commits(batch.commits) for batch in batches]
        self._run_each("commit", uploads, lambda _: padded_commits([]))

    def place_states(self, placements: Sequence[Sequence[tuple[int, Sequence[int]]]]) -> None:
        """Gives state slots their pages, by rank. It holds for the programs that are launched after it."""
        uploads = list(map(pack_placements, placements))
        self._run_each("place_states", uploads, lambda upload: np.full_like(upload, NO_REQUEST))

    def launch(self, batches: Sequence[ScheduledBatch]) -> Any:
        """After `commit`, starts the forward pass. Its result goes to `finish`, before the next launch."""
        if not any(batch.decodes or batch.prefills for batch in batches):
            return ()
        if any(batch.new_requests for batch in batches):
            self._add_requests(batches)
        if any(row.images for batch in batches for row in batch.prefills):
            self._place_images(batches)
        return self._forward(batches)

    def finish(self, batches: Sequence[ScheduledBatch], forwarded: Any, masks: Sequence[Masks]) -> Launched:
        """Starts sampling, prompt logprobs and drafting."""
        sampled = [batch.sampled_requests for batch in batches]
        slots = [(rank, slot) for rank, of_rank in enumerate(sampled) for slot in of_rank]
        tokens, scores, width, proposed = forwarded, None, 0, None
        if slots:
            needs = max(map(len, sampled)), max(map(self._sampler_kinds.__getitem__, slots))
            sampler = self._sampler("sample", *needs)
            bitmasks = self._pack_masks(sampler[0], sampled, masks)
            tokens, scores = self.runner.run(ProgramCall("sample", sampler, optional=bitmasks))
            width = max(map(self._score_widths.__getitem__, slots))
            scores = scores if width else None
        scored_requests, prompt_scores = self._score_prompts(batches)
        for array in jax.tree.leaves((tokens, scores, prompt_scores)):
            array.copy_to_host_async()
        if slots and self.model.drafts:  # last, so that the host has its tokens while the devices draft
            (proposed,) = self.runner.run(ProgramCall("propose", self._sampler("propose", *needs)))
        return Launched(sampled, tokens, scores, width, scored_requests, prompt_scores, proposed)

    def ready_sizes(self) -> list[int]:
        """The numbers of tokens that a step with prefills can be padded to now."""
        ready = self.runner.is_ready
        return [b.tokens for b in self._buckets if not b.decode_only and ready(("forward", b.variant))]

    def load_tower(self) -> None:
        """Loads the vision tower, unless it is loaded. It must come before a step that has images."""
        self.runner.run(ProgramCall("load_tower"))

    def warm_up(self) -> list[Future[None]]:
        """Loads the vision tower, and starts to compile every program. The futures end when they have."""
        self.runner.run(ProgramCall("warm_up"))
        return self.runner.under_way()

    def free_pools(self) -> None:
        self.has_pools = False
        self.runner.free_pools()
        self._held_adapters.clear()
        self.forget_images()

    def allocate_pools(self) -> None:
        if not self.has_pools:
            self.runner.allocate_pools()
            self.has_pools = True

    def forget_images(self) -> None:
        self._held_images.clear()

    def close(self) -> None:
        self.runner.run(ProgramCall("close"))
        if self.weights:
            self.weights.forget()

    def _sampler(self, program: str, rows: int, kind: SamplerKind) -> tuple[int, SamplerKind]:
        """The cheapest one that is ready and can serve. They all draw the same tokens."""
        for sampler in self._samplers:  # the last is always ready
            if sampler[0] >= rows and sampler[1] >= kind and self.runner.is_ready((program, sampler)):
                break
        return sampler

    def _run_each(
        self, program: str, uploads: Sequence[Iterable[np.ndarray]], idle: Callable[[np.ndarray], np.ndarray]
    ) -> list[Any]:
        """Runs a program once for each upload of a rank. A rank that has run out gets a no-op from `idle`."""
        results: list[Any] = []
        for turn in itertools.zip_longest(*uploads):
            results += self.runner.run(ProgramCall(program, (), _joined(turn, idle)))
        return results

    def _add_requests(self, batches: Sequence[ScheduledBatch]) -> None:
        pages, vocab_size = self.runner.sizes.max_pages, self.model.target.embedding.vocab_size
        for turn in itertools.zip_longest(*(batch.new_requests for batch in batches)):
            packed = [request and pack_new_request(request, pages) for request in turn]
            penalised = any(request and request.sampling.penalised for request in turn)
            seen = (
                _joined([r and pack_seen(r, vocab_size) for r in turn], np.zeros_like) if penalised else None
            )
            self.runner.run(ProgramCall("add_request", (), _joined(packed, for_no_request), optional=seen))
            if self.model.lora:
                self._assign_adapters(turn)
        for rank, batch in enumerate(batches):
            for new_request in batch.new_requests:
                slot, sampling = (rank, new_request.request_slot), new_request.sampling
                self._sampler_kinds[slot] = sampling.sampler_kind
                width = MAX_LOGPROBS + len(sampling.logprob_tokens)
                self._score_widths[slot] = 0 if sampling.logprobs is None else width

    def _assign_adapters(self, by_rank: Sequence[NewRequest | None]) -> None:
        """Gives each rank's new request its adapter, which is uploaded unless its slot has it already."""
        for rank, request in enumerate(by_rank):
            if request and (adapter := request.adapter):
                if self._held_adapters.get((rank, request.adapter_slot)) == adapter.digest:
                    continue
                jax.block_until_ready(self.runner.state.adapters)  # there is room for one upload at a time
                slots = np.where(np.arange(len(by_rank)) == rank, request.adapter_slot, NO_REQUEST)
                self.runner.run(ProgramCall("load_adapter", (), slots.astype(np.int32), (adapter.packed,)))
                self._held_adapters[rank, request.adapter_slot] = adapter.digest
        pairs = [(r.request_slot, r.adapter_slot) if r else (NO_REQUEST, 0) for r in by_rank]
        self.runner.run(ProgramCall("assign_adapter", (), np.array(pairs, np.int32).ravel()))

    def _place_images(self, batches: Sequence[ScheduledBatch]) -> None:
        by_rank = (images.spans_in(batch, self.sizes.buckets.window) for batch in batches)
        for turn in itertools.zip_longest(*by_rank):
            missing = [
                span.image if span and span.image.identity != self._held_images.get(rank) else None
                for rank, span in enumerate(turn)
            ]
            if any(missing):
                self._encode_images(missing)
            self.runner.run(ProgramCall("place_image", (), images.pack_spans(turn)))

    def _encode_images(self, by_rank: Sequence[PlacedImage | None]) -> None:
        assert self.model.vision
        longest = max(image.end - image.start for image in by_rank if image)
        sizes, ready = self.runner.sizes.buckets.image_sizes(), self.runner.is_ready
        tokens = next(size for size in sizes if size >= longest and ready(("encode_image", (size,))))
        packed = images.pack_images(by_rank, self.model.vision, tokens)
        self.runner.run(ProgramCall("encode_image", (tokens,), packed))
        self._held_images |= {rank: image.identity for rank, image in enumerate(by_rank) if image}
        self.images_encoded += sum(image is not None for image in by_rank)

    def _forward(self, batches: Sequence[ScheduledBatch]) -> jax.Array:
        window, decode_only = self.sizes.buckets.window, not any(batch.prefills for batch in batches)
        tokens = max(len(b.decodes) * window + sum(len(row.tokens) for row in b.prefills) for b in batches)
        for bucket in self._buckets:  # the last is always ready
            fits = bucket.tokens >= tokens and (decode_only or not bucket.decode_only)
            if fits and self.runner.is_ready(("forward", bucket.variant)):
                break
        self.forward_passes += 1
        packed = np.concatenate([pack(batch, bucket) for batch in batches])
        return self.runner.run(ProgramCall("forward", bucket.variant, packed))[0]

    def _pack_masks(self, rows: int, sampled: list[list[int]], masks: Sequence[Masks]) -> np.ndarray | None:
        if not any(masks):
            return None
        packed = np.full((len(masks), *self.runner.shapes.mask_shape(rows)), -1, np.int32)
        for of_rank, slots, by_slot in zip(packed, sampled, masks, strict=True):
            for row, slot in enumerate(slots):
                for place, mask in enumerate(by_slot.get(slot, ())):
                    of_rank[place, row] = np.frombuffer(mask, np.int32, of_rank.shape[2])
        return packed.reshape(-1, *packed.shape[2:])

    def _score_prompts(self, batches: Sequence[ScheduledBatch]) -> tuple[list[list[int]], list[ScoreArrays]]:
        slots = [[row.request_slot for row in batch.prefills for _ in row.targets] for batch in batches]
        if not any(slots):
            return slots, []
        return slots, self._run_each("score_prompt", list(map(self._scored_pairs, batches)), np.zeros_like)

    def _scored_pairs(self, batch: ScheduledBatch) -> np.ndarray:
        """The uploads for `score_prompt`, as [calls, 2, SCORED_AT_ONCE]."""
        pairs: list[tuple[int, int]] = []
        at = len(batch.decodes) * self.sizes.buckets.window
        for row in batch.prefills:
            pairs += enumerate(row.targets, at + row.unscored)
            at += len(row.tokens)
        pairs += [(0, 0)] * (-len(pairs) % SCORED_AT_ONCE)
        return np.array(pairs, np.int32).reshape(-1, SCORED_AT_ONCE, 2).swapaxes(1, 2)
