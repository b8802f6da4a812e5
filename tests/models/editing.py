"""Rewrites a copy of a checkpoint, and compares the weights that it gives."""

import json

import jax
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models

from hybridserve.models.checkpoint.files import TensorFiles, find_checkpoint, read_model_config
from hybridserve.models.checkpoint.loading import load_weights
from hybridserve.options import EngineOptions
from hybridserve.setup.devices import mesh_of
from hybridserve.setup.model import plan_model


def edit_tensors(folder, change):
    files = TensorFiles(folder)  # the library's own reader has no fp8
    tensors = {
        name: np.array(files.read(name, tuple(map(range, shape)))) for name, shape in files.shapes.items()
    }
    save_file(change(tensors), folder / "model.safetensors")


def edit_config(folder, change):
    (folder / "config.json").write_text(json.dumps(change(json.loads((folder / "config.json").read_text()))))


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def flatten(folder):
    edit_config(folder, lambda config: {k: v for k, v in config["text_config"].items() if k != "layer_types"})
    edit_tensors(folder, lambda tensors: {k.replace("language_model.", ""): v for k, v in tensors.items()})


def tokenizer_of(size, folder):
    """Saves a tokenizer of this many words in `folder`."""
    folder.mkdir(exist_ok=True)
    words = {f"w{number}": number for number in range(size)}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    return folder


def loaded(model, **options):
    folder = find_checkpoint(str(model), weights=True)
    model, loads = plan_model(read_model_config(folder), EngineOptions(**options), folder)
    load_weights(loads, mesh_of(jax.devices(), model.layout), lambda _: None)
    return model


def assert_same_weights(*models):
    one, other = ([(w.dtype, np.asarray(w).tobytes()) for w in jax.tree.leaves(model)] for model in models)
    assert one == other
