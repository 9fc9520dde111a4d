"""What scores must share with a calibration's reference."""

from typing import Any

from logprobe.engine.identity import changed_identity, changed_values

_MODEL = ("model", "identity", "fingerprint")
_OPTIONS = ("kind", "dtype", "method", "window", "stride", "bos", "start_token", "eos", "temperature", "chat")


def conditions_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's settings that change what a token costs."""
    from_columns = "one for each text" if settings.get("input", {}).get("context_column") else None
    return {name: settings.get(name) for name in (*_MODEL, *_OPTIONS)} | {
        "align": settings.get("align", "start"),
        "markers": settings.get("markers", False),
        "context": settings["context"] or from_columns,
        "start_token_source": settings.get("start_token_source"),
        "joiner": settings.get("joiner"),
        "bias": settings.get("bias"),
        "bias_source": settings.get("bias_source"),
        "bias_scale": settings.get("bias_scale", 1.0),
    }


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """In words, or "" if there are none. Another dtype gives other weights, which then needn't be mentioned."""
    changes = changed_values({name: before[name] for name in before if name not in _MODEL}, now)
    if "start_token" not in before and now["kind"] == "causal" and now["start_token_source"] == "tokenizer":
        changes.append(f"a text now starts with {now['start_token']}, as its tokenizer starts it")
    if before["dtype"] != now["dtype"]:
        return "; ".join(changes)
    if before.get("identity") and now["identity"]:
        old = before["identity"]
        new = now["identity"]
    else:
        old = _by_fingerprint(before)
        new = _by_fingerprint(now)
    return "; ".join(changed_identity(old, new, before["model"], now["model"]) or changes)


def _by_fingerprint(settings: dict[str, Any]) -> dict[str, Any]:
    """Files of the first release hold no more."""
    fingerprint = settings.get("fingerprint") or {}
    return {"weights": fingerprint.get("weights"), "tokenizer": fingerprint.get("vocabulary")}
