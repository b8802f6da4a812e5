"""What the suites share."""

import hashlib
import json
from collections.abc import Container, Sequence
from typing import Any

from hybridserve.evals.matrix.suite import Outcome
from hybridserve.outputs import CompletionOutput

DEFAULT_MAX_TOKENS = 2048
"""Room for a reasoning model to think first."""


def outcome_of(
    name: str, score: float, replies: Sequence[CompletionOutput], refusal: ValueError | None = None
) -> Outcome:
    """Its answer is all that was generated, reasoning and tool calls included, as the model wrote it."""
    failures = (f"A reply failed: {reply.stop_reason}" for reply in replies if reply.finish_reason == "error")
    error = str(refusal) if refusal else next(failures, None)
    return Outcome(
        name,
        0.0 if error else score,
        "\n---\n".join(reply.text for reply in replies),
        sum(len(reply.token_ids) for reply in replies),
        "error" if error else worst_ending({reply.finish_reason for reply in replies}),
        error,
    )


def worst_ending(finish_reasons: Container[str | None]) -> str | None:
    return next((reason for reason in ("error", "length", "stop") if reason in finish_reasons), None)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
