"""Reads a LoRA adapter that PEFT saved. Whatever is not a plain pair of matrices is refused by name."""

import dataclasses
import functools
import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybridserve.models.checkpoint import converted, files, tensors
from hybridserve.utils import checks

CONFIG, WEIGHTS, _PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_LFS_POINTER = b"version https://git-lfs"
_FLOATS = "float64", "float32", "float16", "bfloat16"
_MATRIX = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(?:\.(?P<adapter>[^.]+))?\.weight")
_WRAPPERS = re.compile(r"\A(?:module\.|_orig_mod\.)*base_model\.model\.")
_MERGE_IT = "merge the adapter into its base model with PEFT's merge_and_unload(), and serve that"

_FEATURES = {
    "use_dora": "DoRA",
    "lora_bias": "a bias in lora_B",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained tokens",
    "target_parameters": "LoRA on parameters, such as routed experts",
    "alora_invocation_tokens": "aLoRA",
    "layer_replication": "replicated layers",
}
"""The keys of the config that ask for more than pairs."""
_VARIANT_SWITCH = re.compile(
    r"use_(?!rslora\Z)\w+|(?!(loftq|eva|corda|astra|lora_ga|megatron|runtime)_)\w+_config"
)
"""How PEFT names the key of each further variant, so that one newer than this file is refused too."""
_PLAIN_INITS = None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
"""The others, such as PiSSA, OLoRA and LoftQ, change the base weights that the adapter is trained on."""
_OTHER_TENSORS = {
    r"lora_magnitude_vector": "a DoRA magnitude",
    r"lora_embedding_[AB]": "LoRA on an embedding",
    r"trainable_tokens": "trained tokens",
    r"bias\Z": "a trained bias",
    r"modules_to_save": "a whole trained module",
    r"embed|lm_head": "a saved embedding or head",
}
_compiled = functools.lru_cache(4096)(re.compile)
"""EVA writes a pattern for every module, which can be more than `re` keeps."""


class Pair(NamedTuple):
    """What an adapter adds to one projection: `b @ a` to its weight, in float32."""

    a: np.ndarray
    """[rank, inputs]"""
    b: np.ndarray
    """[outputs, rank], already multiplied by the scaling."""


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    pairs: dict[str, Pair]
    """By the module's name, as in `model.layers.0.self_attn.q_proj`.

    That is its name in the class that was trained, which transformers may not have taken from the checkpoint.
    """
    digest: bytes
    """A SHA-256 of `pairs`, so it depends on neither the adapter's folder nor its files' form."""


def read_adapter(path: str | os.PathLike[str], max_rank: int | None = None) -> Adapter:
    """Reads a folder or a hub repository. Raises `ValueError` for an adapter that cannot be applied exactly.

    Every name and rank is checked before any value is read.
    """
    folder = _find(path)
    config = checks.read_json(_present(folder / CONFIG))
    stored = files.TensorFiles(folder, [_present(folder / WEIGHTS)])
    try:
        _require_plain_lora(config)
        modules = _matrices_by_module(stored.shapes)
        scalings = {}
        for module, names in modules.items():
            _require_targeted(config, module)
            scalings[module] = _scaling(config, module, _rank(stored, module, names, max_rank))
        pairs = {}
        for name, module in sorted(tensors.by_published_name(modules).items()):
            names = modules[module]
            pairs[name] = Pair(_read(stored, names["A"]), _read(stored, names["B"], scalings[module]))
    except ValueError as error:
        raise ValueError(f"The adapter {os.fspath(path)} cannot be used. {error}") from error
    return Adapter(pairs, _digest(pairs))


# The files.


def _find(path: str | os.PathLike[str]) -> Path:
    name = os.fspath(path)
    if converted.is_url(name):
        raise ValueError("An adapter must be a folder or a hub name, not a URL; download it first.")
    if not isinstance(path, str):  # a `Path` is never a hub name
        name = os.path.abspath(os.path.expanduser(name))
    if Path(name).expanduser().is_file():
        raise ValueError(f"{name} is a file; give the adapter's folder.")
    folder = files.find_folder(name, [WEIGHTS])
    if not (folder / CONFIG).exists():
        # PEFT saves an adapter that has a name in a folder of that name, and trainers do so with checkpoints.
        inner = min(folder.glob(f"*/{CONFIG}"), default=None)
        hint = f"; did you mean {inner.parent}?" if inner else "."
        raise ValueError(f"{name} has no {CONFIG}, so it is not an adapter that PEFT saved{hint}")
    if not (folder / WEIGHTS).exists():
        # From the hub no pickle is fetched, so the advice is given whether or not one is here.
        raise ValueError(
            f"{name} has no {WEIGHTS}. An {_PICKLE} is a pickle, and is not read; convert it with "
            f'safetensors.torch.save_file(torch.load("{_PICKLE}", weights_only=True), "{WEIGHTS}").'
        )
    return folder


