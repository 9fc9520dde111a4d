"""The seam: a back end takes a plan and what to read, and returns arrays. docs/extending.md shows a small one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from logprobe.core.arrays import Floats, Ints
from logprobe.core.errors import LogprobeError
from logprobe.engine.identity import Identity
from logprobe.engine.plans.plan import Plan
from logprobe.engine.plans.trees import Packing
from logprobe.inputs.tokens.vocabulary import Vocabulary

Kind = Literal["causal", "masked", "encoder-decoder"]
OutputLevel = Literal["target", "top", "distribution", "states"]  # each includes those before it
ModelOutput = dict[str, NDArray[Any]]  # an entry for each read of a plan, in its order
LogitRows = tuple[Ints, NDArray[np.float32]]  # some reads of a plan, and a row for each, which the next may overwrite
ProgressCallback = Callable[[int, int], None]  # is told the work done, and in all

SERVER_FLOOR = -9999.0  # servers give this log-probability for a token whose true one they don't tell

_INSIGHTS = {
    "target": "the probability of the text's own tokens",
    "top": "the likeliest few tokens",
    "distribution": "the whole distribution",
    "states": "the model's layers and hidden states",
}


@dataclass(frozen=True)
class Abilities:
    insight: OutputLevel = "target"
    packing: Packing | None = None  # how far rows may be cut short and joined into trees. By default not at all.
    batch_tokens: int = 2048  # about how many it takes in at once
    max_top_k: int | None = None  # of the likeliest tokens, if it has a limit
    has_totals: bool = False  # `Backend.totals` is much faster than reading each token
    has_floor: bool = False  # it gives NaN for a token that is too unlikely for it to report

    def has(self, insight: OutputLevel) -> bool:
        return get_args(OutputLevel).index(insight) <= get_args(OutputLevel).index(self.insight)


@dataclass(frozen=True)
class OutputRequest:
    """What to read of each prediction, besides the target's `logprob`. The comments name the readings."""

    temperature: float = 1.0
    entropy: bool = False  # entropy, in nats
    rank: bool = False  # rank
    top_k: int = 0  # top_ids, top_logprobs
    classes: Ints | None = None  # class_logprobs, given a class for each token. Tokens past its end are in class 0.
    variance: bool = False  # entropy, and variance: that of log p under the prediction
    shifted: bool = True  # by any scaling of a bias that the back end adds to its logits
    reference: "Backend | None" = None  # reference_logprob; cross_entropy from its prediction to this model's
    # These three are asked for alone.
    layers: tuple[int, ...] = ()  # logprob, with a column for each layer
    temperatures: Floats | None = None  # gap to the largest logit; confidence, the likeliest token's logprob at each
    versus: tuple["Backend", ...] = ()  # logprob, top and kl from this model, with a column for it and for each other

    @property
    def needs(self) -> dict[str, OutputLevel]:
        """What the back end must give, by the option that asks for it."""
        of_distribution = {
            "temperature": self.temperature != 1,
            "entropy": self.entropy,
            "rank": self.rank,
            "measures": self.variance or self.reference is not None,
            "word_boundary": self.classes is not None,
            "fit_temperature": self.temperatures is not None,
        }
        needs: dict[str, OutputLevel] = {option: "distribution" for option, asked in of_distribution.items() if asked}
        if self.top_k:
            needs["top_k"] = "top"
        if self.layers:
            needs["layers"] = "states"
        return needs

    @property
    def n_classes(self) -> int:
        return 1 if self.classes is None else int(self.classes.max()) + 1

    def blank(self, n: int) -> ModelOutput:
        """Room for n reads, with NaN as each logprob."""
        if self.versus:
            return {name: np.full((n, 1 + len(self.versus)), np.nan) for name in ("logprob", "top", "kl")}
        if self.layers:
            return {"logprob": np.full((n, len(self.layers)), np.nan)}
        readings: ModelOutput = {"logprob": np.full(n, np.nan)}
        if self.entropy or self.variance:
            readings["entropy"] = np.empty(n)
        if self.variance:
            readings["variance"] = np.empty(n)
        if self.reference is not None:
            readings |= {"reference_logprob": np.empty(n), "cross_entropy": np.empty(n)}
        if self.rank:
            readings["rank"] = np.empty(n, np.int64)
        if self.top_k:
            readings["top_ids"] = np.empty((n, self.top_k), np.int64)
            readings["top_logprobs"] = np.empty((n, self.top_k))
        if self.classes is not None:
            readings["class_logprobs"] = np.empty((n, self.n_classes))
        return readings


