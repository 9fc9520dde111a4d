"""What a run's settings say of how its scores may be used."""

from typing import Any

from logprobe.errors import LogprobeError


def is_pseudo(settings: dict[str, Any]) -> bool:
    """Whether predictions rested on later tokens too, so that the scores are no true likelihood."""
    return bool(settings["kind"] == "masked")


def perplexity_name(settings: dict[str, Any]) -> str:
    return "pseudo-perplexity" if is_pseudo(settings) else "perplexity"


def require_whole(settings: dict[str, Any], what: str) -> None:
    if settings["method"] == "random" or (settings["mask_probability"] or 1) < 1:
        raise LogprobeError(f"{what} needs every token scored. Leave out mask_probability and the method random.")
