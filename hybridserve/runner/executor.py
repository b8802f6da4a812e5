"""Turns a step's plans, one for each data-parallel rank, into calls that all the devices run together."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hybridserve.runner import images
from hybridserve.runner.batch import Masks, PlacedImage, ScheduledBatch, Scores, StepResult
from hybridserve.runner.model_runner import ModelRunner, ProgramCall
from hybridserve.runner.packing import pack, pack_commits, padded_commits
from hybridserve.runner.programs import NOTHING, SCORED_AT_ONCE
from hybridserve.runner.request_state import for_no_request, pack_new_request, pack_seen
from hybridserve.runner.sampling import SamplerKind, ScoreArrays, sampler_kind_for


class Launched(NamedTuple):
    """Lists of request slots are by rank, and arrays hold the ranks' own end to end."""

    sampled_requests: list[list[int]]
    tokens: Any
    """If nothing was sampled, any array that is ready once the step has run."""
    scores: ScoreArrays | None
    scored_requests: list[list[int]]
    """The request slot of each prompt token that was scored."""
    prompt_scores: list[ScoreArrays]
    proposed: Any = None

    def next_drafts(self, rank: int) -> dict[int, list[int]]:
        """By request slot, what the next step will verify. It is a second wait, so only masks are worth it."""
        rows = [] if self.proposed is None else self._of(rank, self.proposed).tolist()
        return {
            request_slot: _unpadded(row)
            for request_slot, row in zip(self.sampled_requests[rank], rows, strict=False)
        }

    def result(self, rank: int) -> StepResult:
        """Waits for the devices."""
        result, request_slots = StepResult({}, {}, {}, {}), self.sampled_requests[rank]
        sampled = self._of(rank, self.tokens).tolist()
        for request_slot, tokens, drafts in (
            zip(request_slots, *sampled, strict=False) if request_slots else ()
        ):
            if tokens[0] != NOTHING:
                result.tokens[request_slot] = _unpadded(tokens)
                if drafts[0] != NOTHING:
                    result.drafts[request_slot] = _unpadded(drafts)
        if self.scores is not None:
            by_offset = map(_by_row, zip(*self._scores_of(rank, self.scores), strict=True))
            result.scores.update(zip(request_slots, map(list, zip(*by_offset, strict=True)), strict=False))
        scored = itertools.chain.from_iterable(_by_row(self._scores_of(rank, s)) for s in self.prompt_scores)
        for request_slot, scores in zip(self.scored_requests[rank], scored, strict=False):
            result.prompt_scores.setdefault(request_slot, []).append(scores)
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


type _RankAndSlot = tuple[int, int]
"""A rank, and a request slot in it."""


