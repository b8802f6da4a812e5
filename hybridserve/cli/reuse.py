"""How the commands say what a request reused."""

from hybridserve.outputs import RequestOutput

_SOURCES = {"host": " from host memory", "storage": " from storage"}


def reuse_of(output: RequestOutput) -> str:
    source = _SOURCES.get(output.cache.tier or "", "")
    return f"{output.num_cached_tokens} of {len(output.prompt_token_ids)} prompt tokens reused{source}"
