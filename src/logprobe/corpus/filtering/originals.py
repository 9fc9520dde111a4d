"""The files that were scored, where they are now."""

import os
from dataclasses import replace
from pathlib import PurePath

from logprobe.core.errors import LogprobeError
from logprobe.corpus.changes import changed_content
from logprobe.corpus.cluster import Cluster
from logprobe.corpus.inputs import find_sources
from logprobe.corpus.manifest import Input
from logprobe.corpus.run import for_each
from logprobe.corpus.scored import Scored
from logprobe.io.finding import is_data
from logprobe.io.names import is_local, suffix_of, without_query
from logprobe.io.sources import Source, sha256_of, source_at


def originals(cluster: Cluster, scored: Scored, patterns: list[str], progress: bool | None) -> list[Input]:
    """They must hold what was scored. Those that `patterns` name come before those that the run remembers."""
    inputs = scored.manifest.inputs
    kinds = {suffix_of(each.source.url) for each in inputs}
    named = find_sources(patterns, scored.folder, lambda path: is_data(path) and suffix_of(path) in kinds)
    given = {source.url: source for source in named}
    found = [given.pop(each.source.url, None) for each in inputs]
    moved: dict[str, list[Source]] = {}
    for source in given.values():
        moved.setdefault(_file_name(source), []).append(source)
    pairs = []
    for each, same in zip(inputs, found, strict=True):
        namesakes = moved.get(_file_name(each.source))
        pairs.append((each, same or (namesakes.pop(0) if namesakes else _remembered(each, scored))))
    if changes := changed_content(pairs, lambda files: for_each(cluster, sha256_of, files, "Checking", progress)):
        raise LogprobeError(
            f"The input is not what was scored: {changes[0]}. Put it back, or score it again into a new folder."
        )
    return [replace(each, source=source) for each, source in pairs]


def _file_name(source: Source) -> str:
    return PurePath(without_query(source.url)).name


def _remembered(each: Input, scored: Scored) -> Source:
    present = (url for url in each.places(scored.folder) if is_local(url) and os.path.exists(url))
    url = next(present, each.source.url)
    try:
        return source_at(url, url)
    except LogprobeError as error:
        raise LogprobeError(
            f"{error} If it has moved, or its address needs a password or a signature, give inputs=ADDRESS."
        ) from None
