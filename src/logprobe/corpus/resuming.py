"""Which finished shards a resumed run may keep: those that are intact, if today's scores agree with theirs."""

import json
from itertools import islice
from math import sqrt
from typing import Any

import numpy as np
import pyarrow as pa

from logprobe.core.errors import LogprobeError
from logprobe.corpus.folder import Counts, set_aside_path, shard_path, tokens_path
from logprobe.corpus.manifest import Manifest
from logprobe.corpus.scored import readable
from logprobe.corpus.scorer import Scorer, scorer_for
from logprobe.corpus.shard import Run, Shard, scored_again
from logprobe.engine.protocol import dtype_name

_N_DOCUMENTS, _MOST_TOKENS = 4, 2048  # of a shard, that are scored again
_ROWS_AT_ONCE = 256
_TOLERANCE = 2e-3  # nats a token. Either run may be half as far from the model's own forward pass.
# In nats, how far rounding may move a token's score from one batch or device to another.
_NOISE_OF_A_SERVER, _NOISE_OF_LOW_PRECISION = 0.05, 0.15

Row = dict[str, Any]


def is_intact(run: Run, finished: tuple[int, Counts]) -> bool:
    """Read a finished shard and its side files through, and tell whether they hold what its footer says."""
    number, counts = finished
    expected = {shard_path(run.folder, number): counts.n_documents}
    if run.manifest.settings["tokens"]:
        expected[tokens_path(run.folder, number)] = counts.n_tokens
    try:
        for path, n_rows in expected.items():
            with readable(path) as file:
                for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                    batch.validate(full=True)
                    n_rows -= len(batch)
            if n_rows:
                return False
        return not counts.n_set_aside or len(set_aside_in(run, number)) == counts.n_set_aside
    except (LogprobeError, OSError, ValueError, KeyError, TypeError):
        return False


def set_aside_in(run: Run, number: int) -> list[Row]:
    with set_aside_path(run.folder, number).open("rb") as file:
        return [{name: row[name] for name in ("file", "row", "line", "reason")} for row in map(json.loads, file)]


def changed_scores(run: Run, shards: list[Shard]) -> list[str]:
    """Read and score a few documents of each of these finished shards, and say how they differ."""
    pairs: list[tuple[Row, Row]] = []
    with scorer_for(run.recipe) as scorer:
        for shard in shards:
            stored = _first_documents(run, shard.number)
            tables = scored_again(run, shard, scorer, {row["text_id"] for row in stored})
            now = {row["text_id"]: row for table in tables for row in _rows(run.manifest, table)}
            pairs += [(row, now.get(row["text_id"], {})) for row in stored]
        noise = _noise(scorer)
    for old, new in pairs:
        if any(old[name] != new.get(name) for name in ("text", "n_tokens")):
            return [f"{_place(old)} is now read or tokenized otherwise"]
    for name in ("logprob", "log_ratio"):  # the second shows a change of the reference
        errors = [_error(old, new, name) for old, new in pairs if name in old]
        if errors and sqrt(np.mean(np.square(errors))) > noise:
            old, new = pairs[np.argmax(errors)]
            return [
                f"{_place(old)} had a {name} of {old[name]:.3f} and now gets {new[name] or 0:.3f}, so the model behind "
                "that name, or the release that scores with it, has changed"
            ]
    return []


def _first_documents(run: Run, number: int) -> list[Row]:
    with readable(shard_path(run.folder, number)) as file:
        rows = (row for batch in file.iter_batches(_ROWS_AT_ONCE) for row in _rows(run.manifest, batch))
        first = list(islice((row for row in rows if row["n_scored"]), _N_DOCUMENTS))
    n_before = np.cumsum([0, *(row["n_tokens"] for row in first)])
    return [row for row, n_tokens in zip(first, n_before, strict=False) if n_tokens < _MOST_TOKENS]


def _rows(manifest: Manifest, table: pa.Table | pa.RecordBatch) -> list[Row]:
    stored = manifest.columns | {"text": manifest.column}
    return list(table.select(list(stored.values())).rename_columns(list(stored)).to_pylist())


def _error(old: Row, new: Row, name: str) -> float:
    """Return the difference beyond the tolerance, as that of one token. Rounding errors add up in squares."""
    if old[name] == new[name]:  # which may be infinite
        return 0
    n_scored = old["n_scored"]
    return float(max(abs((old[name] or 0) - (new[name] or 0)) - _TOLERANCE * n_scored, 0) / sqrt(n_scored))


def _noise(scorer: Scorer) -> float:
    noises = [
        _NOISE_OF_A_SERVER if backend.abilities.has_floor else _NOISE_OF_LOW_PRECISION
        for backend in scorer.backends
        if backend is not None and dtype_name(backend.dtype) not in ("float32", "float64")
    ]
    return max(noises, default=0)


def _place(row: Row) -> str:
    where = f"row {row['row']:,}" if row.get("line") is None else f"line {row['line']:,}"
    return f"{where} of {row['file']}"
