"""The options that add to plain scores. `ScoringOptions` has the others. This module imports nothing heavy."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import field_validator, model_validator

from logprobe.core.errors import LogprobeError
from logprobe.core.options import Options, one_of, option

if TYPE_CHECKING:
    import pandas as pd

MeasureLike = str | Callable[["pd.DataFrame"], float]
AskedMeasures = MeasureLike | Iterable[MeasureLike] | None

MIN_K_SHARE = 0.2
MEASURE_NAMES = ("min_k", "min_k_plus", "zlib", "fast_detect", "binoculars", "log_ratio", "ifd", "uid", "confidence")
_NEED_REFERENCE = ("binoculars", "log_ratio")
_MEASURES, _FAIR, _BIAS = "Measures", "Fair scores", "Head bias"


class AdditionOptions(Options):
    """The measures and the scaled bias that `score`, `stream` and `score_corpus` can add.

    Where Python takes an object, such as a `Calibration`, its flag takes a name or a path.
    """

    measures: Any = option(
        (), f"Add any of {', '.join(MEASURE_NAMES)}. Separate several by commas.", _MEASURES, flag_type=list[str] | None
    )
    reference: Any = option(None, "The second model of binoculars and log_ratio.", _MEASURES, flag_type=str | None)
    min_k_share: float = option(MIN_K_SHARE, "The share of tokens that min_k takes.", _MEASURES, gt=0, le=1)
    layers: Any = option(
        None, "Score each word at these layers, as in 0,6,12, or all.", _MEASURES, flag_type=str | None
    )
    context_gain: bool = option(False, "Add how many bits the context saves.", _MEASURES)
    calibration: Any = option(
        None, "A file from calibrate length: add adjusted perplexity and percentile.", _FAIR, flag_type=Path | None
    )
    unigrams: Any = option(None, "A corpus to count tokens in, for SLOR and NormLP.", _FAIR, flag_type=str | None)
    jacobian: bool = option(False, "Add the Jacobian adjustment. It is not fair to length: use --calibration.", _FAIR)
    bias: Any = option(
        None, "norm, dense, output, mean_hidden or frequency. By default the head's first.", _BIAS, flag_type=str | None
    )
    bias_scale: float = option(1.0, "1 is the untouched model, and 0 removes the bias.", _BIAS)

    @field_validator("measures", mode="before")
    @classmethod
    def _list_measures(cls, given: Any) -> tuple[MeasureLike, ...]:
        """Return a tuple of names and functions, given one or several. A string may hold several names."""
        if isinstance(given, str) or not isinstance(given, Iterable | None):
            given = [given]
        measures: list[Any] = []
        for each in () if given is None else given:
            measures += each.replace(",", " ").replace("-", "_").split() if isinstance(each, str) else [each]
        known = (each if callable(each) else one_of("measures", each, MEASURE_NAMES) for each in measures)
        return tuple(dict.fromkeys(known))

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        needing = [name for name in _NEED_REFERENCE if name in self.measures]
        if needing and self.reference is None:
            wording = f"The measure {needing[0]!r} needs a second model. Name it with reference=."
            raise LogprobeError(wording, kind="no reference", option="reference")
        if self.reference is not None and not needing:
            wording = "reference is for the measures 'log_ratio' and 'binoculars'. Name one with measures=."
            raise LogprobeError(wording, kind="unused reference", option="reference")
        return self

    @property
    def needs_context(self) -> bool:
        """Whether a measure scores each text both with its context and without."""
        return self.context_gain or "ifd" in self.measures
