"""What the processes of test_restarts.py run, on the folder that they are given. Neither calls `close`."""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from hybridserve import LLM
from hybridserve.engine.thread import EngineThread
from hybridserve.models.checkpoint.files import DEMO_FOLDER
from hybridserve.tiers.stores.folder import FolderStore
from tests.engines import engine, options_for, random_tokens
from tests.recorded import answer_of, greedy, ids
from tests.tiers.conversations import served

NAME = "recall+mtp1"
HOST_BYTES = 200_000_000


def say(value):
    print(json.dumps(value), flush=True)


def resident_bytes():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def overfill_the_host_tier():
    """With states of a real layer's size, so that the budget dwarfs what the allocator holds in reserve."""
    config = json.loads((DEMO_FOLDER / "config.json").read_text())
    config["text_config"] |= {
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = {
            "model": folder,
            "load_format": "dummy",
            "max_num_seqs": 1,
            "kv_cache_memory_bytes": 32 << 20,
        }
        llm = LLM(**options_for(NAME) | options, hicache_size=HOST_BYTES / 1e9)
    # Compiling, and the first use of the pools, take memory too.
    llm.generate([ids(random_tokens(60, seed=f"warm {n}")) for n in range(4)], greedy(1))
    llm.reset_prefix_cache()
    llm._engine.tiers.host.clear()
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
    """The disk and the engine are slow, so the script ends with writes queued and a step in flight."""
    put, deliver = FolderStore.put, EngineThread._deliver
    EngineThread._deliver = lambda *arguments: (deliver(*arguments), time.sleep(1))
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
