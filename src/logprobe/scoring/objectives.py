"""Objectives: how each kind of model turns tokens into a plan, and which options apply to it."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from logprobe.core.arrays import Bools, Floats, Ints, bounds_of, owners
from logprobe.core.errors import LogprobeError, Place
from logprobe.core.options import one_of, whole_number
from logprobe.engine.plans import sampling
from logprobe.engine.plans.causal import Packing, plan_causal
from logprobe.engine.plans.masks import Framing, plan_draws, plan_words
from logprobe.engine.plans.plan import Plan, Sources
from logprobe.engine.protocol import Backend, OutputRequest, ProgressCallback
from logprobe.inputs.documents import Documents
from logprobe.inputs.media import unnamed_media
from logprobe.inputs.tokens.encoding import Encoded, MediaPrompt, Tokenized, strip_special_tokens
from logprobe.inputs.tokens.processors import Processor, place_of
from logprobe.inputs.tokens.tokenizing import encode_sources, fit_sources, tokenize_documents
from logprobe.io.media import NOUNS, Medium
from logprobe.results.settings import ScoringOptions
from logprobe.results.summary import Sampling
from logprobe.scoring.boundary import boundary_classes

_DEFAULT_WINDOW = 4096  # at most, for a text alone: longer windows cost quadratic time and gain little
_WITHOUT_LIMIT = 2**17  # for a text after a context, under a model that states no limit
_MASKING_METHODS = ("word-l2r", "original", "whole-word", "random")
_DEFAULT_MASK_PROBABILITY = 0.15
_FIRST_PASS_DRAWS = 4
_ENCODER_STATES = 1500  # as Whisper has. Each row of a batch holds keys for them.


@dataclass(frozen=True)
class Objective(ABC):
    """How one model scores tokens: its back end, and the run's options with every default filled in.

    A plan lists the rows of ids that the model is fed, and the predictions to read from them.
    """

    sees_ahead: ClassVar[bool]  # a prediction rests on later tokens too, so scores are no true likelihood
    takes_source: ClassVar[bool] = False  # an encoder reads the context apart from the text

    backend: Backend
    options: ScoringOptions
    window: int
    stride: int
    packing: Packing | None  # how far rows with a common beginning may share it
    was_window_given: bool = False
    variance: bool = False  # measures may ask for these two, which are then read in the same pass
    reference: Backend | None = None

    @classmethod
    @abstractmethod
    def fill_defaults(cls, backend: Backend, options: ScoringOptions) -> tuple[ScoringOptions, int]:
        """Return the options with this kind's defaults, and the number of a window's tokens that are not text."""

    @abstractmethod
    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        """Return the plan that reads the chosen tokens."""

    @property
    @abstractmethod
    def added(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens that each window has before the text, and those that it has after."""

    @abstractmethod
    def start_settings(self) -> dict[str, Any]:
        """Return what the settings say of the start token."""

    def tokenize(self, documents: Documents) -> Tokenized:
        options = self.options
        vocabulary = self.backend.vocabulary
        return tokenize_documents(
            vocabulary, documents, self.backend.name, end_of_turn=bool(options.eos), markers=bool(options.markers)
        )

    def overflows(self, encoded: Encoded) -> Bools:
        """Return whether each sequence is too long for one window."""
        return np.diff(encoded.sequences) + sum(map(len, self.added)) > self.window

    def rough_plan(self, encoded: Encoded, texts: list[str], n_draws: int, seed: int) -> Plan:
        """Return a plan that reads every token in few passes, though each may see less of the text."""
        return self.plan(encoded, texts, encoded.own)

    def choose_tokens(self, encoded: Encoded, texts: list[str], report: ProgressCallback) -> tuple[Bools, Ints | None]:
        """Return the tokens to read and, if they are a sample, each token's place in its text's sampling order."""
        return encoded.own, None

    @property
    def sampling(self) -> Sampling:
        """How the tokens that get a score are drawn, which decides the summary's intervals."""
        return "none"

    @cached_property
    def request(self) -> OutputRequest:
        """What the back end is asked to give for each token that is read."""
        options = self.options
        request = OutputRequest(options.temperature, options.entropy, options.rank, top_k=options.top_k)
        if options.word_boundary:
            self.backend.require("word_boundary", "distribution")
            request = replace(request, classes=boundary_classes(self.backend, options.word_boundary))
        return replace(request, variance=self.variance, reference=self.reference)

    def _describe_start(self, tokens: tuple[int, ...], source: str) -> dict[str, Any]:
        if not tokens:
            return {"start_token": None, "start_token_source": None}
        names = self.backend.vocabulary.tokenizer.convert_ids_to_tokens(list(tokens))
        return {"start_token": "".join(names), "start_token_source": source}


