"""Exact, fast probabilities of text under causal and masked language models.

The names in `__all__` are the public interface. Every submodule but `nn` is private, and so is the constructor
of a class that a function returns.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from logprobe.errors import LogprobeError, LogprobeWarning
from logprobe.version import __version__

if TYPE_CHECKING:
    from logprobe import nn
    from logprobe.analysis.compare import compare
    from logprobe.analysis.generate import Generation, generate, logits_processor
    from logprobe.analysis.head_bias import head_bias
    from logprobe.analysis.pairs import Pairs, pairs
    from logprobe.analysis.predict import predict
    from logprobe.analysis.sweep import Sweep, sweep
    from logprobe.analysis.temperature import TemperatureFit, fit_temperature
    from logprobe.analysis.unigrams import unigrams
    from logprobe.corpus.score import score_corpus
    from logprobe.leaks.audit import audit
    from logprobe.leaks.report import Audit
    from logprobe.models.loading import load
    from logprobe.models.model import Model
    from logprobe.models.unigrams import Unigrams
    from logprobe.results.calibration import Calibration, fit_length
    from logprobe.results.comparison import Comparison
    from logprobe.results.head_bias import HeadBias
    from logprobe.results.jacobian import Jacobian, jacobian, jacobian_matrix
    from logprobe.results.scores import Scores, open
    from logprobe.scoring.score import score
    from logprobe.text.read import read
    from logprobe.text.texts import Texts
    from logprobe.training.train import train

__all__ = [
    "Audit",
    "Calibration",
    "Comparison",
    "Generation",
    "HeadBias",
    "Jacobian",
    "LogprobeError",
    "LogprobeWarning",
    "Model",
    "Pairs",
    "Scores",
    "Sweep",
    "TemperatureFit",
    "Texts",
    "Unigrams",
    "__version__",
    "audit",
    "compare",
    "fit_length",
    "fit_temperature",
    "generate",
    "head_bias",
    "jacobian",
    "jacobian_matrix",
    "load",
    "logits_processor",
    "nn",
    "open",
    "pairs",
    "predict",
    "read",
    "score",
    "score_corpus",
    "sweep",
    "train",
    "unigrams",
]

# Imported on first use, because torch takes seconds to import.
_HOMES = {
    "Audit": "leaks.report",
    "Calibration": "results.calibration",
    "Comparison": "results.comparison",
    "Generation": "analysis.generate",
    "HeadBias": "results.head_bias",
    "Jacobian": "results.jacobian",
    "Model": "models.model",
    "Pairs": "analysis.pairs",
    "Scores": "results.scores",
    "Sweep": "analysis.sweep",
    "TemperatureFit": "analysis.temperature",
    "Texts": "text.texts",
    "Unigrams": "models.unigrams",
    "audit": "leaks.audit",
    "compare": "analysis.compare",
    "fit_length": "results.calibration",
    "fit_temperature": "analysis.temperature",
    "generate": "analysis.generate",
    "head_bias": "analysis.head_bias",
    "jacobian": "results.jacobian",
    "jacobian_matrix": "results.jacobian",
    "load": "models.loading",
    "logits_processor": "analysis.generate",
    "nn": "nn",
    "open": "results.scores",
    "pairs": "analysis.pairs",
    "predict": "analysis.predict",
    "read": "text.read",
    "score": "scoring.score",
    "score_corpus": "corpus.score",
    "sweep": "analysis.sweep",
    "train": "training.train",
    "unigrams": "analysis.unigrams",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'logprobe' has no attribute {name!r}")
    home = import_module(f"logprobe.{_HOMES[name]}")
    return home if name == "nn" else getattr(home, name)


def __dir__() -> list[str]:
    return __all__
