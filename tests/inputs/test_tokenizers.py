"""Published tokenizers, each with a habit that shifts or loses tokens."""

from functools import cache

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, models, processors

from logprobe.engine.torch.pretrained import load_pretrained_tokenizer
from logprobe.inputs.characters import Characters
from logprobe.inputs.tokens.encoding import count_unknown, encode
from logprobe.inputs.tokens.vocabulary import Vocabulary
from logprobe.lab.training.tokenizer import train_tokenizer

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
ROBERTA, XLMR, BERT = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "distilbert/distilbert-base-uncased"


@cache
def vocabulary(name):
    return Vocabulary(load_pretrained_tokenizer(name, None, False))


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


@pytest.mark.parametrize("text", ["otters", "The sea otters swam", "<q> \n a\t\tb", "私はotters"])
def test_a_python_tokenizers_ids_are_its_own(text):
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.add_tokens(["otters", "sea otters", "\t\t", transformers.AddedToken("<q>", rstrip=True)])
    assert Vocabulary(tokenizer).tokenize([text]).ids.tolist() == tokenizer(text, add_special_tokens=False).input_ids


def test_added_tokens_beside_a_typed_marker_and_the_bytes_of_each_character():
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.add_tokens(["otters"])
    assert tokens(Vocabulary(tokenizer), "私はotters </s>") == [*"私私私ははは", "otters", *" </s>"]


def test_a_protein_has_a_token_and_a_word_for_each_residue(tmp_path):
    file = tmp_path / "vocab.txt"
    file.write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTMK", "<mask>"]))
    esm = Vocabulary(transformers.EsmTokenizer(file))
    assert tokens(esm, "MKTA") == list("MKTA")
    assert len(set(encode(esm, ["MKTA"], None).word)) == 4
    assert esm.mask_id not in encode(esm, ["MK<mask>A"], None).ids
    assert (esm.prefix, esm.suffix) == ((0,), (2,))


def test_a_tokenizer_that_drops_what_it_does_not_know_keeps_its_frame():
    rules = Tokenizer(models.BPE({token: i for i, token in enumerate(["[CLS]", "[SEP]", *"ACGT"])}, []))
    rules.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    dna = Vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=rules, cls_token="[CLS]", sep_token="[SEP]"))
    assert (dna.prefix, dna.suffix) == ((0,), (1,))


def test_parts_of_characters_show_their_bytes():
    def labels(vocabulary, *names):
        return vocabulary.labels(np.array(vocabulary.tokenizer.convert_tokens_to_ids(list(names))))

    assert labels(vocabulary(GPT2), "ãģ", "Ġæ", "ãģ®", "ï¿½") == ["<0xE3><0x81>", " <0xE6>", "の", "\ufffd"]
    assert labels(Vocabulary(transformers.ByT5Tokenizer()), "\xe3", "\x81") == ["<0xE3>", "<0x81>"]
    assert labels(Vocabulary(train_tokenizer("char", ["a"], 1, 300, masked=False)), "<0xE3>") == ["<0xE3>"]
