"""The steps of scoring one batch of documents: `tokenize`, `Job.plan`, `run_model` and `tabulate`."""

import math
import platform
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from logprobe.core.arrays import Bools, Floats, Ints, bounds_of, selecting
from logprobe.core.errors import LogprobeError, LogprobeWarning, Place, warn
from logprobe.engine.identity import digest_of
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Backend, ModelOutput, ProgressCallback, dtype_name
from logprobe.inputs.characters import Characters
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.chat_template import DATE
from logprobe.inputs.tokens.encoding import (
    Encoded,
    append_end_token,
    assign_words_to_mask,
    count_unknown,
    strip_special_tokens,
)
from logprobe.inputs.tokens.tokenizing import Tokenized, check_markers, choose_start_ids
from logprobe.results.lines import first_text
from logprobe.results.rows import check_positions, our_column, user_tables
from logprobe.results.scores import Scores
from logprobe.results.settings import ScoringOptions, Settings
from logprobe.results.summary import Sampling, Totals
from logprobe.results.tables import Outline, ScoredTokens, outline_of, strings
from logprobe.results.tables import build_tables as build_tables
from logprobe.scoring.boundary import boundary_factors
from logprobe.scoring.objectives import Objective, can_end, for_length, objective_for
from logprobe.scoring.turns import context_table, turn_table
from logprobe.version import __version__

Tables = dict[str, pd.DataFrame]

UNSTEERED = {"bias": None, "bias_scale": 1.0, "bias_source": None}


@dataclass(frozen=True)
class Job:
    """A batch of documents that is tokenized for one model."""

    objective: Objective
    documents: Documents  # with the texts as this model's template or tokenizer writes them
    tokenized: Tokenized  # as the documents came from the tokenizer
    encoded: Encoded  # as the plan takes them: with any end tokens, and without the tokens that the plan adds
    is_end: Bools  # marks those end tokens
    n_unknown: Ints  # for each text
    asked: ScoringOptions  # before the model's defaults were filled in
    settings: Settings
    progress: bool | None = False  # whether a run shows a bar

    @property
    def backend(self) -> Backend:
        return self.objective.backend

    @property
    def texts(self) -> list[str]:
        return self.documents.texts

    @property
    def kept(self) -> Bools | slice:
        """The tokens that get a row in the table of tokens."""
        return _kept_tokens(self.objective, self.encoded, self.is_end)

    @cached_property
    def outline(self) -> Outline:
        """The part of the tables that needs no score."""
        encoded = self.encoded
        kept = self.kept
        spans = (encoded.text[kept], encoded.start[kept], encoded.end[kept])
        return outline_of(self.tokenized.characters, *spans, self.documents.parts)

    def plan(self, chosen: Bools | None = None) -> Plan:
        """Return the plan that reads the chosen tokens, or by default every token of the texts."""
        return self.objective.plan(self.encoded, self.texts, self.encoded.own if chosen is None else chosen)

    def recording(self, **settings: Any) -> "Job":
        """Return the job with these values in its settings."""
        return replace(self, settings=self.settings.replace(**settings))

    def with_objective(self, **changes: Any) -> "Job":
        """Return the job with some fields of its objective changed, such as the back end."""
        return replace(self, objective=replace(self.objective, **changes))


@dataclass(frozen=True)
class ScoredBatch:
    """The scores of one batch. In `tables` a `text_id` counts from 0, and in `scores()` through the whole input."""

    job: Job
    tables: Tables
    totals: Totals
    notes: list[LogprobeWarning] = field(default_factory=list)
    refused: dict[int, LogprobeError] = field(default_factory=dict)  # by the document's index in its batch

    def scores(self) -> Scores:
        """Return the scores beside the user's own columns, with the batch's summary and settings."""
        job = self.job
        documents = job.documents
        vocabulary = job.backend.vocabulary
        tables = {name: table.copy(deep=False) for name, table in self.tables.items()}
        if (turns := job.tokenized.turns) is not None:
            tables["turns"] = turn_table(turns, job.tokenized.characters, tables["tokens"])
        if (contexts := context_table(vocabulary, documents, turns)) is not None:
            tables["contexts"] = contexts
        columns = []
        if (source := documents.source) is not None:
            if len(columns := source.roles.column) > 1:
                tables["texts"].insert(1, "column", [str(columns[i]) for i in source.column])
            parts = tables.pop("parts", None)
            tables |= user_tables(source, tables["texts"], tables["words"], parts)
        if documents.first_id:
            for name, table in tables.items():
                is_wide = name == "rows" and len(columns) > 1
                for each in [f"{column}_text_id" for column in columns] if is_wide else ["text_id"]:
                    table[our_column(table, each)] += documents.first_id
        settings = job.settings.replace(share_lost=vocabulary.share_lost(job.texts))
        return Scores(tables, self.totals.summary(), settings.as_dict())


