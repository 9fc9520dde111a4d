from functools import cache

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers

from logprobe.engine.torch.pretrained import load_pretrained_tokenizer
from logprobe.inputs.tokens.chunks import in_chunks
from logprobe.inputs.tokens.vocabulary import Vocabulary

PIECES = [*" \n\t.'1é寿🦊\u0301\u200b\x00\xa0", "  ", " the", "The", "'s", "23", "\r\n", "<|endoftext|>", "[MASK]"]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), min_size=1, max_size=4)


@cache
def vocabulary(name):
    return Vocabulary(load_pretrained_tokenizer(name, None, False))


@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", "google-bert/bert-base-uncased", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"],
)
@given(TEXTS)
def test_chunks_give_the_tokens_of_the_whole(name, texts):
    own = vocabulary(name)
    assert own._chunks_are_exact
    *found, words = in_chunks(own._in_batches, texts)
    *expected, expected_words = own._in_batches(texts)
    assert list(map(list, found)) == list(map(list, expected))
    within = np.diff(np.repeat(np.arange(len(texts)), found[0])) == 0
    assert (np.diff(words) != 0)[within].tolist() == (np.diff(expected_words) != 0)[within].tolist()


def test_a_tokenizer_that_looks_across_spaces_gets_whole_texts():
    unsplit, replacing, phrase = (tiny.causal_tokenizer() for _ in range(3))
    unsplit.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    replacing.backend_tokenizer.normalizer = normalizers.Replace("New York", "NY")
    phrase.add_tokens(["open sea"])
    assert [Vocabulary(each)._chunks_are_exact for each in (unsplit, replacing, phrase)] == [False] * 3
