"""The little of a run that a page needs to show its texts in colour."""

from collections.abc import Callable

import pandas as pd

from logprobe.results.display import report
from logprobe.results.tables import Tables

_CONTEXT = 800  # characters that are kept of a context's end


def span_tables(tables: Tables) -> Tables:
    """Return a run's `texts` with the end of what came before each, and the places and surprisal of its `tokens`."""
    texts = tables["texts"][["text_id", "text"]]
    context = pd.Series("", texts.index, "str")
    if (contexts := tables.get("contexts")) is not None:
        whole = texts.text_id.map(contexts.groupby("text_id").context.first()).fillna("").astype("str")
        context = whole.mask(whole.str.len() > _CONTEXT, "…" + whole.str[-_CONTEXT:])
    tokens = tables["tokens"][["text_id", "start", "end", "surprisal_bits"]]
    return {"texts": texts.assign(context=context), "tokens": tokens}


def colouring(tables: Tables) -> Callable[[int, str], report.Part]:
    """Return a function that gives a text of such tables in colour, by its number and under a label."""
    texts, contexts = (tables["texts"][name].tolist() for name in ("text", "context"))
    tokens = tables["tokens"]
    bounds = tokens.text_id.searchsorted(range(len(texts) + 1))
    columns = [tokens[name].to_numpy() for name in ("start", "end", "surprisal_bits")]

    def coloured(i: int, label: str) -> report.Part:
        spans = zip(*(column[bounds[i] : bounds[i + 1]].tolist() for column in columns), strict=True)
        return report.coloured(texts[i], spans, label=label, context=contexts[i])

    return coloured
