"""Writes small traces in both recorded formats."""

import json
import random


def conversation(*prompts, pause=10, **fields):
    requests = [
        {"t": turn * pause, "in": 64 * len(hashes) + 5, "out": 9, "hash_ids": list(hashes)}
        for turn, hashes in enumerate(prompts)
    ]
    return {"block_size": 64, "tool_tokens": 0, "system_tokens": 0, "requests": requests} | fields


def mooncake(timestamp, length, hashes):
    return {"timestamp": timestamp, "input_length": length, "output_length": 9, "hash_ids": list(hashes)}


def agents(count, seed=0, turns=6, growth=40):
    """Conversations that mostly grow, and sometimes rewrite their end."""
    rng, made = random.Random(seed), []
    for _ in range(count):
        prompts = [list(range(rng.randint(1, growth)))]
        for turn in range(1, rng.randint(2, turns)):
            kept = prompts[-1][: rng.choice([None, None, rng.randint(1, len(prompts[-1]))])]
            prompts.append(kept + [1000 * turn + block for block in range(rng.randint(0, growth))])
        made.append(conversation(*prompts, pause=rng.uniform(1, 9)))
    return made


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(path, records):
    path.write_text(lines(records))
    return path
