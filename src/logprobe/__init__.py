"""Exact, fast probabilities of text under causal and masked language models.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from logprobe.errors import LogprobeError, LogprobeWarning
from logprobe.version import __version__

if TYPE_CHECKING:
    from logprobe.analysis.pairs import Pairs, pairs
    from logprobe.analysis.predict import predict
    from logprobe.corpus.score import score_corpus
    from logprobe.models.loading import load
    from logprobe.models.model import Model
    from logprobe.results.scores import Scores, open
    from logprobe.scoring.score import score
    from logprobe.text.read import read
    from logprobe.text.texts import Texts

__all__ = [
    "LogprobeError",
    "LogprobeWarning",
    "Model",
    "Pairs",
    "Scores",
    "Texts",
    "__version__",
    "load",
    "open",
    "pairs",
    "predict",
    "read",
    "score",
    "score_corpus",
]

# Imported on first use, because torch takes seconds to import.
_HOMES = {
    "Model": "models.model",
    "Pairs": "analysis.pairs",
    "Scores": "results.scores",
    "Texts": "text.texts",
    "load": "models.loading",
    "open": "results.scores",
    "pairs": "analysis.pairs",
    "predict": "analysis.predict",
    "read": "text.read",
    "score": "scoring.score",
    "score_corpus": "corpus.score",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'logprobe' has no attribute {name!r}")
    return getattr(import_module(f"logprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
