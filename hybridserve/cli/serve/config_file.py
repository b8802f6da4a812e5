"""Reads the YAML file of --config, in which each key is a flag, as in vLLM and SGLang."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

_NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON does. PyYAML alone would read it as text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d+$"), list("-0123456789")
)


def read_config(path: str) -> list[tuple[str, str | list[str]]]:
    """Returns each flag and its value, as they would be typed. Errors quote no value, which may be a key."""
    try:
        return list(_entries(path, _Loader(Path(path).expanduser().read_bytes())))
    except OSError as error:
        raise ValueError(f"Cannot read --config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r" '[^']{3,}'", "", str(error.problem))  # a key that starts with ! or * gets quoted
        raise ValueError(f"{path} is not valid YAML{line}: {problem}.") from None
    except yaml.YAMLError:
        raise ValueError(f"{path} is not text in UTF-8.") from None


def _entries(path: str, loader: _Loader) -> Iterator[tuple[str, str | list[str]]]:
    """Keeps each scalar's text, since YAML would read a name such as 3.10 or 0123 as another number."""
    if (root := loader.get_single_node()) is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f'{path} must hold flags and their values, as in "max-model-len: 4096".')
    for key, node in root.value:
        flag = "--" + str(key.value).removeprefix("--")
        if node.tag == _NULL:
            if not node.value:  # as an unset variable leaves it, which must not turn off a key or TLS
                raise ValueError(f"In {path}, {key.value} has no value.")
        elif isinstance(node, yaml.ScalarNode):
            yield flag, node.value
        elif node.id == "sequence" and all(isinstance(item, yaml.ScalarNode) for item in node.value):
            if any(item.tag == _NULL for item in node.value):  # or "null" would become an API key
                raise ValueError(f"In {path}, an item of {key.value} has no value.")
            yield flag, [item.value for item in node.value]
        else:
            yield flag, json.dumps(loader.construct_object(node, deep=True), default=str)
