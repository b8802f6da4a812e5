"""Lays out a cache of a given size for a model, as the engine would on a GPU."""

from hybridserve.options import DEFAULT_HICACHE_RATIO, EngineOptions
from hybridserve.setup import memory
from hybridserve.setup.model import abstract_model
from hybridserve.setup.tiers import GB
from hybridserve.tools.bench.replay.driver import Cache
from hybridserve.tools.bench.replay.trace import WorkingSet
from hybridserve.tools.plan.fit import find_config

_PLATFORM = "gpu"
_MOST_GROWTHS = 50


class ModelCaches:
    """The caches that a model can have with some options. Only its config is read."""

    def __init__(self, name: str, options: EngineOptions) -> None:
        config = find_config(name, options)
        self.name, self.options = name, options
        self._model = abstract_model(config, options)
        self._sizes = memory.sizes_without_pools(self._model, config, options, _PLATFORM)
        self.units = memory.unit_bytes(self._model, _PLATFORM)
        if not self.units.page:
            raise ValueError(f"--trace compares caches of attention's pages, and {name} has no attention.")

    @property
    def context_length(self) -> int:
        return self._sizes.max_length

    def bytes_for(self, needed: WorkingSet) -> int:
        return needed.tokens * self.units.page // self._sizes.page_size + needed.states * self.units.state

    def tokens_in(self, nbytes: int) -> int:
        """How many tokens' pages would fit, with no states."""
        return nbytes * self._sizes.page_size // self.units.page

    def host_bytes(self, budget: int) -> int:
        """The host tier that the options ask for, behind a cache of `budget` bytes."""
        options = self.options
        if options.hicache_size or not options.tiered:
            return int((options.hicache_size or 0) * GB)
        return int((options.hicache_ratio or DEFAULT_HICACHE_RATIO) * budget)

    def holds(self, budget: int, length: int) -> bool:
        """Whether a cache of `budget` bytes can run a request of `length` tokens."""
        try:
            return self.cache(budget).layout.longest_sequence >= length
        except ValueError:  # it could run none
            return False

    def least_for(self, length: int) -> int:
        """The smallest cache that can run a request of `length` tokens, to a tenth."""
        budget = self.bytes_for(WorkingSet(length, 1))
        for _ in range(_MOST_GROWTHS):
            if self.holds(budget, length):
                return budget
            budget += budget // 10
        raise ValueError(f"No cache of {self.name} can hold a request of {length:,} tokens.")

    def cache(self, budget: int, host_bytes: int = 0) -> Cache:
        sizes = memory.with_pools(self._model, self._sizes, _PLATFORM, budget)
        return Cache(memory.cache_layout(self._model, sizes), host_bytes, self.units)