@dataclass(frozen=True)
class Encoder:
    """What only an encoder-decoder has. The back end's own vocabulary is that of its targets."""

    vocabulary: Vocabulary
    start: tuple[int, ...]  # what the decoder is given before a target


def ignore_progress(done: int, total: int) -> None:
    pass


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Backend(ABC):
    """A new one needs `run` and `identity`, and `abilities` if it can do more than the least."""

    name: str
    vocabulary: Vocabulary
    n_logits: int  # the head can be wider than the tokenizer
    n_embeddings: int | None = None  # if it is known how many ids the model takes in
    kind: Kind = "causal"
    context_length: int | None = None
    context_source: str | None = None  # where that figure came from
    source: str | None = None  # the hub name, folder or file, which `name` may hide
    revision: str | None = None  # the hub's commit
    stored_dtype: str | None = None  # of the checkpoint, if it says
    encoder: Encoder | None = None
    module: Any = None  # what the engine runs, for the user

    @abstractmethod
    def run(self, plan: Plan, wanted: OutputRequest, report: ProgressCallback) -> ModelOutput:
        """Call it through `read`. It is never asked for more than its abilities, nor for nothing."""

    @abstractmethod
    def identity(self, afresh: bool = False) -> Identity:
        """`afresh` asks for every weight to be read again, though none seems to have changed."""

    def logits(self, plan: Plan) -> Iterator[LogitRows]:
        """Of every read, a few hundred at a time: the longest rows first, and each from its start to its end.

        One that has this can leave `run` to `logits.read_logits`, and can run in step with any other that has.
        """
        raise NotImplementedError

    def totals(self, ids: Ints, bounds: Ints) -> Floats:
        """The log-probability of each whole `ids[bounds[i]:bounds[i + 1]]` after the start tokens, with no window."""
        raise NotImplementedError

    @property
    def abilities(self) -> Abilities:
        return Abilities()

    @property
    def device(self) -> Any:
        return "cpu"

    @property
    def dtype(self) -> Any:
        return "float32"

    def current(self) -> Self:
        """The back end for the model as it is now: its owner may have resized or adapted it since it was loaded."""
        return self

    def starting_with(self, start_ids: tuple[int, ...], eos_id: int | None = None) -> Self:
        """The back end with those tokens before each text, and any such end token, in place of its tokenizer's."""
        own = self.vocabulary
        eos_id = own.eos_id if eos_id is None else eos_id
        if (start_ids, eos_id) == (own.start_ids, own.eos_id):
            return self
        return replace(self, vocabulary=own.starting_with(start_ids, eos_id))

    def optimized_for(self, window: int) -> Self:
        """The back end for one job: at its fastest for windows of this length."""
        return self

    def runs_in_step_with(self, other: "Backend") -> bool:
        """Whether `other` may be in `Wanted.versus`, or be its `reference`."""
        return all(type(each).logits is not Backend.logits for each in (self, other))

    def n_layers(self) -> int:
        """Not counting the embeddings. Only a back end that shows its states is asked."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The `engine` in words, the `versions` of its libraries, and what else decides its numbers."""
        return {"engine": type(self).__name__, "versions": {}}

    def fingerprint(self) -> dict[str, str]:
        """Return the short digests by which stored calibrations and scores without an `identity` know their model."""
        identity = self.released_identity("settings")
        return {"weights": identity.weights, "vocabulary": identity.tokenizer}

    def released_identity(self, format: Literal["settings", "corpus"]) -> Identity:
        """The digests that version 1 of the stored formats holds, so that such files can still be checked."""
        return self.identity()

    def require(self, option: str, insight: OutputLevel) -> None:
        if not self.abilities.has(insight):
            raise LogprobeError(
                f"{option} needs {_INSIGHTS[insight]}, and {self.name} gives only "
                f"{_INSIGHTS[self.abilities.insight]}. Leave it out, or use a causal or masked model of transformers."
            )

    def read(self, plan: Plan, wanted: OutputRequest, report: ProgressCallback = ignore_progress) -> ModelOutput:
        for option, insight in wanted.needs.items():
            self.require(option, insight)
        if not len(plan.reads.token):
            return wanted.blank(0)
        readings = self.run(plan, wanted, report)
        return readings if self.abilities.has_floor else refuse_nan(readings, [self, *wanted.versus])


def refuse_nan(readings: ModelOutput, backends: list[Backend]) -> ModelOutput:
    if np.isnan(readings.get("logprob", 0)).any():
        names = " or ".join(dict.fromkeys(each.name for each in backends))
        raise LogprobeError(f"{names} returned NaN. Use float32, and if that doesn't help, check its weights.")
    return readings


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
