"""A measure that the user wrote: a function from a text's tokens to a number."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.scoring.job import Job, Measure, Summary, Tables


@dataclass(frozen=True)
class OwnMeasure(Measure):
    option = "measures"
    function: Callable[[pd.DataFrame], float]

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def check(self, job: Job) -> None:
        super().check(job)
        if not self.name.isidentifier() or job.settings["measures"].count(self.name) > 1:
            raise self._misnamed()

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        if self.name in tables["texts"]:
            raise self._misnamed()
        values = np.full(len(tables["texts"]), np.nan)
        for text_id, tokens in tables["tokens"].dropna(subset="logprob").groupby("text_id"):
            value = self.function(tokens)
            if not isinstance(value, Real | np.bool_ | None):
                raise LogprobeError(f"The measure {self.name!r} returned a {type(value).__name__}. Return one number.")
            values[text_id] = np.nan if value is None else value
        tables["texts"][self.name] = values

    def _misnamed(self) -> LogprobeError:
        return LogprobeError(f"A measure's column is named after its function. Call {self.name!r} something else.")
