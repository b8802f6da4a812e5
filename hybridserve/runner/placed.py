"""An image in a prompt, as the scheduler and the executor know it."""

import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the scheduler imports no NumPy
    from hybridserve.text.images.preprocessing import Picture


@dataclasses.dataclass(frozen=True)
class PlacedImage:
    start: int
    """The position of its first token."""
    rows: int
    columns: int
    """Of tokens."""
    placeholder: int
    """The id of each of its tokens."""
    stand_in: int
    """What the caches see in place of that id."""
    picture: "Picture"
    salt: str | None = None
    """Its request's."""

    @property
    def identity(self) -> tuple[int, str | None]:
        """Salts share no vectors, or skipping the tower would reveal that another had sent the image."""
        return self.stand_in, self.salt

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def shift(self) -> int:
        """What it adds to the rotary positions after it: it takes only as many as its longer side."""
        return max(self.rows, self.columns) - self.rows * self.columns
