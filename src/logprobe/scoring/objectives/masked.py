"""Each token is hidden, and predicted from those on both sides."""

from dataclasses import replace
from typing import Any

import numpy as np

from logprobe.core.arrays import Bools, Floats, Ints
from logprobe.core.options import one_of, share
from logprobe.engine.plans import sampling
from logprobe.engine.plans.masks import Framing, plan_draws, plan_words
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Backend, OutputRequest, ProgressCallback
from logprobe.inputs.characters import Characters
from logprobe.inputs.documents import RegionSpans
from logprobe.inputs.tokens.encoding import Encoded
from logprobe.inputs.tokens.words import assign_words_to_mask
from logprobe.results.summary import Sampling
from logprobe.scoring.objectives.objective import Objective, Settings, checked_frame, refuse_options
from logprobe.scoring.options import Options

_METHODS = ("word-l2r", "original", "whole-word", "random")
_DEFAULT_MASK_PROBABILITY = 0.15
_FIRST_PASS_DRAWS = 4


class Masked(Objective):
    sees_ahead = True

    @classmethod
    def completed(cls, backend: Backend, options: Options) -> tuple[Options, int]:
        refuse_options(
            backend, "causal", bos=options.bos is not None, eos=options.eos, word_boundary=options.word_boundary
        )
        refuse_options(backend, "causal", align=options.align != "start")
        options = replace(options, method=one_of("method", options.method or _METHODS[0], _METHODS))
        if options.mask_probability is not None:
            options = replace(options, mask_probability=share("mask_probability", options.mask_probability))
        elif options.method == "random":
            options = replace(options, mask_probability=_DEFAULT_MASK_PROBABILITY)
        vocabulary = backend.vocabulary
        assert vocabulary.mask_id is not None
        checked_frame(backend, (vocabulary.mask_id,), "mask token")
        checked_frame(backend, vocabulary.suffix, "end token")
        return options, len(checked_frame(backend, vocabulary.prefix) + vocabulary.suffix)

    def with_words(
        self, encoded: Encoded, characters: Characters, parts: RegionSpans | None
    ) -> tuple[Encoded, Settings]:
        encoded, n_runs = assign_words_to_mask(encoded, characters, parts)
        return encoded, {"n_long_runs": n_runs}

    @property
    def framing(self) -> Framing:
        vocabulary = self.backend.vocabulary
        assert vocabulary.mask_id is not None
        return Framing(self.window, self.stride, vocabulary.prefix, vocabulary.suffix, vocabulary.mask_id)

    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        options = self.options
        if options.method == "random":
            draws = sampling.draw_masks(texts, encoded.bounds, chosen, options.mask_probability or 1, options.seed)
            return plan_draws(encoded.ids, encoded.bounds, *draws, self.framing)
        token = np.flatnonzero(chosen)
        return plan_words(encoded.ids, encoded.bounds, token, encoded.word, str(options.method), self.framing)

    def rough_plan(self, encoded: Encoded, texts: list[str], n_draws: int, seed: int) -> Plan:
        order = sampling.sampling_order(texts, encoded.bounds, encoded.own, seed)
        token = np.flatnonzero(encoded.own)
        return plan_draws(encoded.ids, encoded.bounds, token, order[token] % n_draws, self.framing)

    def choose(self, encoded: Encoded, texts: list[str], report: ProgressCallback) -> tuple[Bools, Ints | None]:
        if self.options.mask_probability is None or self.options.method == "random":
            return encoded.own, None
        rough = np.zeros(len(encoded.ids))
        if (plan := self.first_pass(encoded, texts)) is not None:
            wanted = OutputRequest(self.options.temperature, shifted=False)  # so that every scale gets the same tokens
            rough[plan.reads.token] = self.backend.read(plan, wanted, report)["logprob"]
        order = self.order(encoded, texts, rough)
        return sampling.first_share(order, encoded.bounds, self.options.mask_probability), order

    def first_pass(self, encoded: Encoded, texts: list[str]) -> Plan | None:
        """What must be read before the tokens can be put in order, if anything."""
        if self.options.select != "adaptive":
            return None
        return self.rough_plan(encoded, texts, _FIRST_PASS_DRAWS, self.options.seed)

    def order(self, encoded: Encoded, texts: list[str], rough: Floats) -> Ints:
        """Each token's place in its text's order, from 0. `rough` has the first pass's logprob of each."""
        priority = None
        if self.options.select == "content":
            priority = _rarity(encoded, texts)
        elif self.options.select == "adaptive":
            priority = -rough.round(2)  # so that rounding in another batch doesn't reorder them
        return sampling.sampling_order(texts, encoded.bounds, encoded.own, self.options.seed, priority)

    @property
    def sampling(self) -> Sampling:
        if self.options.method == "random":
            return "draws"
        if self.options.mask_probability in (None, 1):
            return "none"
        return "tokens" if self.options.select == "random" else "uneven"

    @property
    def added(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.framing.prefix, self.framing.suffix

    @property
    def frame(self) -> tuple[Any, ...]:
        return (self.framing,)

    def settings(self) -> dict[str, Any]:
        return self._start(self.backend.vocabulary.prefix[:1], "tokenizer")


def _rarity(encoded: Encoded, texts: list[str]) -> Floats:
    """How rare each token's word is, by the tokenizer's own record of frequency.

    Vocabularies are built from the commonest strings on, so a higher id is rarer, and a word that needs several
    tokens is rarer still. That puts function words late in any language, without a list of them. Punctuation is last.
    """
    spans = zip(encoded.text.tolist(), encoded.start.tolist(), encoded.end.tolist(), strict=True)
    lettered = np.array([any(map(str.isalnum, texts[text][start:end])) for text, start, end in spans], bool)
    of_token = np.where(lettered, np.log(encoded.ids + 2.0), 0)
    of_word = np.bincount(encoded.word, of_token)
    return np.where(lettered, of_word[encoded.word], 0)
