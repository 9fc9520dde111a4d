"""`logprobe.score_corpus`."""

import codecs
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logprobe.checks import whole_number
from logprobe.corpus.cluster import cluster_for
from logprobe.corpus.files.record import Reading
from logprobe.corpus.files.sources import find_sources, is_local
from logprobe.corpus.folder import claimed
from logprobe.corpus.manifest import manifest_path
from logprobe.corpus.run import begin, resume, score_shards
from logprobe.corpus.scorer import Recipe, forget
from logprobe.errors import LogprobeError
from logprobe.text.files import table
from logprobe.text.files.plain import Split
from logprobe.text.read import checked

if TYPE_CHECKING:
    from logprobe.backends.model import Model

AnyPath = str | os.PathLike[str]


def score_corpus(
    model: "Model | AnyPath",
    inputs: AnyPath | Iterable[AnyPath],
    output: AnyPath,
    *,
    column: str = "text",
    split: Split | None = None,
    encoding: str | None = None,
    quoting: table.Quoting | None = None,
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
    bos: bool | None = None,
    eos: bool = False,
    temperature: float = 1.0,
    method: str | None = None,
    mask_probability: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Score a corpus of any size into a folder of Parquet shards. The same call resumes a run that was broken off.

    The options from `device` to `trust_remote_code` are those of `logprobe.load`, and from `window` to `seed` those
    of `logprobe.score`.

    Args:
        model: A name or folder to load. Without a cluster, also what `logprobe.load` returns.
        inputs: Paths, globs, folders or fsspec URLs of jsonl, Parquet, csv, tsv or text, plain or compressed.
        output: A new or empty folder, or that of the run to resume. Every worker must see it at the same path.
        column: The field that holds the text.
        split: Cut plain text into a document for each "line" or "paragraph". By default a file is one.
        encoding: Needed only if the files are not UTF-8.
        quoting: "standard" if quotes enclose cells, "none" if they are part of the text. By default the file tells.
        max_bytes: A larger record is set aside.
        tokens: Also keep the score of every token.
        shard_bytes: About how much input goes into each shard of a new run. By default it grows with the corpus.
        workers: Start a Dask cluster of this many processes on this machine.
        scheduler: Use the Dask cluster at this address.
        progress: Show documents, tokens a second and time left. By default only in a terminal.

    Returns:
        The whole corpus's figures, in which `n_documents + n_set_aside == n_read`.
    """
    folder, reading = _folder(output), _reading(column, split, encoding, quoting, max_bytes)
    for name, value in {"shard_bytes": shard_bytes, "workers": workers}.items():
        if value is not None:
            whole_number(name, value, 1)
    if workers is not None and scheduler is not None:
        raise LogprobeError("workers starts a cluster here, and scheduler uses yours. Give one of them.")
    loading = {"device": device, "dtype": dtype, "revision": revision, "trust_remote_code": trust_remote_code}
    options: dict[str, Any] = {"window": window, "stride": stride, "bos": bos, "eos": eos, "temperature": temperature}
    options |= {"method": method, "mask_probability": mask_probability, "seed": seed}
    named = _named(model, loading, is_remote=workers is not None or scheduler is not None)
    recipe = Recipe(secrets.token_hex(8), named, loading, options, spread=workers is not None)
    sources = find_sources(_patterns(inputs), folder)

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


def _reading(column: str, split: Split | None, encoding: str | None, quoting: Any, max_bytes: int) -> Reading:
    checked(table.Reading(split=split, quoting=quoting))
    whole_number("max_bytes", max_bytes, 1)
    if not isinstance(column, str):
        raise LogprobeError(f"column must be one name, not {column!r}. Score each column into a folder of its own.")
    try:
        codec = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
        is_narrow = b'\r\n",'.decode(codec, "replace") == '\r\n",'
    except LookupError:
        raise LogprobeError(f"Unknown encoding {encoding!r}. Use a name such as utf-8, cp1252 or shift_jis.") from None
    if not is_narrow:
        raise LogprobeError(
            f"Files in {encoding} can't be read by the line. Convert them to UTF-8, such as with iconv."
        )
    return Reading(column, split, None if codec == "utf-8" else codec, quoting, max_bytes)


def _named(model: Any, loading: dict[str, Any], is_remote: bool) -> "str | Model":
    if isinstance(model, str | os.PathLike):
        name = os.path.expanduser(model)
        return os.path.abspath(name) if os.path.isdir(name) else name  # a worker may run in another folder
    from logprobe.api import as_model

    if is_remote:
        raise LogprobeError(
            "Each worker loads the model itself. Give its name, or a folder that save_pretrained wrote."
        )
    if any(loading.values()):
        raise LogprobeError("device, dtype and revision apply to a name or a folder. Give them to logprobe.load.")
    return as_model(model)