def _present(path: Path) -> Path:
    """Refuses the stub that a clone without Git LFS has in a file's place."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    if start == _LFS_POINTER:
        raise ValueError(f"{path} is only a Git LFS pointer; run `git lfs pull` to fetch the file.")
    return path


# The config.


def _require_plain_lora(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise ValueError(f'Its peft_type is {kind!r}, and only "LORA" is supported.')
    for key, value in config.items():
        if key in _FEATURES and value:
            raise ValueError(f"It sets {key}, for {_FEATURES[key]}, which is not supported; {_MERGE_IT}.")
        if _VARIANT_SWITCH.fullmatch(key) and value not in (None, False):
            raise ValueError(f"It sets {key}, for a variant of LoRA that is not supported; {_MERGE_IT}.")
    init = config.get("init_lora_weights")
    if (init.lower() if isinstance(init, str) else init) not in _PLAIN_INITS:
        raise ValueError(
            f"Its init_lora_weights is {init!r}, so it was trained on changed base weights; save it "
            f"as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion, or {_MERGE_IT}."
        )
    checks.flag("use_rslora", config.get("use_rslora") or False)


def _require_targeted(config: dict[str, Any], module: str) -> None:
    """Refuses a pair that the config does not select. PEFT would ignore it, and vLLM would apply it."""
    targets = config.get("target_modules")
    if targets and str(targets).lower() != "all-linear" and not _selects(config, "target_modules", module):
        key = "target_modules"
    elif config.get("exclude_modules") and _selects(config, "exclude_modules", module):
        key = "exclude_modules"
    elif not (_in_layers(config, module) or (isinstance(targets, list) and module in targets)):
        key = "layers_to_transform"
    else:
        return
    raise ValueError(f"It has weights for {module}, which its {key} leaves out; correct one or the other.")


def _in_layers(config: dict[str, Any], module: str) -> bool:
    given, layer = config.get("layers_to_transform"), re.search(r"\.(\d+)\.", module)
    if given in (None, []) or layer is None:
        return True
    listed = given if isinstance(given, list) else [given]
    return int(layer[1]) in [checks.integer("Each of layers_to_transform", each) for each in listed]


def _selects(config: dict[str, Any], key: str, module: str) -> bool:
    """A string is a regex for the whole name, and a list has the names' last parts."""
    if isinstance(given := config[key], str):
        return _matches(key, given, module)
    if not isinstance(given, list):
        raise ValueError(f"{key} must be a regex or a list of names, not {given!r}.")
    return any(f".{module}".endswith(f".{ending}") for ending in given)


def _scaling(config: dict[str, Any], module: str, rank: int) -> float:
    if rank != (declared := _setting(config, "r", "rank_pattern", module)):
        raise ValueError(f"{module} has rank {rank}, but r and rank_pattern give it {declared!r}.")
    alpha = checks.number("lora_alpha", _setting(config, "lora_alpha", "alpha_pattern", module), -math.inf)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _setting(config: dict[str, Any], usual: str, exceptions: str, module: str) -> Any:
    """As in PEFT, the first regex that matches the name's last parts wins, and both defaults are 8."""
    if not isinstance(patterns := config.get(exceptions) or {}, dict):
        raise ValueError(f"{exceptions} must be a JSON object, not {patterns!r}.")
    for pattern, value in patterns.items():
        if _matches(exceptions, rf"(.*\.)?({pattern})", module):
            return value
    return config.get(usual, 8)


def _matches(key: str, pattern: str, module: str) -> bool:
    try:
        return _compiled(pattern).fullmatch(module) is not None
    except re.error as error:
        raise ValueError(f"{key} has a regex that is not valid ({error.msg}).") from error


# The tensors.


def _matrices_by_module(names: Collection[str]) -> dict[str, dict[str, str]]:
    """Returns the names of each module's A and B, under the name by which the config knows the module."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    adapters = set()
    for name in sorted(names):
        if not (match := _MATRIX.fullmatch(name)):
            kinds = (kind for pattern, kind in _OTHER_TENSORS.items() if re.search(pattern, name))
            kind = next(kinds, "not one of a LoRA pair")
            raise ValueError(f"Its tensor {name} is {kind}, which is not supported; {_MERGE_IT}.")
        adapters.add(match["adapter"] or "")
        if len(adapters) > 1:
            raise ValueError(f"It holds several adapters, {sorted(adapters)}; save each by itself.")
        if (other := modules[_WRAPPERS.sub("", match["module"])].setdefault(match["side"], name)) != name:
            raise ValueError(f"The tensors {other} and {name} stand for the same weight; remove one of them.")
    if not modules:
        raise ValueError(f"Its {WEIGHTS} holds no tensors.")
    return modules


def _rank(stored: tensors.Tensors, module: str, names: dict[str, str], max_rank: int | None) -> int:
    if missing := {"A", "B"} - names.keys():
        raise ValueError(f"{module} has no lora_{missing.pop()} to go with its lora_{min(names)}.")
    for name in names.values():
        if len(shape := stored.shapes[name]) != 2 or 0 in shape:
            raise ValueError(
                f"{name} has the shape {list(shape)}, but only a linear layer's matrix is supported."
            )
        checks.one_of(f"The type of {name}", stored.dtypes[name], _FLOATS)
    (rank, _), (_, other) = stored.shapes[names["A"]], stored.shapes[names["B"]]
    if rank != other:
        raise ValueError(f"{module} has a lora_A of rank {rank}, and a lora_B of rank {other}.")
    if max_rank is not None and rank > max_rank:
        raise ValueError(f"{module} has rank {rank}, but max_lora_rank is {max_rank}.")
    return rank


def _read(stored: tensors.Tensors, name: str, scaling: float = 1.0) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.array(stored.read(name, tuple(map(range, stored.shapes[name]))), np.float32)
        values *= scaling
    if not np.isfinite(values).all():
        raise ValueError(f"{name} has values that are NaN or infinite.")
    return values


def _digest(pairs: dict[str, Pair]) -> bytes:
    digest = hashlib.sha256()
    for name, (a, b) in pairs.items():
        digest.update(repr((name, a.shape, b.shape)).encode())
        digest.update(a.data)
        digest.update(b.data)
    return digest.digest()
