"""Cuts a prompt to `truncate_prompt_tokens`."""

import dataclasses

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.text.images.placeholders import ExpandedPrompt


@dataclasses.dataclass(frozen=True)
class Truncation:
    """How many of a prompt's tokens to keep, and from which side the others are dropped."""

    length: int
    side: str
    spared: tuple[int, int] = (0, 0)
    """How many tokens the tokenizer adds before a text and after it, such as BOS. They stay if they fit."""

    def cut(self, prompt: ExpandedPrompt) -> ExpandedPrompt:
        """Cuts a prompt that is too long. Its hints go, since the chat's next turn is cut elsewhere."""
        tokens, (before, after) = prompt.tokens, self._ends
        dropped = len(tokens) - self.length
        start = before if self.side == "left" else self.length - after
        if any(image.start < start + dropped and image.end > start for image in prompt.images):
            raise cuts_an_image()
        shift = dropped if self.side == "left" else 0
        images = tuple(dataclasses.replace(image, start=image.start - shift) for image in prompt.images)
        return ExpandedPrompt(tokens[:start] + tokens[start + dropped :], images, SnapshotHints())

    def text_tokens(self, tokens: list[int]) -> list[int]:
        """Returns a cut prompt's tokens, without those that the tokenizer added."""
        before, after = self._ends
        return tokens[before : len(tokens) - after]

    @property
    def _ends(self) -> tuple[int, int]:
        return self.spared if sum(self.spared) <= self.length else (0, 0)


def cuts_an_image() -> ValueError:
    return ValueError("truncate_prompt_tokens would cut or drop an image; raise it, or send fewer images.")
