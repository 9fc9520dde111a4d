"""Published tokenizers, each with a habit that shifts or loses tokens."""

from functools import cache

import pytest
import transformers

from logprobe.backends.torch.hub import fetch_tokenizer
from logprobe.text.characters import Characters
from logprobe.tokens.encoding import count_unknown, encode
from logprobe.tokens.vocabulary import Vocabulary

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
ROBERTA, XLMR, BERT = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "distilbert/distilbert-base-uncased"


@cache
def vocabulary(name):
    return Vocabulary(fetch_tokenizer(name, None, False))


def tokens(vocabulary, text):
    encoded = encode(vocabulary, [text], None)
    return [text[start:end] for start, end in zip(encoded.start, encoded.end, strict=True)]


@pytest.mark.parametrize("name", [GPT2, SMOL, ROBERTA, XLMR, BERT])
def test_typed_markers_are_text(name):
    text = "a [MASK] [SEP] <mask> </s> <s> <unk> <|endoftext|>"
    assert not vocabulary(name).special_ids & set(encode(vocabulary(name), [text], None).ids)
    assert set("".join(tokens(vocabulary(name), text))) - {" "} == set(text) - {" "}


def test_robertas_spaces_keep_their_width():
    assert tokens(vocabulary(ROBERTA), "a  cat") == ["a", " ", " cat"]
    assert (vocabulary(ROBERTA).prefix, vocabulary(ROBERTA).suffix) == ((0,), (2,))


def test_smollm2_keeps_its_digit_rule():
    assert tokens(vocabulary(SMOL), "a\n\n12") == ["a", "\n\n", "1", "2"]


def test_smollm2_drops_a_control_character():
    texts = ["a \x04 b", "a b"]
    encoded = encode(vocabulary(SMOL), texts, None)
    assert count_unknown(encoded, vocabulary(SMOL), Characters(texts)).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "opening", "inside"), [(GPT2, "Ġthe", "the"), (XLMR, "▁the", "ing"), (BERT, "the", "##ing")]
)
def test_which_tokens_open_a_word(name, opening, inside):
    ids = vocabulary(name).tokenizer.convert_tokens_to_ids([opening, inside])
    assert vocabulary(name).opens_word[ids].tolist() == [True, False]


def test_a_byte_tokenizer_without_offsets():
    assert tokens(Vocabulary(transformers.ByT5Tokenizer()), "Hi é </s>") == [*"Hi ", "é", "é", *" </s>"]


def test_a_wordpiece_tokenizer_without_offsets(tmp_path):
    file = tmp_path / "vocab.txt"
    file.write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "light", "##house", ","]))
    slow = Vocabulary(transformers.BertJapaneseTokenizer(file, do_lower_case=True))
    assert tokens(slow, " A  Lighthouse, zzz") == ["A", "Light", "house", ",", "zzz"]
    assert (slow.prefix, slow.suffix) == ((2,), (3,))
