import pytest

import logprobe as lp
from logprobe.text.files.decoding import decode
from logprobe.text.files.plain import split_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode(encoding):
    assert decode("café 寿司\r\n".encode(encoding), "a.txt") == "café 寿司\r\n"


@pytest.mark.parametrize("text", ["café", "“Größe” – 5 €", "¿Años?", "créée à Noël"])
def test_western_text_is_read_with_a_note(text):
    with pytest.warns(lp.LogprobeWarning, match="cp1252"):
        assert decode(text.encode("cp1252"), "a.txt") == text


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
def test_other_encodings_are_not_guessed(text, encoding):
    with pytest.raises(lp.LogprobeError, match="--encoding"):
        decode(text.encode(encoding), "a.txt")
    assert decode(text.encode(encoding), "a.txt", encoding) == text


def test_a_stray_nul_is_text():
    assert decode(b"one\0two", "a.txt") == "one\0two"


def test_utf8_with_one_bad_byte_is_not_taken_for_cp1252():
    with pytest.raises(lp.LogprobeError, match="line 2"):
        decode("café\n".encode() + b"\xe9", "a.txt")


def test_splitting():
    text = "one\r\ntwo\u2028\r\n \r\n\r\n three\r\n"
    assert split_text(text, None) == [text]
    assert split_text(text, "line") == ["one", "two\u2028", " ", "", " three"]
    assert split_text(text, "paragraph") == ["one\r\ntwo\u2028", " three"]
