"""The little of a run that a page needs to show its texts in colour."""

from collections.abc import Callable

import pandas as pd

from logprobe.results.display import report
from logprobe.results.media import shown_media
from logprobe.results.tables import Tables

_CONTEXT = 800  # characters that are kept of a context's end


def span_tables(tables: Tables) -> Tables:
    """Return a run's `texts` with the end of each one's context, its `tokens` with their surprisal, and any `media`."""
    texts = tables["texts"][["text_id", "text"]]
    context = pd.Series("", texts.index, "str")
    if (contexts := tables.get("contexts")) is not None:
        whole = texts.text_id.map(contexts.groupby("text_id").context.first()).fillna("").astype("str")
        context = whole.mask(whole.str.len() > _CONTEXT, "…" + whole.str[-_CONTEXT:])
    tokens = tables["tokens"][["text_id", "start", "end", "surprisal_bits"]]
    media = {"media": tables["media"]} if "media" in tables else {}
    return {"texts": texts.assign(context=context), "tokens": tokens} | media


def media_parts(tables: Tables) -> list[report.Part]:
    """Return the part that holds the images and recordings, each once, if there are any. It comes before the texts."""
    return [{"part": "media", "shown": shown_media(tables["media"])[0]}] if "media" in tables else []


def media_places(tables: Tables) -> dict[int, list[int]]:
    """Return each text's images and recordings, by their places in `media_parts`."""
    media: dict[int, list[int]] = {}
    if "media" in tables:
        for i, place in zip(tables["media"].text_id, pd.factorize(tables["media"].digest)[0].tolist(), strict=True):
            media.setdefault(i, []).append(place)
    return media


def colouring(tables: Tables) -> Callable[[int, str], report.Part]:
    """Return a function that gives a text of such tables in colour, by its number and under a label."""
    texts, contexts = (tables["texts"][name].tolist() for name in ("text", "context"))
    tokens = tables["tokens"]
    bounds = tokens.text_id.searchsorted(range(len(texts) + 1))
    columns = [tokens[name].to_numpy() for name in ("start", "end", "surprisal_bits")]
    media = media_places(tables)

    def coloured(i: int, label: str) -> report.Part:
        spans = zip(*(column[bounds[i] : bounds[i + 1]].tolist() for column in columns), strict=True)
        return report.coloured(texts[i], spans, label=label, context=contexts[i]) | {"media": media.get(i, [])}

    return coloured
