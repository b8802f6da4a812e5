"""Checkpoints as a trainer would change them, read and written by safetensors itself."""

import functools
import shutil
import tempfile
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from hybridserve.models.checkpoint.files import find_checkpoint
from tests.recorded import MODELS

_scratch = tempfile.TemporaryDirectory()


def tensors_in(folder):
    files = sorted(find_checkpoint(str(folder), weights=True).glob("*.safetensors"))
    return {name: array for path in files for name, array in load_file(path).items()}


@functools.cache
def tuned(model, only=""):
    """The folder of a copy in which each tensor whose name has `only` is changed by about 5%."""
    folder = Path(_scratch.name, f"{model}-{only}")
    weights = shutil.ignore_patterns("*.safetensors*")
    shutil.copytree(find_checkpoint(MODELS[model], weights=True), folder, ignore=weights)
    tensors = tensors_in(MODELS[model])
    for name, array in tensors.items():
        if only in name and jnp.issubdtype(array.dtype, jnp.floating):
            noise = np.random.default_rng(zlib.crc32(name.encode())).normal(1, 0.05, array.shape)
            tensors[name] = (array.astype(np.float32) * noise).astype(array.dtype)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def weights_in(llm):
    state = llm._engine.executor.runner.state
    return [np.array(weight) for weight in state.model + (state.tower or [])]


def assert_same_weights(llm, other):
    for ours, theirs in zip(weights_in(llm), weights_in(other), strict=True):
        np.testing.assert_array_equal(ours.view(np.uint8), theirs.view(np.uint8))


class Compiles:
    """Counts what XLA is asked to compile inside the block, whether or not it finds it on disk."""

    def __enter__(self):
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._note)
        return self

    def __exit__(self, *_):
        jax.monitoring.unregister_event_duration_listener(self._note)

    def _note(self, event, *_, **__):
        self.count += event == "/jax/core/compile/backend_compile_duration"
