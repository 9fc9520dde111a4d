import gzip
import io
import math
import re
import subprocess
import sys
import unicodedata
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import pandas as pd
import pytest
import sentencepiece
import tiny
import tiny_files
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import logprobe as lp
from logprobe.engine.ngram import NgramBackend, SentencePieceTokenizer, normalise_ccnet

in_kenlm = pytest.mark.needs("kenlm")
SENTENCES = [sentence.split() for sentence in tiny.STORY.split(". ")]
TEXTS = ["The ferry left at dawn,", "the gulls  followed\tthe team", "the dog\n\nShe drank tea\n", tiny.STORY * 3]
FIXTURES = Path(__file__).parents[1] / "fixtures" / "ngram"
pytestmark = pytest.mark.filterwarnings("ignore:The tokenizer of .* has no token")


@pytest.fixture(scope="module")
def arpa(tmp_path_factory):
    return tiny_files.write_arpa(tmp_path_factory.mktemp("ngram") / "story.arpa", SENTENCES)


def by_kenlm(path, texts, cut=str):
    import kenlm

    model = kenlm.Model(str(path))
    return [math.log(10) * sum(model.score(cut(line)) for line in text.split("\n") if line.strip()) for text in texts]


@in_kenlm
@pytest.mark.parametrize("options", [{}, {"window": 8}, {"window": 8, "align": "end"}])
def test_each_line_is_scored_as_kenlm_scores_it(arpa, options):
    scores = lp.score(arpa, TEXTS, eos=True, **options)
    assert_allclose(scores.texts.logprob, by_kenlm(arpa, TEXTS), rtol=1e-5)
    assert list(scores.texts.n_unknown[:3]) == [0, 0, 0]
    assert list(scores.words.query("text_id == 2").n_tokens) == [1, 2, 1, 1, 2]


@in_kenlm
def test_contexts_pairs_and_no_start_token(arpa):
    whole = lp.score(arpa, "She drank tea on the deck").words.logprob
    assert_allclose(lp.score(arpa, "tea on the deck", context="She drank").words.logprob, whole[2:])
    assert_allclose(lp.score(arpa, "She drank tea", context="the dog\n").words.logprob, whole[:3])
    bare = lp.score(arpa, "She drank tea on", bos=False).words.logprob
    assert math.isnan(bare[0])
    assert_allclose(bare[2:], whole[2:4])
    assert lp.pairs(arpa, ["She drank tea"], ["tea drank She"]).accuracy == 1


@in_kenlm
def test_unknown_words_and_typed_markers_are_counted(arpa):
    with pytest.warns(lp.LogprobeWarning, match="special token is typed"):
        assert list(lp.score(arpa, ["the zebra", "the </s> dog", "", "the\xa0dog"]).texts.n_unknown) == [1, 1, 0, 1]


@in_kenlm
def test_binaries_and_packed_files_are_the_same_model(tmp_path):
    (tmp_path / "a.arpa.gz").write_bytes(gzip.compress((FIXTURES / "pets.arpa").read_bytes()))
    expected = lp.score(FIXTURES / "pets.arpa", ["the cat", "a<unk> dog café"], markers=True).tokens
    for path in (FIXTURES / "probing.bin", FIXTURES / "trie.bin", tmp_path / "a.arpa.gz"):
        pd.testing.assert_frame_equal(lp.score(path, ["the cat", "a<unk> dog café"], markers=True).tokens, expected)


def plainly_normalised(line):
    line = unicodedata.normalize("NFD", line.lower())
    line = re.sub(r"\d", "0", "".join(each for each in line if unicodedata.category(each) != "Mn"))
    return re.sub(r"[\0-\x1f\x7f-\x9f]", "", line.replace("—", " - ").replace("…", "...").replace("“", '"'))


@given(st.text("aÉİΣς 7٣１—…“\t\x85\u0301한寿", max_size=20))
def test_ccnets_normalisation(line):
    string, origin = normalise_ccnet(line + "\n")
    assert string == plainly_normalised(line) + "\n"
    assert len(origin) == len(string)


@pytest.fixture(scope="module", params=[{}, {"byte_fallback": True, "vocab_size": 310}, {"add_dummy_prefix": False}])
def piece_file(request, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("pieces") / "sp"
    lines = [" ".join(words) for words in SENTENCES] + ["é <unk>"]
    options = {"vocab_size": 55, "minloglevel": 2} | request.param
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_prefix=prefix, **options)
    return prefix.with_suffix(".model")


