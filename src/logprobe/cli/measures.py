"""The flags that ask for measures."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import logprobe
from logprobe.cli import options as shared
from logprobe.cli.groups import ModelChoice
from logprobe.cli.options import option

_NAMES = "min_k, min_k_plus, zlib, fast_detect, binoculars, log_ratio, ifd or uid"


@dataclass(frozen=True)
class MeasureFlags:
    measures: Annotated[list[str] | None, option("Measures", f"Add {_NAMES}. Separate several by commas.")] = None
    reference: Annotated[str | None, option("Measures", "The second model of binoculars and log_ratio.")] = None
    min_k_share: Annotated[float, option("Measures", "The share of tokens that min_k takes.", show_default=True)] = 0.2

    @property
    def options(self) -> dict[str, Any]:
        """What to pass on, but for the reference."""
        return {"measures": ",".join(self.measures or []), "min_k_share": self.min_k_share}

    def models(self, choice: ModelChoice) -> tuple[Any, Any]:
        """The model and the reference, which has its own tokenizer and length."""
        from logprobe.engine.loading import load_with_reference
        from logprobe.engine.protocol import Model
        from logprobe.scoring.options import AdditionOptions

        AdditionOptions(**self.options, reference=self.reference)
        if self.reference is None:
            return choice.load(), None
        model = choice.stored()
        reference = replace(model, model=self.reference, revision=None, tokenizer=None, context_length=None)
        first, second = load_with_reference(model, reference)
        return Model(first), second and Model(second)


@dataclass(frozen=True)
class AdditionFlags:
    context_gain: Annotated[bool, option("Measures", "Add how many bits the context saves.", "--context-gain")] = False
    calibration: Annotated[
        Path | None, option("Fair scores", "A file from calibrate length: add adjusted perplexity and percentile.")
    ] = None
    unigrams: shared.Unigrams = None
    jacobian: Annotated[
        bool,
        option(
            "Fair scores", "Add the Jacobian adjustment. It is not fair to length: use --calibration.", "--jacobian"
        ),
    ] = False

    def options(self, model: Any, corpus: Any = None) -> dict[str, Any]:
        """`corpus` is that of the unigrams, if it has been read."""
        if self.unigrams is None:
            return asdict(self)
        return asdict(self) | {"unigrams": logprobe.unigrams(model, corpus or logprobe.read(self.unigrams))}
