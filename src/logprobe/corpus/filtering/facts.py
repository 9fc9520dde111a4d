"""What the rules look at. Workers take it from each shard's texts and scores once, and the driver keeps it on disk."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from logprobe.core.arrays import Floats, Ints
from logprobe.core.errors import LogprobeError
from logprobe.corpus.cluster import Cluster
from logprobe.corpus.filtering.duplicates import DIGEST, duplicates_among, mark_duplicates
from logprobe.corpus.filtering.rules import Rules, key_of
from logprobe.corpus.folder import shard_path
from logprobe.corpus.scored import Column, Scored, readable, values_in
from logprobe.engine.protocol import ProgressCallback
from logprobe.io.writing.atomic import replacing_file

BLOCK_ROWS = 250_000
_COUNTS = ("text_id", "n_words", "n_tokens", "n_scored", "n_unknown", "n_bytes", "logprob", "repetition")
_NO_GROUP = "(missing)"
_MOST_GROUPS = 10_000
_INDENTATION = r"\n[ \t]{1,40}([[:graph:]])"
_BLANK_RUN = r"[\s\v\pZ\p{Cf}\x{85}\x{1c}-\x{1f}]{3,}"
_NO_NUMBER = ["", "na", "n/a", "nan", "null", "none"]


@dataclass(frozen=True)
class Question:
    """Which columns of a run the rules need."""

    folder: Path
    ours: dict[str, str]
    values: list[Column]
    group: Column | None
    scored: list[Column]
    is_chat: bool
    most_unscored: float  # tokens of a document. With more, a server has left its worst ones without a value.


@dataclass(frozen=True)
class Facts:
    folder: Path
    n_shards: int
    unspelled: frozenset[str] = frozenset()  # the groups in which a text that is spelled in bytes is unknown text

    def blocks(self) -> Iterator[pd.DataFrame]:
        """Whole shards, in the order of the input. `draw` puts documents in a fixed random order."""
        for documents in self.stored():
            text_id = documents.text_id.to_numpy()
            is_duplicate = duplicates_among(text_id, self.folder)
            spelled = documents.spelled.where(documents.group.isin(self.unspelled), 0)
            documents["unknown"] = np.maximum(documents.unknown, spelled)
            yield documents.drop(columns=DIGEST).assign(is_duplicate=is_duplicate, draw=_shuffled(text_id))

    def stored(self) -> Iterator[pd.DataFrame]:
        tables = []
        n_rows = 0
        for number in range(self.n_shards):
            with pq.ParquetFile(shard_path(self.folder, number)) as file:
                tables.append(file.read(use_threads=False))
            n_rows += len(tables[-1])
            if n_rows >= BLOCK_ROWS or number == self.n_shards - 1:
                yield pa.concat_tables(tables).to_pandas()
                tables = []
                n_rows = 0


def question_of(scored: Scored, rules: Rules) -> Question:
    return Question(
        folder=scored.folder.resolve(),
        ours=scored.manifest.columns,
        values=[measure.column for measure in rules.measures],
        group=scored.column(_stored_name(scored, rules.within), "within") if rules.within else None,
        scored=scored.scored_columns(),
        is_chat=bool(scored.manifest.settings.get("chat")),
        most_unscored=int(not scored.manifest.settings["bos"]) if scored.counts.n_gaps else np.inf,
    )


def gather_facts(cluster: Cluster, scored: Scored, question: Question, folder: Path, report: ProgressCallback) -> Facts:
    """Those that are in `folder` already are not taken again."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = [number for number in range(scored.n_shards) if not shard_path(folder, number).exists()]
    for n_done, (number, table) in enumerate(cluster.map(partial(facts_of, question), missing), 1):
        with replacing_file(shard_path(folder, number)) as temporary:
            pq.write_table(table, temporary, compression="none", use_dictionary=["group"], write_statistics=False)
        report(n_done, len(missing))
    facts = Facts(folder, scored.n_shards)
    mark_duplicates(facts.stored(), scored.counts.n_documents + scored.counts.n_set_aside, folder)
    return replace(facts, unspelled=_unspelled(facts, question))


def _unspelled(facts: Facts, question: Question) -> frozenset[str]:
    """Return the groups in which most documents have at least two characters a token.

    In the others, a text that is spelled in bytes may be in the corpus's own script, or the model's tokens are bytes.
    """
    lead = Counter[str]()
    for documents in facts.stored():
        lead.update(documents.vote.groupby(documents.group).sum().to_dict())
        if len(lead) > _MOST_GROUPS:
            name = ".".join(question.group or ())
            raise LogprobeError(f"within must be a coarser column: {name!r} has over {_MOST_GROUPS:,} values.")
    return frozenset(group for group, votes in lead.items() if votes > 0)


