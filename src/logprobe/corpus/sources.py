"""The files of a corpus: finding them, and telling whether they still hold what a run has scored."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.core.errors import LogprobeError, first_line
from logprobe.corpus.cluster import Cluster
from logprobe.corpus.folder import ScoredCorpus
from logprobe.corpus.manifest import Input, manifest_path, refuse_changes
from logprobe.io.finding import find_files, is_data
from logprobe.io.names import SIDE_FOLDER, is_local, suffix_of, without_query, without_secrets
from logprobe.io.sources import Source, sha256_of, source_at
from logprobe.io.writing.atomic import replacing_file

_DATA_SET_NAME = "dataset.parquet"
_DATA_SET_DIGEST = "logprobe.content"
_ROWS_AT_ONCE = 1000


def as_patterns(inputs: Any) -> list[str]:
    given = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    if not given or hasattr(inputs, "shape") or not all(isinstance(each, str | os.PathLike) for each in given):
        wording = (
            "A corpus is one or more paths, globs or URLs, or a data set. For texts in memory, use logprobe.score."
        )
        raise LogprobeError(wording, kind="bad value", option="inputs")
    return list(map(os.fspath, given))


def find_sources(patterns: list[str], output: Path, suffixes: set[str] | None = None) -> list[Source]:
    """Return the files that the paths, globs, folders and URLs name, each once, and none that is in `output`."""

    def is_in_output(path: str) -> bool:
        return is_local(path) and output.is_dir() and Path(os.path.realpath(path)).is_relative_to(output.resolve())

    def is_wanted(path: str) -> bool:
        return not is_in_output(path) and is_data(path) and (suffixes is None or suffix_of(path) in suffixes)

    found: dict[str, Source] = {}
    for pattern in (each.removeprefix("file://") for each in patterns):
        path = os.path.expanduser(pattern)
        if pattern == "-" or (os.path.exists(path) and not os.path.isdir(path) and not os.path.isfile(path)):
            wording = "A corpus is read more than once, so it can't be standard input or a pipe. Give files."
            raise LogprobeError(wording, kind="input is a pipe")
        if is_in_output(path):
            wording = "{pattern} is inside the output folder {output}. Give the output a folder of its own."
            raise LogprobeError(wording, kind="bad output", option="output", pattern=pattern, output=output)
        for file in find_files(pattern, True, is_wanted, may_be_plain=True):
            url = os.path.abspath(file) if is_local(file) else file
            name = os.path.normpath(file) if is_local(file) else file
            found.setdefault(url, source_at(url, name))
    return list(found.values())


def is_data_set(inputs: Any) -> bool:
    """Tell whether the input is a Hugging Face data set, and refuse one that has several splits."""
    if isinstance(inputs, dict) and hasattr(inputs, "with_format"):
        wording = "That data set has the splits {splits}. Give one of them."
        raise LogprobeError(wording, kind="several splits", option="inputs", splits=", ".join(map(str, inputs)))
    return hasattr(inputs, "with_format") and hasattr(inputs, "iter")


def copy_data_set(data_set: Any, folder: Path) -> Source:
    """Copy a data set into the run, with its selection and order, because workers and `filter` need a file.

    For a run that resumes, the data set must be what was copied.
    """
    path = folder.resolve() / SIDE_FOLDER / _DATA_SET_NAME
    digest = hashlib.sha256()

    def read_tables() -> Iterator[pa.Table]:
        for table in data_set.with_format("arrow").iter(_ROWS_AT_ONCE):
            for batch in table.combine_chunks().to_batches():
                digest.update(batch.serialize())
            yield table

    tables = read_tables()
    if not manifest_path(folder).exists():
        if (first := next(tables, None)) is None:
            raise LogprobeError("The data set is empty. Give one that holds documents.", kind="no documents")
        with replacing_file(path) as temporary, pq.ParquetWriter(temporary, first.schema, compression="zstd") as writer:
            for table in chain([first], tables):
                writer.write_table(_cast_table(table, first.schema))
            writer.add_key_value_metadata({_DATA_SET_DIGEST: digest.hexdigest()})
    elif not path.exists():
        refuse_changes(folder, ["its input was no data set"])
    elif sum(map(len, tables)) != (stored := pq.read_metadata(path)).num_rows:
        refuse_changes(folder, [f"the data set had {stored.num_rows:,} rows"])
    elif stored.metadata[_DATA_SET_DIGEST.encode()].decode() != digest.hexdigest():
        refuse_changes(folder, ["the content of the data set has changed"])
    return source_at(str(path), _DATA_SET_NAME)


def _cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give a batch the types of the first. A streaming data set may guess them anew for each."""
    try:
        return table.cast(schema)
    except (ValueError, pa.ArrowException) as error:
        wording = "The data set's columns change on the way ({why}). Give it features."
        raise LogprobeError(wording, kind="columns differ", why=first_line(error)) from error


