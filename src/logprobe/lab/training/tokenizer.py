"""Tokenizers made from the training text. Both kinds can spell any text, so none has an unknown token."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

_MARKERS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
_MASKED_MARKERS = _MARKERS | {"mask_token": "<mask>", "cls_token": "<s>", "sep_token": "</s>"}
# A masked model's scoring hides whole words, so even a character tokenizer says where they end.
_OUTSIDE_WORDS = r"[^\p{L}\p{M}\p{N}]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_PIECE = 1 << 16
_MOST_CHARACTERS = 1 << 28  # that a BPE learns from: its trainer holds every distinct word in memory

# A turn is its role on a line, what was said, and the end token.
CHAT_TEMPLATE = r"""
{{- bos_token }}
{%- if tools %}{{ 'tools:\n' + tools | tojson + eos_token }}{% endif %}
{%- for message in messages %}
    {{- message.role + ':\n' }}
    {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
    {{- message.content or '' }}
    {%- if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}
""".strip()


def train_tokenizer(name: str, texts: Iterable[str], n_characters: int, size: int, masked: bool) -> Any:
    """Train a "char" or "bpe" tokenizer of at most `size` tokens, which adds the special tokens that the model sees."""
    roles = _MASKED_MARKERS if masked else _MARKERS
    markers = list(dict.fromkeys(roles.values()))
    if name == "char":
        backend = _train_characters(texts, size, markers)
    else:
        share = min(1, _MOST_CHARACTERS / max(n_characters, 1))
        backend = _train_byte_pairs(_sample_pieces(texts, share), size, markers)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if masked else "<s> $A",
        pair="<s> $A </s> $B </s>" if masked else "<s> $A $B",
        special_tokens=[(marker, markers.index(marker)) for marker in ("<s>", "</s>")],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **roles,
    )


def _train_characters(texts: Iterable[str], size: int, markers: list[str]) -> Tokenizer:
    """Make tokens of ASCII and the commonest other characters. The rest are spelled as their UTF-8 bytes."""
    counts: Counter[str] = Counter()
    for text in texts:
        if not text.isascii():
            counts.update(text)
    tokens = [*markers, *map(chr, range(0x80)), *(f"<0x{byte:02X}>" for byte in range(0x80, 0x100))]
    others = [character for character, _ in counts.most_common() if not character.isascii()]
    tokens += sorted(others[: size - len(tokens)])
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_OUTSIDE_WORDS), "isolated")
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return backend


def _train_byte_pairs(texts: Iterable[str], size: int, markers: list[str]) -> Tokenizer:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, special_tokens=markers, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _sample_pieces(texts: Iterable[str], share: float) -> Iterator[str]:
    """Yield an evenly spread `share` of the text, in pieces of a bounded size."""
    seen = taken = 0
    for text in texts:
        for start in range(0, len(text), _PIECE):
            piece = text[start : start + _PIECE]
            seen += len(piece)
            if taken < share * seen:
                taken += len(piece)
                yield piece
