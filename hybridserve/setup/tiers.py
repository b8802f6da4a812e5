"""Builds the tiers behind the prefix cache: host memory, and then storage."""

import os
import uuid
from pathlib import Path
from typing import Any

from hybridserve.cache.transfers import CHUNK
from hybridserve.models.checkpoint import fingerprint
from hybridserve.models.checkpoint.stamps import Stamp, Watch, stamp_of
from hybridserve.models.config import ModelConfig
from hybridserve.options import DEFAULT_HICACHE_RATIO, EngineOptions
from hybridserve.runner.executor import Executor
from hybridserve.runner.transfers import STAGING_BYTES, DeviceMover
from hybridserve.setup import memory
from hybridserve.setup.model import formats_for
from hybridserve.tiers.keys import identity
from hybridserve.tiers.stores import Store, open_store
from hybridserve.tiers.tiers import Tiers
from hybridserve.utils import console, host_memory
from hybridserve.utils.buffers import size_of
from hybridserve.utils.console import log
from hybridserve.utils.folders import cache_folder

GB = 10**9


def connect_store(options: EngineOptions) -> Store | None:
    """Opens the storage tier. It comes before the weights load, so that a bad setting fails at once."""
    if options.hicache_size:
        _require_memory(int(options.hicache_size * GB), "hicache_size")
    if options.hicache_storage is None:
        return None
    size = int(options.hicache_storage_size * GB)
    return open_store(os.fspath(options.hicache_storage), size=size, timeout=options.hicache_timeout)


def build_tiers(
    executor: Executor, config: ModelConfig, options: EngineOptions, store: Store | None, watch: Watch
) -> Tiers:
    """`watch` has the checkpoints' stamps from before loading, to show that the same files get hashed."""
    host_bytes = _host_bytes(executor, options)
    owners = [b"target", b"drafter"][: 1 + bool(options.speculation)]
    if store is not None:
        owners = _identities(config, options, watch)
    mover = DeviceMover(executor.runner)
    chunk_bytes = sum(map(size_of, mover.forms(CHUNK, state=False)))
    kept = [f"{console.size(host_bytes)} of host memory"] * bool(host_bytes) + ([store.name] if store else [])
    log.info("tiers: " + ", then ".join(kept))
    return Tiers(
        mover,
        owners,
        store,
        host_bytes=host_bytes,
        page_size=executor.sizes.page_size,
        stateless=not executor.sizes.num_slots,
        tokens_per_step=CHUNK * max(STAGING_BYTES // max(chunk_bytes, 1), 2),
        timeout=options.hicache_timeout,
    )


def _host_bytes(executor: Executor, options: EngineOptions) -> int:
    if options.hicache_size or (options.hicache_size == 0 and options.hicache_ratio is None):
        return int(options.hicache_size * GB)
    model, sizes = executor.model, executor.sizes
    on_devices = memory.pool_bytes(model, sizes) * model.layout.devices
    if options.hicache_ratio is None:
        return min(int(DEFAULT_HICACHE_RATIO * on_devices), host_memory.host_bytes() // 2)
    return _require_memory(int(options.hicache_ratio * on_devices), "hicache_ratio")


def _require_memory(nbytes: int, option: str) -> int:
    if nbytes >= (total := host_memory.host_bytes()):
        raise ValueError(f"{option} asks for {nbytes / GB:.1f} GB, and this machine has {total / GB:.1f} GB.")
    return nbytes


def _identities(config: ModelConfig, options: EngineOptions, watch: Watch) -> list[bytes]:
    """Digests of the target and the drafter, for keys. Neither depends on the mesh, page size or drafts."""
    formats = formats_for(config, options)
    checkpoint, *others = watch.stamps.items()
    hashes = [_hashes(*checkpoint, options, options.overrides), *(_hashes(*each, options) for each in others)]
    target = {
        "checkpoint": hashes[0],
        "dtypes": [formats.dtype, formats.kv_dtype, formats.state_dtype],
        "quantisation": formats.quantisation and formats.quantisation.name,
    }
    if (speculation := options.speculation) is None:
        return [identity(target)]
    draft_hashes = hashes[-1] if speculation.model else None
    drafter = {"drafter": speculation.method, "drafter's checkpoint": draft_hashes}
    return [identity(target), identity(target | drafter)]


def _hashes(
    folder: Path, loaded: Stamp, options: EngineOptions, overrides: dict[str, Any] | None = None
) -> list[str]:
    """Hashes of the config and weights that were loaded. If the files have changed since, a random id."""
    if stamp_of(folder) == loaded:
        try:
            hashes = [
                fingerprint.of_config(folder, overrides),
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
