"""The beginnings of some documents, with the surprisal of their tokens."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from logprobe.core.errors import LogprobeError, warn
from logprobe.corpus.changes import changed_model
from logprobe.corpus.folder import shard_path, tokens_path
from logprobe.corpus.scored import Scored, readable
from logprobe.corpus.scorer import Recipe, Scorer
from logprobe.engine.protocol import Model
from logprobe.io.columns import fold_name
from logprobe.scoring.options import Options

SHOWN_CHARACTERS = 500
_SPAN = ["start", "end", "surprisal_bits"]
_ID_NAMES = ("id", "(doc|document|text) ?id|uu?id|guid", ".* id|ur[il]")  # the likeliest first


@dataclass(frozen=True)
class Sample:
    place: str
    text: str
    is_cut: bool
    spans: list[tuple[int, int, float]]


def samples_of(
    scored: Scored, wanted: pd.DataFrame, model: str | Model | None, trust_remote_code: bool
) -> dict[int, Sample]:
    """By text_id. Colours come from stored tokens if there are any, and else from the model."""
    samples: dict[int, Sample] = {}
    stored: list[pd.DataFrame] = []
    ours = scored.manifest.columns
    folder = scored.folder
    ids = _id_columns(scored)
    columns = [ours[name] for name in ("text_id", "file", "row", "line") if name in ours]
    columns += [scored.manifest.column, *ids]
    has_tokens = all(tokens_path(folder, shard).exists() for shard in wanted.shard)
    for shard, own in wanted.groupby("shard"):
        for row in _rows(shard_path(folder, shard), columns, own).to_dict("records"):
            text = row[scored.manifest.column]
            place = _place(row, ours, ids)
            samples[row[ours["text_id"]]] = Sample(place, _beginning(text), len(text) > SHOWN_CHARACTERS, [])
        if has_tokens:
            stored.append(_rows(tokens_path(folder, shard), ["text_id", *_SPAN], own))
    if scored.manifest.settings.get("chat"):  # the scores are of their turns, and not of the JSON that is shown
        return samples
    settings = scored.manifest.settings
    if not has_tokens and (scored.manifest.reading.named[1:] or settings.get("context") or settings.get("bias")):
        return samples  # the text alone would get other colours
    try:
        tokens = pd.concat(stored) if has_tokens else _scored_again(scored, samples, model, trust_remote_code)
    except LogprobeError as error:
        warn(f"The samples have no colours. {error} Say where the model is now, with model=FOLDER.")
        return samples
    for text_id, own in tokens.groupby("text_id"):
        spans = own[_SPAN][own.end <= len(samples[text_id].text)]
        samples[text_id] = replace(samples[text_id], spans=list(spans.itertuples(index=False, name=None)))
    return samples


def without_folders(name: str) -> str:
    """Return an absolute path's last part, and any other name as it is. A page is made to be passed on."""
    return Path(name).name if os.path.isabs(name) else name


def _id_columns(scored: Scored) -> list[str]:
    """The one by which the user knows a document, if there is one."""
    manifest = scored.manifest
    names = [field.name for field in manifest.schema if not pa.types.is_nested(field.type)]
    names = [name for name in names if name != manifest.column]
    return [name for pattern in _ID_NAMES for name in names if re.fullmatch(pattern, fold_name(name))][:1]


def _place(row: dict[str, Any], ours: dict[str, str], ids: list[str]) -> str:
    line = row.get(ours.get("line", ""))
    where = f"row {row[ours['row']]:,}" if pd.isna(line) else f"line {line:,}"
    named = "".join(f" · {name} {row[name]!s:.100}" for name in ids if not pd.isna(row[name]))
    return f"{without_folders(row[ours['file']])}, {where}{named}"


def _beginning(text: str) -> str:
    """Up to a space if one is near, since half a word would be scored as a surprise."""
    if len(text) <= SHOWN_CHARACTERS:
        return text
    space = text.rfind(" ", SHOWN_CHARACTERS - 40, SHOWN_CHARACTERS + 1)
    return text[: SHOWN_CHARACTERS if space < 0 else space]


def _rows(path: Path, columns: list[str], wanted: pd.DataFrame) -> pd.DataFrame:
    """Those whose first column is a wanted text_id."""
    with readable(path) as file:
        tables = (file.read_row_group(i, columns) for i in range(file.num_row_groups))
        found = [table.filter(pc.field(columns[0]).isin(wanted.text_id.tolist())) for table in tables]
    return pa.concat_tables(found).to_pandas(integer_object_nulls=True)


def _scored_again(scored: Scored, samples: dict[int, Sample], model: str | Model | None, trust: bool) -> pd.DataFrame:
    used = scored.manifest.model
    options = Options.among(scored.manifest.settings)
    loading = used.get("loading", {"dtype": used["dtype"]}) | {"trust_remote_code": trust}
    loading["revision"] = None if model else used["revision"]
    if not (model := model or used.get("source", used["name"])):
        raise LogprobeError(f"{used['name']} was scored from memory.")
    scorer = Scorer(Recipe("", model, loading, options, is_released=scored.manifest.version == 1))
    if changes := changed_model(used, scorer.description["model"]):
        raise LogprobeError(f"Since the corpus was scored, {changes[0]}.")
    tokens = scorer.prepare([sample.text for sample in samples.values()]).score().tokens
    return tokens.assign(text_id=tokens.text_id.map(dict(enumerate(samples))))
