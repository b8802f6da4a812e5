"""The errors that callers tell apart by type. All other bad input raises a plain `ValueError`."""


class ContextLengthError(ValueError):
    """The prompt leaves no room for a reply in the model's context, or in the cache's pool."""

    def __init__(self, message: str, length: int, limit: int) -> None:
        super().__init__(message, length, limit)  # all, so that it can be pickled
        self.length = length
        """The prompt's tokens. If it is far too long, only those that were counted."""
        self.limit = limit
        """The most tokens that a prompt and its reply can have together."""

    def __str__(self) -> str:
        return str(self.args[0])


class EngineDeadError(RuntimeError):
    """The engine has failed or was closed, and takes no more requests."""


class EngineAsleepError(RuntimeError):
    """The engine is asleep, or lacks weights that it dropped. It takes requests again once it has them."""


def engine_stopped(cause: Exception) -> EngineDeadError:
    return EngineDeadError(f"The engine has stopped: {cause}")


def about_prompt(error: ValueError, index: int, num_prompts: int) -> ValueError:
    """Names the prompt at fault if there are several. A `ContextLengthError` keeps its type."""
    message = f"Prompt at index {index}: {error}" if num_prompts > 1 else str(error)
    if isinstance(error, ContextLengthError):
        return ContextLengthError(message, error.length, error.limit)
    return ValueError(message)
