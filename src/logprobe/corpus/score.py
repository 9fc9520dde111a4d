"""`logprobe.score_corpus`."""

import os
import secrets
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from logprobe.analyses.additions import Additions
from logprobe.analyses.calibration.calibration import Calibration
from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number
from logprobe.corpus.cluster import check_cluster, cluster_for
from logprobe.corpus.contexts import Contexts
from logprobe.corpus.data_sets import copy_of, is_data_set
from logprobe.corpus.folder import claimed, local_path
from logprobe.corpus.inputs import find_sources, patterns_of
from logprobe.corpus.manifest import manifest_path, read_manifest, reading_of
from logprobe.corpus.released import was_input
from logprobe.corpus.run import begin, resume, score_shards
from logprobe.corpus.scorer import Recipe, forget
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.engine.protocol import Model
from logprobe.io.columns import Names
from logprobe.io.options import Quoting, Split
from logprobe.scoring.measures.frequency import Unigrams
from logprobe.scoring.options import MIN_K_SHARE, AskedMeasures, Options

if TYPE_CHECKING:
    from logprobe.analyses.bias.biases import BiasLike

AnyPath = str | os.PathLike[str]


def score_corpus(
    model: ModelLike,
    inputs: AnyPath | Iterable[Any],
    output: AnyPath,
    *,
    column: str = "text",
    context_column: Names = None,
    context_template: str | None = None,
    split: Split | None = None,
    encoding: str | None = None,
    quoting: Quoting | None = None,
    sheet: str | int | None = None,
    delimiter: str | None = None,
    header_row: int | None = None,
    as_typed: bool = False,
    max_bytes: int = 10_000_000,
    tokens: bool = False,
    shard_bytes: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    tokenizer: Any = None,
    context_length: int | None = None,
    context: str | None = None,
    joiner: str | None = None,
    context_gain: bool = False,
    window: int | None = None,
    stride: int | None = None,
    align: str = "start",
    markers: bool = False,
    bos: bool | None = None,
    eos: bool | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    rank: bool = False,
    top_k: int = 0,
    word_boundary: bool | str = False,
    method: str | None = None,
    mask_probability: float | None = None,
    select: str = "random",
    seed: int = 0,
    measures: AskedMeasures = (),
    reference: ModelLike | None = None,
    min_k_share: float = MIN_K_SHARE,
    calibration: Calibration | AnyPath | None = None,
    unigrams: Unigrams | None = None,
    jacobian: bool = False,
    bias: "BiasLike" = None,
    bias_scale: float = 1.0,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Score a corpus of any size into a folder of Parquet shards. The same call resumes a run that was broken off.

    The options from `context_column` to `as_typed` are those of `logprobe.read`, from `device` to `context_length`
    those of `logprobe.load`, and from `context` to `bias_scale` those of `logprobe.score`.

    Args:
        model: A name or folder to load. Without a cluster, also what `logprobe.load` returns.
        inputs: Paths, globs, folders or URLs, of any file that `logprobe.read` takes; the folder of another run; or a
            Hugging Face data set, of which the output then keeps a copy.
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
    additions = Additions.among(locals())
    if (entropy or top_k) and not tokens:
        raise LogprobeError("Entropy and the likeliest tokens are in the token table. Keep it with tokens=True.")
    folder = local_path(output, "The output")
    stored = read_manifest(folder) if manifest_path(folder).exists() else None
    is_older = stored is not None and stored.version < 3  # it goes on reading its input as it began to
    contexts = Contexts.checked(context_column, context_template, context, joiner, as_typed or is_older)
    if stored is not None and is_older:
        options = _as_begun(options, stored.settings)
    reading = reading_of(
        column,
        contexts.names,
        sheet=sheet,
        split=split,
        encoding=encoding,
        delimiter=delimiter,
        quoting=quoting,
        header_row=header_row,
        max_bytes=whole_number("max_bytes", max_bytes, 1),
        as_typed=contexts.as_typed,
    )
    if shard_bytes is not None:
        whole_number("shard_bytes", shard_bytes, 1)
    check_cluster(workers, scheduler)
    loading: dict[str, Any] = {
        "device": device,
        "dtype": dtype,
        "revision": revision,
        "trust_remote_code": trust_remote_code,
    }
    loading |= {"tokenizer": _anywhere(tokenizer), "context_length": context_length}
    is_remote = workers is not None or scheduler is not None
    named = _named(model, loading, is_remote)
    second = None if reference is None else _named(reference, {}, is_remote)
    recipe = Recipe(secrets.token_hex(8), named, loading, options, contexts, additions, second, workers is not None)
    recipe = replace(recipe, is_released=stored is not None and stored.version == 1)
    is_input = was_input(stored, folder) if stored is not None and is_older else None
    sources = [] if is_data_set(inputs) else find_sources(patterns_of(inputs), folder, is_input)

    with claimed(folder), cluster_for(workers, scheduler) as cluster:
        sources = sources or [copy_of(inputs, folder)]
        if context_column is None and not is_older:
            recipe = replace(recipe, contexts=contexts.inferred(sources[0], reading))
            reading = replace(reading, named=(column, *recipe.contexts.names))
        try:
            if manifest_path(folder).exists():
                manifest = resume(cluster, folder, sources, reading, recipe, bool(tokens), progress)
            else:
                manifest = begin(cluster, folder, sources, reading, recipe, bool(tokens), progress, shard_bytes)
            return score_shards(cluster, folder, manifest, recipe, progress)
        finally:
            cluster.everywhere(forget, recipe.token)


def _as_begun(options: Options, settings: dict[str, Any]) -> Options:
    """Return the options with the defaults under which a run of version 1 or 2 was begun."""
    has_context = any(map(settings.get, ("chat", "context", "context_column", "context_template")))
    window = options.window or (settings["window"] if has_context else None)
    return replace(options, eos=bool(options.eos), window=window)


def _anywhere(given: Any) -> Any:
    """A path as it holds for a worker that runs in another folder."""
    if not isinstance(given, str | os.PathLike):
        return given
    name = os.path.expanduser(given)
    return os.path.abspath(name) if os.path.exists(name) else name


def _named(model: Any, loading: dict[str, Any], is_remote: bool) -> str | Model:
    if isinstance(model, str | os.PathLike):
        return str(_anywhere(model))
    if is_remote:
        raise LogprobeError(
            "Each worker loads the model itself. Give its name, or a folder that save_pretrained wrote."
        )
    if any(loading.values()):
        raise LogprobeError("device, dtype and the like apply to a name or a folder. Give them to logprobe.load.")
    return Model(as_backend(model))
