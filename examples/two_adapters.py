"""Serves the demo model with two LoRA adapters, each under a model name of its own.

The adapters here are random. Yours come from PEFT's `save_pretrained`.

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


def write_adapter(folder, seed):
    rng, module = np.random.default_rng(seed), "base_model.model.model.layers.0.mlp.down_proj"
    a, b = rng.standard_normal((4, 128), np.float32), rng.standard_normal((96, 4), np.float32)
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
                reply = client.completions.create(model=model.id, prompt="otter", max_tokens=8, temperature=0)
                print(f"{model.id}: {reply.choices[0].text!r}")
        finally:
            server.terminate()
