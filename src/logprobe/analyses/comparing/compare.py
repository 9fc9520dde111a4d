"""`logprobe.compare`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from logprobe.analyses.comparing.alike import note_settings
from logprobe.analyses.comparing.comparison import Comparison, compared
from logprobe.analyses.comparing.limits import Limits, check_measurable, checked_limits
from logprobe.analyses.comparing.running import run_in_turn, run_together
from logprobe.analyses.comparing.tables import Divergence
from logprobe.core.errors import LogprobeError, warn
from logprobe.corpus.opening import is_run, scores_of_run
from logprobe.engine.loading import ModelLike, as_backends
from logprobe.inputs.documents import Documents, make_documents
from logprobe.io.table import renumber_rows
from logprobe.results.groups import group_keys, users_columns
from logprobe.results.scores import Scores
from logprobe.scoring.job import started_as_in
from logprobe.scoring.options import Options

_INHERITED = ("window", "stride", "align", "markers", "eos", "temperature", "method")  # from a saved run


def compare(
    models: Sequence[ModelLike | Scores],
    texts: str | Iterable[Any] | None = None,
    *,
    group: str | Iterable[Any] | None = None,
    limits: Mapping[str, float] | None = None,
    context: str | Iterable[str | None] | None = None,
    joiner: str | None = None,
    window: int | None = None,
    stride: int | None = None,
    align: str = "start",
    markers: bool | None = None,
    bos: bool | None = None,
    eos: bool | None = None,
    method: str | None = None,
    as_typed: bool = False,
    progress: bool | None = None,
) -> Comparison:
    """Compare models on the same texts by bits per byte, which is fair across tokenizers.

    Args:
        models: Two or more of one kind. The first is the reference. Those that share its vocabulary run in step with
            it, in windows of one size, which gives their KL too. Any may instead be `Scores` of the same texts
            or a corpus run's folder, whose options the others then take. Give names or folders, and adapters share one
            copy of their base, while models that don't fit in memory together take turns.
        texts: Not needed if `Scores` hold them, without any context.
        group: A label for each text, or the names of columns of the table that was read: a verdict for each group.
        limits: The most that a figure may be, such as {"kl": 0.01}; for top1_agreement, the least. See `passed`.

    The other options are those of `logprobe.score`.
    """
    options = Options.among(locals())
    if not isinstance(models, Sequence) or isinstance(models, str) or len(models) < 2:
        raise LogprobeError("Give a list of two or more models: the reference, then those to compare with it.")
    gate = checked_limits(limits)
    models = [scores_of_run(str(each)) if is_run(each) else each for each in models]
    saved = [each for each in models if isinstance(each, Scores)]
    live = [each for each in models if not isinstance(each, Scores)]
    for run in saved:
        check_measurable(gate, f"the saved run of {run.settings['model']}")

    scored: list[Scores] = []
    divergences: dict[int, Divergence] = {}
    if live:
        passages = make_documents(
            _texts_of(saved) if texts is None else texts, context, joiner, as_typed or texts is None
        )
        keys = _keys(passages, saved, group, passages.as_typed)
        scored, divergences = _run(live, passages, _inheriting(options, saved), gate, saved, progress)
    elif any(each is not None for each in (texts, context, joiner)) or options != Options():
        raise LogprobeError("Scores are compared as they are. Give only scores, or else a model among them too.")
    else:
        keys = _keys(None, saved, group, as_typed)
    scores = [each if isinstance(each, Scores) else scored.pop(0) for each in models]
    if isinstance(models[0], Scores):  # then any KL is not from the reference
        divergences = {}
    places = [i for i, each in enumerate(models) if not isinstance(each, Scores)]
    comparison = compared(scores, {places[i]: each for i, each in divergences.items()}, keys, gate)
    note_settings(scores, any_saved=bool(saved))
    return comparison


def _run(
    models: list[ModelLike],
    passages: Documents,
    options: Options,
    limits: Limits,
    saved: list[Scores],
    progress: bool | None,
) -> tuple[list[Scores], dict[int, Divergence]]:
    backends = as_backends(models)
    started = map(partial(started_as_in, [run.settings for run in saved]), backends)
    if isinstance(backends, list) and options.temperature == 1:
        return run_together(list(started), passages, options, limits, progress)
    if not isinstance(backends, list):
        check_measurable(limits, "models that don't fit in memory together")
        warn("The models don't fit in memory together, so they take turns and get no KL. For that, try dtype=bfloat16.")
    return run_in_turn(started, passages, options, progress), {}


def _texts_of(saved: list[Scores]) -> list[str]:
    if not saved:
        raise LogprobeError("Give the texts to compare the models on.")
    if saved[0].settings.get("context_hash") or saved[0].regions is not None:
        raise LogprobeError("A saved run holds neither its contexts nor its prompts. Give the same input again.")
    return saved[0].texts.text.tolist()


def _inheriting(options: Options, saved: list[Scores]) -> Options:
    """With a saved run's choices, wherever the caller has made none."""
    if not saved:
        return options
    settings = saved[0].settings
    usual = Options()
    chosen = {name: settings[name] for name in _INHERITED if name in settings}
    if not settings["chat"] and settings["bos"] is False:
        chosen["bos"] = False
    if options.window is not None or chosen["window"] == settings.get("context_length", chosen["window"]):
        del chosen["window"]  # it was that model's own limit, which another may not reach
        if options.window is not None or chosen["stride"] == settings["window"] // 2:
            del chosen["stride"]
    return replace(options, **{name: chosen[name] for name in chosen if getattr(options, name) == getattr(usual, name)})


def _keys(passages: Documents | None, saved: list[Scores], group: Any, as_typed: bool) -> pd.DataFrame:
    if passages is not None and (source := passages.source) is not None:
        frame = renumber_rows(source.table.frame).iloc[source.row]
    elif saved:
        frame = users_columns(next((run for run in saved if "input" in run.settings), saved[0]))
    else:
        assert passages is not None
        frame = pd.DataFrame(index=range(passages.n_texts))
    return group_keys(frame, group, from_table=bool(frame.shape[1]), unit="text", as_typed=as_typed)
