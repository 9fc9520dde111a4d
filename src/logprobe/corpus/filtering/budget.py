"""Where a budget of documents or tokens runs out, found exactly without holding every document."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from logprobe.corpus.filtering.rules import Rules

MOST_HELD = 500_000

Candidates = Callable[[], Iterator[pd.DataFrame]]  # each call reads them all again


def places_of(documents: pd.DataFrame, rules: Rules) -> np.ndarray:
    """Each document's place in the queue. Complex numbers sort by one part and then the other, which breaks ties."""
    if rules.preferred == "random":
        merit = documents.draw.to_numpy(float)
    elif rules.within or rules.length_fair:
        merit = documents.percentile.to_numpy(float)
    else:
        merit = documents.value.to_numpy(float)
    places = np.empty(len(documents), complex)
    places.real = np.nan_to_num(-merit if rules.preferred == "highest" else merit, nan=np.inf)
    places.imag = documents.text_id
    return places


def first_over_budget(candidates: Candidates, rules: Rules) -> complex | None:
    """The place of the first document that doesn't fit, if there is one.

    A sample of the places divides the queue into stretches. The search goes on in the stretch where the budget ends,
    until the sample holds all of it.
    """
    left = np.array([rules.max_documents or np.inf, rules.max_tokens or np.inf], float)
    start = complex(-np.inf, 0)
    stop = complex(np.inf, 0)

    def stretch() -> Iterator[pd.DataFrame]:
        for documents in candidates():
            place = places_of(documents, rules)
            queue = pd.DataFrame({"place": place, "documents": 1, "tokens": documents.n_tokens, "draw": documents.draw})
            yield queue[(place >= start) & (place < stop)]

    while True:
        sample = pd.DataFrame()
        for queue in stretch():
            sample = pd.concat([sample, queue], ignore_index=True).nsmallest(MOST_HELD, "draw")
        is_whole = len(sample) < MOST_HELD
        edges = np.concatenate([[start], np.sort(sample.place.to_numpy())[1:], [stop]])
        costs = np.zeros((len(edges) - 1, 2))
        for queue in [sample] if is_whole else stretch():
            number = np.searchsorted(edges, queue.place.to_numpy(), "right") - 1
            np.add.at(costs, number, queue[["documents", "tokens"]].to_numpy())
        is_over = (costs.cumsum(0) > left).any(1)
        if not is_over.any():
            return None
        last = int(is_over.argmax())
        if is_whole:
            return complex(edges[last])
        left -= costs[:last].sum(0)
        start = edges[last]
        stop = edges[last + 1]
