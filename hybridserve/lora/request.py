"""Names the LoRA adapter that a request is answered with."""

import dataclasses
import os

from hybridserve.utils import checks


@dataclasses.dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter, as in vLLM. The constructor raises `ValueError` for a bad value."""

    lora_name: str
    lora_int_id: int
    """A number from 1 up."""
    lora_path: str | os.PathLike[str]
    """A folder that PEFT saved, or a hub name. The constructor makes it a string."""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Neither has an effect. A folder that has changed is always read again."""

    def __post_init__(self) -> None:
        if not (isinstance(self.lora_name, str) and self.lora_name):
            raise ValueError(f"lora_name must be a non-empty string, not {self.lora_name!r}.")
        object.__setattr__(self, "lora_int_id", checks.integer("lora_int_id", self.lora_int_id, low=1))
        path = os.fspath(self.lora_path) if isinstance(self.lora_path, os.PathLike) else self.lora_path
        if not (isinstance(path, str) and path):
            raise ValueError(f"lora_path must be a folder or a hub name, not {self.lora_path!r}.")
        object.__setattr__(self, "lora_path", path)