class Causal(Objective):
    """Each token is predicted from those before it."""

    sees_ahead = False

    @classmethod
    def fill_defaults(cls, backend: Backend, options: ScoringOptions) -> tuple[ScoringOptions, int]:
        _refuse_masking(backend, options)
        start = backend.vocabulary.start_ids
        if options.bos and not start:
            wording = f"The tokenizer of {backend.name} has no token to start a text with. Leave bos unset."
            raise LogprobeError(wording, kind="no start token", option="bos")
        if options.eos and backend.vocabulary.eos_id is None:
            wording = f"The tokenizer of {backend.name} has no end token to score. Leave eos off."
            raise LogprobeError(wording, kind="no end token", option="eos")
        bos = bool(start) if options.bos is None else options.bos
        if bos:
            check_special_tokens(backend, start)
        n_added = len(start) if bos else 1  # without a start token, a window's first token is not scored
        return options.replace(method="causal", bos=bos), n_added

    @property
    def start(self) -> tuple[int, ...]:
        return self.backend.vocabulary.start_ids if self.options.bos else ()

    @property
    def added(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.start, ()

    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        return self.plan_ids(encoded.ids, encoded.sequences, chosen, encoded.own)

    def plan_ids(self, ids: Ints, bounds: Ints, chosen: Bools, own: Bools | None = None) -> Plan:
        """Return the plan for bare sequences of ids. The tokens that are not `own` are context."""
        windows: dict[str, Any] = {"window": self.window, "stride": self.stride, "start": self.start, "own": own}
        return plan_causal(ids, bounds, chosen, self.packing, **windows, from_end=self.options.align == "end")

    def start_settings(self) -> dict[str, Any]:
        vocabulary = self.backend.vocabulary
        if self.start == vocabulary.bos_else_eos:
            return self._describe_start(self.start, "eos" if vocabulary.bos_id is None else "bos")
        return self._describe_start(self.start, "tokenizer" if self.start == vocabulary.prefix else "vocabulary")


class EncoderDecoder(Causal):
    """The context is read by an encoder, and the text by a causal decoder."""

    takes_source = True

    @classmethod
    def fill_defaults(cls, backend: Backend, options: ScoringOptions) -> tuple[ScoringOptions, int]:
        assert backend.encoder is not None
        _refuse_masking(backend, options)
        _refuse_options(backend, "causal", bos=options.bos is False)
        return options.replace(method="causal", bos=True), len(backend.encoder.start)

    @property
    def start(self) -> tuple[int, ...]:
        assert self.backend.encoder is not None
        return self.backend.encoder.start

    def tokenize(self, documents: Documents) -> Tokenized:
        backend = self.backend
        assert backend.encoder is not None
        if documents.conversations is not None:
            wording = f"{backend.name} takes no conversation. Give the prompt as the context of its answer."
            raise LogprobeError(wording, kind="no chat")
        markers = bool(self.options.markers)
        targets = super().tokenize(documents.without_contexts())
        encoded = targets.encoded
        if markers or documents.ids is not None:
            encoded = strip_special_tokens(encoded, backend.vocabulary.prefix, ())
        vocabulary = backend.encoder.vocabulary
        sources, notes = encode_sources(vocabulary, documents, backend.name, markers, backend.n_embeddings)
        from_end = self.options.align == "end"
        sources, on_cuts = fit_sources(
            sources, vocabulary, self.window, self.was_window_given, from_end, documents.first_id
        )
        encoded = replace(encoded, sources=sources)
        return replace(targets, encoded=encoded, notes=targets.notes + notes + on_cuts)

    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        assert encoded.sources is not None
        plan = super().plan(encoded, texts, chosen)
        of_row = np.zeros(len(plan.starts), np.int64)
        of_row[plan.reads.row] = encoded.sources.of_text[encoded.text[plan.reads.token]]
        return replace(plan, sources=Sources(encoded.sources.ids, encoded.sources.bounds, of_row))

    def start_settings(self) -> dict[str, Any]:
        return self._describe_start(self.start, "decoder")


@dataclass(frozen=True)
class AfterMedia(Causal):
    """Each text follows a prompt with images or recordings, which is run once for all its texts."""

    prompt: MediaPrompt | None = None  # for tokens that bring none

    @classmethod
    def fill_defaults(cls, backend: Backend, options: ScoringOptions) -> tuple[ScoringOptions, int]:
        _refuse_masking(backend, options)
        if options.bos is False:
            wording = (
                "After an image or a recording, the model's processor decides on the start tokens. Leave bos unset."
            )
            raise LogprobeError(wording, kind="unused option", option="bos")
        return options.replace(method="causal", bos=True), 1

    @property
    def processor(self) -> Processor:
        assert self.backend.processor is not None
        return self.backend.processor

    @property
    def start(self) -> tuple[int, ...]:
        """A row's first token stands for its prompt. A chat's sequences have one, and others get one that is no id."""
        return () if self.processor.takes_turns else (-1,)

    def tokenize(self, documents: Documents) -> Tokenized:
        tokenized = self.processor.tokenize(documents, bool(self.options.eos), bool(self.options.markers))
        encoded = tokenized.encoded
        for first, stop, prompt in zip(encoded.sequences, encoded.sequences[1:], encoded.prompts or [], strict=False):
            if stop > first:
                self.check_fits(prompt, stop - first, place_of(documents, encoded.text[first]))
        return tokenized

    def check_fits(self, prompt: MediaPrompt, n_tokens: int, place: Place | None = None) -> None:
        """Refuse a sequence that would need a second window, in which the model would lose sight of the medium."""
        has_end = bool(self.options.eos or self.options.word_boundary)
        if (total := prompt.n_tokens + len(self.start) - 1 + n_tokens + has_end) > self.window:
            wording = "With its image or recording, {what} has {count:,} tokens, and a window holds {window:,}."
            facts: Any = {"place": place, "what": place or "a text", "count": int(total), "window": self.window}
            raise LogprobeError(wording + " Shorten it.", kind="long text", **facts)

    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        if self.prompt is not None:
            self.check_fits(self.prompt, int(np.diff(encoded.bounds).max(initial=0)))
        plan = super().plan(encoded, texts, chosen)
        prompts: list[Any] = encoded.prompts or [self.prompt] * len(texts)
        by_media: dict[Any, dict[MediaPrompt, None]] = {}
        for prompt in prompts:
            by_media.setdefault(prompt.media, {})[prompt] = None
        numbers = {prompt: number for number, prompt in enumerate(chain.from_iterable(by_media.values()))}
        of_sequence = np.array([numbers[prompt] for prompt in prompts], np.int64)
        of_read = of_sequence[owners(np.diff(encoded.sequences))[plan.reads.token]]
        of_row = np.zeros(len(plan.starts), np.int64)
        of_row[plan.reads.row] = of_read
        lengths = np.array([prompt.n_tokens for prompt in numbers], np.int64)
        reads = replace(plan.reads, visible=plan.reads.visible + lengths[of_read] - 1)
        widths = lengths + _ENCODER_STATES * (self.backend.encoder is not None)
        sources = Sources(np.empty(0, np.int64), bounds_of(widths), of_row, list(numbers))
        return replace(plan, reads=reads, sources=sources)

    def start_settings(self) -> dict[str, Any]:
        return self._describe_start((), "processor")


class Masked(Objective):
    """Each token is hidden, and predicted from those on both sides."""

    sees_ahead = True

    @classmethod
    def fill_defaults(cls, backend: Backend, options: ScoringOptions) -> tuple[ScoringOptions, int]:
        _refuse_options(backend, "causal", bos=options.bos is not None, eos=options.eos)
        _refuse_options(backend, "causal", word_boundary=options.word_boundary, align=options.align != "start")
        options = options.replace(method=one_of("method", options.method or "word-l2r", _MASKING_METHODS))
        if options.method == "random" and options.mask_probability is None:
            options = options.replace(mask_probability=_DEFAULT_MASK_PROBABILITY)
        vocabulary = backend.vocabulary
        assert vocabulary.mask_id is not None
        check_special_tokens(backend, (vocabulary.mask_id,), "mask token")
        check_special_tokens(backend, vocabulary.suffix, "end token")
        check_special_tokens(backend, vocabulary.prefix)
        return options, len(vocabulary.prefix + vocabulary.suffix)

    @property
    def framing(self) -> Framing:
        vocabulary = self.backend.vocabulary
        assert vocabulary.mask_id is not None
        return Framing(self.window, self.stride, vocabulary.prefix, vocabulary.suffix, vocabulary.mask_id)

    @property
    def added(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.framing.prefix, self.framing.suffix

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

    def choose_tokens(self, encoded: Encoded, texts: list[str], report: ProgressCallback) -> tuple[Bools, Ints | None]:
        if self.options.mask_probability is None or self.options.method == "random":
            return encoded.own, None
        rough = np.zeros(len(encoded.ids))
        if (plan := self.first_pass(encoded, texts)) is not None:
            request = OutputRequest(self.options.temperature, shifted=False)  # so that every scale gets the same tokens
            rough[plan.reads.token] = self.backend.read(plan, request, report)["logprob"]
        order = self.order(encoded, texts, rough)
        return sampling.first_share(order, encoded.bounds, self.options.mask_probability), order

    def first_pass(self, encoded: Encoded, texts: list[str]) -> Plan | None:
        """Return the plan that must be run before the tokens can be put in order, if any must."""
        if self.options.select != "adaptive":
            return None
        return self.rough_plan(encoded, texts, _FIRST_PASS_DRAWS, self.options.seed)

    def order(self, encoded: Encoded, texts: list[str], rough: Floats) -> Ints:
        """Return each token's place in its text's sampling order, given its logprob in the first pass."""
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

    def start_settings(self) -> dict[str, Any]:
        return self._describe_start(self.backend.vocabulary.prefix[:1], "tokenizer")


def _rarity(encoded: Encoded, texts: list[str]) -> Floats:
    """Return how rare each token's word is, by the tokenizer's own record of frequency.

    Vocabularies are built from the commonest strings on, so a higher id is rarer, and a word that needs several
    tokens is rarer still. That puts function words late in any language, without a list of them. Punctuation is last.
    """
    spans = zip(encoded.text.tolist(), encoded.start.tolist(), encoded.end.tolist(), strict=True)
    lettered = np.array([any(map(str.isalnum, texts[text][start:end])) for text, start, end in spans], bool)
    of_token = np.where(lettered, np.log(encoded.ids + 2.0), 0)
    of_word = np.bincount(encoded.word, of_token)
    return np.where(lettered, of_word[encoded.word], 0)


_OBJECTIVES: dict[str, type[Objective]] = {"causal": Causal, "masked": Masked, "encoder-decoder": EncoderDecoder}


def refuse_unnamed_media(backend: Backend, columns: list[tuple[Medium, Any]]) -> None:
    """Refuse a table whose images or recordings the model could take, but would not be shown."""
    for kind, column in columns:
        try:
            backend.with_media()
        except LogprobeError:  # so the text alone is meant
            return
        raise LogprobeError(
            "The column {column!r} holds {noun}s, which {model} would not get. "
            + f"Name it with {kind}_column=, or give as_typed=True for the text alone. "
            + "To evaluate it, give that option in a TOML suite.",
            kind="unclear column",
            option=f"{kind}_column",
            column=column,
            noun=NOUNS[kind],
            model=backend.name,
        )


def ready_for_media(backend: Backend, documents: Documents) -> tuple[Backend, Documents]:
    """Return the back end and the documents as they take one another, where either has to do with media."""
    if documents.media is None and backend.processor is None:
        refuse_unnamed_media(backend, unnamed_media(documents.source))
        return backend, documents
    backend = backend.with_media()
    assert backend.processor is not None
    if any(map(str.strip, documents.texts)) or any(each.messages for each in documents.conversations or ()):
        if documents.media is None:
            raise backend.processor.lack_of_media()
    elif documents.media is None:
        documents = replace(documents, media=[()] * documents.n_texts)
    if documents.ids is not None:
        wording = "Texts after an image or a recording must be strings or conversations. Decode the ids."
        raise LogprobeError(wording, kind="not strings")
    if backend.processor.languages:  # which this model is to find out for itself
        own = cache(copy.copy)
        documents = replace(documents, media=[tuple(map(own, each)) for each in documents.media or []])
    if documents.conversations is not None and not backend.processor.takes_turns:
        documents = backend.processor.as_texts(documents)
    return backend, documents


def objective_for(backend: Backend, options: ScoringOptions, has_context: bool = False) -> Objective:
    """Check the options against the model, fill in their defaults, and optimize the back end for them.

    With `has_context` a window may be far longer than any text, so call `optimize_for_length` after tokenizing.
    """
    kind = _OBJECTIVES[backend.kind] if backend.processor is None else AfterMedia
    options, n_added = kind.fill_defaults(backend, options)
    if options.select != "random" and (options.mask_probability is None or options.method == "random"):
        raise LogprobeError(
            f"select={options.select} chooses which tokens a masked model analyses. "
            "Give mask_probability with it, and a method other than random.",
            kind="unused option",
            option="select",
        )
    window, stride = _choose_windows(backend, options, n_added, has_context)
    whole_number("top_k", options.top_k, 0, backend.abilities.max_top_k or backend.n_logits)
    switches = {name: getattr(options, name) or False for name in ("markers", "eos", "word_boundary")}
    completed = options.replace(window=window, stride=stride, **switches)
    backend = backend.optimized_for(min(window, _DEFAULT_WINDOW) if has_context else window)
    return kind(backend, completed, window, stride, backend.abilities.packing, options.window is not None)


def optimize_for_length(objective: Objective, longest: int) -> Objective:
    """Return the objective with its back end optimized for sequences of up to that many tokens, and an end token."""
    needed = min(objective.window, longest + sum(map(len, objective.added)) + 1)
    if needed <= _DEFAULT_WINDOW:
        return objective
    backend = objective.backend.optimized_for(needed)
    return replace(objective, backend=backend, packing=backend.abilities.packing)


def sees_ahead(backend: Backend) -> bool:
    """Return whether the model's predictions rest on later tokens too, as a masked model's do."""
    return _OBJECTIVES[backend.kind].sees_ahead


def can_end(backend: Backend) -> bool:
    """Return whether the model gives a probability to the end of a text."""
    return not sees_ahead(backend) and backend.vocabulary.eos_id is not None


def usual_window(backend: Backend, has_context: bool = False) -> int:
    """Return the window that a model gets if the user gives none."""
    if has_context:
        return backend.context_length or _WITHOUT_LIMIT
    return min(backend.context_length or _DEFAULT_WINDOW, _DEFAULT_WINDOW)


def _choose_windows(backend: Backend, options: ScoringOptions, n_added: int, has_context: bool) -> tuple[int, int]:
    """Return the window and the stride."""
    limit = backend.context_length
    why = f" ({backend.name} takes at most {limit:,} tokens at once; longer texts use several windows)" if limit else ""
    window = usual_window(backend, has_context) if options.window is None else options.window
    window = whole_number("window", window, n_added + 1, limit, why)
    widest = window - n_added
    stride = min(window // 2, widest) if options.stride is None else options.stride
    why = f" (a wider step would skip tokens with window {window:,})"
    if stride == window - 1 and not sees_ahead(backend):  # the widest step, however many tokens start a window
        stride = widest
    return window, whole_number("stride", stride, 1, widest, why)


def check_special_tokens(backend: Backend, tokens: tuple[int, ...], role: str = "start token") -> tuple[int, ...]:
    """Refuse special tokens that the model has no embedding for. A fine-tune may add one to the tokenizer alone."""
    size = backend.n_embeddings or backend.n_logits
    for token in tokens:
        if token >= size:
            name = backend.vocabulary.tokenizer.convert_ids_to_tokens(token)
            raise LogprobeError(
                f"The tokenizer's {role} {name!r} has the id {token:,}, but {backend.name} has embeddings for only "
                f"{size:,} tokens. Use the tokenizer that the model was trained with, or resize its embeddings.",
                kind="wrong tokenizer",
                option="tokenizer",
            )
    return tokens


def _refuse_masking(backend: Backend, options: ScoringOptions) -> None:
    has_method = options.method not in (None, "causal")
    _refuse_options(backend, "masked", method=has_method, mask_probability=options.mask_probability is not None)


def _refuse_options(backend: Backend, other_kind: str, **given: object) -> None:
    for name, is_given in given.items():
        if is_given:
            wording = f"{name} is for {other_kind} models, and {backend.name} is {backend.kind}. Leave it unset."
            raise LogprobeError(wording, kind="unused option", option=name)
