"""A suite from the user's prompt file, whose records also have expected answers."""

import contextlib
import dataclasses
import functools
import json
import statistics
from pathlib import Path
from typing import Any

from hybridserve.evals.journal import Journal
from hybridserve.evals.suites import expectations
from hybridserve.evals.suites.base import Outcome, Suite, as_they_finish, digest, outcome_of
from hybridserve.evals.suites.expectations import Expectation
from hybridserve.llm import LLM
from hybridserve.sampling_params import FROM_CHECKPOINT, SamplingParams
from hybridserve.tools.batch.entries import InputRow
from hybridserve.tools.batch.prompt_files import Format, read_prompts
from hybridserve.tools.batch.rows import request_for
from hybridserve.utils.console import log


class FileSuite(Suite):
    def __init__(
        self,
        path: Path,
        *,
        seed: int,
        limit: int | None,
        max_tokens: int | None,
        chat: bool | None,
        prompt_field: str | None = None,
        expected_field: str | None = None,
    ) -> None:
        self.name, self._as_chat = Path(path.name.removesuffix(".gz")).stem, bool(chat)
        greedy = {"temperature": 0, "seed": seed, "max_tokens": max_tokens or self.default_max_tokens}
        self._defaults: dict[str, Any] = {**FROM_CHECKPOINT, **greedy}
        self._expected_field = expected_field
        more_fields = "id", *expectations.FIELDS, expected_field or "expected"
        self._entries = read_prompts(path, Format.AUTO, more_fields, prompt_field)[:limit]
        self._params: list[SamplingParams] = []
        self._expectations: dict[str, Expectation] = {}
        for number, entry in enumerate(self._entries, 1):
            try:
                self._add(str(entry.fields.get("id", f"record {number}")), entry)
            except ValueError as error:
                raise ValueError(f"{entry.place}: {error}") from None

    def identity(self) -> dict[str, Any]:
        return {
            "records": digest([entry.fields for entry in self._entries]),
            "expected_field": self._expected_field,
            "chat": self._as_chat,
            "max_tokens": self._defaults["max_tokens"],
        }

    def run(self, llm: LLM, folder: Path, journal: Journal) -> list[Outcome]:
        names, refusals = list(self._expectations), 0
        outcomes = {name: Outcome(**kept) for name, kept in journal.kept.items()}
        for index, result in as_they_finish(
            llm,
            functools.partial(request_for, llm._input_processor, as_chat=self._as_chat),
            list(zip(self._entries, self._params, strict=True)),
            skip={index for index, name in enumerate(names) if name in outcomes},
        ):
            name = names[index]
            if isinstance(result, ValueError):
                outcomes[name] = outcome_of(name, 0, [], refusal=result)
                if (refusals := refusals + 1) == 1:
                    log.warning(first := f"{self._entries[index].place}: {result}")
                if refusals == len(names):
                    raise ValueError(f"No record can run. {first}")
                continue
            score = statistics.fmean(map(self._expectations[name].met_by, result.outputs))
            outcomes[name] = outcome_of(name, score, result.outputs)
            journal.keep(name, dataclasses.asdict(outcomes[name]))
        return [outcomes[name] for name in names]

    def _add(self, name: str, entry: InputRow) -> None:
        if name in self._expectations:
            raise ValueError(f"an earlier record has the id {name!r} too.")
        self._expectations[name] = Expectation.from_fields(self._expected_of(entry))
        self._params.append(SamplingParams(**self._defaults | entry.sampling))

    def _expected_of(self, entry: InputRow) -> dict[str, Any]:
        fields = dict(entry.fields)
        if (name := self._expected_field) is not None:
            if name not in fields and fields.get("expected_tool_calls") is None:
                others = ", ".join(map(repr, entry.extra)) or "none"
                raise ValueError(
                    f"--expected-field is {name!r}, which is missing; its other fields are {others}."
                )
            fields["expected"] = fields.get(name)
        if isinstance(calls := fields.get("expected_tool_calls"), str):  # a table's cell
            with contextlib.suppress(ValueError):
                fields["expected_tool_calls"] = json.loads(calls)
        return fields
