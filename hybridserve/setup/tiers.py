"""From the options to the tiers behind an engine's caches."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from hybridserve.cache.transfers import CHUNK
from hybridserve.models.checkpoint import fingerprint
from hybridserve.models.checkpoint.stamps import Stamp, stamp_of
from hybridserve.models.config import ModelConfig
from hybridserve.options import DEFAULT_HICACHE_RATIO, EngineOptions
from hybridserve.runner.executor import Executor
from hybridserve.runner.transfers import DeviceMover
from hybridserve.setup import memory
from hybridserve.setup.devices import cache_folder
from hybridserve.setup.drafting import locate_draft
from hybridserve.setup.model import formats_for
from hybridserve.tiers.keys import identity
from hybridserve.tiers.stores import Store, open_store
from hybridserve.tiers.tiers import Tiers
from hybridserve.utils import console
from hybridserve.utils.buffers import size_of
from hybridserve.utils.console import log

GB = 10**9


def connect(options: EngineOptions) -> Store | None:
    """Comes before the weights load, so that what cannot work is refused at once."""
    if options.hicache_size:
        _require_memory(int(options.hicache_size * GB), "hicache_size")
    if options.hicache_storage is None:
        return None
    size = int(options.hicache_storage_size * GB)
    return open_store(os.fspath(options.hicache_storage), size=size, timeout=options.hicache_timeout)


def stamp_checkpoints(folder: Path, options: EngineOptions) -> list[Stamp]:
    """Comes before the weights load, since they are hashed afterwards and may be replaced in between."""
    return [stamp_of(own) for own in _folders(folder, options)]


def build_tiers(
    executor: Executor,
    folder: Path,
    config: ModelConfig,
    options: EngineOptions,
    store: Store | None,
    stamps: Sequence[Stamp],
) -> Tiers:
    host_bytes, owners = (
        _host_bytes(executor, options),
        [b"target", b"drafter"][: 1 + bool(options.speculation)],
    )
    if store is not None:
        owners = _identities(folder, config, options, stamps)
    mover = DeviceMover(executor.runner)
    chunk_bytes = sum(map(size_of, mover.forms(CHUNK, state=False)))
    kept = [f"{console.size(host_bytes)} of host memory"] * bool(host_bytes) + ([store.name] if store else [])
    log.info("tiers: " + ", then ".join(kept))
    return Tiers(
        mover,
        owners,
        store,
        host_bytes=host_bytes,
        page_size=options.block_size,
        stateless=not executor.sizes.num_slots,
        tokens_per_step=CHUNK * max(memory.STAGING_BYTES // max(chunk_bytes, 1), 2),
        timeout=options.hicache_timeout,
    )


def _host_bytes(executor: Executor, options: EngineOptions) -> int:
    if options.hicache_size or (options.hicache_size == 0 and options.hicache_ratio is None):
        return int(options.hicache_size * GB)
    units, sizes = memory.unit_bytes(executor.model), executor.sizes
    on_devices = (
        sizes.num_pages * units.page + sizes.num_slots * units.state
    ) * executor.model.layout.devices
    if options.hicache_ratio is None:
        return min(int(DEFAULT_HICACHE_RATIO * on_devices), memory.host_bytes() // 2)
    return _require_memory(int(options.hicache_ratio * on_devices), "hicache_ratio")


def _require_memory(nbytes: int, option: str) -> int:
    if nbytes >= memory.host_bytes():
        raise ValueError(
            f"{option} asks for {nbytes / GB:.1f} GB, and this machine has {memory.host_bytes() / GB:.1f} GB."
        )
    return nbytes


def _folders(folder: Path, options: EngineOptions) -> list[Path]:
    """The target's, and the drafter's if it has one of its own."""
    draft = options.speculation.model if options.speculation else None
    return [folder, locate_draft(draft, weights=options.load_format != "dummy")] if draft else [folder]


def _identities(
    folder: Path, config: ModelConfig, options: EngineOptions, stamps: Sequence[Stamp]
) -> list[bytes]:
    """Of the target and the drafter. Neither depends on the mesh, the page size or the number of drafts."""
    formats = formats_for(config, options)
    own, *draft = (_hashes(*pair, options) for pair in zip(_folders(folder, options), stamps, strict=True))
    target = {
        "checkpoint": own,
        "dtypes": [formats.dtype, formats.kv_dtype, formats.state_dtype],
        "quantisation": formats.quantisation and formats.quantisation.dtype,
    }
    if (speculation := options.speculation) is None:
        return [identity(target)]
    drafter = {"drafter": speculation.method, "drafter's checkpoint": draft[0] if draft else None}
    return [identity(target), identity(target | drafter)]


def _hashes(folder: Path, loaded: Stamp, options: EngineOptions) -> list[str]:
    """Of the config and the weights that were loaded. If those are gone, a name that nothing else has."""
    if stamp_of(folder) == loaded:
        try:
            hashes = [
                fingerprint.of_config(folder),
                f"dummy {options.seed}"
                if options.load_format == "dummy"
                else fingerprint.of_weights(folder, cache_folder() / "fingerprints"),
            ]
        except (ValueError, OSError):
            if stamp_of(folder) == loaded:
                raise
        else:
            if stamp_of(folder) == loaded:
                return hashes
    log.warning(
        f"The checkpoint in {folder} changed after it was loaded. This engine goes on with the earlier "
        "weights, and shares no stored prefixes with any other; start it again to use the new ones."
    )
    return [uuid.uuid4().hex]
