"""What `score` can add to plain scores: measures, and a scaled bias. `stream` and `score_corpus` take the same."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from logprobe.analyses.calibration.calibration import Calibration, LengthAdjustment, as_calibration
from logprobe.engine.identity import digest_of
from logprobe.engine.protocol import Backend
from logprobe.scoring.job import Job, Measure
from logprobe.scoring.measures.frequency import Frequency
from logprobe.scoring.measures.gain import ContextGain
from logprobe.scoring.measures.jacobian import JacobianAdjustment
from logprobe.scoring.measures.layers import AskedLayers, Layers
from logprobe.scoring.measures.named import MIN_K_SHARE, Chosen
from logprobe.scoring.measures.unigrams import Unigrams

if TYPE_CHECKING:
    from logprobe.analyses.bias.steering import BiasLike


@dataclass(frozen=True)
class Additions:
    chosen: Chosen = Chosen((), MIN_K_SHARE)  # noqa: RUF009, it is frozen
    context_gain: bool = False
    calibration: Calibration | None = None
    unigrams: Unigrams | None = None
    jacobian: bool = False
    layers: AskedLayers | None = None
    bias: "BiasLike" = None
    bias_scale: float = 1.0

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Additions":
        """Out of a public function's arguments. They are checked as far as that needs no model."""
        has_reference = arguments.get("reference") is not None
        chosen = Chosen.checked(arguments.get("measures"), has_reference, arguments.get("min_k_share", MIN_K_SHARE))
        calibration = arguments.get("calibration")
        plain = ("context_gain", "unigrams", "jacobian", "layers", "bias", "bias_scale")
        given = {name: arguments[name] for name in plain if name in arguments}
        return cls(chosen, calibration=None if calibration is None else as_calibration(calibration), **given)

    @property
    def needs_context(self) -> bool:
        return self.context_gain or "ifd" in self.chosen.asked

    def applied(self, job: Job) -> Job:
        job = self.chosen.recorded(job)
        job = job.on(job.backend, {"context_gain": self.context_gain})
        if self.bias is None and self.bias_scale == 1:
            return job
        job.backend.require("bias_scale", "states")
        from logprobe.analyses.bias.steering import steer  # which needs torch

        return job.on(*steer(job.backend, self.bias, self.bias_scale))

    def measures(self, reference: Backend | None) -> list[Measure]:
        added: list[Measure] = []
        if self.context_gain:
            added.append(ContextGain())
        if self.calibration is not None:
            added.append(LengthAdjustment(self.calibration))
        if self.unigrams is not None:
            added.append(Frequency(self.unigrams))
        if self.jacobian:
            added.append(JacobianAdjustment())
        if self.layers is not None:
            added.append(Layers(self.layers))
        return added + self.chosen.on(reference)

    def record(self) -> dict[str, Any]:
        """What tells these from others, as JSON can hold it."""
        calibration = self.calibration
        return {
            "measures": self.chosen.names,
            "min_k_share": self.chosen.min_k_share,
            "context_gain": bool(self.context_gain),
            "calibration": None if calibration is None else digest_of([calibration.summary, calibration.settings])[:16],
            "unigrams": None if self.unigrams is None else hashlib.sha256(self.unigrams.counts.data).hexdigest()[:16],
            "jacobian": bool(self.jacobian),
        }
