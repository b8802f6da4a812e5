"""The user's own suite: a prompt file whose records also say what answer they expect."""

import statistics
from pathlib import Path
from typing import Any

from hybridserve.batch.prompt_files import SAMPLING_FIELDS, Entry, Format, read_prompts
from hybridserve.evals.matrix import expectations
from hybridserve.evals.matrix.expectations import Expectation
from hybridserve.evals.matrix.replies import DEFAULT_MAX_TOKENS, digest, transcript
from hybridserve.evals.matrix.suite import Outcome, Suite
from hybridserve.evals.mixed_batch import MixedBatchLLM
from hybridserve.sampling_params import SamplingParams


class FileSuite(Suite):
    def __init__(
        self, path: Path, *, seed: int, limit: int | None, max_tokens: int | None, chat: bool | None
    ) -> None:
        self.name, self._as_chat = path.stem, bool(chat)
        max_tokens = max_tokens or DEFAULT_MAX_TOKENS
        self._defaults: dict[str, Any] = {"temperature": 0, "seed": seed, "max_tokens": max_tokens}
        self._entries = read_prompts(path, Format.JSONL, more_fields=("id", *expectations.FIELDS))[:limit]
        self._params: list[SamplingParams] = []
        self._expectations: dict[str, Expectation] = {}
        for number, entry in enumerate(self._entries, 1):
            try:
                self._add(str(entry.fields.get("id", f"record {number}")), entry)
            except ValueError as error:
                raise ValueError(f"{entry.place}: {error}") from None

    def identity(self) -> dict[str, Any]:
        records = digest([entry.fields for entry in self._entries])
        return {"records": records, "chat": self._as_chat, "max_tokens": self._defaults["max_tokens"]}

    def run(self, llm: MixedBatchLLM, folder: Path) -> list[Outcome]:
        results = llm.answer(self._entries, self._params, as_chat=self._as_chat)
        return [
            Outcome(
                name,
                statistics.fmean(map(expectation.met_by, result.outputs)),
                transcript(result.outputs),
                sum(len(reply.token_ids) for reply in result.outputs),
            )
            for (name, expectation), result in zip(self._expectations.items(), results, strict=True)
        ]

    def _add(self, name: str, entry: Entry) -> None:
        if name in self._expectations:
            raise ValueError(f"an earlier record has the id {name!r} too.")
        self._expectations[name] = Expectation.from_fields(entry.fields)
        own = {key: value for key, value in entry.fields.items() if key in SAMPLING_FIELDS}
        if isinstance(bias := own.get("logit_bias"), dict):  # JSON's keys are strings
            own["logit_bias"] = {int(key) if key.isdecimal() else key: value for key, value in bias.items()}
        self._params.append(SamplingParams(**self._defaults | own))