class Executor:
    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.compiler, self.device = (
            runner,
            runner.compiler,
            runner.mesh.local_devices[0],
        )
        self.model, self.sizes, self.kernels = runner.model, runner.sizes, runner.kernels
        self._buckets, self._row_counts = self.sizes.buckets.all(), self.sizes.buckets.row_counts()
        self.forward_passes = self.images_encoded = 0
        self._held_images: dict[int, tuple[int, str | None]] = {}
        """By rank, the identity of the image whose vectors it has."""
        self._sampler_kinds: dict[_RankAndSlot, SamplerKind] = {}
        self._wants_scores: dict[_RankAndSlot, bool] = {}

    def commit(self, plans: Sequence[ScheduledBatch]) -> None:
        self._in_turns("commit", [pack_commits(plan.commits) for plan in plans], lambda _: padded_commits([]))

    def launch(self, plans: Sequence[ScheduledBatch]) -> Any:
        """After `commit`, starts the forward pass. Its result goes to `finish`, before the next launch."""
        if not any(plan.decodes or plan.prefills for plan in plans):
            return ()
        if any(plan.new_requests for plan in plans):
            self._add_requests(plans)
        if any(row.images for plan in plans for row in plan.prefills):
            self._place_images(plans)
        return self._forward(plans)

    def finish(self, plans: Sequence[ScheduledBatch], forwarded: Any, masks: Sequence[Masks]) -> Launched:
        """Starts sampling and drafting."""
        sampled = [plan.sampled_requests for plan in plans]
        request_slots = [(rank, request_slot) for rank, own in enumerate(sampled) for request_slot in own]
        tokens, scores, proposed = forwarded, None, None
        if request_slots:
            rows = next(count for count in self._row_counts if count >= max(map(len, sampled)))
            sampler = rows, max(map(self._sampler_kinds.__getitem__, request_slots))
            tokens, scores = self.runner.run(
                ProgramCall("sample", sampler, self._pack_masks(rows, sampled, masks))
            )
            scores = scores if any(map(self._wants_scores.__getitem__, request_slots)) else None
        scored_requests, prompt_scores = self._score_prompts(plans)
        for array in jax.tree.leaves((tokens, scores, prompt_scores)):
            array.copy_to_host_async()
        if (
            request_slots and self.model.drafts
        ):  # last, so that the host has its tokens while the devices draft
            proposed = self.runner.run(ProgramCall("propose", sampler))
        return Launched(sampled, tokens, scores, scored_requests, prompt_scores, proposed)

    def load_tower(self) -> None:
        """Must come before a step that has images. Only the first call does anything."""
        self.runner.run(ProgramCall("load_tower"))

    def warm_up(self, *, transfers: bool) -> None:
        self.runner.run(ProgramCall("warm_up", (transfers,)))

    def close(self) -> None:
        self.runner.run(ProgramCall("close"))

    def _in_turns(
        self, program: str, uploads: Sequence[Iterable[np.ndarray]], idle: Callable[[np.ndarray], np.ndarray]
    ) -> list[Any]:
        """Runs each rank's uploads in order. One that has run out gets `idle` of another's."""
        results = []
        for turn in itertools.zip_longest(*uploads):
            some = next(upload for upload in turn if upload is not None)
            joined = np.concatenate([idle(some) if upload is None else upload for upload in turn])
            results.append(self.runner.run(ProgramCall(program, (), joined)))
        return results

    def _add_requests(self, plans: Sequence[ScheduledBatch]) -> None:
        pages, vocab_size = self.sizes.max_pages, self.model.target.embedding.vocab_size
        self._in_turns(
            "add_request",
            [(pack_new_request(s, pages) for s in p.new_requests) for p in plans],
            for_no_request,
        )
        # Requests with no penalty multiply their stale counts by zero.
        seen = [(pack_seen(s, vocab_size) for s in p.new_requests if s.sampling.penalised) for p in plans]
        self._in_turns("set_seen", seen, for_no_request)
        for rank, plan in enumerate(plans):
            for new_request in plan.new_requests:
                self._sampler_kinds[rank, new_request.request_slot] = sampler_kind_for(new_request.sampling)
                self._wants_scores[rank, new_request.request_slot] = new_request.sampling.logprobs is not None

    def _place_images(self, plans: Sequence[ScheduledBatch]) -> None:
        by_rank = (images.pieces_of(plan, self.sizes.buckets.window) for plan in plans)
        for turn in itertools.zip_longest(*by_rank):
            missing = [
                piece.image if piece and piece.image.identity != self._held_images.get(rank) else None
                for rank, piece in enumerate(turn)
            ]
            if any(missing):
                self._encode_images(missing)
            self.runner.run(ProgramCall("place_image", (), images.pack_pieces(turn)))

    def _encode_images(self, by_rank: Sequence[PlacedImage | None]) -> None:
        assert self.model.vision
        longest = max(image.end - image.start for image in by_rank if image)
        tokens = next(size for size in self.sizes.buckets.image_sizes() if size >= longest)
        self.runner.run(
            ProgramCall("encode_image", (tokens,), images.pack_images(by_rank, self.model.vision, tokens))
        )
        self._held_images |= {rank: image.identity for rank, image in enumerate(by_rank) if image}
        self.images_encoded += sum(image is not None for image in by_rank)

    def _forward(self, plans: Sequence[ScheduledBatch]) -> jax.Array:
        window, decode_only = self.sizes.buckets.window, not any(plan.prefills for plan in plans)
        tokens = max(len(p.decodes) * window + sum(len(row.tokens) for row in p.prefills) for p in plans)
        bucket = next(b for b in self._buckets if b.tokens >= tokens and (decode_only or not b.decode_only))
        self.forward_passes += 1
        packed = np.concatenate([pack(plan, bucket) for plan in plans])
        return self.runner.run(
            ProgramCall("forward", (bucket.tokens, bucket.rows, bucket.decode_only), packed)
        )

    def _pack_masks(self, rows: int, sampled: list[list[int]], masks: Sequence[Masks]) -> np.ndarray | None:
        if not any(masks):
            return None
        packed = np.full((len(masks), *self.compiler.mask_shape(rows)), -1, np.int32)
        for own, request_slots, by_request_slot in zip(packed, sampled, masks, strict=True):
            for row, request_slot in enumerate(request_slots):
                for place, mask in enumerate(by_request_slot.get(request_slot, ())):
                    own[place, row] = np.frombuffer(mask, np.int32, own.shape[2])
        return packed.reshape(-1, *packed.shape[2:])

    def _score_prompts(self, plans: Sequence[ScheduledBatch]) -> tuple[list[list[int]], list[ScoreArrays]]:
        request_slots = [[row.request_slot for row in plan.prefills for _ in row.targets] for plan in plans]
        if not any(request_slots):
            return request_slots, []
        return request_slots, self._in_turns(
            "score_prompt", list(map(self._scored_pairs, plans)), np.zeros_like
        )

    def _scored_pairs(self, plan: ScheduledBatch) -> np.ndarray:
        """[slices, 2, SCORED_AT_ONCE]"""
        pairs: list[tuple[int, int]] = []
        at = len(plan.decodes) * self.sizes.buckets.window
        for row in plan.prefills:
            pairs += enumerate(row.targets, at + row.unscored)
            at += len(row.tokens)
        pairs += [(0, 0)] * (-len(pairs) % SCORED_AT_ONCE)
        return np.array(pairs, np.int32).reshape(-1, SCORED_AT_ONCE, 2).swapaxes(1, 2)
