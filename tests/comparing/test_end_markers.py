"""The change at an end marker is its own, and not the last word's."""

import pytest
import tiny
import tiny_files
from numpy.testing import assert_allclose

import logprobe as lp

REPLIES = [["She drank it.", "", "It slept."], [""], ["", "Tea"]]
CHATS = [
    [{"role": role, "content": text} for reply in own for role, text in (("user", "Well?"), ("assistant", reply))]
    for own in REPLIES
]


@pytest.fixture(scope="module")
def models():
    tokenizer = tiny.causal_tokenizer(chat_template=tiny_files.TEMPLATE)
    return [lp.load(tiny.module(family), tokenizer=tokenizer, name=family) for family in ("gpt2", "llama")]


@pytest.mark.parametrize(
    ("texts", "label", "n_ends"),
    [(CHATS, "(end of turn)", 6), (["She drank it.", "It slept \n"], "(end of text)", 2)],
)
def test_words_are_as_without_the_markers_which_have_rows_of_their_own(models, texts, label, n_ends):
    marked, plain = (lp.compare(models, texts, eos=eos) for eos in (True, False))
    is_end = marked.words.word == label
    assert marked.words.word_index[is_end].tolist() == [-1] * n_ends
    places = ["text_id", "word_index", "word", "start", "end"]
    assert marked.words[~is_end][places].to_numpy().tolist() == plain.words[places].to_numpy().tolist()
    assert_allclose(marked.words.delta_bits[~is_end], plain.words.delta_bits, atol=1e-4)
    first, second = (each.tokens[each.tokens.token_id == models[0].tokenizer.eos_token_id] for each in marked.scores)
    assert_allclose(marked.words.delta_bits[is_end], second.surprisal_bits - first.surprisal_bits)
    assert (marked.disagreements(100).word == label).sum() == n_ends


def test_the_command_names_the_marker(models, typed, tmp_path):
    for i, model in enumerate(models):
        lp.score(model, ["Go", "Tea"], eos=True).save(tmp_path / str(i))
    assert "(end of text)" in typed(["compare", str(tmp_path / "0"), str(tmp_path / "1"), "--by", "word"]).out
