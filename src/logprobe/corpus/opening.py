"""A finished run as `Scores` that know their texts' totals, and no words or tokens."""

import hashlib
import os
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from logprobe.corpus.contexts import Contexts
from logprobe.corpus.documents import Document
from logprobe.corpus.folder import shard_path
from logprobe.corpus.manifest import manifest_path
from logprobe.corpus.scored import Scored, open_scored, readable, values_in
from logprobe.inputs.cells import text_of
from logprobe.inputs.characters import Characters
from logprobe.io import limits
from logprobe.results.lines import first_text
from logprobe.results.rows import attach_columns
from logprobe.results.scores import Scores
from logprobe.results.summary import Pool
from logprobe.results.tables import ScoredTokens, build_tables, outline_of


def is_run(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and os.path.isfile(manifest_path(Path(given).expanduser()))


def scores_of_run(folder: str | os.PathLike[str]) -> Scores:
    scored = open_scored(Path(folder).expanduser())
    manifest = scored.manifest
    table = _documents(scored)
    places = [manifest.columns[name] for name in ("file", "row", "line") if name in manifest.columns]
    ours = {stored: name for name, stored in manifest.columns.items() if stored not in places}
    texts = table.select(list(ours)).to_pandas().rename(columns=ours).assign(text_id=np.arange(len(table)))
    texts.insert(1, "text", table[manifest.column].to_pandas())
    users = table.select([*places[:2], *manifest.schema.names]).to_pandas(integer_object_nulls=True)
    tables = _no_tables() | {"texts": texts, "rows": attach_columns(users, dict(texts.drop(columns="text").items()))}
    pool = Pool()
    pool.add(texts)
    settings = _settings(scored, table)
    if manifest.version > 2:
        settings["share_lost"] = scored.counts.n_lost / max(int(texts.n_bytes.sum()), 1)
    return Scores(tables, pool.summary(), settings)


def first_document(scored: Scored) -> dict[str, Any]:
    """Return the settings that say which columns were scored, and how the first document stood before the model."""
    manifest = scored.manifest
    settings = manifest.settings
    contexts = Contexts(**{each.name: settings[each.name] for each in fields(Contexts) if each.name in settings})
    about = {"input": {"column": [manifest.column], "context_column": contexts.names}, "context": contexts.context}
    with readable(shard_path(scored.folder, 0)) as file:
        first = pa.Table.from_batches(islice(file.iter_batches(1), 1), file.schema_arrow)
    if settings.get("chat") or not len(first):
        return about
    text, *cells = (text_of(values_in(first, column).to_pylist()[0]) for column in scored.scored_columns())
    passages = contexts.passages([Document(text, {}, 0, contexts=tuple(cells))])
    return about | {"first_text": first_text((passages.leads or [""])[0], passages.texts[0])}


def _documents(scored: Scored) -> pa.Table:
    tables = []
    n_bytes = 0
    for number in range(scored.n_shards):
        with readable(shard_path(scored.folder, number)) as file:
            tables.append(file.read())
        n_bytes += tables[-1].nbytes
        limits.check_unpacked(str(scored.folder), n_bytes, scored.counts.n_documents)
    return pa.concat_tables(tables)


def _no_tables() -> dict[str, pd.DataFrame]:
    none = np.empty(0, np.int64)
    tokens = ScoredTokens(none, none, none, none, none > 0, np.empty(0), pa.array(none))
    return build_tables(outline_of(Characters([]), none, none, none, None), tokens, none, "", "none")[0]


def _settings(scored: Scored, table: pa.Table) -> dict[str, Any]:
    model = scored.manifest.model
    settings = scored.manifest.settings
    _, *contexts = scored.scored_columns()
    context_hash = None
    if contexts or settings.get("context"):
        how = [settings.get(name) for name in ("context", "context_template", "joiner")]
        cells = [values_in(table, column).to_pylist() for column in contexts]
        context_hash = hashlib.sha256(repr([how, cells]).encode()).hexdigest()[:16]
    roles = {"column": [scored.manifest.column], "context_column": [column[0] for column in contexts]}
    return (
        {"chat": False}
        | settings
        | {
            "model": model["name"],
            **{name: model[name] for name in ("revision", "kind", "dtype")},
            "fingerprint": {"weights": model["weights"], "vocabulary": model["tokenizer"]},
            "start_token": None,
            "context_hash": context_hash,
            "input": {"source": str(scored.folder)} | roles,
            "versions": scored.manifest.versions,
        }
    )
