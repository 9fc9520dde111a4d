"""The base of all measures. docs/extending.md shows how to add one."""

from typing import ClassVar

import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.engine.protocol import OutputLevel
from logprobe.scoring.job import Job, Tables


class Measure:
    """Something that is added to plain scores. The driver calls `prepare` before the model runs, and `add` after."""

    option: ClassVar[str]  # the name by which the user asks for it
    needs: ClassVar[OutputLevel] = "target"  # how much the back end must show
    needs_every_token: ClassVar[bool] = True

    def prepare(self, job: Job) -> Job:
        """Refuse what would fail after the run. Return the job, with whatever more it should read or record."""
        job.backend.require(self.option, self.needs)
        if self.needs_every_token and job.objective.sampling != "none":
            wording = f"{self.option} needs every token scored. Leave out mask_probability and the method random."
            raise LogprobeError(wording, kind="sampled tokens", option="mask_probability")
        return job

    def add(self, job: Job, tables: Tables) -> dict[str, float] | None:
        """Put the measure's columns into the tables of one batch. Return any sums that the summary needs."""
        return None


def scored_rows(tables: Tables, *columns: str) -> pd.DataFrame:
    """Return `text_id` and those columns, for the tokens that have a score."""
    return tables["tokens"][["text_id", *columns]].dropna(subset="logprob")
