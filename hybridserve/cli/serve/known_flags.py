"""Looks a flag up among ours, and those of vLLM and SGLang in foreign_flags.toml."""

import difflib
import re
from collections.abc import Mapping
from typing import NamedTuple

from hybridserve.options import REMOVED_OPTIONS
from hybridserve.utils.foreign_flags import FOREIGN, RENAMED, FlagPath, Takes

OBJECTS = (
    *("--speculative-config", "--hf-overrides", "--override-generation-config"),
    *("--default-chat-template-kwargs", "--limit-mm-per-prompt", "--structured-outputs-config"),
    *("--logging-config", "--media-io-kwargs"),
)
"""The flags that take a JSON object whose keys are read one by one."""
JSON_LISTS = "--allowed-origins", "--allowed-methods", "--allowed-headers"
"""vLLM takes these as one JSON list."""
SEVERAL_VALUES = "--served-model-name", "--api-key", "--allowed-media-domains", "--lora-modules", *JSON_LISTS
_FOLDED_INTO_OURS = (
    *("--model", "--config", "--dist-init-addr", "--ep-size", "--sampling-defaults"),
    *("--speculative-algorithm", "--speculative-num-steps", "--speculative-num-draft-tokens"),
    *("--hicache-storage-backend", "--hicache-storage-backend-extra-config"),
)
_LONG_NAME = 12


class Flag(NamedTuple):
    """What a written flag stands for."""

    path: FlagPath
    takes: Takes
    on: bool = True
    """False for the opposite of a switch, such as --no-enable-prefix-caching."""


class KnownFlags:
    """The flags that one command accepts or refuses by name. `ours` says whether each takes a value."""

    def __init__(self, ours: Mapping[str, bool]) -> None:
        self._takes = {name: flag.takes for name, flag in FOREIGN.items() if "." not in name}
        self._takes |= dict.fromkeys((*OBJECTS, *_FOLDED_INTO_OURS), Takes.ONE)
        for name, takes_value in ours.items():
            if not name.startswith("--no-"):
                several = name in SEVERAL_VALUES
                self._takes[name] = Takes.SEVERAL if several else Takes.ONE if takes_value else Takes.NOTHING
        self._long_names = [
            name for name in (*ours, *RENAMED, *self._takes) if re.fullmatch(r"--[\w-]+", name)
        ]

    def find(self, written: str) -> Flag:
        """Raises `ValueError` for a flag that no engine has."""
        if joined := re.match(r"[\w.-]+(?=[\s:])", written):  # as in a container's list of arguments
            raise ValueError(f"{joined[0]} and its value must be two arguments, or be joined by =.")
        name, *keys = written.removesuffix("+").split(".")
        name = name.replace("_", "-")
        if reason := REMOVED_OPTIONS.get(name.removeprefix("--").replace("-", "_")):
            raise ValueError(f"{written} is gone, since {reason}; leave it out.")
        flag = self._exactly(name) or self._abbreviated(name)
        if flag is None or (keys and flag.path[0] not in (*OBJECTS, *FOREIGN)):
            nearest = None if flag else self._nearest(name)
            hint = f"; the nearest is {nearest}" if nearest else ""
            raise ValueError(f"There is no option {written} here{hint}.")
        return flag._replace(path=(*flag.path, *(key.replace("-", "_") for key in keys)))

    def _exactly(self, name: str) -> Flag | None:
        if name in self._takes:
            return Flag((name,), self._takes[name])
        if name in RENAMED:
            target, *keys = RENAMED[name].split(".")
            flag = self._exactly(target)
            return flag and flag._replace(path=(*flag.path, *keys))
        opposite = _opposite(name)
        listed = opposite in self._takes or opposite in RENAMED
        flag = self._exactly(opposite) if listed or name.startswith("--no-") else None
        return flag._replace(on=not flag.on) if flag and flag.takes is Takes.NOTHING else None

    def _abbreviated(self, start: str) -> Flag | None:
        """Both engines take the start of a flag, as in --gpu-memory-util, if only one flag starts so."""
        found = {self._exactly(name) for name in self._long_names if name.startswith(start)}
        return found.pop() if len(found) == 1 else None

    def _nearest(self, name: str) -> str | None:
        """Returns a flag that differs by a slip of one letter, or of two in a long name."""
        for near in difflib.get_close_matches(name, self._long_names, n=1):
            same = sum(
                block.size for block in difflib.SequenceMatcher(None, name, near).get_matching_blocks()
            )
            if max(len(name), len(near)) - same <= 1 + (len(name) > _LONG_NAME) and self._exactly(near):
                return near
        return None


def _opposite(name: str) -> str:
    for prefix, other in ("--no-", "--"), ("--enable-", "--disable-"), ("--disable-", "--enable-"):
        if name.startswith(prefix):
            return other + name.removeprefix(prefix)
    return name
