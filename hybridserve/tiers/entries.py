"""An entry as a store holds it: a header, and then its arrays' bytes. Its key says what their shapes are."""

import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridserve.utils.buffers import Form, cut_into_arrays, size_of

FORMAT = 1

_MAGIC = b"HSCACHE\0"
_HEADER = struct.Struct("<8sII")
"""The magic, the format, and a CRC-32 of the arrays and of the key, so that no entry passes for another."""


def encode(key: str, arrays: Sequence[Any]) -> bytes:
    views = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
    checksum = zlib.crc32(key.encode())
    for view in views:
        checksum = zlib.crc32(view, checksum)
    return b"".join([_HEADER.pack(_MAGIC, FORMAT, checksum), *views])


def decode(key: str, content: bytes, forms: Sequence[Form]) -> tuple[np.ndarray, ...] | None:
    """None if it is damaged."""
    body = memoryview(content)[_HEADER.size :]
    header = _HEADER.pack(_MAGIC, FORMAT, zlib.crc32(body, zlib.crc32(key.encode())))
    intact = content[: _HEADER.size] == header and len(body) == size_of(forms)
    return cut_into_arrays(body, forms) if intact else None
