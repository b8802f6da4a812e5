"""The default suite: seeded conversations in which the model recalls notes and looks up what they lack."""

import dataclasses
import functools
import itertools
import random
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from hybridserve.evals.journal import Journal
from hybridserve.evals.suites import recall_notes
from hybridserve.evals.suites.base import Outcome, Suite, as_they_finish, digest, outcome_of
from hybridserve.evals.suites.recall_notes import Message
from hybridserve.llm import LLM
from hybridserve.outputs import CompletionOutput, ToolCall
from hybridserve.sampling_params import SamplingParams
from hybridserve.utils import console

_CONVERSATIONS, _TURNS, _LOOKUPS = 32, 5, 2
_NOTES = 6, 24
"""The fewest and the most. With the turns, they stay within the 512 tokens that the bundled model knows."""
_REPLIES_PER_TURN = 3


@dataclasses.dataclass(frozen=True)
class Script:
    facts: dict[str, str]
    directory: dict[str, str]
    """The codes that only the lookup tool knows."""
    shown: str
    """The name in the worked example, which shows a model what "code" means here."""
    asked: list[str]


class RecallSuite(Suite):
    name = "recall"

    def __init__(
        self,
        *,
        seed: int,
        limit: int | None,
        max_tokens: int | None,
        chat_template_kwargs: dict[str, Any] | None,
    ) -> None:
        self._scripts = [_script(seed, number) for number in range(limit or _CONVERSATIONS)]
        self._params = SamplingParams(temperature=0, max_tokens=max_tokens or self.default_max_tokens)
        self._template_kwargs = chat_template_kwargs

    def identity(self) -> dict[str, Any]:
        return {
            "conversations": digest([dataclasses.asdict(script) for script in self._scripts]),
            "max_tokens": self._params.max_tokens,
            "chat_template_kwargs": self._template_kwargs,
        }

    def run(self, llm: LLM, folder: Path, journal: Journal) -> list[Outcome]:
        """Runs all conversations in lockstep: each batch has the next request of every unfinished one."""
        names = [f"conversation {number}" for number in range(1, len(self._scripts) + 1)]
        talks = dict(zip(names, map(_converse, names, self._scripts), strict=True))
        waiting, outcomes = {name: next(talk) for name, talk in talks.items()}, {}
        with console.progress("Replies", len(talks) * (_TURNS + _LOOKUPS)) as bar:
            for number in itertools.count(1):
                if not waiting:
                    break
                for name, reply in self._replies(llm, dict(waiting), number, journal):
                    try:
                        waiting[name] = talks[name].send(reply)
                    except StopIteration as end:
                        outcomes[name] = end.value
                        del waiting[name]
                    bar.update()
        if not any(outcome.output_tokens for outcome in outcomes.values()):
            raise ValueError(f"No conversation can run. {outcomes[names[0]].error}")
        return [outcomes[name] for name in names]

    def _replies(
        self, llm: LLM, chats: dict[str, list[Message]], number: int, journal: Journal
    ) -> Iterator[tuple[str, CompletionOutput | ValueError]]:
        asked = []
        for name in chats:
            if kept := journal.kept.get(f"{name}, reply {number}"):
                calls = [ToolCall(**call) for call in kept["tool_calls"]]
                yield name, CompletionOutput(**kept | {"tool_calls": calls})
            else:
                asked.append(name)
        tools, kwargs = [recall_notes.LOOKUP_TOOL], self._template_kwargs
        prepare = functools.partial(llm._input_processor.from_chat, tools=tools, template_kwargs=kwargs)
        batch = [(chats[name], self._params) for name in asked]
        for index, result in as_they_finish(llm, prepare, batch, show_progress=False):
            if isinstance(result, ValueError):
                yield asked[index], result
            else:
                journal.keep(f"{asked[index]}, reply {number}", dataclasses.asdict(result.outputs[0]))
                yield asked[index], result.outputs[0]


def _script(seed: int, number: int) -> Script:
    """Makes one conversation. Pairs of them share their notes, so that each hits the other's prefix."""
    pair, second = divmod(number, 2)
    shared, rng = random.Random(f"{seed} notes {pair}"), random.Random(f"{seed} turns {number}")
    facts = recall_notes.notes(shared, shared.randint(*_NOTES))
    unknown = rng.sample([name for name in recall_notes.NAMES if name not in facts], _LOOKUPS)
    *earlier, last = facts
    shown = earlier.pop(second)
    asked = rng.sample([*unknown, *rng.sample(earlier, _TURNS - _LOOKUPS - 1)], _TURNS - 1)
    # The second of a pair resumes just after the last note, so that is what a misaligned hit would lose.
    asked.insert(0 if second else len(asked), last)
    return Script(facts, {name: recall_notes.code(rng) for name in unknown}, shown, asked)


def _converse(name: str, script: Script) -> Generator[list[Message], CompletionOutput | ValueError, Outcome]:
    """Yields each request and is sent its reply, which joins the history, as it would in a real client."""
    shown = script.shown
    example = recall_notes.question(shown), recall_notes.answer(shown, script.facts[shown])
    messages, right = [recall_notes.system_message(script.facts), *example], 0
    replies: list[CompletionOutput] = []
    for asked in script.asked:
        turn = [recall_notes.question(asked) if asked in script.facts else recall_notes.lookup_request(asked)]
        for _ in range(_REPLIES_PER_TURN):
            if isinstance(sent := (yield [*messages, *turn]), ValueError):
                return outcome_of(name, 0, replies, refusal=sent)
            replies.append(reply := sent)
            turn += [reply.message, *(_result(call, script) for call in reply.tool_calls)]
            if not reply.tool_calls or reply.finish_reason != "stop":
                break
        # A turn that never ended is left out of the history, which it could fill.
        if reply.finish_reason == "stop" and not reply.tool_calls:
            messages += turn
            codes = set(re.findall(r"(?<!\d)\d{3}(?!\d)", reply.content or ""))
            right += codes == {(script.facts | script.directory)[asked]}
    return outcome_of(name, right / len(script.asked), replies)


def _result(call: ToolCall, script: Script) -> Message:
    name = str((call.parsed_arguments or {}).get("name")).strip().lower()
    if call.name == "lookup" and name in script.directory:
        return recall_notes.lookup_result(name, script.directory[name]) | {"tool_call_id": call.id}
    return {"role": "tool", "content": "Not found.", "tool_call_id": call.id}
