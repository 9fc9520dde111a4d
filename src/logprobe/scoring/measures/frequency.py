"""Sentence scores that allow for word frequency and length (Lau et al. 2020)."""

import numpy as np
import pandas as pd

from logprobe.ragged import Floats

_PENALTY_POWER = 0.8


def frequency_columns(tables: dict[str, pd.DataFrame], unigram_logprobs: Floats, eos: bool) -> dict[str, pd.Series]:
    """Over each text's scored tokens. Higher is more acceptable. An end token has no unigram cost."""
    texts, tokens = tables["texts"], tables["tokens"].dropna(subset="logprob")
    if eos:
        tokens = tokens[tokens.text_id.duplicated(keep="last")]
    unigram = pd.Series(np.bincount(tokens.text_id, unigram_logprobs[tokens.token_id], len(texts)), dtype=float)
    unigram = unigram.where(unigram < 0)
    return {
        "logprob_unigram": unigram,
        "slor": (texts.logprob - unigram) / texts.n_scored,
        "norm_lp": -texts.logprob / unigram,
        "pen_lp": penalised(texts),
    }


def penalised(texts: pd.DataFrame) -> pd.Series:
    return texts.logprob / ((5 + texts.n_scored) / 6) ** _PENALTY_POWER
