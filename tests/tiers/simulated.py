"""The real tiers behind the simulated device, with chunks of 8 tokens so that short prompts span several."""

import contextlib
import sys
import threading
from concurrent.futures import Future
from unittest import mock

import numpy as np

from hybridserve.tiers.stores import StoreError
from hybridserve.tiers.tiers import Tiers

CHUNK = 8
TOKEN_BYTES, STATE_BYTES = 1000, 10_000

_contents, _numbers = [], {}


@contextlib.contextmanager
def small_chunks():
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            for constant, value in ("CHUNK", CHUNK), ("STRIDES", (CHUNK, 4, 1)):
                if name.startswith(
                    ("hybridserve.cache", "hybridserve.engine", "hybridserve.tiers")
                ) and hasattr(module, constant):
                    stack.enter_context(mock.patch.object(module, constant, value))
        yield


class Mover:
    """An array holds the numbers of the prefixes that the device had there."""

    def __init__(self, device):
        self.device, self.layout = device, device.layout
        self.groups = [0, len(self.layout.paged) - 1][: 1 + bool(self.layout.drafts)]

    def prepare_to_keep(self, nbytes):
        pass

    def forms(self, tokens, *, state):
        states = [((1, STATE_BYTES // 4), "int32")] * (state and bool(self.layout.num_slots))
        return [[((tokens, TOKEN_BYTES // 4), "int32"), *states] for _ in self.groups]

    def read(self, rank, pages, tokens, slot):
        copies = []
        for group in self.groups:
            entries = [self.device.entries[place] for place in self._places(group, pages, tokens)]
            states = [] if slot is None else [_array([self.device.read_state(slot)[0]], STATE_BYTES)]
            copies.append(Future())
            copies[-1].set_result((_array(entries, TOKEN_BYTES), *states))
        return copies

    def write(self, rank, pages, slot, parts):
        for group, arrays in zip(self.groups, parts, strict=True):
            if any(pages):
                places = self._places(group, pages, len(pages[group]) * self.layout.page_size)
                self.device.entries |= dict.fromkeys(places, "padding")
                self.device.entries |= zip(places, (_contents[row[0]] for row in arrays[0]), strict=False)
            if slot is not None:
                self.device.write_state(slot, _contents[arrays[1][0, 0]])

    def keep(self, array):
        return array

    def flush(self):
        pass

    close = flush

    def _places(self, group, pages, tokens):
        size = self.layout.page_size
        return [(group, pages[group][at // size], at % size) for at in range(tokens)]


def _array(contents, width):
    for content in contents:
        if _numbers.setdefault(content, len(_contents)) == len(_contents):
            _contents.append(content)
    return np.repeat(
        np.array([_numbers[content] for content in contents], np.int32)[:, None], width // 4, axis=1
    )


class MemoryStore:
    """A store that a test can look into, break or hold up."""

    name = "the test's store"

    def __init__(self):
        self.values, self.broken, self.probed = {}, set(), 0
        self.open = threading.Event()
        self.open.set()

    def has(self, keys):
        self._attempt("has")
        self.probed += len(keys)
        return [key in self.values for key in keys]

    def get(self, keys):
        self._attempt("get")
        return [self.values.get(key) for key in keys]

    def put(self, key, value):
        self._attempt("put")
        self.values[key] = value

    def delete(self, key):
        self._attempt("delete")
        self.values.pop(key, None)

    def close(self):
        pass

    def _attempt(self, action):
        self.open.wait()
        if action in self.broken:
            raise StoreError(f"{action} is broken")


def tiers(*, host=1 << 30, store=None, timeout=30, chunks_per_step=2):
    """For `Simulation`."""

    def make(device):
        mover, layout = Mover(device), device.layout
        owners = [b"target", b"drafter"][: len(mover.groups)]
        return Tiers(
            mover,
            owners,
            store,
            host_bytes=host,
            page_size=layout.page_size,
            stateless=not layout.num_slots,
            tokens_per_step=chunks_per_step * CHUNK,
            timeout=timeout,
        )

    return make
