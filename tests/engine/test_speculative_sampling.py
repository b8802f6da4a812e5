"""Sampled replies follow the target's distribution, whatever is drafted."""

import functools

import jax.numpy as jnp
import numpy as np

from hybridserve import SamplingParams
from hybridserve.runner import programs
from tests.engines import engine, on_worker_of, random_tokens
from tests.recorded import MODELS, ids
from tests.references.targets import Target

NAME = "qwen3_5+mtp2"
pytestmark = on_worker_of(NAME)

PROMPT, TOKENS, LENGTH, SAMPLES, TEMPERATURE = random_tokens(9, 0), (11, 12), 3, 300, 4.5
CHI_SQUARE_LIMIT = 24.3  # p = 0.001, with 2 ** LENGTH - 1 degrees of freedom


@functools.cache
def probability(reply):
    """By the NumPy reference. A large bias on both of `TOKENS` leaves only those, at their own odds."""
    logits = Target(MODELS["qwen3_5"]).forward([*PROMPT, *reply]).logits[len(PROMPT) - 1 : -1]
    weights = np.exp(logits / TEMPERATURE)
    return np.prod(weights[np.arange(LENGTH), reply] / weights[:, TOKENS].sum(axis=1))


def chi_square(llm):
    bias = dict.fromkeys(TOKENS, 100)
    params = SamplingParams(n=SAMPLES, max_tokens=LENGTH, temperature=TEMPERATURE, logit_bias=bias, seed=0)
    replies = [tuple(reply.token_ids) for reply in llm.generate(ids(PROMPT), params)[0].outputs]
    possible = [tuple(TOKENS[at] for at in choice) for choice in np.ndindex(*[len(TOKENS)] * LENGTH)]
    expected = {reply: SAMPLES * probability(reply) for reply in possible}
    assert min(expected.values()) > 5, "too rare for this test to hold"
    return sum((replies.count(reply) - count) ** 2 / count for reply, count in expected.items())


def test_replies_follow_the_targets_distribution():
    llm = engine(NAME)
    assert chi_square(llm) < CHI_SQUARE_LIMIT
    assert 0.3 < llm.stats().accepted_tokens / llm.stats().draft_tokens < 0.95


def test_the_check_fails_when_acceptance_is_biased(monkeypatch):
    """Each window's first draft is let through, whatever the target drew."""
    llm = engine(NAME)
    compiler = llm._engine.executor.compiler
    program = compiler.program

    def lenient(honest, model, request_slots, seen, hidden, masks):
        request_slots, seen, sampled, scores = honest(model, request_slots, seen, hidden, masks)
        (tokens, drafts), request_slot = (
            np.array(sampled),
            np.array(hidden.sampled_requests)[: sampled.shape[1]],
        )
        swap = (drafts[:, 0] != programs.NOTHING) & (tokens[:, 0] != programs.NOTHING)
        tokens[swap, 0] = drafts[swap, 0]
        window = np.array(request_slots.verify_window)
        window[request_slot[swap], 0] = drafts[swap, 0]
        return (
            request_slots._replace(verify_window=jnp.array(window)),
            seen,
            jnp.array([tokens, drafts]),
            scores,
        )

    def tampered(name, *variant):
        honest = program(name, *variant)
        return functools.partial(lenient, honest) if name == "sample" else honest

    monkeypatch.setattr(compiler, "program", tampered)
    assert chi_square(llm) > CHI_SQUARE_LIMIT
