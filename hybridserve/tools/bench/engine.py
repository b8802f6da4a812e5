"""Times the engine through `LLM.generate`, so that every figure includes all of its overhead."""

import dataclasses
import functools
import itertools
import random
import time
from collections.abc import Callable
from typing import NamedTuple

from hybridserve.llm import LLM
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.utils.console import log

DECODE_CONTEXT = 32
CONVERSATIONS, TURNS, TURN_TOKENS, REPLY_TOKENS = 4, 3, 12, 4
TOKEN_IDS = range(3, 250)  # within any vocabulary
QUESTIONS = (
    "Explain why the seasons change, in a few paragraphs.",
    "Write a Python function that merges two sorted lists, with a docstring.",
    "A train covers 210 km in 3 hours. How far does it go in 5? Work step by step.",
    "Draft a polite email that moves a meeting from Monday to Thursday.",
)


@dataclasses.dataclass(frozen=True)
class BenchWorkload:
    input_len: int = 512
    output_len: int = 16
    batch_sizes: tuple[int, ...] = (1, 8)
    repeats: int = 3


@dataclasses.dataclass(frozen=True)
class EngineFigures:
    input_len: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: dict[int, float]
    first_token_seconds_cold: float
    first_token_seconds_cached: float
    hit_rate: float
    best_possible_hit_rate: float

    def table(self) -> str:
        decode = self.decode_tokens_per_second.items()
        rows = {
            f"Prefill, {self.input_len} tokens": f"{self.prefill_tokens_per_second:,.1f} tokens/s",
            **{f"Decode, batch {size}": f"{rate:,.1f} tokens/s" for size, rate in decode},
            "Time to first token, cold": f"{1000 * self.first_token_seconds_cold:,.1f} ms",
            "Time to first token, cached": f"{1000 * self.first_token_seconds_cached:,.1f} ms",
            f"Hit rate, {CONVERSATIONS} chats of {TURNS} turns": (
                f"{self.hit_rate:.1%} of prompt tokens ({self.best_possible_hit_rate:.1%} had been seen)"
            ),
        }
        return table(rows)


def table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<32}{value}" for name, value in rows.items())


