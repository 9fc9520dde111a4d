"""The features that the rules of `filter` look at. Workers take them from a shard's texts and scores."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from logprobe.core.arrays import Bools, Floats, Ints
from logprobe.core.errors import LogprobeError, Place, first_line
from logprobe.corpus.cluster import Cluster
from logprobe.corpus.folder import ScoredCorpus, column_values, named_rows, place_of_row
from logprobe.corpus.manifest import Column
from logprobe.corpus.rules import BoundedMeasure, Selection
from logprobe.io.names import shard_path
from logprobe.io.numbers import numbers_or_nan, parse_numbers
from logprobe.io.writing.atomic import replacing_file

_SCORES = ("text_id", "n_words", "n_tokens", "n_scored", "n_unknown", "n_bytes", "logprob", "repetition")
_NO_GROUP = "(missing)"
_INFINITY = r"\s*[-+]?inf(inity)?\s*"
_INDENTATION = r"\n[ \t]{1,40}([[:graph:]])"
_BLANK_RUN = r"[\s\v\pZ\p{Cf}\x{85}\x{1c}-\x{1f}]{3,}"


def extract_features(cluster: Cluster, corpus: ScoredCorpus, selection: Selection, folder: Path) -> Iterator[pa.Table]:
    """Yield the features of every shard. They are kept in `folder`, for a filtering that resumes."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [shard_path(folder, number) for number in range(corpus.n_shards)]
    missing = [number for number, path in enumerate(paths) if not path.exists()]
    corpus = replace(corpus, folder=corpus.folder.resolve(), manifest=corpus.manifest.for_workers())
    with_commas = {each.column for each in selection.measures if _has_decimal_commas(cluster, corpus, each.column)}
    extract = partial(_shard_features, corpus, selection, with_commas)
    for number, table in cluster.map_with_bar("Reading scores", extract, missing, len(missing)):
        with replacing_file(paths[number]) as temporary:
            pq.write_table(table, temporary, compression="none", use_dictionary=["group_name"], write_statistics=False)
    for path in paths:
        with pq.ParquetFile(path) as file:
            yield file.read(use_threads=False)


def read_values(corpus: ScoredCorpus, measure: BoundedMeasure) -> Floats:
    """Return each document's value of one measure, or NaN where it lacks `has_value`. No text is read."""
    has_commas = _has_decimal_commas(Cluster(False), corpus, measure.column)
    names = [*(corpus.manifest.columns[name] for name in ("n_tokens", "n_scored")), measure.column[0]]
    values = []
    for number in range(corpus.n_shards):
        table = corpus.read_shard(number, names)
        own = _read_numbers(corpus, table, measure.column, number, has_commas)
        values.append(np.where(_is_scored(corpus, table), own, np.nan))
    return np.concatenate(values)


def _is_scored(corpus: ScoredCorpus, table: pa.Table) -> Bools:
    n_tokens, n_scored = (table[corpus.manifest.columns[name]].to_numpy() for name in ("n_tokens", "n_scored"))
    is_scored = n_scored > 0
    if corpus.counts.n_gaps:  # a server has left the worst tokens of some documents without a value
        is_scored &= n_tokens - n_scored <= int(not corpus.manifest.settings.bos)
    return is_scored


def _shard_features(corpus: ScoredCorpus, selection: Selection, with_commas: set[Column], number: int) -> pa.Table:
    """Return a row for each document of a shard, with these columns beside some of the scores.

    value_0, value_1, …: The value of each measure, or null.
    key_0, key_1, …: What that measure ranks by.
    has_value: Whether the document has all of those values.
    group_name: Its value of the column `within`.
    padding, unknown: The shares that the rules of those names look at.
    spelled: At least this share of its tokens are pieces of characters.
    vote: 1 if it has two characters a token or more, -1 if fewer, and 0 if it is unscored.
    digest_high, digest_low: A hash of its text and context.
    draw: Its place in a fixed random order.
    """
    manifest = corpus.manifest
    measures = selection.measures
    scored_columns = corpus.scored_columns()
    columns = [*(each.column for each in measures), selection.group, *scored_columns]
    names = [manifest.columns[name] for name in _SCORES] + [column[0] for column in columns if column]
    table = corpus.read_shard(number, names)
    scores = {name: table[manifest.columns[name]].to_numpy() for name in _SCORES}
    texts = table[manifest.column]
    n_characters = pc.utf8_length(texts).to_numpy()
    n_tokens = scores["n_tokens"]
    is_scored = _is_scored(corpus, table)

    features = {name: scores[name] for name in ("text_id", "n_words", "n_tokens", "n_scored", "repetition")}
    values = [_read_numbers(corpus, table, each.column, number, each.column in with_commas) for each in measures]
    # A perplexity's logarithm is what averages over tokens, and it stays finite.
    cross_entropy = -scores["logprob"] / np.maximum(scores["n_scored"], 1)
    for i, measure in enumerate(measures):
        features[f"value_{i}"] = pa.array(values[i], from_pandas=True)
        features[f"key_{i}"] = cross_entropy if measure.name == "perplexity" else values[i]
    digests = _hash_documents([column_values(table, column) for column in scored_columns])
    features |= {
        "shard": np.full(len(table), number, np.int32),
        "has_value": is_scored & ~np.isnan(values).any(0),
        "group_name": group_names(table, selection.group),
        "padding": padding(texts, is_json=manifest.settings.chat),
        "unknown": np.minimum(scores["n_unknown"] / np.maximum(n_tokens, 1), 1),
        "spelled": (np.minimum(n_tokens, scores["n_bytes"]) - n_characters) / np.maximum(n_tokens, 1),
        "vote": (np.where(n_characters >= 2 * n_tokens, 1, -1) * is_scored).astype(np.int8),
        "digest_high": digests[:, 0],
        "digest_low": digests[:, 1],
        "draw": scramble(scores["text_id"]),
    }
    return pa.table(features)


