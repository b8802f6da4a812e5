"""The errors that callers tell apart by type. All other bad input raises a plain `ValueError`."""


class ContextLengthError(ValueError):
    """The prompt leaves no room for a reply in the model's context."""


class EngineDeadError(RuntimeError):
    """The engine has failed or was closed, and takes no more requests."""


def with_prefix(error: ValueError, prefix: str) -> ValueError:
    """Returns the error with `prefix` before its message, keeping a type that is defined here."""
    return (type(error) if type(error).__module__ == __name__ else ValueError)(f"{prefix}{error}")
