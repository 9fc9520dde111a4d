"""Exact, fast probabilities of text under causal and masked language models.

The names in `__all__` are the public interface. Every submodule but `nn` is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from logprobe.errors import LogprobeError, LogprobeWarning
from logprobe.version import __version__

if TYPE_CHECKING:
    from logprobe import nn
    from logprobe.analysis.pairs import Pairs, pairs
    from logprobe.analysis.predict import predict
    from logprobe.leaks.audit import audit
    from logprobe.leaks.report import Audit
    from logprobe.models.loading import load
    from logprobe.models.model import Model
    from logprobe.results.scores import Scores, open
    from logprobe.scoring.score import score
    from logprobe.text.read import read
    from logprobe.text.texts import Texts
    from logprobe.training.train import train

__all__ = [
    "Audit",
    "LogprobeError",
    "LogprobeWarning",
    "Model",
    "Pairs",
    "Scores",
    "Texts",
    "__version__",
    "audit",
    "load",
    "nn",
    "open",
    "pairs",
    "predict",
    "read",
    "score",
    "train",
]

# Imported on first use, because torch takes seconds to import.
_HOMES = {
    "Audit": "leaks.report",
    "Model": "models.model",
    "Pairs": "analysis.pairs",
    "Scores": "results.scores",
    "Texts": "text.texts",
    "audit": "leaks.audit",
    "load": "models.loading",
    "nn": "nn",
    "open": "results.scores",
    "pairs": "analysis.pairs",
    "predict": "analysis.predict",
    "read": "text.read",
    "score": "scoring.score",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'logprobe' has no attribute {name!r}")
    home = import_module(f"logprobe.{_HOMES[name]}")
    return home if name == "nn" else getattr(home, name)


def __dir__() -> list[str]:
    return __all__
