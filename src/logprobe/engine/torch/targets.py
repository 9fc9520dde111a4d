"""How an encoder-decoder's targets are cut, and what its decoder is given before one."""

import copy
from typing import Any

from logprobe.core.errors import LogprobeError
from logprobe.inputs.tokens.vocabulary import Vocabulary


def target_vocabulary(source: Vocabulary) -> Vocabulary:
    """A translator's tokenizer has a mode for targets, with their own pieces or their language's token."""
    if not hasattr(source.tokenizer, "_switch_to_target_mode") or _lacks_language(source.tokenizer):
        return source
    tokenizer = copy.deepcopy(source.tokenizer)
    tokenizer._switch_to_target_mode()
    tokenizer._switch_to_input_mode = tokenizer._switch_to_target_mode  # which it calls before every text
    return Vocabulary(tokenizer)


def decoder_start(name: str, module: Any, target: Vocabulary) -> tuple[int, ...]:
    """The start token, and then what generation forces or else what training's targets begin with."""
    configs = [getattr(module, "generation_config", None), module.config, getattr(module.config, "decoder", None)]

    def setting(key: str) -> tuple[int, ...]:
        values = [getattr(config, key, None) for config in configs]
        return tuple(value for value in values if isinstance(value, int))[:1]

    forced = setting("forced_bos_token_id")
    if _lacks_language(target.tokenizer):
        if not forced:
            raise LogprobeError(
                f"{name} translates into several languages. Pass a tokenizer that was loaded with src_lang and "
                "tgt_lang, or the folder that such a one was saved to, as tokenizer=."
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
