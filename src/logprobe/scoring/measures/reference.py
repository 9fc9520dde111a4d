"""Measures that set a model against a second one."""

from dataclasses import asdict, dataclass, replace

import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.engine.plans.trees import common_packing
from logprobe.engine.protocol import Backend
from logprobe.results.display.terminal import progress_bar
from logprobe.scoring.in_step import are_kin, started_like, why_not_in_step
from logprobe.scoring.job import Job, Measure, Summary, Tables, prepare
from logprobe.scoring.measures.detection import scored
from logprobe.scoring.objectives.kinds import sees_ahead


@dataclass(frozen=True)
class _WithReference(Measure):
    reference: Backend

    def check(self, job: Job) -> None:
        super().check(job)
        self.reference.require(self.option, self.needs)
        if sees_ahead(self.reference) != job.objective.sees_ahead:
            raise LogprobeError(
                f"The reference {self.reference.name} is {self.reference.kind}, and the model is {job.backend.kind}. "
                "Use two of one kind."
            )

    def prepared(self, job: Job) -> Job:
        settings = {"reference": self.reference.name, "reference_identity": asdict(self.reference.identity())}
        return replace(job, settings=job.settings | settings)

    def _its_job(self, job: Job, window: int | None) -> Job:
        options = replace(job.asked, window=window, entropy=False, rank=False, top_k=0, word_boundary=False)
        own = prepare(
            started_like(job.backend.vocabulary, self.reference),
            replace(job.passages, source=None),
            options,
            quiet=True,
        )
        if own.passages.texts != job.passages.texts:
            raise LogprobeError(
                f"The chat template or tokenizer of {self.reference.name} writes the texts in other words. "
                "Give both models one tokenizer."
            )
        return own


class LogRatio(_WithReference):
    """Moore & Lewis (2010)."""

    option = "log_ratio"

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        texts = tables["texts"]
        if job.objective.reference is not None:  # it has run in step
            theirs = scored(tables, "logprob", "logprob_reference").groupby("text_id").logprob_reference.sum()
            ratio = texts.logprob - theirs
        else:
            with progress_bar(f"Scoring with {self.reference.name}", progress) as report:
                own = self._its_job(job, job.asked.window)
                other, _ = own.run(report)
            ratio = _difference(tables, other)
            if own.backend.vocabulary.fingerprint != job.backend.vocabulary.fingerprint:
                texts["n_unknown_reference"] = own.n_unknown
        texts["log_ratio"] = ratio
        texts["log_ratio_per_byte"] = texts.log_ratio / texts.n_bytes


class Binoculars(_WithReference):
    """Hans et al. (2024). The reference is their observer, and the model their performer."""

    option = "binoculars"
    needs = "distribution"

    def prepared(self, job: Job) -> Job:
        other = self._its_job(job, min(job.objective.window, self.reference.context_length or job.objective.window))
        reason = why_not_in_step(job, other) if are_kin(job.backend, self.reference) else "it has other tokens."
        if reason:
            raise LogprobeError(
                f"binoculars feeds both models the same, but can't with {self.reference.name}: {reason}"
            )
        packing = common_packing([job.objective.packing, other.objective.packing])
        return replace(
            super().prepared(job), objective=replace(job.objective, reference=other.backend, packing=packing)
        )

    def add(self, job: Job, tables: Tables, summary: Summary, progress: bool | None) -> None:
        sums = scored(tables, "logprob", "cross_entropy_reference").groupby("text_id").sum()
        tables["texts"]["binoculars"] = -sums.logprob / sums.cross_entropy_reference


def _difference(tables: Tables, other: Tables) -> pd.Series:
    """Where a token has no score, as the first may lack, it is taken over what both models have scored."""
    texts = tables["texts"]
    is_partial = (texts.n_scored < texts.n_tokens) | (other["texts"].n_scored < other["texts"].n_tokens)
    is_cut_alike = tables["tokens"][["text_id", "end"]].equals(other["tokens"][["text_id", "end"]])
    unit = "tokens" if is_cut_alike else "words"
    shared = (tables[unit].logprob - other[unit].logprob).groupby(tables[unit].text_id).sum(min_count=1)
    return (texts.logprob - other["texts"].logprob).mask(is_partial, shared.reindex(texts.index))
