"""What speculation gains: the same replies timed with a drafter and without."""

import dataclasses
import itertools
import random
from typing import NamedTuple

from hybridserve.llm import LLM
from hybridserve.tools.bench.engine import (
    DECODE_CONTEXT,
    TOKEN_IDS,
    Workload,
    decode_step_seconds,
    generate,
    table,
)
from hybridserve.utils.console import log

QUESTIONS = (
    "Explain why the seasons change, in a few paragraphs.",
    "Write a Python function that merges two sorted lists, with a docstring.",
    "A train covers 210 km in 3 hours. How far does it go in 5? Work step by step.",
    "Draft a polite email that moves a meeting from Monday to Thursday.",
)


class Pace(NamedTuple):
    """One engine's decoding at one batch size."""

    seconds_per_token: float
    tokens_per_step: float
    drafted: int
    accepted: int


@dataclasses.dataclass(frozen=True)
class Gain:
    speed_up: float
    step_cost: float
    """A speculating step's time, over a plain one's."""
    acceptance_rate: float
    break_even_rate: float
    """The acceptance rate at which the speed-up would be 1."""

    @classmethod
    def between(cls, plain: Pace, drafted: Pace, drafts: int) -> "Gain":
        speed_up = plain.seconds_per_token / drafted.seconds_per_token
        cost = drafted.tokens_per_step / speed_up
        return cls(speed_up, cost, drafted.accepted / max(drafted.drafted, 1), (cost - 1) / drafts)


def gains_table(gains: dict[int, Gain]) -> str:
    rows = {}
    for size, gain in gains.items():
        rows[f"Speed-up, batch {size}"] = f"{gain.speed_up:.2f}x, with steps that cost {gain.step_cost:.2f}x"
        needed = "no rate" if gain.break_even_rate > 1 else f"{max(gain.break_even_rate, 0):.1%}"
        rows[f"Acceptance, batch {size}"] = f"{gain.acceptance_rate:.1%} ({needed} breaks even)"
    return table(rows)


def measure_paces(llm: LLM, workload: Workload, questions: list[str] | None) -> dict[int, Pace]:
    """Acceptance depends on the text, so the prompts are `questions` wherever there is a tokenizer."""
    prompts, paces = _prompts(llm, questions), {}
    for size in workload.batch_sizes:
        log.info(f"Timing replies at batch {size}.")
        batch = list(itertools.islice(itertools.cycle(prompts), size))
        paces[size] = pace_of(llm, batch, workload.output_len, workload.repeats)
    return paces


def pace_of(llm: LLM, prompts: list[list[int]], tokens: int, repeats: int) -> Pace:
    seconds = decode_step_seconds(llm, prompts, tokens, repeats)
    before, steps, after = llm.stats(), _decode_steps(llm, prompts, tokens), llm.stats()
    drafted, accepted = (
        after.draft_tokens - before.draft_tokens,
        after.accepted_tokens - before.accepted_tokens,
    )
    return Pace(seconds, tokens / steps, drafted, accepted)


def _decode_steps(llm: LLM, prompts: list[list[int]], tokens: int) -> int:
    """The steps that `tokens` more add to one-token replies."""
    counts = [llm._engine.executor.forward_passes]
    for length in 1, 1 + tokens:
        generate(llm, prompts, length)
        counts.append(llm._engine.executor.forward_passes)
    return (counts[2] - counts[1]) - (counts[1] - counts[0])


def _prompts(llm: LLM, questions: list[str] | None) -> list[list[int]]:
    if (tokenizer := llm.get_tokenizer()) is None:
        if questions:
            raise ValueError("This checkpoint has no tokenizer, so it cannot take --prompt.")
        return [random.Random(seed).choices(TOKEN_IDS, k=DECODE_CONTEXT) for seed in range(len(QUESTIONS))]
    if not tokenizer.chat_template:
        return [tokenizer.encode(text) for text in questions or QUESTIONS]
    chats = [[{"role": "user", "content": text}] for text in questions or QUESTIONS]
    prompts: list[list[int]] = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False
    )
    return prompts
