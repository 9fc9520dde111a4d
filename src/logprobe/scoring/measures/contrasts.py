"""Measures that set the scores against a second run: one without the contexts, or one of a reference model."""

import math
from dataclasses import asdict, dataclass, replace

import pandas as pd

from logprobe.core.errors import LogprobeError, gathering_notes
from logprobe.engine.plans.causal import common_packing
from logprobe.engine.protocol import Backend
from logprobe.inputs.media import blanked
from logprobe.scoring.driver import score_job
from logprobe.scoring.in_step import share_vocabulary, start_alike, why_not_in_step
from logprobe.scoring.job import Job, Measure, Tables, scored_rows, tokenize
from logprobe.scoring.objectives import sees_ahead

_ONLY_LOGPROBS = {"entropy": False, "rank": False, "top_k": 0}


class ContextGain(Measure):
    """The bits that a context saves. Tokens get no figure, because a text is tokenized differently after a context."""

    option = "context_gain"

    def prepare(self, job: Job) -> Job:
        job = super().prepare(job)
        if job.documents.leads is None and job.documents.media is None:
            wording = "context_gain needs a context that is a string, an image or a recording. Give one."
            raise LogprobeError(wording, kind="no context", option="context_gain")
        source = job.documents.source
        if source and source.lists and source.lists.column not in source.roles.column and _has_more_context(job):
            raise LogprobeError(
                "context_gain would credit each of {passages!r} with what the rest of the context saves. To weigh "
                "passages beside a question, use logprobe attribute.",
                kind="shared context",
                option="context_gain",
                passages=source.lists.column,
            )
        return job.with_settings(context_gain=True)

    def add(self, job: Job, tables: Tables) -> dict[str, float]:
        alone = _score_without_context(job, tables)
        for name in alone.keys() - {"tokens"}:
            tables[name]["logprob_alone"] = alone[name].logprob
            tables[name]["gain_bits"] = (tables[name].logprob - alone[name].logprob) / math.log(2)
        texts = tables["texts"]
        by_text = tables["words"].groupby("text_id").gain_bits
        # Without a start token the first word has no score alone, so the words that have both are compared.
        is_partial = _is_partial(texts, alone["texts"])
        texts["gain_bits"] = texts.gain_bits.mask(is_partial, by_text.sum(min_count=1).reindex(texts.index))
        n_words = texts.n_words.mask(is_partial, by_text.count().reindex(texts.index)).where(texts.gain_bits.notna())
        texts["gain_bits_per_word"] = texts.gain_bits / n_words
        return {"gain_bits": float(texts.gain_bits.sum()), "gain_words": float(n_words.sum())}


def _has_more_context(job: Job) -> bool:
    """Return whether the context holds more than the cell of one column."""
    assert job.documents.source is not None
    roles = job.documents.source.roles
    return len(roles.context_column) + len(roles.template_names) + bool(job.settings.context) > 1


class Ifd(Measure):
    """Instruction-following difficulty, as Superfiltering defines it (Li et al. 2024)."""

    option = "ifd"

    def prepare(self, job: Job) -> Job:
        job = super().prepare(job)
        documents = job.documents
        if (documents.leads, documents.context_ids, documents.conversations, documents.media) == (None,) * 4:
            wording = "The measure 'ifd' needs a context or a conversation. Name one with context_column=."
            raise LogprobeError(wording, kind="no context", option="context_column")
        return job

    def add(self, job: Job, tables: Tables) -> None:
        tables["texts"]["ifd"] = tables["texts"].perplexity / _score_without_context(job, tables)["texts"].perplexity


def _score_without_context(job: Job, tables: Tables) -> Tables:
    """Score the same texts alone. A conversation's turns are then plain text.

    Where there are images or recordings, only those are taken away, and the words of a question stay.
    """
    options = job.objective.options.replace(**_ONLY_LOGPROBS)
    if job.documents.conversations is not None:
        options = options.replace(bos=None, eos=job.settings.eos)
    empty = [""] * len(job.texts)
    bare = replace(job.documents, leads=empty, contexts=empty, context_ids=None, conversations=None, source=None)
    if job.documents.media is not None:
        bare = replace(job.documents, media=blanked(job.documents.media, tables["texts"].get("language")), source=None)
    with gathering_notes():
        alone = tokenize(job.backend, bare, options, progress=job.progress)
    return score_job(alone, task="Scoring without context").tables