def tokenize(
    backend: Backend, documents: Documents, options: ScoringOptions, start: tuple[int, ...] | None = None
) -> Job:
    """Check the options against the model, and tokenize the documents.

    Args:
        start: The start tokens, if they were chosen for a larger input of which these documents are a part.
    """
    check_markers(backend.vocabulary, documents, backend.name, options.markers)
    is_chat = documents.conversations is not None
    if options.eos is None and is_chat:
        options = options.replace(eos=can_end(backend))
    if start is None:
        start = choose_start_ids(backend.vocabulary, documents, options.markers)
    objective = objective_for(backend.starting_with(start), options, documents.has_context)
    for option, level in objective.wanted.needs.items():
        backend.require(option, level)
    if is_chat:
        _check_chat(objective)
    settings = _run_settings(objective) | documents.settings | {"chat": is_chat}

    tokenized = objective.tokenize(documents)
    documents = replace(documents, texts=tokenized.texts)
    encoded = tokenized.encoded
    n_unknown = checked_tokens(backend, encoded, tokenized.characters, documents.first_id)
    if documents.source is not None:
        check_positions(documents.source, tokenized.characters)
    if documents.has_context:
        objective = for_length(objective, int(np.diff(encoded.sequences).max(initial=0)))
    if is_chat:  # the template has decided on the start tokens, and supplied the end tokens
        objective = replace(objective, options=objective.options.replace(bos=tokenized.bos, eos=False))
        settings |= {"bos": tokenized.bos, **objective.settings(), **_template_settings(backend)}
    elif options.markers or documents.ids is not None:
        encoded = strip_special_tokens(encoded, *objective.added)
    if objective.sees_ahead:
        encoded, settings["n_long_runs"] = assign_words_to_mask(encoded, tokenized.characters, documents.parts)
    encoded, is_end = _with_any_ends(objective, encoded, documents.texts)

    for note in tokenized.notes:
        warn(note)
    _note_cut_contexts(objective, encoded, documents)
    settings["first_text"] = _first_text(backend, documents, tokenized)
    return Job(objective, documents, tokenized, encoded, is_end, n_unknown, options, Settings.of(settings))


def checked_tokens(backend: Backend, encoded: Encoded, characters: Characters, first_id: int = 0) -> Ints:
    """Refuse tokens that the model lacks. Return how many parts of each text the tokenizer has no token for."""
    check_ids(backend, encoded)
    n_unknown = count_unknown(encoded, backend.vocabulary, characters)
    if len(affected := np.flatnonzero(n_unknown)):
        warn(
            "The tokenizer of {model} has no token for parts of {count:text} (the first is {place}). It drops them "
            "or puts its unknown token there, which makes scores too good. The column n_unknown counts them.",
            kind="unknown tokens",
            place=Place("text", first_id + int(affected[0])),
            count=len(affected),
            model=backend.name,
        )
    return n_unknown


def check_ids(backend: Backend, encoded: Encoded) -> None:
    if (highest := int(encoded.ids.max(initial=0))) >= backend.n_logits:
        token = backend.vocabulary.tokenizer.convert_ids_to_tokens(highest)
        raise LogprobeError(
            f"The tokenizer gives the id {highest:,} ({token!r}), but {backend.name} has only {backend.n_logits:,} "
            "tokens. Use the tokenizer that the model was trained with.",
            kind="wrong tokenizer",
            option="tokenizer",
        )


