import pytest

from logprobe.inputs.characters import Characters
from logprobe.inputs.joining import separator
from logprobe.inputs.words import word_spans


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" one.\r\n\r\nTwo\u00a0e-mails ", ["one.", "Two", "e-mails"]),
        ("𠮷我喜欢吃寿司。", ["𠮷", "我", "喜欢", "吃", "寿司", "。"]),
        ("🦊 用e-mail联系", ["🦊", "用", "e-mail", "联系"]),
        ("私は学生です", ["私", "は", "学生", "です"]),
        ("ฉันกินข้าว", ["ฉัน", "กิน", "ข้าว"]),
        ("안녕하세요, 세계", ["안녕하세요,", "세계"]),
    ],
)
def test_words(text, words):
    characters = Characters(["before", text])
    assert characters.slices(*word_spans(characters)).to_pylist() == ["before", *words]


def test_whitespace_is_pythons():
    every = "".join(chr(code) for code in range(0x10000) if not 0xD800 <= code < 0xE000)
    assert Characters([every]).is_space[:-1].tolist() == [character.isspace() for character in every]


@pytest.mark.parametrize(
    ("left", "right", "between"),
    [("a", "b", " "), ("a ", "b", ""), ("a", "\nb", ""), ("a", ", b", ""), ("a", "(b", " "), ("我", "们", ""),
     ("好。", "我", ""), ("我", "OK", " "), ("", "b", ""), ("안녕", "세계", " ")],
)  # fmt: skip
def test_the_space_between_parts(left, right, between):
    assert separator(left, right, None) == between
