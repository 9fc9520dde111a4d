"""What a run's settings say of how its scores may be used."""

from typing import Any

from logprobe.core.errors import LogprobeError


def is_pseudo(settings: dict[str, Any]) -> bool:
    """Whether predictions rested on later tokens too, so that the scores are no true likelihood."""
    return bool(settings["kind"] == "masked")


def perplexity_name(settings: dict[str, Any]) -> str:
    return "pseudo-perplexity" if is_pseudo(settings) else "perplexity"


def require_whole(settings: dict[str, Any], what: str) -> None:
    if settings["method"] == "random" or (settings["mask_probability"] or 1) < 1:
        raise LogprobeError(f"{what} needs every token scored. Leave out mask_probability and the method random.")


def run_names(settings: list[dict[str, Any]]) -> list[str]:
    """Each model's name, with what tells it from others of that name, and its dtype if they are not all alike."""

    def differ(runs: list[dict[str, Any]], key: str) -> bool:
        return len({run.get(key) for run in runs}) > 1

    names = []
    for own in settings:
        twins = [other for other in settings if other["model"] == own["model"]]
        details = [own["dtype"]] if differ(settings, "dtype") else []
        for key in ("revision", "temperature", "window", "bias_scale", "word_boundary"):
            if differ(twins, key):
                shown = str(own.get(key))
                details.append(f"{key} {shown[:8] if key == 'revision' else shown}")
        suffix = f" ({', '.join(details)})" if details else ""
        names.append(own["model"] + suffix)
    return [name if names.count(name) == 1 else f"{name} #{i + 1}" for i, name in enumerate(names)]
