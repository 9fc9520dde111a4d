"""`logprobe.score_corpus`."""

import os
import secrets
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from logprobe.backends.loading import ModelLike, as_backend
from logprobe.backends.model import Model
from logprobe.checks import whole_number
from logprobe.corpus.cluster import cluster_for
from logprobe.corpus.folder import claimed
from logprobe.corpus.inputs import find_sources
from logprobe.corpus.manifest import manifest_path, read_manifest, reading_of
from logprobe.corpus.released import was_input
from logprobe.corpus.run import begin, resume, score_shards
from logprobe.corpus.scorer import Recipe, forget
from logprobe.errors import LogprobeError
from logprobe.files.names import is_local
from logprobe.files.record import Quoting, Split
from logprobe.scoring.options import Options

AnyPath = str | os.PathLike[str]


def score_corpus(
    model: ModelLike,
    inputs: AnyPath | Iterable[AnyPath],
    output: AnyPath,
    *,
    column: str = "text",
    split: Split | None = None,
    encoding: str | None = None,
    quoting: Quoting | None = None,
    sheet: str | int | None = None,
    delimiter: str | None = None,
    header_row: int | None = None,
    max_bytes: int = 10_000_000,
    tokens: bool = False,
    shard_bytes: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    window: int | None = None,
    stride: int | None = None,
    align: str = "start",
    markers: bool = False,
    bos: bool | None = None,
    eos: bool = False,
    temperature: float = 1.0,
    method: str | None = None,
    mask_probability: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Score a corpus of any size into a folder of Parquet shards. The same call resumes a run that was broken off.

    The options from `split` to `header_row` are those of `logprobe.read`, from `device` to `trust_remote_code` those of
    `logprobe.load`, and from `window` to `seed` those of `logprobe.score`.

    Args:
        model: A name or folder to load. Without a cluster, also what `logprobe.load` returns.
        inputs: Paths, globs, folders or fsspec URLs, of any file that `logprobe.read` takes.
        output: A new or empty folder, or that of the run to resume. Every worker must see it at the same path.
        column: The column that holds the text, or a field inside one, such as "page.text". It may hold conversations.
        max_bytes: A larger record is set aside.
        tokens: Also keep the score of every token.
        shard_bytes: About how much input goes into each shard of a new run. By default it grows with the corpus.
        workers: Start a Dask cluster of this many processes on this machine.
        scheduler: Use the Dask cluster at this address.
        progress: Show documents, tokens a second and time left. By default only in a terminal.

    Returns:
        The whole corpus's figures, in which `n_documents + n_set_aside == n_read`.
    """
    options = Options.among(locals())
    folder = _folder(output)
    reading = reading_of(
        column,
        sheet=sheet,
        split=split,
        encoding=encoding,
        delimiter=delimiter,
        quoting=quoting,
        header_row=header_row,
        max_bytes=whole_number("max_bytes", max_bytes, 1),
    )
    for name, value in {"shard_bytes": shard_bytes, "workers": workers}.items():
        if value is not None:
            whole_number(name, value, 1)
    if workers is not None and scheduler is not None:
        raise LogprobeError("workers starts a cluster here, and scheduler uses yours. Give one of them.")
    loading = {"device": device, "dtype": dtype, "revision": revision, "trust_remote_code": trust_remote_code}
    named = _named(model, loading, is_remote=workers is not None or scheduler is not None)
    recipe = Recipe(secrets.token_hex(8), named, loading, options, spread=workers is not None)
    is_input = None
    if manifest_path(folder).exists() and (stored := read_manifest(folder)).version == 1:
        recipe = replace(recipe, is_released=True)
        is_input = was_input(stored, folder)
    sources = find_sources(_patterns(inputs), folder, is_input)

    with claimed(folder), cluster_for(workers, scheduler) as cluster:
        try:
            if manifest_path(folder).exists():
                manifest = resume(cluster, folder, sources, reading, recipe, bool(tokens), progress)
            else:
                manifest = begin(cluster, folder, sources, reading, recipe, bool(tokens), progress, shard_bytes)
            return score_shards(cluster, folder, manifest, recipe, progress)
        finally:
            cluster.everywhere(forget, recipe.token)


def _folder(output: AnyPath) -> Path:
    if not isinstance(output, str | os.PathLike) or not is_local(path := os.fspath(output).removeprefix("file://")):
        raise LogprobeError(f"The output must be a folder on a local or shared file system, not {output!r}.")
    return Path(path).expanduser()


def _patterns(inputs: Any) -> list[str]:
    given = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    if not given or hasattr(inputs, "shape") or not all(isinstance(each, str | os.PathLike) for each in given):
        raise LogprobeError("A corpus is one or more paths, globs or URLs. For texts in memory, use logprobe.score.")
    return list(map(os.fspath, given))


def _named(model: Any, loading: dict[str, Any], is_remote: bool) -> str | Model:
    if isinstance(model, str | os.PathLike):
        name = os.path.expanduser(model)
        return os.path.abspath(name) if os.path.isdir(name) else name  # a worker may run in another folder
    if is_remote:
        raise LogprobeError(
            "Each worker loads the model itself. Give its name, or a folder that save_pretrained wrote."
        )
    if any(loading.values()):
        raise LogprobeError("device, dtype and revision apply to a name or a folder. Give them to logprobe.load.")
    return Model(as_backend(model))
