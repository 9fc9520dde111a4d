"""The options of a run, checked against the model and with every default filled in."""

import math
from dataclasses import dataclass
from numbers import Real

from logprobe.backends.model import Model
from logprobe.checks import one_of, share, whole_number
from logprobe.errors import LogprobeError
from logprobe.plans.masks import Framing
from logprobe.scores.summary import Sampling

METHODS = ("word-l2r", "original", "whole-word", "random")
_DEFAULT_WINDOW = 4096  # at most: longer windows cost quadratic time and gain little
_DEFAULT_MASK_PROBABILITY = 0.15


@dataclass(frozen=True)
class Options:
    window: int
    stride: int
    bos: bool
    eos: bool
    temperature: float
    entropy: bool
    rank: bool
    top_k: int
    word_boundary: bool
    method: str
    mask_probability: float | None
    select: str
    seed: int

    @property
    def sampling(self) -> Sampling:
        if self.method == "random":
            return "draws"
        return "none" if (self.mask_probability or 1) == 1 else "tokens" if self.select == "random" else "uneven"


def resolve(
    model: Model,
    *,
    window: int | None = None,
    stride: int | None = None,
    bos: bool | None = None,
    eos: bool = False,
    temperature: float = 1.0,
    entropy: bool = False,
    rank: bool = False,
    top_k: int = 0,
    word_boundary: bool = False,
    method: str | None = None,
    mask_probability: float | None = None,
    select: str = "random",
    seed: int = 0,
) -> Options:
    vocabulary = model._vocabulary
    if model.kind == "causal":
        for_masked = {"method": method not in (None, "causal"), "mask_probability": mask_probability is not None}
        _refuse(model, for_masked, "masked")
        method, added = "causal", 1
        if bos and start_token(model) is None:
            raise LogprobeError(f"The tokenizer of {model.name} has no BOS or EOS to start with. Leave bos unset.")
        if eos and vocabulary.eos_id is None:
            raise LogprobeError(f"The tokenizer of {model.name} has no end token to score. Leave eos off.")
        bos = start_token(model) is not None if bos is None else bos
    else:
        _refuse(model, {"bos": bos is not None, "eos": eos, "word_boundary": word_boundary}, "causal")
        method, added = one_of("method", method or METHODS[0], METHODS), len(vocabulary.prefix + vocabulary.suffix)
        if mask_probability is None and method == "random":
            mask_probability = _DEFAULT_MASK_PROBABILITY
    if select in ("content", "adaptive") and (mask_probability is None or method == "random"):
        raise LogprobeError(
            f"select={select} chooses which tokens a masked model analyses. "
            "Give mask_probability with it, and a method other than random."
        )
    if not (isinstance(temperature, Real) and 1e-6 <= temperature < math.inf):
        raise LogprobeError(f"temperature must be a finite number, 1e-6 or more, not {temperature!r}.")

    limit = model.context_length
    if window is None:
        window = min(limit or _DEFAULT_WINDOW, _DEFAULT_WINDOW)
    why = f" ({model.name} takes at most {limit:,} tokens at once; longer texts use several windows)" if limit else ""
    window = whole_number("window", window, added + 1, limit, why)
    widest = window - added
    stride = min(window // 2, widest) if stride is None else stride
    return Options(
        window=window,
        stride=whole_number("stride", stride, 1, widest, f" (a wider step would skip tokens with window {window:,})"),
        bos=bool(bos),
        eos=bool(eos),
        temperature=float(temperature),
        entropy=bool(entropy),
        rank=bool(rank),
        top_k=whole_number("top_k", top_k, 0, model._n_logits),
        word_boundary=bool(word_boundary),
        method=method,
        mask_probability=None if mask_probability is None else share("mask_probability", mask_probability),
        select=one_of("select", select, ("random", "content", "adaptive")),
        seed=whole_number("seed", seed, 0),
    )


def start_token(model: Model) -> int | None:
    vocabulary = model._vocabulary
    return vocabulary.eos_id if vocabulary.bos_id is None else vocabulary.bos_id


def framing_of(model: Model, options: Options) -> Framing:
    vocabulary = model._vocabulary
    assert vocabulary.mask_id is not None
    return Framing(options.window, options.stride, vocabulary.prefix, vocabulary.suffix, vocabulary.mask_id)


def _refuse(model: Model, given: dict[str, bool], other_kind: str) -> None:
    for name in filter(given.get, given):
        raise LogprobeError(f"{name} is for {other_kind} models, and {model.name} is {model.kind}. Leave it unset.")
