"""The tables of a conversation's turns, and of the contexts that texts were scored after."""

import math

import numpy as np
import pandas as pd

from logprobe.core.arrays import owners
from logprobe.core.statistics import exp
from logprobe.inputs.characters import Characters
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.turns import Turns
from logprobe.inputs.tokens.vocabulary import Vocabulary


def turn_table(turns: Turns, characters: Characters, tokens: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each of the assistant's turns that was scored."""
    n = len(turns.text)
    is_scored = tokens.logprob.notna().to_numpy()
    turn = owners(turns.n_tokens)[is_scored]
    n_scored = np.bincount(turn, minlength=n)
    logprob = np.where(n_scored > 0, np.bincount(turn, tokens.logprob[is_scored], n), np.nan)
    start = characters.base[turns.text] + turns.start
    end = characters.base[turns.text] + turns.end
    n_bytes = characters.count_bytes(start, end)
    return pd.DataFrame(
        {
            "text_id": turns.text,
            "turn_index": np.arange(n) - np.searchsorted(turns.text, turns.text),
            "message_index": turns.message,
            "text": characters.slices(start, end).to_pandas(),
            "start": turns.start,
            "end": turns.end,
            "n_tokens": turns.n_tokens,
            "n_scored": n_scored,
            "n_bytes": n_bytes,
            "logprob": logprob,
            "perplexity": exp(-logprob / np.maximum(n_scored, 1)),
            "bits_per_byte": -logprob / np.where(n_bytes > 0, n_bytes, np.nan) / math.log(2),
        }
    )


def context_table(vocabulary: Vocabulary, documents: Documents, turns: Turns | None) -> pd.DataFrame | None:
    """Return a row for each `context`, which stands before the offset `start` of its text."""
    if turns is not None:
        return pd.DataFrame({"text_id": turns.text, "start": turns.start, "context": pd.array(turns.context, "str")})
    contexts = documents.leads
    if documents.context_ids is not None:
        contexts = vocabulary.decode(documents.context_ids)
    if not contexts or not any(contexts):
        return None
    table = pd.DataFrame({"text_id": np.arange(len(contexts)), "start": 0, "context": contexts})
    return table[table.context != ""].reset_index(drop=True)
