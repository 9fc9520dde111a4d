"""Decide whether a run may go on, and which of its finished shards it may keep."""

from functools import partial
from itertools import islice
from math import inf, sqrt
from pathlib import Path
from typing import Any

import numpy as np

from logprobe.core.errors import LogprobeError
from logprobe.corpus.cluster import Cluster
from logprobe.corpus.folder import Counts, named_rows, open_shard, place_of_row, read_set_aside, tokens_path
from logprobe.corpus.manifest import Manifest, read_manifest, reading_options, refuse_changes
from logprobe.corpus.scorer import Scorer, ScorerConfig, describe_on, scorer_for
from logprobe.corpus.shard import Run, Shard, score_again
from logprobe.corpus.sources import match_inputs
from logprobe.corpus.survey import common_schema, survey_file
from logprobe.engine.identity import describe_changes
from logprobe.engine.protocol import dtype_name
from logprobe.io.migrations import CORPUS
from logprobe.io.names import shard_path
from logprobe.io.options import ReadOptions
from logprobe.io.sources import Source

_N_DOCUMENTS, _MOST_TOKENS = 4, 2048  # of a shard, that are scored again
_ROWS_AT_ONCE = 256
_TOLERANCE = 2e-3  # nats a token. Either run may be half as far from the model's own forward pass.
# In nats, how far rounding may move a token's score from one batch or device to another.
_NOISE_OF_A_SERVER, _NOISE_OF_LOW_PRECISION = 0.05, 0.15

Row = dict[str, Any]


def resume_run(
    cluster: Cluster, folder: Path, sources: list[Source], reading: ReadOptions, config: ScorerConfig
) -> Manifest:
    """Return the stored manifest with its inputs where they are now, and refuse other options, files or models."""
    manifest = read_manifest(folder)
    before = reading_options(manifest.reading) | dict(manifest.settings)
    asked = reading_options(reading) | dict(config.contexts) | {"tokens": config.tokens}
    refuse_changes(folder, describe_changes(before, asked))
    manifest = manifest.model_copy(update={"inputs": match_inputs(cluster, manifest.inputs, sources, folder)})
    if manifest.version < CORPUS.version:
        refuse_changes(folder, _describe_reading_changes(cluster, manifest))
    now = describe_on(cluster, config)
    settings = now.chat_settings if manifest.settings.chat else now.text_settings
    refuse_changes(folder, manifest.changes_in(now.model) or describe_changes(dict(manifest.settings), dict(settings)))
    # Every worker must have this very model, also in a run of version 1, whose own digests can't be compared.
    return manifest.model_copy(update={"model": now.model, "version": CORPUS.version})


def _describe_reading_changes(cluster: Cluster, manifest: Manifest) -> list[str]:
    """Read the inputs through again, and say where that gives other records or columns than the manifest has."""
    survey = partial(survey_file, reading=manifest.reading, shard_bytes=inf, options=manifest.settings)
    surveys = cluster.map_files("Reading", survey, [each.source for each in manifest.inputs])
    changes = [
        f"{old.source.name} had {old.n_records:,} records and is now read as {new.input.n_records:,}"
        for old, new in zip(manifest.inputs, surveys, strict=True)
        if old.n_records != new.input.n_records
    ]
    return changes or ([] if common_schema(surveys) == manifest.user_schema else ["its columns are now read otherwise"])


