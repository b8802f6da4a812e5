"""What the suites share."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from hybridserve.outputs import CompletionOutput

DEFAULT_MAX_TOKENS = 2048
"""Room for a reasoning model to think first."""


def transcript(replies: Iterable[CompletionOutput]) -> str:
    """All that was generated, reasoning and tool calls included, as the model wrote it."""
    return "\n---\n".join(reply.text for reply in replies)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