def facts_of(question: Question, number: int) -> pa.Table:
    stored = [question.ours[name] for name in _COUNTS]
    others = [column[0] for column in (*question.values, question.group, *question.scored) if column]
    with readable(shard_path(question.folder, number)) as file:
        table = file.read(list(dict.fromkeys(stored + others)), use_threads=False)
    facts = {name: table[question.ours[name]].to_numpy() for name in _COUNTS}
    values = {key_of("value", i): _numbers(table, column) for i, column in enumerate(question.values)}
    digests = _digests([values_in(table, column) for column in question.scored])
    texts = values_in(table, question.scored[0])
    n_characters = pc.utf8_length(texts).to_numpy()
    n_tokens = facts["n_tokens"]
    is_scored = (facts["n_scored"] > 0) & (n_tokens - facts["n_scored"] <= question.most_unscored)
    n_fragments = np.minimum(n_tokens, facts.pop("n_bytes")) - n_characters  # of characters, at the least
    facts |= values | {
        "shard": np.full(len(table), number),
        "has_value": is_scored & ~np.isnan(list(values.values())).any(0),
        "group": _groups(table, question.group),
        "padding": padding(texts, question.is_chat),
        "unknown": np.minimum(facts.pop("n_unknown") / np.maximum(n_tokens, 1), 1),
        "spelled": n_fragments / np.maximum(n_tokens, 1),
        "vote": np.where(n_characters >= 2 * n_tokens, 1, -1) * is_scored,
    }
    return pa.table(facts | dict(zip(DIGEST, digests.T, strict=True)))


def padding(texts: pa.ChunkedArray, is_json: bool = False) -> Floats:
    """The share of each text's characters that are blank or invisible, and follow two more such.

    Indentation, as in code, counts only where it is most of the text.
    """
    texts = pc.replace_substring(texts, "\r\n", "\n")
    if is_json:
        texts = pc.replace_substring_regex(texts, r"\\r\\n|\\[nrtf]|\\u000b", "\n")
    whole = pc.utf8_length(texts).to_numpy()
    flush = pc.replace_substring_regex(texts, _INDENTATION, "\n\\1")
    texts = pc.if_else(2 * pc.utf8_length(flush).to_numpy() >= whole, flush, texts)
    n_blanks = pc.subtract(pc.utf8_length(texts), pc.utf8_length(pc.replace_substring_regex(texts, _BLANK_RUN, "  ")))
    return n_blanks.to_numpy() / np.maximum(whole, 1)


def _stored_name(scored: Scored, name: str) -> str:
    if name in scored.manifest.schema.names:
        return name
    return scored.manifest.columns.get(name, name)


def _numbers(table: pa.Table, column: Column) -> Floats:
    """The cells of a csv file are stored as strings."""
    values = values_in(table, column)
    try:
        if pa.types.is_string(values.type):
            values = pc.utf8_trim_whitespace(values)
            values = pc.if_else(pc.is_in(pc.utf8_lower(values), pa.array(_NO_NUMBER)), None, values)
        return values.cast(pa.float64(), safe=False).to_numpy()
    except pa.ArrowException as error:
        raise LogprobeError(
            f"measure must be a column of numbers, such as 0.5 or 1e3, and {'.'.join(column)!r} is not "
            f"({str(error)[:100].splitlines()[0]})."
        ) from error


def _groups(table: pa.Table, column: Column | None) -> pa.ChunkedArray:
    if column is None:
        return pa.repeat("all", len(table))
    try:
        return values_in(table, column).cast(pa.string()).fill_null(_NO_GROUP)
    except pa.ArrowException as error:
        raise LogprobeError(f"within must be a column of names, and {'.'.join(column)!r} is not.") from error


def _digests(columns: list[pa.ChunkedArray]) -> np.ndarray:
    """128 bits for each document: [documents, 2]."""
    if len(columns) == 1:
        contents = columns[0].cast(pa.binary()).to_pylist()
    else:
        contents = [repr(cells).encode() for cells in zip(*(each.to_pylist() for each in columns), strict=True)]
    joined = b"".join(hashlib.sha256(content).digest()[:16] for content in contents)
    return np.frombuffer(joined, np.uint64).reshape(-1, 2)


def _shuffled(numbers: Ints) -> np.ndarray:
    """The finaliser of SplitMix64, which is one to one."""
    mixed = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))
