"""The beginnings of some documents, with the surprisal of their tokens."""

from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from logprobe.corpus.changes import changed_model
from logprobe.corpus.filtering.scored import Scored, readable
from logprobe.corpus.folder import shard_path, tokens_path
from logprobe.corpus.scorer import Recipe, Scorer
from logprobe.errors import LogprobeError, warn
from logprobe.scoring.options import Options

SHOWN_CHARACTERS = 500
_SPAN = ["start", "end", "surprisal_bits"]


@dataclass(frozen=True)
class Sample:
    file: str
    row: int
    text: str
    is_cut: bool
    spans: list[tuple[int, int, float]]


def samples_of(scored: Scored, wanted: pd.DataFrame, model: str | None, trust_remote_code: bool) -> dict[int, Sample]:
    """By text_id. Colours come from stored tokens if there are any, and else from the model."""
    samples: dict[int, Sample] = {}
    stored: list[pd.DataFrame] = []
    ours = scored.manifest.columns
    folder = scored.folder
    has_tokens = all(tokens_path(folder, shard).exists() for shard in wanted.shard)
    for shard, own in wanted.groupby("shard"):
        columns = [ours["text_id"], ours["file"], ours["row"], scored.manifest.column]
        for text_id, file, row, text in _rows(shard_path(folder, shard), columns, own).itertuples(index=False):
            samples[text_id] = Sample(file, row, _beginning(text), len(text) > SHOWN_CHARACTERS, [])
        if has_tokens:
            stored.append(_rows(tokens_path(folder, shard), ["text_id", *_SPAN], own))
    if scored.manifest.settings.get("chat"):  # the scores are of their turns, and not of the JSON that is shown
        return samples
    try:
        tokens = pd.concat(stored) if has_tokens else _scored_again(scored, samples, model, trust_remote_code)
    except LogprobeError as error:
        warn(f"The samples have no colours. {error} If the model has moved, give --model.")
        return samples
    for text_id, own in tokens.groupby("text_id"):
        spans = own[_SPAN][own.end <= len(samples[text_id].text)]
        samples[text_id] = replace(samples[text_id], spans=list(spans.itertuples(index=False, name=None)))
    return samples


def _beginning(text: str) -> str:
    """Up to a space if one is near, since half a word would be scored as a surprise."""
    if len(text) <= SHOWN_CHARACTERS:
        return text
    space = text.rfind(" ", SHOWN_CHARACTERS - 40, SHOWN_CHARACTERS + 1)
    return text[: SHOWN_CHARACTERS if space < 0 else space]


def _rows(path: Path, columns: list[str], wanted: pd.DataFrame) -> pd.DataFrame:
    """Those whose first column is a wanted text_id."""
    with readable(path) as file:
        frames = (file.read_row_group(i, columns).to_pandas()[columns] for i in range(file.num_row_groups))
        return pd.concat([frame[frame[columns[0]].isin(wanted.text_id)] for frame in frames])


def _scored_again(scored: Scored, samples: dict[int, Sample], model: str | None, trust: bool) -> pd.DataFrame:
    used = scored.manifest.model
    options = Options.among(scored.manifest.settings)
    revision = None if model else used["revision"]
    loading = {"device": None, "dtype": used["dtype"], "revision": revision, "trust_remote_code": trust}
    scorer = Scorer(Recipe("", model or used["name"], loading, options, is_released=scored.manifest.version == 1))
    if changes := changed_model(used, scorer.description["model"]):
        raise LogprobeError(f"Since the corpus was scored, {changes[0]}.")
    tokens = scorer.prepare([sample.text for sample in samples.values()]).score().tokens
    return tokens.assign(text_id=tokens.text_id.map(dict(enumerate(samples))))
