"""A model that is yet to be loaded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stored:
    """The arguments of `logprobe.load`."""

    model: str
    tokenizer: str | None = None
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    context_length: int | None = None
    name: str | None = None
