"""Turns a step's plans, one for each data-parallel rank, into calls that all the devices run together."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from hybridserve.runner import images
from hybridserve.runner.batch import Masks, StepPlan
from hybridserve.runner.launched import Launched
from hybridserve.runner.model_runner import Call, Executor
from hybridserve.runner.packing import pack, pack_commits, padded_commits
from hybridserve.runner.placed import PlacedImage
from hybridserve.runner.programs import SCORED_AT_ONCE
from hybridserve.runner.request_state import for_no_seat, pack_seating, pack_seen
from hybridserve.runner.sampling import Effort, ScoreArrays, effort_for

type _Seat = tuple[int, int]
"""A rank, and a seat in it."""


class Runner:
    def __init__(self, executor: Executor) -> None:
        self.executor, self.compiler, self.device = (
            executor,
            executor.compiler,
            executor.mesh.local_devices[0],
        )
        self.model, self.sizes, self.kernels = executor.model, executor.sizes, executor.kernels
        self._buckets, self._row_counts = self.sizes.buckets.all(), self.sizes.buckets.row_counts()
        self.forward_passes = self.images_encoded = 0
        self._held_images: dict[int, tuple[int, str | None]] = {}
        """By rank, the identity of the image whose vectors it has."""
        self._efforts: dict[_Seat, Effort] = {}
        self._wants_scores: dict[_Seat, bool] = {}

    def commit(self, plans: Sequence[StepPlan]) -> None:
        self._in_turns("commit", [pack_commits(plan.commits) for plan in plans], lambda _: padded_commits([]))

    def launch(self, plans: Sequence[StepPlan]) -> Any:
        """After `commit`, starts the forward pass. Its result goes to `finish`, before the next launch."""
        if not any(plan.decodes or plan.prefills for plan in plans):
            return ()
        if any(plan.seatings for plan in plans):
            self._seat(plans)
        if any(row.images for plan in plans for row in plan.prefills):
            self._place_images(plans)
        return self._forward(plans)

    def finish(self, plans: Sequence[StepPlan], forwarded: Any, masks: Sequence[Masks]) -> Launched:
        """Starts sampling and drafting."""
        sampled = [plan.sampled_seats for plan in plans]
        seats = [(rank, seat) for rank, own in enumerate(sampled) for seat in own]
        tokens, scores, proposed = forwarded, None, None
        if seats:
            rows = next(count for count in self._row_counts if count >= max(map(len, sampled)))
            sampler = rows, max(map(self._efforts.__getitem__, seats))
            tokens, scores = self.executor.run(
                Call("sample", sampler, self._pack_masks(rows, sampled, masks))
            )
            scores = scores if any(map(self._wants_scores.__getitem__, seats)) else None
        scored_seats, prompt_scores = self._score_prompts(plans)
        for array in jax.tree.leaves((tokens, scores, prompt_scores)):
            array.copy_to_host_async()
        if seats and self.model.drafts:  # last, so that the host has its tokens while the devices draft
            proposed = self.executor.run(Call("propose", sampler))
        return Launched(sampled, tokens, scores, scored_seats, prompt_scores, proposed)

    def load_tower(self) -> None:
        """Must come before a step that has images. Only the first call does anything."""
        self.executor.run(Call("load_tower"))

    def warm_up(self, *, transfers: bool) -> None:
        self.executor.run(Call("warm_up", (transfers,)))

    def close(self) -> None:
        self.executor.run(Call("close"))

    def _in_turns(
        self, program: str, uploads: Sequence[Iterable[np.ndarray]], idle: Callable[[np.ndarray], np.ndarray]
    ) -> list[Any]:
        """Runs each rank's uploads in order. One that has run out gets `idle` of another's."""
        results = []
        for turn in itertools.zip_longest(*uploads):
            some = next(upload for upload in turn if upload is not None)
            joined = np.concatenate([idle(some) if upload is None else upload for upload in turn])
            results.append(self.executor.run(Call(program, (), joined)))
        return results

    def _seat(self, plans: Sequence[StepPlan]) -> None:
        pages, vocab_size = self.sizes.max_pages, self.model.target.embedding.vocab_size
        self._in_turns(
            "take_seat", [(pack_seating(s, pages) for s in p.seatings) for p in plans], for_no_seat
        )
        # Requests with no penalty multiply their stale counts by zero.
        seen = [(pack_seen(s, vocab_size) for s in p.seatings if s.sampling.penalised) for p in plans]
        self._in_turns("set_seen", seen, for_no_seat)
        for rank, plan in enumerate(plans):
            for seating in plan.seatings:
                self._efforts[rank, seating.seat] = effort_for(seating.sampling)
                self._wants_scores[rank, seating.seat] = seating.sampling.logprobs is not None

    def _place_images(self, plans: Sequence[StepPlan]) -> None:
        by_rank = (images.pieces_of(plan, self.sizes.buckets.window) for plan in plans)
        for turn in itertools.zip_longest(*by_rank):
            missing = [
                piece.image if piece and piece.image.identity != self._held_images.get(rank) else None
                for rank, piece in enumerate(turn)
            ]
            if any(missing):
                self._encode_images(missing)
            self.executor.run(Call("place_image", (), images.pack_pieces(turn)))

    def _encode_images(self, by_rank: Sequence[PlacedImage | None]) -> None:
        assert self.model.vision
        longest = max(image.end - image.start for image in by_rank if image)
        tokens = next(size for size in self.sizes.buckets.image_sizes() if size >= longest)
        self.executor.run(
            Call("encode_image", (tokens,), images.pack_images(by_rank, self.model.vision, tokens))
        )
        self._held_images |= {rank: image.identity for rank, image in enumerate(by_rank) if image}
        self.images_encoded += sum(image is not None for image in by_rank)

    def _forward(self, plans: Sequence[StepPlan]) -> jax.Array:
        window, decode_only = self.sizes.buckets.window, not any(plan.prefills for plan in plans)
        tokens = max(len(p.decodes) * window + sum(len(row.tokens) for row in p.prefills) for p in plans)
        bucket = next(b for b in self._buckets if b.tokens >= tokens and (decode_only or not b.decode_only))
        self.forward_passes += 1
        packed = np.concatenate([pack(plan, bucket) for plan in plans])
        return self.executor.run(Call("forward", (bucket.tokens, bucket.rows, bucket.decode_only), packed))

    def _pack_masks(self, rows: int, sampled: list[list[int]], masks: Sequence[Masks]) -> np.ndarray | None:
        if not any(masks):
            return None
        packed = np.full((len(masks), *self.compiler.mask_shape(rows)), -1, np.int32)
        for own, seats, by_seat in zip(packed, sampled, masks, strict=True):
            for row, seat in enumerate(seats):
                for place, mask in enumerate(by_seat.get(seat, ())):
                    own[place, row] = np.frombuffer(mask, np.int32, own.shape[2])
        return packed.reshape(-1, *packed.shape[2:])

    def _score_prompts(self, plans: Sequence[StepPlan]) -> tuple[list[list[int]], list[ScoreArrays]]:
        seats = [[row.seat for row in plan.prefills for _ in row.targets] for plan in plans]
        if not any(seats):
            return seats, []
        return seats, self._in_turns("score_prompt", list(map(self._scored_pairs, plans)), np.zeros_like)

    def _scored_pairs(self, plan: StepPlan) -> np.ndarray:
        """[slices, 2, SCORED_AT_ONCE]"""
        pairs: list[tuple[int, int]] = []
        at = len(plan.decodes) * self.sizes.buckets.window
        for row in plan.prefills:
            pairs += enumerate(row.targets, at + row.unscored)
            at += len(row.tokens)
        pairs += [(0, 0)] * (-len(pairs) % SCORED_AT_ONCE)
        return np.array(pairs, np.int32).reshape(-1, SCORED_AT_ONCE, 2).swapaxes(1, 2)
