"""Options that always come together, declared once and handed to a verb as one object."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import logprobe
from logprobe.cli import options as shared

if TYPE_CHECKING:
    from logprobe import Model, Texts


@dataclass(frozen=True)
class Source:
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
        from logprobe.cli.inputs import sources

        options = asdict(self)
        return logprobe.read(sources(options.pop("inputs"), options.pop("text")), **options, **roles)


@dataclass(frozen=True)
class ModelChoice:
    model: shared.ModelName = shared.DEFAULT_MODEL
    revision: shared.Revision = None
    device: shared.Device = None
    dtype: shared.Dtype = None
    trust_remote_code: shared.TrustRemoteCode = False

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
        measured = logprobe.head_bias(model, corpus)
        return measured if self.bias is None else measured[self.bias]


_GROUPS = (Source, ModelChoice, BiasChoice)


def with_groups(verb: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each group in its place, and gather them again for the call."""
    declared = inspect.signature(verb).parameters
    groups = {name: each.annotation for name, each in declared.items() if each.annotation in _GROUPS}

    @functools.wraps(verb)
    def flat(**given: Any) -> None:
        made = {name: group(**{f.name: given.pop(f.name) for f in fields(group)}) for name, group in groups.items()}
        verb(**made, **given)

    spread = (
        inspect.signature(groups[name]).parameters.values() if name in groups else [each]
        for name, each in declared.items()
    )
    parameters = [each for own in spread for each in own]
    flat.__dict__["__signature__"] = inspect.Signature(parameters)
    flat.__annotations__ = {each.name: each.annotation for each in parameters}
    return flat
