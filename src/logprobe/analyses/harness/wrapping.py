"""`logprobe.harness_model`, which can be imported though the harness is not installed."""

from typing import Any

from logprobe.core.errors import optional_module
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.engine.protocol import Model


def harness_model(model: ModelLike) -> Any:
    """Return the model as lm-evaluation-harness takes one, as in `lm_eval.simple_evaluate(model=…, tasks=[…])`.

    It answers every task that asks for log-likelihoods, and none that asks for generated text.
    """
    optional_module("lm_eval", "harness", "harness_model")
    from logprobe.analyses.harness.model import HarnessModel

    return HarnessModel(Model(as_backend(model)))