@dataclass(frozen=True)
class _WithReference(Measure):
    """A measure that needs a second model, of the same kind."""

    reference: Backend

    def prepare(self, job: Job) -> Job:
        job = super().prepare(job)
        self.reference.require(self.option, self.needs)
        if sees_ahead(self.reference) != job.objective.sees_ahead:
            raise LogprobeError(
                f"The reference {self.reference.name} is {self.reference.kind}, and the model is {job.backend.kind}. "
                "Use two of one kind.",
                kind="different kinds",
                option="reference",
            )
        return job.with_settings(reference=self.reference.name, reference_identity=asdict(self.reference.identity()))

    def _reference_job(self, job: Job, window: int | None) -> Job:
        """Tokenize the job's documents for the reference."""
        _, reference = start_alike([job.backend, self.reference])
        options = job.asked.replace(window=window, markers=job.settings.markers, word_boundary=False, **_ONLY_LOGPROBS)
        with gathering_notes():
            other = tokenize(reference, replace(job.documents, source=None), options, progress=job.progress)
        if other.texts != job.texts:
            raise LogprobeError(
                f"The chat template or tokenizer of {reference.name} writes the texts in other words. "
                "Give both models one tokenizer.",
                kind="different texts",
                option="reference",
            )
        return other


class LogRatio(_WithReference):
    """A text's logprob less that under the reference (Moore & Lewis 2010)."""

    option = "log_ratio"

    def add(self, job: Job, tables: Tables) -> None:
        texts = tables["texts"]
        if job.objective.reference is not None:  # it has run in step
            tokens = scored_rows(tables, "logprob", "logprob_reference")
            ratio = texts.logprob - tokens.groupby("text_id").logprob_reference.sum()
        else:
            other = self._reference_job(job, job.asked.window)
            ratio = _difference(tables, score_job(other, task=f"Scoring with {self.reference.name}").tables)
            if other.backend.vocabulary.fingerprint != job.backend.vocabulary.fingerprint:
                texts["n_unknown_reference"] = other.n_unknown
        texts["log_ratio"] = ratio
        texts["log_ratio_per_byte"] = texts.log_ratio / texts.n_bytes


class Binoculars(_WithReference):
    """The score of Hans et al. (2024). The reference is their observer, and the model their performer."""

    option = "binoculars"
    needs = "distribution"

    def prepare(self, job: Job) -> Job:
        job = super().prepare(job)
        window = job.objective.window
        other = self._reference_job(job, min(window, self.reference.context_length or window))
        has_same_tokens = share_vocabulary(job.backend, self.reference)
        if reason := why_not_in_step(job, other) if has_same_tokens else "it has other tokens.":
            wording = f"binoculars feeds both models the same, but can't with {self.reference.name}: {reason}"
            raise LogprobeError(wording, kind="not in step", option="reference")
        packing = common_packing([job.objective.packing, other.objective.packing])
        return job.with_objective(reference=other.backend, packing=packing)

    def add(self, job: Job, tables: Tables) -> None:
        sums = scored_rows(tables, "logprob", "cross_entropy_reference").groupby("text_id").sum()
        tables["texts"]["binoculars"] = -sums.logprob / sums.cross_entropy_reference


def _difference(tables: Tables, other: Tables) -> pd.Series:
    """Return each text's logprob less the other's. Where a token has no score, only what both have scored counts."""
    texts = tables["texts"]
    is_cut_alike = tables["tokens"][["text_id", "end"]].equals(other["tokens"][["text_id", "end"]])
    unit = "tokens" if is_cut_alike else "words"
    shared = (tables[unit].logprob - other[unit].logprob).groupby(tables[unit].text_id).sum(min_count=1)
    whole = texts.logprob - other["texts"].logprob
    return whole.mask(_is_partial(texts, other["texts"]), shared.reindex(texts.index))


def _is_partial(texts: pd.DataFrame, other: pd.DataFrame) -> pd.Series:
    """Return whether either run has left a token of each text without a score."""
    return (texts.n_scored < texts.n_tokens) | (other.n_scored < other.n_tokens)
