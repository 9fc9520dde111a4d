import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import logprobe as lp


@pytest.fixture
def decode(tmp_path):
    def read(data, encoding=None, split=None):
        (tmp_path / "a.txt").write_bytes(data)
        texts = list(lp.read(tmp_path / "a.txt", encoding=encoding, split=split))
        return texts if split else texts[0]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode(decode, encoding):
    assert decode("café 寿司\r\n".encode(encoding)) == "café 寿司\r\n"


@pytest.mark.parametrize("text", ["café", "“Größe” – 5 €", "¿Años?", "créée à Noël"])
def test_western_text_is_read_with_a_note(decode, text):
    with pytest.warns(lp.LogprobeWarning, match="cp1252"):
        assert decode(text.encode("cp1252")) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет мир", "cp1251"),
        ("你好世界", "gb18030"),
        ("こんにちは", "shift_jis"),
        ("Hello", "utf-16-le"),
        ("były", "cp1250"),
    ],
)
def test_other_encodings_are_refused_or_noted(decode, text, encoding):
    with pytest.raises((lp.LogprobeError, lp.LogprobeWarning), match="encoding="):
        decode(text.encode(encoding))
    assert decode(text.encode(encoding), encoding) == text


@given(st.text(st.characters(min_codepoint=32, exclude_categories=["Cs"], exclude_characters="\ufeff")))
@example("°C")
@example("ˈθɪŋ ʔə")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@pytest.mark.filterwarnings("ignore:.*is scored as part of the text")
def test_valid_unicode_is_never_taken_for_anything_else(decode, text):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-be"):
        assert decode(("\ufeff" * (encoding != "utf-8") + text + "\n").encode(encoding)) == text + "\n"


def test_the_first_accent_may_come_late(decode):
    text = "plain words\n" * 200_000 + "café\n"
    with pytest.warns(lp.LogprobeWarning, match="cp1252"):
        assert decode(text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(2))
def test_a_character_may_straddle_the_end_of_the_sample(decode, encoding, shift):
    text = "a" * shift + "🦊 a🦊" * 200_000
    assert decode(text.encode(encoding)) == text


def test_a_stray_nul_is_text(decode):
    assert decode(b"one\0two") == "one\0two"


def test_utf8_with_one_bad_byte_is_not_taken_for_cp1252(decode):
    with pytest.raises(lp.LogprobeError, match="line 2"):
        decode("café\n".encode() + b"\xe9")


def test_splitting(decode):
    text = "one\r\ntwo\u2028\r\n \r\n\r\n three\r\n"
    assert decode(text.encode()) == text
    assert decode(text.encode(), split="line") == ["one", "two\u2028", " ", "", " three"]
    assert decode(text.encode(), split="paragraph") == ["one\r\ntwo\u2028", " three"]
