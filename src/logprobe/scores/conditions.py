"""What two runs must share for their scores to be set side by side."""

from typing import Any

from logprobe.errors import LogprobeError

_OPTIONS = ("model", "fingerprint", "kind", "dtype", "method", "window", "stride", "bos", "eos", "temperature", "chat")


def conditions_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's settings that change what a token costs."""
    from_columns = "one for each text" if settings.get("input", {}).get("context_column") else None
    return {name: settings.get(name) for name in _OPTIONS} | {
        "context": settings["context"] or from_columns,
        "joiner": settings.get("joiner"),
        "bias": settings.get("bias"),
        "bias_source": settings.get("bias_source"),
        "bias_scale": settings.get("bias_scale", 1.0),
    }


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """In words, or "" if there are none. Weights tell which model it is: one can have two names, and a name two."""
    changed = [name for name in before if name != "model" and before[name] != now.get(name)]
    if "fingerprint" in changed and "dtype" not in changed:
        if before["model"] == now["model"]:
            return f"the weights or the tokenizer of {now['model']} have changed"
        changed = ["model"]
    return "; ".join(
        f"{name} was {before[name]!r:.80} and is {now.get(name)!r:.80}" for name in changed if name != "fingerprint"
    )


def require_whole(settings: dict[str, Any], what: str) -> None:
    if settings["method"] == "random" or (settings["mask_probability"] or 1) < 1:
        raise LogprobeError(f"{what} needs every token scored. Leave out mask_probability and the method random.")
