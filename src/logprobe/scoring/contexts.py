"""The table of what the model saw and was not scored on, so that a page can show it."""

import numpy as np
import pandas as pd

from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.turns import Turns
from logprobe.inputs.tokens.vocabulary import Vocabulary


def context_table(vocabulary: Vocabulary, passages: Documents, turns: Turns | None) -> pd.DataFrame | None:
    """Each `context` stands before the offset `start` of its text."""
    if turns is not None:
        return pd.DataFrame({"text_id": turns.text, "start": turns.start, "context": pd.array(turns.context, "str")})
    contexts = passages.leads
    if passages.context_ids is not None:
        contexts = vocabulary.decode(passages.context_ids)
    if not contexts or not any(contexts):
        return None
    table = pd.DataFrame({"text_id": np.arange(len(contexts)), "start": 0, "context": contexts})
    return table[table.context != ""].reset_index(drop=True)
