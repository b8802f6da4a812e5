"""Owns the device's arrays, and launches steps on them without waiting."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hybridserve.models.model import Model
from hybridserve.pallas_kernels.dispatch import Kernels
from hybridserve.runner.compiler import Compiler, DeviceState, Sizes
from hybridserve.runner.packing import pack, pack_commits
from hybridserve.runner.plan import Masks, Scores, Seating, StepPlan, StepResult
from hybridserve.runner.programs import NOTHING, SCORED_AT_ONCE
from hybridserve.runner.sampling import Effort, ScoreArrays, effort_for
from hybridserve.runner.seats import count_seen, pack_seating


class Launched(NamedTuple):
    """A step that the device may still be running."""

    sampled_seats: list[int]
    tokens: Any
    """If nothing was sampled, any array that is ready once the step has run."""
    scores: ScoreArrays | None
    scored_seats: list[int]
    """The seat of each prompt token that was scored."""
    prompt_scores: list[ScoreArrays]
    proposed: Any = None

    def next_drafts(self) -> dict[int, list[int]]:
        """By seat, what the next step will verify. It is a second wait, so only masks are worth it."""
        rows = [] if self.proposed is None else np.asarray(self.proposed).tolist()
        return {seat: _unpadded(row) for seat, row in zip(self.sampled_seats, rows, strict=False)}

    def result(self) -> StepResult:
        """Waits for the device."""
        result, sampled = StepResult({}, {}, {}, {}), np.asarray(self.tokens).tolist()
        for index, seat in enumerate(self.sampled_seats):
            if tokens := _unpadded(sampled[0][index]):
                result.tokens[seat], result.drafts[seat] = tokens, _unpadded(sampled[1][index])
        if self.scores is not None:
            by_offset = [
                _by_row(ScoreArrays(*own)) for own in zip(*map(np.asarray, self.scores), strict=True)
            ]
            result.scores.update(
                zip(self.sampled_seats, map(list, zip(*by_offset, strict=True)), strict=False)
            )
        scored = itertools.chain.from_iterable(map(_by_row, self.prompt_scores))
        for seat, scores in zip(self.scored_seats, scored, strict=False):
            result.prompt_scores.setdefault(seat, []).append(scores)
        return result


def _unpadded(row: list[int]) -> list[int]:
    return row[: row.index(NOTHING)] if row[-1] == NOTHING else row


def _by_row(arrays: ScoreArrays) -> list[Scores]:
    return [Scores(*row) for row in zip(*(np.asarray(array).tolist() for array in arrays), strict=True)]


class Runner:
    def __init__(self, model: Model, sizes: Sizes, kernels: Kernels, device: jax.Device) -> None:
        self.model, self.sizes, self.kernels, self.device = model, sizes, kernels, device
        self.compiler = Compiler(model, sizes, kernels, device)
        self.state: DeviceState = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype, device=device), self.compiler.state
        )
        self._buckets, self._row_counts = sizes.buckets.all(), sizes.buckets.row_counts()
        self.forward_passes = 0
        self._efforts: dict[int, Effort] = {}
        self._wants_scores: dict[int, bool] = {}
        self._open_masks: dict[int, jax.Array] = {}

    def launch(self, plan: StepPlan) -> Any:
        """Starts the forward pass. What it returns goes to `finish`, before the next launch."""
        for commits in pack_commits(plan.commits):
            pools = self.compiler.commit()(self.model, self.state.pools, commits)
            self.state = self.state._replace(pools=pools)
        if not (plan.decodes or plan.prefills):
            return ()
        for seating in plan.seatings:
            self._seat(seating)
        return self._forward(plan)

    def finish(self, plan: StepPlan, forwarded: Any, masks: Masks) -> Launched:
        """Starts sampling and drafting."""
        seats = [row.seat for row in plan.decodes] + [row.seat for row in plan.prefills if row.samples]
        tokens, scores = self._sample(seats, masks) if seats else (forwarded, None)
        scored_seats, prompt_scores = self._score_prompts(plan)
        for array in jax.tree.leaves((tokens, scores, prompt_scores)):
            array.copy_to_host_async()
        # Last, so that the host has its tokens while the device drafts.
        proposed = self._propose(seats) if seats and self.model.drafts else None
        return Launched(seats, tokens, scores, scored_seats, prompt_scores, proposed)

    def close(self) -> None:
        for array in jax.tree.leaves((self.state, self.model, self._open_masks)):
            array.delete()

    def _seat(self, seating: Seating) -> None:
        state, paged = self.state, self.compiler.paged
        pages = [state.pools[layer][name] for layer, name in paged]
        packed = pack_seating(seating, self.sizes.max_pages)
        pages, table, seats = self.compiler.take_seat()(pages, state.table, state.seats, packed)
        for (layer, name), pool in zip(paged, pages, strict=True):
            state.pools[layer][name] = pool
        seen = state.seen
        if seating.sampling.penalised:  # other requests multiply their stale counts by zero
            seen = self.compiler.set_seen()(seen, np.int32(seating.seat), count_seen(seating, seen.shape[1]))
        self.state = state._replace(table=table, seats=seats, seen=seen)
        self._efforts[seating.seat] = effort_for(seating.sampling)
        self._wants_scores[seating.seat] = seating.sampling.logprobs is not None

    def _forward(self, plan: StepPlan) -> jax.Array:
        tokens = len(plan.decodes) * self.sizes.buckets.window + sum(len(row.tokens) for row in plan.prefills)
        bucket = next(b for b in self._buckets if b.tokens >= tokens and b.decode_only == (not plan.prefills))
        pools, table, seats, seen, hidden = self.state
        run = self.compiler.forward(bucket)
        pools, table, seats, hidden, finished = run(
            self.model, pools, table, seats, hidden, pack(plan, bucket)
        )
        self.state = DeviceState(pools, table, seats, seen, hidden)
        self.forward_passes += 1
        return finished

    def _sample(self, sampled: list[int], masks: Masks) -> tuple[jax.Array, ScoreArrays | None]:
        state, (rows, effort) = self.state, self._sampler_for(sampled)
        run, packed = self.compiler.sample(rows, effort), self._pack_masks(rows, sampled, masks)
        seats, seen, tokens, scores = run(self.model, state.seats, state.seen, state.hidden, packed)
        self.state = state._replace(seats=seats, seen=seen)
        return tokens, scores if any(map(self._wants_scores.__getitem__, sampled)) else None

    def _pack_masks(self, rows: int, sampled: list[int], masks: Masks) -> Any:
        """A step with none uploads nothing."""
        if not masks and rows in self._open_masks:
            return self._open_masks[rows]
        packed = np.full(self.compiler.mask_shape(rows), -1, np.int32)
        if not masks:
            return self._open_masks.setdefault(rows, jax.device_put(packed, self.device))
        for row, seat in enumerate(sampled):
            for place, mask in enumerate(masks.get(seat, ())):
                packed[place, row] = np.frombuffer(mask, np.int32, packed.shape[2])
        return packed

    def _propose(self, sampled: list[int]) -> jax.Array:
        pools, table, seats, seen, hidden = self.state
        pools, seats, drafts = self.compiler.propose(*self._sampler_for(sampled))(
            self.model, pools, seats, table, seen, hidden
        )
        self.state = self.state._replace(pools=pools, seats=seats)
        return drafts

    def _sampler_for(self, sampled: list[int]) -> tuple[int, Effort]:
        rows = next(count for count in self._row_counts if count >= len(sampled))
        return rows, max(map(self._efforts.__getitem__, sampled))

    def _score_prompts(self, plan: StepPlan) -> tuple[list[int], list[ScoreArrays]]:
        seats: list[int] = []
        pairs: list[tuple[int, int]] = []
        at = len(plan.decodes) * self.sizes.buckets.window
        for row in plan.prefills:
            seats += [row.seat] * len(row.targets)
            pairs += enumerate(row.targets, at + row.unscored)
            at += len(row.tokens)
        pairs += [(0, 0)] * (-len(pairs) % SCORED_AT_ONCE)
        slices = np.array(pairs, np.int32).reshape(-1, SCORED_AT_ONCE, 2)
        return seats, [self.compiler.score_prompt()(self.model, self.state.hidden, part.T) for part in slices]