@given(
    st.lists(
        st.sampled_from(["the", " ferry", " ", "é", "ﬁ", "寿", "\n", "\t", "\x01", "▁", "<unk>", "x"]), max_size=12
    )
)
def test_offsets_from_lengths_are_sentencepieces_own(piece_file, parts):
    string = "".join(parts) + "\n"
    processor = sentencepiece.SentencePieceProcessor(model_file=str(piece_file))
    expected = []
    base = 0
    for line in string.split("\n"):
        cut = processor.encode(line, return_type="offset_mapping")
        spans = zip(cut["pieces"], cut["offsets"], strict=True)
        expected += [(hash(piece), base + start, base + end) for piece, (start, end) in spans]
        base += len(line) + 1
    cutter = SentencePieceTokenizer(piece_file, lambda pieces: np.array(list(map(hash, pieces)), np.int64))
    assert list(zip(*cutter.cut(string), strict=True)) == expected


@in_kenlm
def test_with_sentencepiece_and_ccnet(tmp_path, arpa):
    lines = [plainly_normalised(" ".join(words)) for words in SENTENCES] + ["cafe 00 - ..."]
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=written, vocab_size=50, minloglevel=2
    )
    (tmp_path / "sp.model").write_bytes(written.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue()).encode_as_pieces
    path = tiny_files.write_arpa(tmp_path / "pieces.arpa", map(pieces, lines))
    texts = ["The CAFÉ—left at 12…", "She drank\n  Tea 寿司"]

    scores = lp.score(lp.load(path, tokenizer=f"ccnet:{tmp_path / 'sp.model'}"), texts, eos=True)
    expected = by_kenlm(path, texts, lambda line: " ".join(pieces(plainly_normalised(line))))
    assert_allclose(scores.texts.logprob, expected, rtol=1e-5)
    assert scores.words.logprob.notna().all()
    assert list(scores.texts.n_unknown) == [0, 1]
    with pytest.raises(lp.LogprobeError, match="Name that file"):
        lp.load(path)
    with pytest.raises(lp.LogprobeError, match="whole words"):
        lp.load(arpa, tokenizer=tmp_path / "sp.model")


@in_kenlm
def test_what_is_refused(arpa, tmp_path):
    for option in ({"entropy": True}, {"top_k": 2}, {"temperature": 2}, {"word_boundary": True}, {"layers": "all"}):
        with pytest.raises(lp.LogprobeError, match=f"^{next(iter(option))} needs"):
            lp.score(arpa, "the dog", **option)
    (tmp_path / "cut.arpa").write_bytes(arpa.read_bytes()[:900])
    with pytest.raises(lp.LogprobeError, match="KenLM can't read"):
        lp.load(tmp_path / "cut.arpa")


@in_kenlm
def test_a_corpus_is_scored_without_torch(arpa, tmp_path):
    pd.DataFrame({"text": TEXTS}).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    program = (
        "import sys, logprobe; logprobe.score_corpus(*sys.argv[1:], eos=True); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, arpa, tmp_path / "a.jsonl", tmp_path / "out"], check=True)
    scored = pd.concat(map(pd.read_parquet, (tmp_path / "out").glob("*.parquet")))
    assert_allclose(scored.logprob, by_kenlm(arpa, TEXTS), rtol=1e-5)


@in_kenlm
@pytest.mark.filterwarnings("ignore::logprobe.LogprobeWarning")
@pytest.mark.parametrize(
    "options", [{}, {"eos": True}, {"eos": True, "markers": True}, {"bos": False}, {"context": "the"}]
)
def test_a_corpus_of_totals_is_that_of_its_tokens(arpa, tmp_path, monkeypatch, options):
    odd = ["", " \n", "the zebra\xa0é 寿司を", "<s> the </s> dog <s> tea </s>", "\ntea\r\n\nthe", "the dog " * 100_000]
    pd.DataFrame({"text": TEXTS + odd}).to_parquet(tmp_path / "a.parquet")
    slow = lp.score_corpus(arpa, tmp_path / "a.parquet", tmp_path / "slow", tokens=True, **options)
    monkeypatch.setattr(
        NgramBackend, "totals", totals := create_autospec(NgramBackend.totals, side_effect=NgramBackend.totals)
    )
    fast = lp.score_corpus(arpa, tmp_path / "a.parquet", tmp_path / "fast", **options)
    assert totals.called == options.keys().isdisjoint(["bos", "context"])
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "fast"), pd.read_parquet(tmp_path / "slow"), rtol=1e-5)
    assert fast["logprob"] == pytest.approx(slow["logprob"], rel=1e-6)
    assert (fast["n_scored"], fast["n_unknown"]) == (slow["n_scored"], slow["n_unknown"])
