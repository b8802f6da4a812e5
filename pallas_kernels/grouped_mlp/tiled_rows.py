"""How the GPU's kernels lay out the sorted rows. Sizing the cache needs this too."""

import dataclasses

from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import FEWEST_ROWS, MOST_ROWS
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile


@dataclasses.dataclass(frozen=True)
class TiledRows:
    """Each group's rows start a new tile, and are in their tokens' order. The shared expert's come first."""

    tokens: int
    chosen: int
    groups: int
    shared: bool
    most_rows: int = MOST_ROWS

    @property
    def tile(self) -> int:
        most = row_tile(self.tokens, 1, FEWEST_ROWS, self.most_rows)  # no group has more than all the tokens
        return row_tile(self.tokens * self.chosen, self.groups, FEWEST_ROWS, most)

    @property
    def shared_tiles(self) -> int:
        return self.shared * -(-self.tokens // self.tile)

    @property
    def count(self) -> int:
        """Enough for any routing, in which each group that has tokens may end in a nearly empty tile."""
        choices = self.tokens * min(self.chosen, self.groups)
        routed = (choices + min(self.groups, choices) * (self.tile - 1)) // self.tile
        return (self.shared_tiles + routed) * self.tile