def shards_to_keep(cluster: Cluster, run: Run, shards: list[Shard], finished: dict[int, Counts]) -> set[int]:
    """Return the finished shards that are intact. Refuse the run if a few of their records now fare otherwise."""
    checked = cluster.map_with_bar("Checking shards", partial(_is_intact, run), finished.items(), len(finished))
    kept = sorted(number for (number, _), is_intact in checked if is_intact)
    scored = [number for number in kept if finished[number].n_scored]
    sample = [shards[scored[i]] for i in sorted({0, len(scored) // 2, len(scored) - 1})] if scored else []
    with_set_aside = [shards[number] for number in kept if finished[number].n_set_aside]
    if sample:
        refuse_changes(run.folder, cluster.call(partial(_describe_score_changes, run, sample)))
    if with_set_aside:
        refuse_changes(run.folder, cluster.call(partial(_describe_readmitted, run, with_set_aside[0])))
    return set(kept)


def _is_intact(run: Run, finished: tuple[int, Counts]) -> bool:
    """Read a finished shard and its side files through, and tell whether they hold what its footer says."""
    number, counts = finished
    expected = {shard_path(run.folder, number): counts.n_documents}
    if run.config.tokens:
        expected[tokens_path(run.folder, number)] = counts.n_tokens
    try:
        for path, n_rows in expected.items():
            with open_shard(path) as file:
                for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                    batch.validate(full=True)
                    n_rows -= len(batch)
            if n_rows:
                return False
        return not counts.n_set_aside or len(read_set_aside(run.folder, number)) == counts.n_set_aside
    except (LogprobeError, OSError, ValueError, KeyError, TypeError):
        return False


def _describe_score_changes(run: Run, shards: list[Shard]) -> list[str]:
    """Read and score a few documents of each of these finished shards, and say how they differ."""
    pairs: list[tuple[Row, Row]] = []
    with scorer_for(run.config) as scorer:
        for shard in shards:
            stored = _first_documents(run, shard.number)
            now = {row["text_id"]: row for row in score_again(run, scorer, shard, {row["text_id"] for row in stored})}
            pairs += [(row, now.get(row["text_id"], {})) for row in stored]
        noise = _rounding_noise(scorer)
    for old, new in pairs:
        if any(old[name] != new.get(name) for name in ("text", "n_tokens")):
            return [f"{place_of_row(old)} is now read or tokenized otherwise"]
    for name in ("logprob", "log_ratio"):  # the second shows a change of the reference
        errors = [_excess_error(old, new, name) for old, new in pairs if name in old]
        if errors and sqrt(np.mean(np.square(errors))) > noise:
            old, new = pairs[np.argmax(errors)]
            return [
                f"{place_of_row(old)} had a {name} of {old[name]:.3f} and now gets {new[name] or 0:.3f}, so the model "
                "behind that name, or the release that scores with it, has changed"
            ]
    return []


def _describe_readmitted(run: Run, shard: Shard) -> list[str]:
    """Read a few of the records that a finished shard has set aside, and name those that would now be scored."""
    text_ids = {row["text_id"] for row in read_set_aside(run.folder, shard.number)[:_N_DOCUMENTS]}
    with scorer_for(run.config) as scorer:
        rows = score_again(run, scorer, shard, text_ids)
    return [f"{place_of_row(row)} was set aside and would now be scored" for row in rows]


def _first_documents(run: Run, number: int) -> list[Row]:
    with open_shard(shard_path(run.folder, number)) as file:
        rows = (row for batch in file.iter_batches(_ROWS_AT_ONCE) for row in named_rows(run.manifest, batch))
        first = list(islice((row for row in rows if row["n_scored"]), _N_DOCUMENTS))
    n_before = np.cumsum([0, *(row["n_tokens"] for row in first)])
    return [row for row, n_tokens in zip(first, n_before, strict=False) if n_tokens < _MOST_TOKENS]


def _excess_error(old: Row, new: Row, name: str) -> float:
    """Return the difference beyond the tolerance, as that of one token. Rounding errors add up in squares."""
    if old[name] == new[name]:  # which may be infinite
        return 0
    n_scored = old["n_scored"]
    return float(max(abs((old[name] or 0) - (new[name] or 0)) - _TOLERANCE * n_scored, 0) / sqrt(n_scored))


def _rounding_noise(scorer: Scorer) -> float:
    noises = [
        _NOISE_OF_A_SERVER if backend.abilities.has_floor else _NOISE_OF_LOW_PRECISION
        for backend in (scorer.backend, scorer.reference)
        if backend is not None and dtype_name(backend.dtype) not in ("float32", "float64")
    ]
    return max(noises, default=0)
