"""The measures that `measures=` asks for, by name or as a function."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.core.options import one_of, share
from logprobe.engine.protocol import Backend
from logprobe.scoring.job import Job, Measure
from logprobe.scoring.measures.detection import FastDetect, MinK, MinKPlus, Uid, Zlib
from logprobe.scoring.measures.gain import Ifd
from logprobe.scoring.measures.own import OwnMeasure
from logprobe.scoring.measures.reference import Binoculars, LogRatio

Asked = str | Callable[[pd.DataFrame], float]
AskedMeasures = Asked | Iterable[Asked] | None

MIN_K_SHARE = 0.2
_WITH_REFERENCE = ("binoculars", "log_ratio")
NAMES = ("min_k", "min_k_plus", "zlib", "fast_detect", *_WITH_REFERENCE, "ifd", "uid")


@dataclass(frozen=True)
class Chosen:
    """What the user asked for, checked before any model is loaded."""

    asked: tuple[Asked, ...]
    min_k_share: float

    @classmethod
    def checked(cls, measures: AskedMeasures, has_reference: bool, min_k_share: float = MIN_K_SHARE) -> "Chosen":
        if isinstance(measures, str):
            measures = measures.replace(",", " ").split()
        asked = list(measures) if isinstance(measures, Iterable) else [measures] * (measures is not None)
        names = [each.replace("-", "_") if isinstance(each, str) else each for each in asked]
        chosen = cls(tuple(dict.fromkeys(map(_known, names))), share("min_k_share", min_k_share))
        needing = [name for name in _WITH_REFERENCE if name in chosen.asked]
        if needing and not has_reference:
            raise LogprobeError(f"The measure {needing[0]!r} needs a second model. Name it with reference=.")
        if has_reference and not needing:
            raise LogprobeError("reference is for the measures 'log_ratio' and 'binoculars'. Name one with measures=.")
        return chosen

    def on(self, reference: Backend | None) -> list[Measure]:
        makers: dict[str, Callable[[], Measure]] = {
            "min_k": partial(MinK, self.min_k_share),
            "min_k_plus": partial(MinKPlus, self.min_k_share),
            "zlib": Zlib,
            "fast_detect": FastDetect,
            "ifd": Ifd,
            "uid": Uid,
        }
        if reference is not None:
            makers |= {"binoculars": partial(Binoculars, reference), "log_ratio": partial(LogRatio, reference)}
        return [makers[each]() if isinstance(each, str) else OwnMeasure(each) for each in self.asked]

    @property
    def names(self) -> list[str]:
        return [each if isinstance(each, str) else OwnMeasure(each).name for each in self.asked]

    def recorded(self, job: Job) -> Job:
        """With the columns' names in its settings."""
        settings: dict[str, object] = {"measures": self.names}
        if {"min_k", "min_k_plus"} & set(self.names):
            settings["min_k_share"] = self.min_k_share
        return replace(job, settings=job.settings | settings)


def _known(asked: object) -> Asked:
    return asked if callable(asked) else str(one_of("measures", asked, NAMES))
