import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import logprobe as lp

SEQUENCES = st.lists(st.floats(-30, 0) | st.none(), max_size=12)


def by_the_recipe(values):
    values = [value for value in values if value is not None]
    n = len(values) or math.nan
    adjustment, mean = sum(sum(values[:i]) for i in range(1, len(values))) / n, sum(values) / n
    return [adjustment, -mean, -(mean + adjustment), -mean + adjustment]


def figures(result):
    return np.array([result.adjustment, *(result.log_perplexity[name] for name in ("matrix", "code", "formula"))]).T


@given(st.lists(SEQUENCES, min_size=1, max_size=4))
def test_single_batched_and_streamed_forms_follow_the_recipe(batch):
    expected, padded = list(map(by_the_recipe, batch)), np.array([(row + [None] * 12)[:12] for row in batch], float)
    for form in (batch, padded, torch.tensor(padded)):
        assert_allclose(figures(lp.jacobian(form)), expected, atol=1e-9)
    stream = lp.Jacobian()
    for value in batch[0]:
        stream.add(value)
    for result in (stream, lp.jacobian(batch[0]), lp.jacobian(pd.array(batch[0], "Float64"))):
        assert_allclose(figures(result), expected[0], atol=1e-9)
    stream = lp.jacobian(padded[:, :2])
    for column in padded.T[2:]:
        stream.add(column)
    assert_allclose(figures(stream), expected, atol=1e-9)


def test_the_matrix():
    assert_allclose(lp.jacobian_matrix(np.log([0.9, 0.5, np.nan, 0.2])), [[1, 0, 0], [0.5, 1, 0], [0.1, 0.2, 1]])


def test_a_long_text_stays_finite_in_log_space():
    result = lp.jacobian(np.full(100_001, -2.0))
    assert (result.log_perplexity["code"], result.perplexity["code"]) == (100_002, math.inf)


def test_probabilities_are_refused():
    with pytest.raises(lp.LogprobeError, match="Take the log"):
        lp.jacobian([0.5, 0.1])


def test_as_columns_of_the_text_table(causal):
    scores = lp.score(causal, ["The keys are here", ""], bos=False, jacobian=True)
    assert_allclose(scores.texts.iloc[:, -4:], [by_the_recipe(scores.tokens.logprob[1:]), [np.nan] * 4])


def test_what_a_decoding_loop_collects():
    tensors = [torch.tensor(value, dtype=torch.bfloat16, requires_grad=True) for value in (-1.0, -2.0)]
    for form in (tensors, iter([-1, -2]), np.ma.array([-1, -2, -9], mask=[0, 0, 1])):
        assert lp.jacobian(form).log_perplexity["matrix"] == 1.5
