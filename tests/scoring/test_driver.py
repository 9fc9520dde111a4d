"""The driver: batches give what the whole gives, whichever way they are run."""

import operator
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from samples import sentences

import logprobe as lp
from logprobe.core.errors import Place
from logprobe.engine.loading import as_backend
from logprobe.inputs.documents import Documents
from logprobe.results.settings import ScoringOptions
from logprobe.scoring.driver import score_batches
from logprobe.scoring.measures.contrasts import ContextGain

TEXTS = sentences(30, 6)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("n_texts", [4, 30], ids=["errors over blocks", "errors over texts"])
def test_the_totals_of_batches_add_up_to_the_summary_of_all(causal, overlap, n_texts):
    texts = TEXTS[:n_texts]
    parts = [texts[first : first + 3] for first in range(0, n_texts, 3)]
    batches = [Documents(part, ["So "] * len(part), first_id=3 * i) for i, part in enumerate(parts)]
    options = ScoringOptions(rank=True, bos=False)
    scored = list(score_batches(as_backend(causal), batches, options, [ContextGain()], overlap=overlap))
    whole = lp.score(causal, texts, context="So", context_gain=True, rank=True, bos=False)
    summary = reduce(operator.add, (batch.totals for batch in scored)).summary()
    assert summary.pop("errors_over") == whole.summary.pop("errors_over")
    assert summary == pytest.approx(whole.summary, rel=1e-4)
    stacked = pd.concat([batch.scores().words for batch in scored], ignore_index=True)
    pd.testing.assert_frame_equal(stacked, whole.words, atol=1e-4)


def test_a_batch_carries_its_notes_and_the_documents_that_were_refused(causal):
    backend = as_backend(causal)
    cut = Documents(["tea", "tea"], ["", "So " * 40], first_id=10)
    unknown = Documents([], ids=[np.array(row) for row in ([5, 6], [10**6], [7])], first_id=12)
    first, second = score_batches(backend, [cut, unknown], ScoringOptions(window=16), skip_refused=True)
    assert [(note.kind, note.place, note.count) for note in first.notes] == [("cut context", Place("text", 11), 1)]
    assert (list(second.refused), second.tables["texts"].n_tokens.tolist()) == ([1], [2, 1])
    with pytest.raises(lp.LogprobeError):
        list(score_batches(backend, [unknown], ScoringOptions()))