def match_inputs(cluster: Cluster, inputs: list[Input], sources: list[Source], folder: Path) -> list[Input]:
    """Return a run's inputs as the files that it is resumed with, and refuse any others.

    An address may have been signed anew.
    """
    unmatched: dict[str, list[Source]] = {}
    for source in sources:
        unmatched.setdefault(without_secrets(source.url), []).append(source)
    pairs = []
    changes = []
    for each in inputs:
        if same := next(filter(None, (unmatched.get(without_secrets(url)) for url in each.places(folder))), None):
            pairs.append((each, same.pop(0)))
        else:
            changes.append(f"{without_secrets(each.source.name)} is no longer among the inputs")
    changes += [f"{source.name} is a new input" for left in unmatched.values() for source in left]
    refuse_changes(folder, changes or _describe_content_changes(cluster, pairs))
    return [replace(old, source=replace(new, name=without_secrets(old.source.name))) for old, new in pairs]


def locate_inputs(cluster: Cluster, corpus: ScoredCorpus, patterns: list[str]) -> list[Input]:
    """Return a finished run's inputs where they are now, and refuse them if they have changed.

    The files that `patterns` name come before those that the run remembers.
    """
    inputs = corpus.manifest.inputs
    named = find_sources(patterns, corpus.folder, {suffix_of(each.source.url) for each in inputs})
    by_url = {source.url: source for source in named}
    unmoved = [by_url.pop(each.source.url, None) for each in inputs]
    by_name: dict[str, list[Source]] = {}
    for source in by_url.values():
        by_name.setdefault(_file_name(source), []).append(source)
    pairs = []
    for each, same in zip(inputs, unmoved, strict=True):
        namesakes = by_name.get(_file_name(each.source))
        pairs.append((each, same or (namesakes.pop(0) if namesakes else _remembered_source(each, corpus.folder))))
    if changes := _describe_content_changes(cluster, pairs):
        wording = "The input is not what was scored: {change}. Put it back, or score it again into a new folder."
        raise LogprobeError(wording, kind="input changed", change=changes[0])
    return [replace(each, source=source) for each, source in pairs]


def _file_name(source: Source) -> str:
    return PurePath(without_query(source.url)).name


def _remembered_source(each: Input, folder: Path) -> Source:
    url = next((url for url in each.places(folder) if is_local(url) and os.path.exists(url)), each.source.url)
    try:
        return source_at(url, url)
    except LogprobeError as error:
        wording = "{cause} If it has moved, or its address needs a password or a signature, give inputs=ADDRESS."
        raise LogprobeError(wording, kind="input moved", option="inputs", cause=error) from None


def _describe_content_changes(cluster: Cluster, pairs: list[tuple[Input, Source]]) -> list[str]:
    """Say which files differ from what was scored. A file is read again only if its stamp can't vouch for it."""
    if resized := [(old, new) for old, new in pairs if old.source.size != new.size]:
        return [f"{new.name} had {old.source.size:,} bytes and now has {new.size:,}" for old, new in resized]
    doubtful = [(old, new) for old, new in pairs if new.stamp is None or new.stamp != old.source.stamp]
    digests = cluster.map_files("Checking", sha256_of, [new for _, new in doubtful])
    changed = [new for (old, new), digest in zip(doubtful, digests, strict=True) if digest != old.sha256]
    return [f"the content of {source.name} has changed" for source in changed]
