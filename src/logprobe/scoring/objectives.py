"""How each kind of model turns tokens into a plan, and which options apply to it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from logprobe.backends.protocol import Backend, Report, Wanted
from logprobe.checks import one_of, share, whole_number
from logprobe.errors import LogprobeError
from logprobe.plans import sampling
from logprobe.plans.causal import plan_causal
from logprobe.plans.masks import Framing, plan_draws, plan_words
from logprobe.plans.plan import Plan, Sources
from logprobe.plans.trees import Packing
from logprobe.ragged import Bools, Floats, Ints
from logprobe.scores.summary import Sampling
from logprobe.scoring.boundary import boundary_classes
from logprobe.scoring.options import Options
from logprobe.text.characters import Characters
from logprobe.text.passages import Passages, Spans
from logprobe.tokens.encoding import Encoded, without_frame
from logprobe.tokens.passages import Tokenized, tokenized
from logprobe.tokens.sources import fitted, sources_of
from logprobe.tokens.words import with_words_to_mask

Settings = dict[str, Any]

_METHODS = ("word-l2r", "original", "whole-word", "random")
_DEFAULT_WINDOW = 4096  # at most: longer windows cost quadratic time and gain little
_DEFAULT_MASK_PROBABILITY = 0.15
_FIRST_PASS_DRAWS = 4


@dataclass(frozen=True)
class Objective(ABC):
    """A back end that is tuned for a run, and the run's options with every default filled in."""

    sees_ahead: ClassVar[bool]  # a prediction rests on later tokens too, so scores are no true likelihood
    takes_source: ClassVar[bool] = False  # the context is read apart from the text

    backend: Backend
    options: Options
    window: int
    stride: int
    packing: Packing | None
    was_window_given: bool = False
    variance: bool = False  # these two are read for measures, in the same pass
    reference: Backend | None = None

    @classmethod
    @abstractmethod
    def completed(cls, backend: Backend, options: Options) -> tuple[Options, int]:
        """The options with this kind's defaults, and how many tokens of a window are not the text's."""

    @abstractmethod
    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        """For reading the chosen tokens."""

    @property
    @abstractmethod
    def frame(self) -> tuple[Any, ...]:
        """What the model is fed besides the text. Two models can share a plan only if this is the same."""

    @property
    @abstractmethod
    def added(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens that each window has before the text's, and those after."""

    @abstractmethod
    def settings(self) -> dict[str, Any]: ...

    def tokenized(self, passages: Passages) -> Tokenized:
        options = self.options
        vocabulary = self.backend.vocabulary
        return tokenized(vocabulary, passages, self.backend.name, end_of_turn=options.eos, markers=options.markers)

    def with_words(self, encoded: Encoded, characters: Characters, parts: Spans | None) -> tuple[Encoded, Settings]:
        """The tokens in the words that its plans keep together, and what the settings say of those."""
        return encoded, {}

    def rough_plan(self, encoded: Encoded, texts: list[str], n_draws: int, seed: int) -> Plan:
        """For reading every token in few passes, though each may see less of the text."""
        return self.plan(encoded, texts, encoded.own)

    def choose(self, encoded: Encoded, texts: list[str], report: Report) -> tuple[Bools, Ints | None]:
        """The tokens to read, and if they are a sample, each token's place in the order of its text."""
        return encoded.own, None

    @property
    def sampling(self) -> Sampling:
        return "none"

    @cached_property
    def wanted(self) -> Wanted:
        options = self.options
        wanted = Wanted(options.temperature, options.entropy, options.rank, top_k=options.top_k)
        if options.word_boundary:
            self.backend.require("word_boundary", "distribution")
            wanted = replace(wanted, classes=boundary_classes(self.backend, options.word_boundary))
        return replace(wanted, variance=self.variance, reference=self.reference)

    def _start(self, tokens: tuple[int, ...], source: str) -> dict[str, Any]:
        if not tokens:
            return {"start_token": None, "start_token_source": None}
        names = self.backend.vocabulary.tokenizer.convert_ids_to_tokens(list(tokens))
        return {"start_token": "".join(names), "start_token_source": source}


class Causal(Objective):
    sees_ahead = False

    @classmethod
    def completed(cls, backend: Backend, options: Options) -> tuple[Options, int]:
        has_method = options.method not in (None, "causal")
        _refuse(backend, "masked", method=has_method, mask_probability=options.mask_probability is not None)
        start = backend.vocabulary.start_ids
        if options.bos and not start:
            raise LogprobeError(f"The tokenizer of {backend.name} has no BOS or EOS to start with. Leave bos unset.")
        if options.eos and backend.vocabulary.eos_id is None:
            raise LogprobeError(f"The tokenizer of {backend.name} has no end token to score. Leave eos off.")
        bos = bool(start) if options.bos is None else bool(options.bos)
        n_added = len(checked_frame(backend, start)) if bos else 1  # else a window's first token is not scored
        return replace(options, method="causal", bos=bos), n_added

    @property
    def start(self) -> tuple[int, ...]:
        return self.backend.vocabulary.start_ids if self.options.bos else ()

    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        return self.plan_ids(encoded.ids, encoded.sequences, chosen)

    def plan_ids(self, ids: Ints, bounds: Ints, chosen: Bools) -> Plan:
        windows: dict[str, Any] = {"window": self.window, "stride": self.stride, "start": self.start}
        return plan_causal(ids, bounds, chosen, self.packing, **windows, from_end=self.options.align == "end")

    @property
    def added(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.start, ()

    @property
    def frame(self) -> tuple[Any, ...]:
        return self.start

    def settings(self) -> dict[str, Any]:
        vocabulary = self.backend.vocabulary
        if self.start != vocabulary.bos_else_eos:
            return self._start(self.start, "tokenizer")
        return self._start(self.start, "eos" if vocabulary.bos_id is None else "bos")


class Masked(Objective):
    sees_ahead = True

    @classmethod
    def completed(cls, backend: Backend, options: Options) -> tuple[Options, int]:
        _refuse(backend, "causal", bos=options.bos is not None, eos=options.eos, word_boundary=options.word_boundary)
        _refuse(backend, "causal", align=options.align != "start")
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

    def with_words(self, encoded: Encoded, characters: Characters, parts: Spans | None) -> tuple[Encoded, Settings]:
        encoded, n_runs = with_words_to_mask(encoded, characters, parts)
        return encoded, {"n_long_runs": n_runs}

    @property
    def framing(self) -> Framing:
        vocabulary = self.backend.vocabulary
        assert vocabulary.mask_id is not None
        return Framing(self.window, self.stride, vocabulary.prefix, vocabulary.suffix, vocabulary.mask_id)

    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        options = self.options
        if options.method == "random":
            draws = sampling.draws(texts, encoded.bounds, chosen, options.mask_probability or 1, options.seed)
            return plan_draws(encoded.ids, encoded.bounds, *draws, self.framing)
        token = np.flatnonzero(chosen)
        return plan_words(encoded.ids, encoded.bounds, token, encoded.word, str(options.method), self.framing)

    def rough_plan(self, encoded: Encoded, texts: list[str], n_draws: int, seed: int) -> Plan:
        order = sampling.order(texts, encoded.bounds, encoded.own, seed)
        token = np.flatnonzero(encoded.own)
        return plan_draws(encoded.ids, encoded.bounds, token, order[token] % n_draws, self.framing)

    def choose(self, encoded: Encoded, texts: list[str], report: Report) -> tuple[Bools, Ints | None]:
        if self.options.mask_probability is None or self.options.method == "random":
            return encoded.own, None
        rough = np.zeros(len(encoded.ids))
        if (plan := self.first_pass(encoded, texts)) is not None:
            wanted = Wanted(self.options.temperature, shifted=False)  # so that every scale gets the same tokens
            rough[plan.reads.token] = self.backend.read(plan, wanted, report)["logprob"]
        order = self.order(encoded, texts, rough)
        return sampling.front(order, encoded.bounds, self.options.mask_probability), order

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
        return sampling.order(texts, encoded.bounds, encoded.own, self.options.seed, priority)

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


class EncoderDecoder(Causal):
    """The context is the source, and the text the target."""

    takes_source = True

    @classmethod
    def completed(cls, backend: Backend, options: Options) -> tuple[Options, int]:
        assert backend.encoder is not None
        has_method = options.method not in (None, "causal")
        _refuse(backend, "masked", method=has_method, mask_probability=options.mask_probability is not None)
        _refuse(backend, "causal", bos=options.bos is False)
        return replace(options, method="causal", bos=True), len(backend.encoder.start)

    @property
    def start(self) -> tuple[int, ...]:
        assert self.backend.encoder is not None
        return self.backend.encoder.start

    def tokenized(self, passages: Passages) -> Tokenized:
        backend = self.backend
        assert backend.encoder is not None
        if passages.conversations is not None:
            raise LogprobeError(f"{backend.name} takes no conversation. Give the prompt as the context of its answer.")
        targets = super().tokenized(replace(passages, leads=None, context_ids=None))
        encoded = targets.encoded
        if self.options.markers or passages.ids is not None:
            encoded = without_frame(encoded, backend.vocabulary.prefix, ())
        vocabulary = backend.encoder.vocabulary
        sources, notes = sources_of(vocabulary, passages, backend.name, self.options.markers, backend.n_embeddings)
        n_cut = int((np.diff(sources.bounds)[sources.of_text] > self.window).sum())
        sources, on_cuts = fitted(sources, vocabulary, self.window, self.was_window_given, self.options.align == "end")
        encoded = replace(encoded, sources=sources)
        return replace(targets, encoded=encoded, notes=targets.notes + notes + on_cuts, n_cut=n_cut)

    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        assert encoded.sources is not None
        plan = super().plan(encoded, texts, chosen)
        of_row = np.zeros(len(plan.starts), np.int64)
        of_row[plan.reads.row] = encoded.sources.of_text[encoded.text[plan.reads.token]]
        return replace(plan, sources=Sources(encoded.sources.ids, encoded.sources.bounds, of_row))

    def settings(self) -> dict[str, Any]:
        return self._start(self.start, "decoder")


_OBJECTIVES: dict[str, type[Objective]] = {"causal": Causal, "masked": Masked, "encoder-decoder": EncoderDecoder}


def sees_ahead(backend: Backend) -> bool:
    return _OBJECTIVES[backend.kind].sees_ahead


def checked_frame(backend: Backend, tokens: tuple[int, ...], role: str = "start token") -> tuple[int, ...]:
    """Tokens that we put beside a text. A fine-tune may have added one to the tokenizer alone."""
    size = backend.n_embeddings or backend.n_logits
    for token in tokens:
        if token >= size:
            name = backend.vocabulary.tokenizer.convert_ids_to_tokens(token)
            raise LogprobeError(
                f"The tokenizer's {role} {name!r} has the id {token:,}, but {backend.name} has embeddings for only "
                f"{size:,} tokens. Use the tokenizer that the model was trained with, or resize its embeddings."
            )
    return tokens


def usual_window(backend: Backend) -> int:
    return min(backend.context_length or _DEFAULT_WINDOW, _DEFAULT_WINDOW)


def objective_for(backend: Backend, options: Options) -> Objective:
    """Check the options against the model, and then tune its back end."""
    kind = _OBJECTIVES[backend.kind]
    options, n_added = kind.completed(backend, options)
    if options.select in ("content", "adaptive") and (options.mask_probability is None or options.method == "random"):
        raise LogprobeError(
            f"select={options.select} chooses which tokens a masked model analyses. "
            "Give mask_probability with it, and a method other than random."
        )
    if not (isinstance(options.temperature, Real) and 1e-6 <= options.temperature < math.inf):
        raise LogprobeError(f"temperature must be a finite number, 1e-6 or more, not {options.temperature!r}.")
    was_window_given = options.window is not None
    window, stride = _windows(backend, options, n_added)
    options = replace(
        options,
        window=window,
        stride=stride,
        align=one_of("align", options.align, ("start", "end")),
        markers=bool(options.markers),
        eos=bool(options.eos),
        temperature=float(options.temperature),
        entropy=bool(options.entropy),
        rank=bool(options.rank),
        top_k=whole_number("top_k", options.top_k, 0, backend.abilities.most_top or backend.n_logits),
        word_boundary=_boundary(options.word_boundary),
        select=one_of("select", options.select, ("random", "content", "adaptive")),
        seed=whole_number("seed", options.seed, 0),
    )
    backend = backend.tuned(window)
    return kind(backend, options, window, stride, backend.abilities.packing, was_window_given)


def _boundary(given: object) -> bool | str:
    if isinstance(given, str) and given != "punctuation":
        raise LogprobeError(f"word_boundary must be True, False or 'punctuation', not {given!r}.")
    return given if isinstance(given, str) else bool(given)


def _windows(backend: Backend, options: Options, n_added: int) -> tuple[int, int]:
    limit = backend.context_length
    why = ""
    if limit:
        why = f" ({backend.name} takes at most {limit:,} tokens at once; longer texts use several windows)"
    window = usual_window(backend) if options.window is None else options.window
    window = whole_number("window", window, n_added + 1, limit, why)
    widest = window - n_added
    stride = min(window // 2, widest) if options.stride is None else options.stride
    why = f" (a wider step would skip tokens with window {window:,})"
    if stride == window - 1 and not sees_ahead(backend):  # the widest step, however many tokens start a window
        stride = widest
    return window, whole_number("stride", stride, 1, widest, why)


def _refuse(backend: Backend, other_kind: str, **given: object) -> None:
    for name, is_given in given.items():
        if is_given:
            raise LogprobeError(
                f"{name} is for {other_kind} models, and {backend.name} is {backend.kind}. Leave it unset."
            )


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