def with_ends(backend: Backend, encoded: Encoded, texts: list[str]) -> tuple[Encoded, Bools]:
    """Return the tokens with an end token after each text, and which they are."""
    vocabulary = backend.vocabulary
    end_id = vocabulary.anchor_id if vocabulary.eos_id is None else vocabulary.eos_id
    return append_end_token(encoded, end_id, np.fromiter(map(len, texts), np.int64, len(texts)))


def _with_any_ends(objective: Objective, encoded: Encoded, texts: list[str]) -> tuple[Encoded, Bools]:
    """Add end tokens if they are scored, or if the word boundary needs the prediction after the last token."""
    if not (objective.options.eos or objective.options.word_boundary):
        return encoded, np.zeros(len(encoded.ids), bool)
    encoded, is_end = with_ends(objective.backend, encoded, texts)
    check_ids(objective.backend, encoded)
    return encoded, is_end


def _check_chat(objective: Objective) -> None:
    has_start = bool(objective.backend.vocabulary.start_ids)
    if objective.sees_ahead or objective.options.word_boundary or objective.options.bos != has_start:
        wording = "A conversation needs a causal chat model, with bos and word_boundary left unset."
        raise LogprobeError(wording, kind="no chat")


def _note_cut_contexts(objective: Objective, encoded: Encoded, documents: Documents) -> None:
    first = encoded.sequences[:-1][objective.overflows(encoded)]
    first = first[first < len(encoded.own)]
    if len(cut := np.unique(encoded.text[first[~encoded.own[first]]])):
        warn(
            "The context is cut for {count:text} (the first is {place}), because a window holds {window:,} tokens. "
            "It loses its start.",
            kind="cut context",
            place=documents.place(int(cut[0])),
            count=len(cut),
            option="window",
            window=objective.window,
        )


def model_settings(backend: Backend) -> dict[str, Any]:
    """Return what the settings of any run say of its model."""
    tokenizer = backend.vocabulary.tokenizer
    libraries = backend.settings()["versions"]
    return {
        "model": backend.name,
        "source": backend.source,
        "revision": backend.revision,
        "tokenizer": tokenizer.name_or_path or type(tokenizer).__name__,
        "identity": asdict(backend.identity()),
        "fingerprint": backend.fingerprint(),
        "kind": backend.kind,
        "context_length": backend.context_length,
        "context_length_source": backend.context_source,
        "dtype": dtype_name(backend.dtype),
        "device": str(backend.device),
        "versions": {"logprobe": __version__, **libraries, "python": platform.python_version()},
    }


def _run_settings(objective: Objective) -> dict[str, Any]:
    of_engine = {name: value for name, value in objective.backend.settings().items() if name != "versions"}
    of_run = dict(objective.options) | objective.settings() | of_engine
    return model_settings(objective.backend) | of_run | UNSTEERED | {"context_gain": False, "measures": []}


def _template_settings(backend: Backend) -> dict[str, Any]:
    template = backend.vocabulary.tokenizer.chat_template
    return {"chat_template": digest_of(template)[:16], "template_date": DATE.date().isoformat()}


def _first_text(backend: Backend, documents: Documents, tokenized: Tokenized) -> str | None:
    context = "".join((documents.leads or [])[:1])
    if tokenized.turns is not None and 0 in tokenized.turns.text[:1]:
        context = tokenized.turns.context[0]
    elif documents.context_ids:
        context = backend.vocabulary.decode(documents.context_ids[:1])[0]
    return first_text(context, tokenized.texts[0]) if tokenized.texts else None


def run_model(objective: Objective, plan: Plan, report: ProgressCallback) -> tuple[Ints, ModelOutput]:
    """Return the tokens that the plan reads, and the model's output for each, with how many tokens were `visible`.

    Random masking reads a token in several draws. Logprob and entropy are then means, and the rest its first draw's.
    """
    output = objective.backend.read(plan, objective.wanted, report) | {"visible": plan.reads.visible}
    if n_gaps := int(np.isnan(output["logprob"]).sum()):
        warn(
            "{model} gave no value for {count:token} that it found very unlikely. They are null, and the figures of "
            "their texts count the other tokens alone, which makes those too good.",
            kind="server gaps",
            count=n_gaps,
            model=objective.backend.name,
        )
    token = plan.reads.token
    if np.all(token[1:] > token[:-1]):
        return token, output
    distinct, first, index, counts = np.unique(token, return_index=True, return_inverse=True, return_counts=True)
    merged = {name: values[first] for name, values in output.items()}
    for name in output.keys() & {"logprob", "entropy"}:
        merged[name] = np.bincount(index, output[name]) / counts
    return distinct, merged