def measure(llm: LLM, workload: BenchWorkload) -> EngineFigures:
    rng = random.Random(0)
    log.info("Timing prefill.")
    prompt = rng.choices(TOKEN_IDS, k=workload.input_len)
    first_token = functools.partial(generate, llm, [prompt], 1)
    cold = _best_seconds(first_token, workload.repeats, before=llm._forget_every_prefix)
    cached = _best_seconds(first_token, workload.repeats)
    decode = {}
    for size in workload.batch_sizes:
        log.info(f"Timing decode at batch {size}.")
        prompts = [rng.choices(TOKEN_IDS, k=DECODE_CONTEXT) for _ in range(size)]
        decode[size] = size / decode_step_seconds(llm, prompts, workload.output_len, workload.repeats)
    log.info("Replaying conversations.")
    hit_rate, best = _hit_rates(llm, rng.choices(TOKEN_IDS, k=workload.input_len // 2), rng)
    return EngineFigures(workload.input_len, workload.input_len / cold, decode, cold, cached, hit_rate, best)


def generate(llm: LLM, prompts: list[list[int]], tokens: int) -> list[RequestOutput]:
    llm._finish_compiling()  # in the first call, which is never timed
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    if any(len(output.outputs[0].token_ids) < tokens for output in outputs):
        raise ValueError(
            "The benchmark's requests do not fit in the context; shorten them or raise max_model_len."
        )
    return outputs


def decode_step_seconds(llm: LLM, prompts: list[list[int]], steps: int, repeats: int) -> float:
    """Times a decode step, as what each further token adds to the time of a one-token reply."""
    generate(llm, prompts, 2)  # caches the prompts, so that their prefill adds little noise
    short = _best_seconds(lambda: generate(llm, prompts, 1), repeats)
    return (_best_seconds(lambda: generate(llm, prompts, 1 + steps), repeats, warm=False) - short) / steps


def _best_seconds(
    work: Callable[[], object], repeats: int, before: Callable[[], None] = lambda: None, *, warm: bool = True
) -> float:
    """Returns the shortest time of `work`. With `warm`, it first runs untimed, since it may compile."""
    times = []
    for _ in range(repeats + warm):
        before()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times[warm:])


def _hit_rates(llm: LLM, system: list[int], rng: random.Random) -> tuple[float, float]:
    """Runs a few chats on one system prompt. Returns their hit rate, and the best possible one."""
    llm._forget_every_prefix()
    histories = [[*system, TOKEN_IDS[index]] for index in range(CONVERSATIONS)]
    total, reused, seen = 0, 0, (CONVERSATIONS - 1) * len(system)
    for turn in range(TURNS):
        seen += sum(len(history) - 1 for history in histories) if turn else 0
        prompts = [history + rng.choices(TOKEN_IDS, k=TURN_TOKENS) for history in histories]
        outputs = generate(llm, prompts, REPLY_TOKENS)
        total += sum(len(output.prompt_token_ids) for output in outputs)
        reused += sum(output.num_cached_tokens for output in outputs)
        histories = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    return reused / total, seen / total


class DecodeTiming(NamedTuple):
    """One engine's decode speed and acceptance rate at one batch size."""

    seconds_per_token: float
    tokens_per_step: float
    acceptance_rate: float


@dataclasses.dataclass(frozen=True)
class SpeculationGain:
    """What speculation gains at one batch size."""

    speed_up: float
    step_cost: float
    """A speculating step's time, over a plain one's."""
    acceptance_rate: float
    break_even_rate: float
    """The acceptance rate at which the speed-up would be 1."""


def speculation_gains(
    plain: dict[int, DecodeTiming], drafted: dict[int, DecodeTiming], drafts: int
) -> dict[int, SpeculationGain]:
    gains = {}
    for size, timing in drafted.items():
        speed_up = plain[size].seconds_per_token / timing.seconds_per_token
        cost = timing.tokens_per_step / speed_up
        gains[size] = SpeculationGain(speed_up, cost, timing.acceptance_rate, (cost - 1) / drafts)
    return gains


def gains_table(gains: dict[int, SpeculationGain]) -> str:
    rows = {}
    for size, gain in gains.items():
        rows[f"Speed-up, batch {size}"] = f"{gain.speed_up:.2f}x, with steps that cost {gain.step_cost:.2f}x"
        needed = "no rate" if gain.break_even_rate > 1 else f"{max(gain.break_even_rate, 0):.1%}"
        rows[f"Acceptance, batch {size}"] = f"{gain.acceptance_rate:.1%} ({needed} breaks even)"
    return table(rows)


def measure_decoding(
    llm: LLM, workload: BenchWorkload, questions: list[str] | None
) -> dict[int, DecodeTiming]:
    """Times decoding at each batch size. It uses real questions, since acceptance depends on the text."""
    prompts, timings = _prompts(llm, questions), {}
    for size in workload.batch_sizes:
        log.info(f"Timing replies at batch {size}.")
        batch = list(itertools.islice(itertools.cycle(prompts), size))
        timings[size] = _time_decoding(llm, batch, workload.output_len, workload.repeats)
    return timings


def _time_decoding(llm: LLM, prompts: list[list[int]], tokens: int, repeats: int) -> DecodeTiming:
    seconds = decode_step_seconds(llm, prompts, tokens, repeats)
    before, steps, after = llm.stats(), _decode_steps(llm, prompts, tokens), llm.stats()
    drafted = after.draft_tokens - before.draft_tokens
    accepted = after.accepted_tokens - before.accepted_tokens
    return DecodeTiming(seconds, tokens / steps, accepted / max(drafted, 1))


def _decode_steps(llm: LLM, prompts: list[list[int]], tokens: int) -> int:
    """Counts the steps that `tokens` more tokens add to one-token replies."""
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
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
