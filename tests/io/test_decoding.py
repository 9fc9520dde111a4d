import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import logprobe as lp


@pytest.fixture
def decode(tmp_path):
    def read(data, encoding=None, split=None):
        (tmp_path / "a.txt").write_bytes(data)
        texts = list(lp.read(tmp_path / "a.txt", encoding=encoding, split=split, as_typed=True))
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
        ("Мама мыла раму.", "cp1251"),
        ("Mała dziewczynka czyta książkę.", "cp1250"),
        ("Kız ağacın altında oturdu.", "cp1254"),
        ("Η γάτα κοιμάται στο παράθυρο.", "cp1253"),
        ("你好世界", "gb18030"),
        ("こんにちは", "cp932"),
    ],
)
def test_other_encodings_are_detected(decode, text, encoding):
    with pytest.warns(lp.LogprobeWarning, match=f"read as {encoding}"):
        assert decode(text.encode(encoding)) == text


def test_utf16_without_a_mark_needs_its_name(decode):
    with pytest.raises(lp.LogprobeError, match="encoding="):
        decode("Hello".encode("utf-16-le"))
    assert decode("Hello".encode("utf-16-le"), "utf-16-le") == "Hello"


def test_json_is_unicode(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "One."}\n{"text": "\xff\xfe"}\n')
    with pytest.raises(lp.LogprobeError, match="line 2: not valid UTF-8"):
        lp.read(tmp_path / "a.jsonl")


@given(st.text(st.characters(min_codepoint=32, exclude_categories=["Cs"], exclude_characters="\ufeff")))
@example("°C")
@example("ˈθɪŋ ʔə")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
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


@pytest.mark.parametrize("text", ["café", "Zoë’s café is open.", "Мама мыла раму.", "猫が窓の外を見ている。"])
def test_utf8_with_one_bad_byte_is_taken_for_nothing_else(decode, text):
    with pytest.raises(lp.LogprobeError, match="line 2"):
        decode(f"{text}\n".encode() + b"caf\xe9 noir")


def test_splitting(decode):
    text = "one\r\ntwo\u2028\r\n \r\n\r\n three\r\n"
    assert decode(text.encode()) == text
    assert decode(text.encode(), split="line") == ["one", "two\u2028", " ", "", " three"]
    assert decode(text.encode(), split="paragraph") == ["one\r\ntwo\u2028", " three"]
