"""Rebuilds a tokenizer that is published as tiktoken ranks and a Python class, without running the class.

The ranks do not say how text is cut before merging. transformers would assume one pattern for every model,
and silently give other tokens, so the pattern is read from the class's source.
"""

import ast
import base64
from pathlib import Path
from typing import Any

from hybridserve.utils.checks import read_json

_RANKS, _SOURCES = "tiktoken.model", "tokenization_*.py"
_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"


def is_in(folder: Path) -> bool:
    """Whether the folder's tokenizer is published as tiktoken ranks or as a Python class."""
    config = folder / _CONFIG
    return (folder / _RANKS).exists() or (config.exists() and "auto_map" in read_json(config))


def rebuild(folder: Path) -> Any:
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    patterns = {pattern for source in folder.glob(_SOURCES) for pattern in _patterns(source)}
    if len(patterns) != 1 or None in patterns or not (folder / _RANKS).exists():
        raise ValueError(
            f"a checkpoint's own code is never run, so add a tokenizer.json, or else {_RANKS} and the "
            f"{_SOURCES} that sets pat_str to plain text"
        )
    lines = map(bytes.split, filter(None, (folder / _RANKS).read_bytes().splitlines()))
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    converter: Any = TikTokenConverter(str(folder / _RANKS), pattern=patterns.pop())
    # Its own reader needs tiktoken, which goes on serving a cached copy after the file has changed.
    converter.load_tiktoken_bpe = lambda _: ranks
    backend = converter.converted()

    config = read_json(folder / _CONFIG)
    added = {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
    if max(ranks.values()) != len(ranks) - 1 or min(added, default=len(ranks)) < len(ranks):
        raise ValueError(f"the ids in {_RANKS} must count from 0, and the added tokens' must follow them")
    # Tokens can only be added in order, so the gaps between their ids are filled.
    ids = range(len(ranks), max(added, default=0) + 1)
    tokens = [added.get(index, {"content": f"<|reserved_token_{index}|>"}) for index in ids]
    backend.add_tokens(
        [AddedToken(t["content"], special=t.get("special", True), normalized=False) for t in tokens]
    )
    file = folder / _TEMPLATE
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        name_or_path=str(folder),
        chat_template=file.read_text(encoding="utf-8") if file.exists() else config.get("chat_template"),
        **{role: config[role] for role in ("bos_token", "eos_token", "pad_token") if config.get(role)},
    )


def _patterns(source: Path) -> list[str | None]:
    return [
        _text(node.value)
        for node in ast.walk(ast.parse(source.read_bytes()))
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in ("pat_str", "self.pat_str")
    ]


def _text(node: ast.expr) -> str | None:
    """Evaluates a string literal, or a `join` of literals. Returns None for any other expression."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Call(ast.Attribute(ast.Constant(str(joint)), "join"), [ast.List(items) | ast.Tuple(items)]):
            parts = [part for item in items if (part := _text(item)) is not None]
            return joint.join(parts) if len(parts) == len(items) else None
    return None
