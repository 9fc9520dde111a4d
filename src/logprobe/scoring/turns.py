"""The table of a conversation's turns."""

import math

import numpy as np
import pandas as pd

from logprobe.core.arrays import owners
from logprobe.core.statistics import exp
from logprobe.inputs.characters import Characters
from logprobe.inputs.tokens.turns import Turns


def turn_table(turns: Turns, characters: Characters, tokens: pd.DataFrame) -> pd.DataFrame:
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