def tabulate(job: Job, tokens: ScoredTokens, sampling: Sampling | None = None) -> ScoredBatch:
    """Build the tables of tokens, words and texts, and their totals."""
    sampling = sampling or job.objective.sampling
    return ScoredBatch(job, *build_tables(job.outline, tokens, job.n_unknown, str(job.settings.method), sampling))


def score_tokens(objective: Objective, encoded: Encoded, texts: list[str], report: ProgressCallback) -> ScoredTokens:
    """Plan and run tokens that belong to no documents, and need no tables."""
    check_ids(objective.backend, encoded)
    encoded, is_end = _with_any_ends(objective, encoded, texts)
    token, output = run_model(objective, objective.plan(encoded, texts, encoded.own), report)
    return scored_tokens(objective, encoded, token, output, is_end)


def scored_tokens(
    objective: Objective,
    encoded: Encoded,
    token: Ints,
    output: ModelOutput,
    is_end: Bools | None = None,
    order: Ints | None = None,
) -> ScoredTokens:
    """Return the texts' own tokens, with the `output` for those listed in `token`, and nulls for the others."""
    options = objective.options
    if is_end is None:
        is_end = np.zeros(len(encoded.ids), bool)
    kept = _kept_tokens(objective, encoded, is_end)
    source = np.full(len(encoded.ids), -1)
    source[token] = np.arange(len(token))

    def floats(name: str) -> Floats:
        """Return an output for every token, with NaN where there is none."""
        values = output[name]
        return np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])[source]

    def column(values: Any) -> pa.Array:
        return pa.array(values).take(pa.array(source[kept], mask=source[kept] < 0))

    optional = {}
    if order is not None:
        optional["selection_order"] = pa.array(order[kept])
    if options.entropy:
        optional["entropy_bits"] = floats("entropy")[kept] / math.log(2)
    if options.rank:
        optional["rank"] = column(output["rank"])
    if options.top_k:
        distinct, index = np.unique(output["top_ids"], return_inverse=True)
        labels = strings(objective.backend.vocabulary.labels(distinct)).take(index.ravel())
        offsets = bounds_of(np.full(len(token), options.top_k))
        optional["top_tokens"] = column(pa.LargeListArray.from_arrays(offsets, labels))
        optional["top_logprobs"] = column(pa.LargeListArray.from_arrays(offsets, output["top_logprobs"].ravel()))
    if objective.variance:
        optional["logprob_mean"] = -floats("entropy")[kept]
        optional["logprob_variance"] = floats("variance")[kept]
    if objective.reference is not None:
        optional["logprob_reference"] = floats("reference_logprob")[kept]
        optional["cross_entropy_reference"] = floats("cross_entropy")[kept]
    context_length = column(output["visible"])
    if not objective.sees_ahead:  # then only a first token is not read, and nothing comes before that
        context_length = context_length.fill_null(0)
    boundary = None
    if (classes := objective.wanted.classes) is not None:
        boundary = boundary_factors(encoded, is_end, kept, classes, floats("class_logprobs"))
    return ScoredTokens(
        text=encoded.text[kept],
        ids=encoded.ids[kept],
        start=encoded.start[kept],
        end=encoded.end[kept],
        shared=encoded.shared[kept],
        logprob=floats("logprob")[kept],
        context_length=context_length,
        optional=optional,
        boundary=boundary,
    )


def _kept_tokens(objective: Objective, encoded: Encoded, is_end: Bools) -> Bools | slice:
    """Return the tokens that get a row: neither context, nor an end token that only the word boundary needs."""
    return selecting(encoded.own & (bool(objective.options.eos) | ~is_end))
