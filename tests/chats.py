"""Interleaved chats with the recall model, which show whether routing keeps each chat with its cache."""

import random
from typing import NamedTuple

from hybridserve import SamplingParams
from scripts.fixtures.corpus import notes, question, system_message

CHATS = 11
"""A prime, so that dealing requests out in turn moves every chat, however many engines there are."""
TURNS, MAX_TOKENS = 3, 32


class Reply(NamedTuple):
    content: str
    prompt_tokens: int
    cached_tokens: int


class Outcome(NamedTuple):
    answers: list[str]
    hit_rate: float


def hold_chats(answer):
    """`answer` takes the next turn of every chat, as lists of messages, and returns a `Reply` for each.

    Each chat has notes of its own, so a turn hits only where an earlier turn of the same chat ran.
    """
    rng = random.Random(0)
    facts = [notes(rng, 6) for _ in range(CHATS)]
    chats, replies = [[system_message(own)] for own in facts], []
    for _ in range(TURNS):
        chats = [[*chat, question(rng.choice(list(own)))] for chat, own in zip(chats, facts, strict=True)]
        latest = list(answer(chats))
        chats = [
            [*chat, {"role": "assistant", "content": reply.content}]
            for chat, reply in zip(chats, latest, strict=True)
        ]
        replies += latest
    answers, prompt_tokens, cached_tokens = zip(*replies, strict=True)
    return Outcome(list(answers), sum(cached_tokens) / sum(prompt_tokens))


def answered_by(llm):
    """As in `hold_chats(answered_by(llm))`."""

    def answer(chats):
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=MAX_TOKENS))
        return [Reply(o.outputs[0].content, len(o.prompt_token_ids), o.num_cached_tokens) for o in outputs]

    return answer
