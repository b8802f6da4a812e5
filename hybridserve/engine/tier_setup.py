"""From the options to the tiers behind an engine's caches."""

import os
from pathlib import Path

from hybridserve import console
from hybridserve.buffers import size_of
from hybridserve.cache.transfers import CHUNK
from hybridserve.console import log
from hybridserve.models import checkpoint, fingerprint
from hybridserve.models.config import ModelConfig
from hybridserve.options import DEFAULT_HICACHE_RATIO, EngineOptions
from hybridserve.runner import memory
from hybridserve.runner.assembly import formats_for
from hybridserve.runner.device import cache_folder
from hybridserve.runner.mover import Mover
from hybridserve.runner.runner import Runner
from hybridserve.tiers.keys import identity
from hybridserve.tiers.stores import Store, open_store
from hybridserve.tiers.tiers import Tiers

GB = 10**9


def connect(options: EngineOptions) -> Store | None:
    """Comes before the weights load, so that what cannot work is refused at once."""
    if options.hicache_size:
        _require_memory(int(options.hicache_size * GB), "hicache_size")
    if options.hicache_storage is None:
        return None
    size = int(options.hicache_storage_size * GB)
    return open_store(os.fspath(options.hicache_storage), size=size, timeout=options.hicache_timeout)


def build_tiers(
    runner: Runner, folder: Path, config: ModelConfig, options: EngineOptions, store: Store | None
) -> Tiers:
    host_bytes, owners = (
        _host_bytes(runner, options),
        [b"target", b"drafter"][: 1 + bool(options.speculation)],
    )
    if store is not None:
        owners = _identities(folder, config, options)
    mover = Mover(runner.executor)
    chunk_bytes = sum(map(size_of, mover.forms(CHUNK, state=False)))
    kept = [f"{console.size(host_bytes)} of host memory"] * bool(host_bytes) + ([store.name] if store else [])
    log.info("tiers: " + ", then ".join(kept))
    return Tiers(
        mover,
        owners,
        store,
        host_bytes=host_bytes,
        page_size=options.block_size,
        stateless=not runner.sizes.num_slots,
        tokens_per_step=CHUNK * max(memory.STAGING_BYTES // max(chunk_bytes, 1), 2),
        timeout=options.hicache_timeout,
    )


def _host_bytes(runner: Runner, options: EngineOptions) -> int:
    if options.hicache_size or (options.hicache_size == 0 and options.hicache_ratio is None):
        return int(options.hicache_size * GB)
    units, sizes = memory.unit_bytes(runner.model), runner.sizes
    on_devices = (sizes.num_pages * units.page + sizes.num_slots * units.state) * runner.model.layout.devices
    if options.hicache_ratio is None:
        return min(int(DEFAULT_HICACHE_RATIO * on_devices), memory.host_bytes() // 2)
    return _require_memory(int(options.hicache_ratio * on_devices), "hicache_ratio")


def _require_memory(nbytes: int, option: str) -> int:
    if nbytes >= memory.host_bytes():
        raise ValueError(
            f"{option} asks for {nbytes / GB:.1f} GB, and this machine has {memory.host_bytes() / GB:.1f} GB."
        )
    return nbytes


def _identities(folder: Path, config: ModelConfig, options: EngineOptions) -> list[bytes]:
    """Of the target and the drafter. Neither depends on the mesh, the page size or the number of drafts."""
    formats, dummy = formats_for(config, options), options.load_format == "dummy"

    def of_checkpoint(own: Path) -> list[str]:
        receipts = cache_folder() / "fingerprints"
        return [
            fingerprint.of_config(own),
            f"dummy {options.seed}" if dummy else fingerprint.of_weights(own, receipts),
        ]

    target = {
        "checkpoint": of_checkpoint(folder),
        "dtypes": [formats.dtype, formats.kv_dtype, formats.state_dtype],
        "quantisation": formats.quantisation and formats.quantisation.dtype,
    }
    if (speculation := options.speculation) is None:
        return [identity(target)]
    own = (
        of_checkpoint(checkpoint.locate(speculation.model, weights=not dummy)) if speculation.model else None
    )
    return [identity(target), identity(target | {"drafter": speculation.method, "drafter's checkpoint": own})]
