"""Check that a tiny model of every type scores from a bfloat16 checkpoint as it does when it is loaded in float32.

python scripts/sweep/stored.py [TYPE...]
"""

import sys
import tempfile
import warnings
from collections import Counter

from run import chosen_cases  # isort: skip  # it prepares the environment

import numpy as np
import torch
import transformers
from models import Case, build
from sizes import CONTEXT
from trials import tokenizer_for

import logprobe as lp
from logprobe.engine.protocol import backend_of
from logprobe.engine.torch.lazy import LazyTensor
from logprobe.engine.torch.pretrained import load_dense_module

TEXTS = ["The ferry left at dawn, and the gulls followed it.", "The ferry left the sea."]


def judge(case: Case, folder: str) -> tuple[str, str]:
    tokenizer = tokenizer_for(case.group == "masked")
    try:
        module = build(case)
        for weight in module.parameters():
            weight.data = weight.data.bfloat16() if weight.is_floating_point() else weight.data
        module.save_pretrained(folder)
        plain = lp.load(load_dense_module(folder, torch.float32, None, False)[0], tokenizer=tokenizer)
        expected = lp.score(plain, TEXTS, window=min(CONTEXT, plain.context_length or CONTEXT), progress=False)
    except Exception as error:
        return "not saved, loaded or scored in float32", str(error)[:100]
    try:
        model = lp.load(folder, tokenizer=tokenizer)
        found = lp.score(model, TEXTS, window=expected.settings["window"], progress=False)
    except Exception as error:
        return "CRASHED", str(error)[:300]
    gap = np.nanmax(np.abs(found.tokens.logprob.to_numpy(float) - expected.tokens.logprob.to_numpy(float)))
    differences = [name for name in ("engine", "identity") if found.settings[name] != expected.settings[name]]
    if differences or not gap <= 1e-3:
        return "WRONG", f"{gap:.1g} nats off; differs in {differences}; {found.settings['engine']}"
    is_lazy = any(isinstance(weight, LazyTensor) for weight in backend_of(model).module.parameters())
    return "right" if is_lazy else "right, with a copy in float32", ""


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts: Counter[str] = Counter()
    for case in (each for each in chosen_cases() if each.group != "with media"):
        with tempfile.TemporaryDirectory() as folder:
            word, detail = judge(case, folder)
        print(case.group, case.model_type, word, detail, flush=True)
        counts[word] += 1
    print(dict(counts))
    sys.exit(bool(counts["WRONG"] or counts["CRASHED"]))