def _has_decimal_commas(cluster: Cluster, corpus: ScoredCorpus, column: Column) -> bool:
    """Tell whether any shard shows that a column of text has decimal commas. Then 1.250 is over 1,000 in all."""
    if not pa.types.is_string(column_values(corpus.read_shard(0, [column[0]]), column).type):
        return False
    answers = dict(cluster.map(partial(_shows_decimal_commas, corpus, column), range(corpus.n_shards)))
    return any(answers.values())


def _shows_decimal_commas(corpus: ScoredCorpus, column: Column, number: int) -> bool:
    """Ask the parser of numbers how it reads 1.000 among the shard's cells that have a comma or two points."""
    values = column_values(corpus.read_shard(number, [column[0]]), column)
    cells = values.filter(pc.match_substring_regex(values, r",|\..*\.")).to_pylist()
    return bool(numbers_or_nan(pd.Series([*cells, "1.000"]))[-1] == 1000)


def _read_numbers(corpus: ScoredCorpus, table: pa.Table, column: Column, number: int, has_commas: bool) -> Floats:
    """Return a column of shard `number` as floats. The cells of a csv file are stored as strings."""
    values = column_values(table, column)
    if not pa.types.is_string(values.type):
        try:
            return values.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException as error:
            wording = "measure must be a column of numbers, such as 0.5 or 1e3, and {name!r} is not ({why})."
            raise LogprobeError(
                wording, kind="not a number", option="measure", name=".".join(column), why=first_line(error)
            ) from error

    def place(row: int) -> Place:
        return place_of_row(named_rows(corpus.manifest, corpus.read_shard(number).slice(row, 1))[0])

    cells = values.to_pandas().rename(".".join(column))
    is_infinite = cells.str.fullmatch(_INFINITY, case=False, na=False)  # as an exported perplexity can be
    finite = cells.mask(is_infinite)
    if has_commas:  # This shard's own cells may not show it.
        finite.loc[len(cells)] = "0,5"
    numbers = np.array(parse_numbers(finite, place, "measure")[: len(cells)])
    numbers[is_infinite] = list(map(float, cells[is_infinite]))
    return numbers


def padding(texts: pa.ChunkedArray, is_json: bool = False) -> Floats:
    """Return the share of each text's characters that are blank or invisible, and follow two more such.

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


def group_names(table: pa.Table, column: Column | None) -> pa.ChunkedArray:
    if column is None:
        return pa.repeat("all", len(table))
    try:
        return column_values(table, column).cast(pa.string()).fill_null(_NO_GROUP)
    except pa.ArrowException as error:
        wording = "within must be a column of names, and {name!r} is not."
        raise LogprobeError(wording, kind="bad value", option="within", name=".".join(column)) from error


def _hash_documents(columns: list[pa.ChunkedArray]) -> np.ndarray:
    """Return 128 bits for each document, as unsigned integers of shape [documents, 2]."""
    if len(columns) == 1:
        contents = columns[0].cast(pa.binary()).to_pylist()
    else:
        contents = [repr(cells).encode() for cells in zip(*(each.to_pylist() for each in columns), strict=True)]
    joined = b"".join(hashlib.sha256(content).digest()[:16] for content in contents)
    return np.frombuffer(joined, np.uint64).reshape(-1, 2)


def scramble(numbers: Ints) -> np.ndarray:
    """Apply the finaliser of SplitMix64, which is one to one."""
    mixed = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))
