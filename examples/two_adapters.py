"""Serves the demo model with two LoRA adapters, each under a model name of its own.

The adapters here are random, so they may spoil the answer. Yours come from PEFT's `save_pretrained`.

Usage: python examples/two_adapters.py (it needs the openai package)
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import openai
from safetensors.numpy import save_file

CHAT = [
    {"role": "system", "content": "Notes: otter 482. heron 907."},
    {"role": "user", "content": "What is the code for heron?"},
]


def write_adapter(folder, seed):
    rng, module = np.random.default_rng(seed), "base_model.model.model.layers.0.mlp.down_proj"
    a, b = rng.standard_normal((4, 128), np.float32), rng.standard_normal((96, 4), np.float32) / 6
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["down_proj"]}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(
        {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, folder / "adapter_model.safetensors"
    )
    return f"{folder.name}={folder}"


with tempfile.TemporaryDirectory() as scratch:
    adapters = write_adapter(Path(scratch, "first"), seed=1), write_adapter(Path(scratch, "second"), seed=2)
    command = "hybridserve", "serve", "demo", "--port", "0", "--enable-lora", "--lora-modules", *adapters
    with subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(
                found[1] for line in server.stderr if (found := re.search(r"Serving .* at (\S+)", line))
            )
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
            for model in client.models.list():
                (reply,) = client.chat.completions.create(
                    model=model.id, messages=CHAT, max_tokens=32, temperature=0, logprobs=True
                ).choices
                logprob = sum(token.logprob for token in reply.logprobs.content)
                print(f"{model.id}: {reply.message.content!r}, with a logprob of {logprob:.3f}")
        finally:
            server.terminate()
