"""The record of a run, in plain values that JSON can hold."""

import platform
from dataclasses import asdict
from typing import Any

from logprobe.engine.identity import digest_of
from logprobe.engine.protocol import Backend, dtype_name
from logprobe.inputs.tokens.chat_template import DATE
from logprobe.scoring.objectives.objective import Objective
from logprobe.version import __version__

UNSTEERED = {"bias": None, "bias_scale": 1.0, "bias_source": None}


def model_settings(backend: Backend) -> dict[str, Any]:
    tokenizer = backend.vocabulary.tokenizer
    released = backend.released_identity("settings")
    libraries = backend.settings()["versions"]
    return {
        "model": backend.name,
        "source": backend.source,
        "revision": backend.revision,
        "tokenizer": tokenizer.name_or_path or type(tokenizer).__name__,
        "identity": asdict(backend.identity()),
        "fingerprint": {"weights": released.weights, "vocabulary": released.tokenizer},
        "kind": backend.kind,
        "context_length": backend.context_length,
        "context_length_source": backend.context_source,
        "dtype": dtype_name(backend.dtype),
        "device": str(backend.device),
        "versions": {"logprobe": __version__, **libraries, "python": platform.python_version()},
    }


def settings_of(objective: Objective) -> dict[str, Any]:
    of_engine = {name: value for name, value in objective.backend.settings().items() if name != "versions"}
    return {
        **model_settings(objective.backend),
        **asdict(objective.options),
        **objective.settings(),
        **of_engine,
        **UNSTEERED,
        "context_gain": False,
    }


def template_settings(backend: Backend) -> dict[str, Any]:
    template = backend.vocabulary.tokenizer.chat_template
    return {"chat_template": digest_of(template)[:16], "template_date": DATE.date().isoformat()}


def for_tooltips(backend: Backend, top_k: int) -> dict[str, Any]:
    """The options whose results a page shows for a token, as far as the back end can give them."""
    abilities = backend.abilities
    options: dict[str, Any] = {"entropy": True, "rank": True} if abilities.has("distribution") else {}
    return options | ({"top_k": min(top_k, abilities.max_top_k or top_k)} if abilities.has("top") else {})
