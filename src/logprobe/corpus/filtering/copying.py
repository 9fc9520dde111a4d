"""The kept records, copied from the input as they stand there: a file for each input, in its format."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice, repeat, takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from logprobe.corpus.changes import changed_content
from logprobe.corpus.filtering.rules import Cut
from logprobe.corpus.filtering.scored import Scored
from logprobe.corpus.manifest import Input
from logprobe.errors import LogprobeError
from logprobe.files.names import is_local, path_in
from logprobe.files.reader import records_from
from logprobe.files.record import Reading, Record
from logprobe.files.sources import check_unchanged, sha256_of, source_at
from logprobe.files.writing.atomic import replacing_folder
from logprobe.files.writing.copies import copier


def current_inputs(scored: Scored) -> list[Input]:
    """The inputs where they are now. They must hold what was scored."""
    pairs = []
    for each in scored.manifest.inputs:
        url = next((url for url in each.places(scored.folder) if is_local(url) and os.path.exists(url)), None)
        pairs.append((each, source_at(url or each.source.url, url or each.source.url)))
    if changes := changed_content(pairs, lambda sources: {source.url: sha256_of(source) for source in sources}):
        raise LogprobeError(
            f"The input is not what was scored: {changes[0]}. Put it back, or score it again into a new folder."
        )
    return [replace(each, source=source) for each, source in pairs]


def copy_kept(
    inputs: list[Input],
    reading: Reading,
    shards: Iterable[pd.DataFrame],
    cuts: list[Cut],
    folder: Path,
    progress: Callable[[int, int], None],
) -> None:
    """With several bands each has a folder. An input from which a band has nothing gets no file there."""
    bands = _bands(shards, cuts)
    several = sum(cut.band is not None for cut in cuts) > 1
    with replacing_folder(folder, ours=set()) as temporary:
        for i, (each, name) in enumerate(zip(inputs, _names(inputs), strict=True)):
            with ExitStack() as stack:
                writers: dict[str, Callable[[Record], Any]] = {}
                n_left = each.n_records
                for record in islice(records_from(each.source, each.layout, reading), each.n_records):
                    n_left -= 1
                    if (band := next(bands)) is None:
                        continue
                    if band not in writers:
                        place = temporary / band if several else temporary
                        writers[band] = stack.enter_context(copier(each.source, each.layout, place / name))
                    writers[band](record)
            check_unchanged(each.source)
            if n_left:  # then scores and records are out of step
                raise LogprobeError(f"{each.source.name} no longer reads as it did. Score it again into a new folder.")
            progress(i + 1, len(inputs))


def _bands(shards: Iterable[pd.DataFrame], cuts: list[Cut]) -> Iterator[str | None]:
    """The band of every record in turn. One that was set aside has no row, and so no band."""
    at = 0
    for documents in shards:
        for text_id, outcome in zip(documents.text_id.tolist(), documents.outcome.tolist(), strict=True):
            yield from repeat(None, text_id - at)
            yield cuts[outcome].band
            at = text_id + 1
    yield from repeat(None)


def _names(inputs: list[Input]) -> list[Path]:
    """Each input's path from the folder that they all share."""
    urls = (path_in(each.source.url).partition("::")[0].replace(os.sep, "/") for each in inputs)
    paths = [[part.rstrip(":") for part in url.split("/") if part.strip(".:")] for url in urls]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    names: dict[Path, None] = {}
    for path in paths:
        name = Path(*path[shared:])
        if name in names:
            name = name.with_name(f"{len(names)}-{name.name}")
        names[name] = None
    return list(names)
