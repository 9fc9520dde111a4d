"""Open a finished run as `Scores` that know their texts' totals, and no words or tokens."""

import hashlib
import os
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from logprobe.corpus.folder import ScoredCorpus, column_values, open_corpus, open_shard
from logprobe.corpus.manifest import MEDIA_DIGEST, manifest_path
from logprobe.corpus.records import ParsedRecord, context_names, to_documents
from logprobe.inputs.cells import text_of
from logprobe.io import limits
from logprobe.io.media import NOUNS
from logprobe.io.names import shard_path
from logprobe.results.lines import first_text
from logprobe.results.rows import attach_columns
from logprobe.results.scores import Scores


def is_run(given: Any) -> bool:
    """Tell whether this is the folder of a corpus run, finished or not."""
    return isinstance(given, str | os.PathLike) and os.path.isfile(manifest_path(Path(given).expanduser()))


def scores_of_run(folder: str | os.PathLike[str]) -> Scores:
    corpus = open_corpus(Path(folder).expanduser())
    manifest = corpus.manifest
    table = _read_whole(corpus)
    ours = {stored: name for name, stored in manifest.columns.items() if name not in ("file", "row", "line")}
    texts = table.select(list(ours)).to_pandas().rename(columns=ours).assign(text_id=np.arange(len(table)))
    texts.insert(1, "text", table[manifest.column].to_pandas())
    users = table.select([manifest.columns["file"], manifest.columns["row"], *manifest.user_schema.names])
    rows = attach_columns(users.to_pandas(integer_object_nulls=True), dict(texts.drop(columns="text").items()))
    settings = _settings(corpus, table)
    if manifest.version > 2:  # earlier ones didn't count what is lost
        settings["share_lost"] = corpus.counts.n_lost / max(int(texts.n_bytes.sum()), 1)
    return Scores.from_texts(texts, rows, settings)


def describe_input(corpus: ScoredCorpus) -> dict[str, Any]:
    """Return the settings that say which columns were scored, and how the first document stood before the model."""
    settings = corpus.manifest.settings
    columns = {"column": [corpus.manifest.column], "context_column": context_names(settings)}
    described = {"input": columns, "context": settings.context}
    with open_shard(shard_path(corpus.folder, 0)) as file:
        first = pa.Table.from_batches(islice(file.iter_batches(1), 1), file.schema_arrow)
    if settings.chat or not len(first):
        return described
    text, *cells = (text_of(column_values(first, column).to_pylist()[0]) for column in corpus.scored_columns())
    described["media"] = " and ".join(f"the {NOUNS[kind]}s of {name!r}" for kind, name in settings.media_columns)
    documents = to_documents([ParsedRecord(text, {}, 0, contexts=tuple(cells))], settings)
    return described | {"first_text": first_text((documents.leads or [""])[0], documents.texts[0])}


def _read_whole(corpus: ScoredCorpus) -> pa.Table:
    tables = []
    n_bytes = 0
    for number in range(corpus.n_shards):
        tables.append(corpus.read_shard(number))
        n_bytes += tables[-1].nbytes
        limits.check_unpacked(str(corpus.folder), n_bytes, corpus.counts.n_documents)
    return pa.concat_tables(tables)


def _settings(corpus: ScoredCorpus, table: pa.Table) -> dict[str, Any]:
    model = corpus.manifest.model
    settings = corpus.manifest.settings
    _, *contexts = corpus.scored_columns()
    context_hash = None
    if contexts or settings.context:
        how = [settings.context, settings.context_template, settings.joiner]
        cells = [column_values(table, column).to_pylist() for column in contexts]
        context_hash = hashlib.sha256(repr([how, cells]).encode()).hexdigest()[:16]
    named = [column[0] for column in contexts if column[0] != corpus.manifest.columns.get(MEDIA_DIGEST)]
    columns = {"column": [corpus.manifest.column], "context_column": named}
    columns |= {f"{kind}_column": [name] for kind, name in settings.media_columns}
    return settings.model_dump(exclude_unset=True) | {
        "model": model["name"],
        **{name: model[name] for name in ("revision", "kind", "dtype")},
        "fingerprint": {"weights": model["weights"], "vocabulary": model["tokenizer"]},
        "start_token": None,
        "chat": settings.chat,
        "context_hash": context_hash,
        "input": {"source": str(corpus.folder)} | columns,
        "versions": corpus.manifest.versions,
    }
