"""A model that is yet to be loaded."""

from dataclasses import dataclass
from typing import Any

from logprobe.core.errors import LogprobeError


@dataclass(frozen=True)
class Stored:
    """The arguments of `logprobe.load`."""

    model: str
    tokenizer: Any = None
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    context_length: int | None = None
    name: str | None = None

    def refuse(self, what: str, *options: str) -> None:
        for option in options:
            if getattr(self, option) is not None:
                raise LogprobeError(f"{what} takes no {option}=. Leave it out.")
