"""The errors that callers tell apart by type. All other bad input raises a plain `ValueError`."""


class ContextLengthError(ValueError):
    """The prompt leaves no room for a reply in the model's context."""


class EngineDeadError(RuntimeError):
    """The engine has failed or was closed, and takes no more requests."""


def engine_stopped(cause: Exception) -> EngineDeadError:
    return EngineDeadError(f"The engine has stopped: {cause}")


def about_prompt(error: ValueError, index: int, num_prompts: int) -> ValueError:
    """Names the prompt at fault if there are several. The error keeps its type if that is defined here."""
    kind = type(error) if type(error).__module__ == __name__ else ValueError
    return kind(f"Prompt at index {index}: {error}" if num_prompts > 1 else str(error))
