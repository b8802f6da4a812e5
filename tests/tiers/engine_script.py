"""What the processes of test_restarts.py run, on the folder that they are given. Neither calls `close`."""

import json
import os
import signal
import sys
import time

from hybridserve.tiers.stores.folder import FolderStore
from tests.engines import engine, random_tokens
from tests.recorded import answer_of, greedy, ids
from tests.tiers.conversations import served

NAME = "recall+mtp1"
HOST_BYTES = 30_000_000


def say(value):
    print(json.dumps(value), flush=True)


def resident_bytes():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def overfill_the_host_tier():
    llm = engine(NAME, hicache_size=HOST_BYTES / 1e9)
    llm.generate(ids(random_tokens(60, seed=0)), greedy(2))  # compiles
    llm.reset_prefix_cache()
    host, before, offered = llm._engine.tiers.host, resident_bytes(), 0
    while offered < 2 * HOST_BYTES:
        known = set(host.entries)
        llm.generate([ids(random_tokens(60, seed=offered + n + 1)) for n in range(4)], greedy(1))
        llm.reset_prefix_cache()
        offered += sum(entry.nbytes for key, entry in host.entries.items() if key not in known)
    held = sum(array.nbytes for entry in host.entries.values() for array in entry.arrays())
    say({"held": held, "grown": resident_bytes() - before})
    llm.close()


def serve_and_exit(folder, prompt):
    """The disk is slow, so the script ends with writes still queued."""
    put = FolderStore.put
    FolderStore.put = lambda *arguments: (time.sleep(0.3), put(*arguments))
    served(engine(NAME, hicache_storage=folder), prompt)


def serve_and_die_while_writing(folder, prompt, another):
    llm = engine(NAME, hicache_storage=folder)
    output, drafts = served(llm, prompt)
    say([output.num_cached_tokens, output.cache.tier, drafts, answer_of(output)])
    llm.reset_prefix_cache()
    write = os.write

    def die_in_a_large_write(descriptor, content):
        if len(content) < 100_000:
            return write(descriptor, content)
        write(descriptor, content[: len(content) // 2])
        return os.kill(os.getpid(), signal.SIGKILL)

    os.write = die_in_a_large_write
    served(llm, another)
    llm.reset_prefix_cache()


if __name__ == "__main__":
    for order, *arguments in json.loads(sys.argv[1]):
        globals()[order](*arguments)
