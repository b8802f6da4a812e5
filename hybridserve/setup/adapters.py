"""Reads the LoRA adapters that requests name, and keeps the latest ones in host memory."""

import functools
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hybridserve.lora.request import LoRARequest
from hybridserve.models.checkpoint import peft
from hybridserve.models.checkpoint.stamps import FileStamp, stamp_of_file
from hybridserve.models.lora import LoraLayout
from hybridserve.runner.batch import Adapter

_KEPT_PER_SLOT = 4


class AdapterReader:
    """An adapter is known by its files, and not by its name or number, so one that is saved again is new."""

    def __init__(self, layout: LoraLayout | None, bodies: Sequence[str]) -> None:
        """`bodies` are the ways in which the names of this family's layers begin."""
        self._layout, self._bodies, self._lock = layout, bodies, threading.Lock()
        self._cached = functools.lru_cache(_KEPT_PER_SLOT * layout.limits.slots if layout else 0)(self._read)

    def __call__(self, request: Any) -> Adapter | None:
        """Takes a `lora_request`. It raises `ValueError` for an adapter that cannot be applied."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise ValueError(f"lora_request must be a LoRARequest, not {request!r}.")
        if self._layout is None:
            raise ValueError(f"The adapter {request.lora_name!r} needs an engine with enable_lora.")
        path = os.fspath(request.lora_path)
        with self._lock:  # so that a burst of requests reads it once
            return self._cached(path, _stamps(path))

    def _read(self, path: str, stamps: tuple[FileStamp | None, ...]) -> Adapter:
        assert self._layout
        adapter = peft.read_adapter(path, self._layout.limits.rank)
        if _stamps(path) != stamps:
            raise ValueError(f"The files in {path} changed while they were being read.")
        try:
            return Adapter(adapter.digest.hex(), self._layout.pack(adapter.pairs, self._bodies))
        except ValueError as error:
            raise ValueError(f"The adapter {path} cannot be used. {error}") from None


def _stamps(path: str) -> tuple[FileStamp | None, ...]:
    folder = Path(path).expanduser()
    return tuple(stamp_of_file(folder / name) for name in (peft.CONFIG, peft.WEIGHTS))
