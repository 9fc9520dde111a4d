"""Turn the options that add to plain scores into measures, for `score`, `stream` and `score_corpus`."""

import hashlib
from dataclasses import dataclass
from typing import Any

from logprobe.analyses.calibration.calibration import LengthAdjustment, as_calibration
from logprobe.engine.identity import digest_of
from logprobe.engine.protocol import Backend
from logprobe.scoring.job import Job, Measure
from logprobe.scoring.measures.confidence import Confidence
from logprobe.scoring.measures.contrasts import Binoculars, ContextGain, Ifd, LogRatio
from logprobe.scoring.measures.detection import FastDetect, MinK, MinKPlus, Uid, UserMeasure, Zlib
from logprobe.scoring.measures.frequency import Frequency
from logprobe.scoring.measures.jacobian import JacobianAdjustment
from logprobe.scoring.measures.layers import Layers
from logprobe.scoring.options import AdditionOptions


def measures_for(additions: AdditionOptions, reference: Backend | None) -> list[Measure]:
    """Return the measures in the order of their columns. `reference` is the loaded `additions.reference`."""
    measures: list[Measure] = []
    if additions.bias is not None or additions.bias_scale != 1:
        measures.append(ScaledBias(additions.bias, additions.bias_scale))
    if additions.context_gain:
        measures.append(ContextGain())
    if additions.calibration is not None:
        measures.append(LengthAdjustment(as_calibration(additions.calibration)))
    if additions.unigrams is not None:
        measures.append(Frequency(additions.unigrams))
    if additions.jacobian:
        measures.append(JacobianAdjustment())
    if additions.layers is not None:
        measures.append(Layers(additions.layers))
    if additions.measures:
        named = _named_measures(additions.min_k_share, reference)
        measures.append(_RecordNames(_column_names(additions), additions.min_k_share))
        measures += [named[each] if isinstance(each, str) else UserMeasure(each) for each in additions.measures]
    return measures


def _named_measures(min_k_share: float, reference: Backend | None) -> dict[str, Measure]:
    """Return the measure for each of `MEASURE_NAMES`, less those that need a reference if there is none."""
    measures = [MinK(min_k_share), MinKPlus(min_k_share), Zlib(), FastDetect(), Ifd(), Uid(), Confidence()]
    if reference is not None:
        measures += [Binoculars(reference), LogRatio(reference)]
    return {each.option: each for each in measures}


def record_of(additions: AdditionOptions) -> dict[str, Any]:
    """Return what tells these measures from others, in values that JSON can hold."""
    calibration = None if additions.calibration is None else as_calibration(additions.calibration)
    unigrams = additions.unigrams
    return {
        "measures": _column_names(additions),
        "min_k_share": additions.min_k_share,
        "context_gain": additions.context_gain,
        "calibration": None if calibration is None else digest_of([calibration.summary, calibration.settings])[:16],
        "unigrams": None if unigrams is None else hashlib.sha256(unigrams.counts.data).hexdigest()[:16],
        "jacobian": additions.jacobian,
    }


def _column_names(additions: AdditionOptions) -> list[str]:
    return [each if isinstance(each, str) else UserMeasure(each).name for each in additions.measures]


@dataclass(frozen=True)
class ScaledBias(Measure):
    """Scale one of the head's biases for the run. It adds no column, and changes them all."""

    option = "bias_scale"
    needs = "states"
    needs_every_token = False
    bias: Any  # what `steer` takes
    scale: float

    def prepare(self, job: Job) -> Job:
        job = super().prepare(job)
        from logprobe.analyses.bias.biases import steer  # which needs torch

        backend, settings = steer(job.backend, self.bias, self.scale)
        return job.with_objective(backend=backend).with_settings(**settings)


@dataclass(frozen=True)
class _RecordNames(Measure):
    """Record in the settings which columns `measures=` has added."""

    names: list[str]
    min_k_share: float

    def prepare(self, job: Job) -> Job:
        share = {"min_k_share": self.min_k_share} if {"min_k", "min_k_plus"} & set(self.names) else {}
        return job.with_settings(measures=self.names, **share)
