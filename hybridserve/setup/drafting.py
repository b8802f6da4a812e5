"""From `speculative_config` to a drafter, with the checkpoint that it loads from."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from flax import nnx

from hybridserve.models.checkpoint import loading
from hybridserve.models.checkpoint.files import find_checkpoint, open_tensors, read_model_config
from hybridserve.models.checkpoint.loading import settle_head
from hybridserve.models.checkpoint.stamps import Watch
from hybridserve.models.checkpoint.tensors import Tensors
from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.drafters.base import Drafter
from hybridserve.models.drafters.draft_model import DraftModel
from hybridserve.models.drafters.eagle3 import Eagle3
from hybridserve.models.drafters.eagle3_config import Eagle3Config
from hybridserve.models.drafters.mtp import Mtp
from hybridserve.models.drafters.ngram import Ngram
from hybridserve.options import Speculation
from hybridserve.utils.checks import read_json


class Drafting(NamedTuple):
    drafter: Drafter
    loads: list[loading.WeightLoad]
    """Checked, but not yet read."""


def plan_drafter(
    speculation: Speculation,
    target: ModelConfig,
    formats: Formats,
    folder: Path | None,
    tensors: Tensors | None,
    watch: Watch | None = None,
) -> Drafting:
    """`folder` and `tensors` are the target's, or None if only shapes are wanted."""
    if speculation.method == "ngram":
        return Drafting(Ngram(*speculation.lookup, formats.page_size), [])
    if speculation.method == "mtp":
        head = Mtp(target, formats)
        return Drafting(head, _loads(head, head.naming, tensors))

    assert speculation.model is not None
    with _blamed_on(speculation.model):
        own = find_checkpoint(speculation.model, weights=folder is not None)
        if watch:
            watch.add(own)
        raw, files = (
            read_json(own / "config.json"),
            open_tensors(own) if folder else None,
        )
        if speculation.method == "eagle3":
            eagle_config = Eagle3Config.read(raw, files.shapes if files else (), target)
            _require_same_vocabulary(eagle_config.layer, target, own, folder)
            eagle = Eagle3(eagle_config, target, dataclasses.replace(formats, quantisation=None))
            return Drafting(eagle, _loads(eagle, eagle.naming, files))
        config = read_model_config(own)
        _require_same_vocabulary(config, target, own, folder)
        if files:
            config, files = settle_head(config, files)
        naming = loading.naming_of(config)
        as_stored = dataclasses.replace(formats, quantisation=config.quantisation, bodies=naming.bodies)
        small = DraftModel(config, as_stored)
        return Drafting(small, _loads(small, naming, files))


def locate_draft(model: str, *, weights: bool) -> Path:
    with _blamed_on(model):
        return find_checkpoint(model, weights=weights)


def _loads(module: nnx.Module, naming: loading.Naming, files: Tensors | None) -> list[loading.WeightLoad]:
    return loading.plan_loads(module, naming, files) if files else []


@contextlib.contextmanager
def _blamed_on(model: str) -> Iterator[None]:
    """The loader's errors speak of "config.json" and "the checkpoint", and here there are two."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the draft model {model}: {error}") from error


def _require_same_vocabulary(draft: ModelConfig, target: ModelConfig, *folders: Path | None) -> None:
    if draft.vocab_size != target.vocab_size:
        raise ValueError(
            f"Its vocabulary has {draft.vocab_size:,} tokens, and the model's has {target.vocab_size:,}."
        )
    paths = [folder / "tokenizer.json" for folder in folders if folder]
    if len(paths) == 2 and all(path.exists() for path in paths):
        own, other = (read_json(path).get("model") for path in paths)
        if not (isinstance(own, dict) and isinstance(other, dict) and own.get("vocab") == other.get("vocab")):
            raise ValueError("Its tokenizer.json has another vocabulary than the model's.")
