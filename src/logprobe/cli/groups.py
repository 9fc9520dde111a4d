"""Options that always come together, declared once and handed to a verb as one object."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Any

import logprobe
from logprobe.cli import options as shared
from logprobe.errors import LogprobeError

if TYPE_CHECKING:
    from logprobe import Model, Texts
    from logprobe.cli.output import Destination


@dataclass(frozen=True)
class SourceFlags:
    inputs: shared.Inputs = None
    text: shared.Texts = None
    split: shared.Split = None
    encoding: shared.Encoding = None
    column: shared.Columns = None
    sheet: shared.Sheet = None
    delimiter: shared.Delimiter = None
    quoting: shared.Quoting = None
    header_row: shared.HeaderRow = None

    def read(self, **roles: Any) -> "Texts":
        sources, options = self.parts()
        return logprobe.read(sources, **options, **roles)

    def parts(self) -> tuple[list[Any], dict[str, Any]]:
        """What to read, and how."""
        from logprobe.cli.inputs import sources

        options = asdict(self)
        return sources(options.pop("inputs"), options.pop("text")), options


@dataclass(frozen=True)
class RegionFlags:
    group: shared.Group = None
    order: shared.Order = None
    region_marker: shared.RegionMarker = None


@dataclass(frozen=True)
class Contexts:
    context: shared.Context = None
    joiner: shared.Joiner = None
    context_column: shared.ContextColumns = None

    @property
    def options(self) -> dict[str, Any]:
        return {"context": self.context, "joiner": self.joiner}


@dataclass(frozen=True)
class Windows:
    """What the model sees when it predicts a token."""

    window: shared.Window = None
    stride: shared.Stride = None
    bos: shared.Bos = None
    method: shared.Method = None


@dataclass(frozen=True)
class Scoring(Windows):
    temperature: shared.Temperature = 1.0
    eos: shared.Eos = False


@dataclass(frozen=True)
class Output:
    output: shared.Output = None
    format: shared.Format = None
    guard_formulas: shared.GuardFormulas = False

    def checked(self, inputs: tuple[str, ...], *more_formats: str) -> "Destination":
        """Refuse before the work starts what would fail after it, or overwrite one of `inputs`."""
        from logprobe.cli.output import Destination

        destination = Destination(**asdict(self), more_formats=more_formats)
        destination.check(inputs)
        return destination


@dataclass(frozen=True)
class PlottedOutput(Output):
    plot: shared.Plot = None


@dataclass(frozen=True)
class Checkpoint:
    model: shared.ModelName = shared.DEFAULT_MODEL
    revision: shared.Revision = None
    device: shared.Device = None
    dtype: shared.Dtype = None
    trust_remote_code: shared.TrustRemoteCode = False


@dataclass(frozen=True)
class ModelChoice(Checkpoint):
    tokenizer: shared.Tokenizer = None

    def load(self) -> "Model":
        return logprobe.load(**asdict(self))


@dataclass(frozen=True)
class BiasChoice:
    bias: shared.BiasName = None
    bias_scale: shared.BiasScale = 1.0
    bias_corpus: shared.BiasCorpus = None

    def chosen(self, model: "Model") -> Any:
        """What to pass as `bias=`."""
        if self.bias_corpus is None:
            return self.bias
        corpus = logprobe.read(self.bias_corpus)
        if self.bias == "frequency":
            return logprobe.unigrams(model, corpus)
        if self.bias not in (None, "mean_hidden"):
            raise LogprobeError(f"--bias-corpus is for frequency and mean_hidden. Leave it out for {self.bias}.")
        from logprobe.bias.measure import mean_hidden

        return logprobe.head_bias(model, corpus) if self.bias is None else mean_hidden(model, corpus)


def refuse_for_saved(*groups: Any, **others: object) -> None:
    changed = [field.name for group in groups for field in fields(group) if getattr(group, field.name) != field.default]
    for name in [*changed, *filter(others.get, others)]:
        flag = name.replace("_", "-")
        raise LogprobeError(f"Saved scores are used as they are, so --{flag} can't apply. Leave it out, or give texts.")


def with_groups(verb: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each group in its place, and gather them again for the call."""
    declared = inspect.signature(verb).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in declared.items() if is_dataclass(each.annotation)}

    @functools.wraps(verb)
    def flat(**given: Any) -> None:
        made = {name: group(**{f.name: given.pop(f.name) for f in fields(group)}) for name, group in groups.items()}
        verb(**made, **given)

    spread = (
        inspect.signature(groups[name]).parameters.values() if name in groups else [each]
        for name, each in declared.items()
    )
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for own in spread for each in own]
    flat.__dict__["__signature__"] = inspect.Signature(parameters)
    flat.__annotations__ = {each.name: each.annotation for each in parameters}
    return flat
