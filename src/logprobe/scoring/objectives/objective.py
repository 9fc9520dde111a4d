"""What every kind of model shares on the way from tokens to a plan."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from logprobe.core.arrays import Bools, Ints
from logprobe.core.errors import LogprobeError
from logprobe.engine.plans.plan import Plan
from logprobe.engine.plans.trees import Packing
from logprobe.engine.protocol import Backend, OutputRequest, ProgressCallback
from logprobe.inputs.characters import Characters
from logprobe.inputs.documents import Documents, RegionSpans
from logprobe.inputs.tokens.encoding import Encoded
from logprobe.inputs.tokens.tokenizing import Tokenized, tokenize_documents
from logprobe.results.summary import Sampling
from logprobe.scoring.boundary import boundary_classes
from logprobe.scoring.options import Options

Settings = dict[str, Any]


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

    def tokenized(self, passages: Documents) -> Tokenized:
        options = self.options
        vocabulary = self.backend.vocabulary
        return tokenize_documents(
            vocabulary, passages, self.backend.name, end_of_turn=bool(options.eos), markers=bool(options.markers)
        )

    def overflows(self, encoded: Encoded) -> Bools:
        """For each sequence, whether it is too long for one window."""
        n_added = sum(map(len, self.added)) + bool(self.options.eos)
        return np.diff(encoded.sequences) + n_added > self.window

    def with_words(
        self, encoded: Encoded, characters: Characters, parts: RegionSpans | None
    ) -> tuple[Encoded, Settings]:
        """The tokens in the words that its plans keep together, and what the settings say of those."""
        return encoded, {}

    def rough_plan(self, encoded: Encoded, texts: list[str], n_draws: int, seed: int) -> Plan:
        """For reading every token in few passes, though each may see less of the text."""
        return self.plan(encoded, texts, encoded.own)

    def choose(self, encoded: Encoded, texts: list[str], report: ProgressCallback) -> tuple[Bools, Ints | None]:
        """The tokens to read, and if they are a sample, each token's place in the order of its text."""
        return encoded.own, None

    @property
    def sampling(self) -> Sampling:
        return "none"

    @cached_property
    def wanted(self) -> OutputRequest:
        options = self.options
        wanted = OutputRequest(options.temperature, options.entropy, options.rank, top_k=options.top_k)
        if options.word_boundary:
            self.backend.require("word_boundary", "distribution")
            wanted = replace(wanted, classes=boundary_classes(self.backend, options.word_boundary))
        return replace(wanted, variance=self.variance, reference=self.reference)

    def _start(self, tokens: tuple[int, ...], source: str) -> dict[str, Any]:
        if not tokens:
            return {"start_token": None, "start_token_source": None}
        names = self.backend.vocabulary.tokenizer.convert_ids_to_tokens(list(tokens))
        return {"start_token": "".join(names), "start_token_source": source}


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


def refuse_options(backend: Backend, other_kind: str, **given: object) -> None:
    for name, is_given in given.items():
        if is_given:
            raise LogprobeError(
                f"{name} is for {other_kind} models, and {backend.name} is {backend.kind}. Leave it unset."
            )
