"""Load the tokenizer that a user names, compare it with a model's own, and find an encoder-decoder's target side."""

import copy
import os
import re
from typing import Any

from logprobe.core.errors import LogprobeError, optional_module
from logprobe.engine.files import find_gguf, model_format
from logprobe.engine.gguf import library
from logprobe.inputs.tokens.vocabulary import Vocabulary

_PLACEHOLDER = re.compile(r"<.+>|\[.+\]")  # such as [unused7], which a fine-tune may have given a meaning


def load_vocabulary(tokenizer: Any, trust_remote_code: bool = False) -> Vocabulary:
    """Return the vocabulary of a tokenizer, or of the one at a hub name, in a folder or in a GGUF file."""
    if not isinstance(tokenizer, str | os.PathLike):
        return Vocabulary(tokenizer)
    name = os.path.expanduser(tokenizer)
    gguf = find_gguf(name) if model_format(name) == "gguf" else None
    if gguf and library.has_llama_cpp():
        return library.GgufVocabulary(library.LlamaModel(gguf, vocabulary_only=True))

    from logprobe.engine.torch.pretrained import load_gguf_tokenizer, load_pretrained_tokenizer

    if gguf:
        optional_module("gguf", "gguf", "A GGUF file's tokenizer")
        return Vocabulary(load_gguf_tokenizer(gguf))
    return Vocabulary(load_pretrained_tokenizer(name, None, trust_remote_code))


def check_same_tokens(given: Vocabulary, own: Vocabulary, model: str) -> None:
    """Refuse a tokenizer that gives an ordinary token's id to another. Added and special tokens may differ."""
    theirs = _ordinary_tokens(given)
    ours = _ordinary_tokens(own)
    shared = sorted(theirs.keys() & ours.keys())
    differing = [number for number in shared if theirs[number] != ours[number]]
    if shared and not differing:
        return
    raise LogprobeError(
        "That tokenizer has other tokens than {model}{example}. Leave out tokenizer=. If the model was trained with "
        "this one, save the two in one folder.",
        kind="wrong tokenizer",
        option="tokenizer",
        model=model,
        example="".join(f": id {i} is {theirs[i]!r}, and for the model {ours[i]!r}" for i in differing[:1]),
    )


def _ordinary_tokens(vocabulary: Vocabulary) -> dict[int, str]:
    tokenizer = vocabulary.tokenizer
    added = vocabulary.special_ids | tokenizer.added_tokens_decoder.keys()
    return {
        number: token.replace("▁", " ")
        for token, number in tokenizer.get_vocab().items()
        if number not in added and not _PLACEHOLDER.fullmatch(token)
    }


def target_vocabulary(source: Vocabulary) -> Vocabulary:
    """Return the vocabulary of an encoder-decoder's targets, which may have their own pieces or language token."""
    if not hasattr(source.tokenizer, "_switch_to_target_mode") or _lacks_language(source.tokenizer):
        return source
    tokenizer = copy.deepcopy(source.tokenizer)
    tokenizer._switch_to_target_mode()
    tokenizer._switch_to_input_mode = tokenizer._switch_to_target_mode  # which it calls before every text
    return Vocabulary(tokenizer)


def decoder_start(name: str, module: Any, target: Vocabulary) -> tuple[int, ...]:
    """Return the decoder's start token, and then what generation forces, or else what training's targets begin with."""
    configs = [getattr(module, "generation_config", None), module.config, getattr(module.config, "decoder", None)]

    def setting(key: str) -> tuple[int, ...]:
        values = [getattr(config, key, None) for config in configs]
        return tuple(value for value in values if isinstance(value, int))[:1]

    forced = setting("forced_bos_token_id")
    if _lacks_language(target.tokenizer):
        if not forced:
            raise LogprobeError(
                f"{name} translates into several languages. Pass a tokenizer that was loaded with src_lang and "
                "tgt_lang, or the folder that such a one was saved to, as tokenizer=.",
                kind="no target language",
                option="tokenizer",
            )
    elif hasattr(target.tokenizer, "tgt_lang"):
        if len(target.suffix) == 2:  # mBART's language closes a target, and is turned round to open it
            return target.suffix[1:]
        forced = target.prefix
    start = setting("decoder_start_token_id") or setting("bos_token_id")
    if not start:
        raise LogprobeError(
            f"{name} doesn't say how its decoder starts. Check that it has a language-model head, and set "
            "decoder_start_token_id in its config."
        )
    return start + (forced or (target.prefix if target.prefix != start else ()))


def _lacks_language(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "tgt_lang") and not tokenizer.tgt_lang
