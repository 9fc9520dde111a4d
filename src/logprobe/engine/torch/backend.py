"""A torch module behind the seam, with what has been learned about it."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self, TypeVar

import tokenizers
import torch
import transformers
from torch import nn

from logprobe.engine.identity import Identity
from logprobe.engine.logits import read_logits
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Abilities, Backend, Kind, LogitRows, ModelOutput, OutputRequest, ProgressCallback
from logprobe.engine.remembered import remembered
from logprobe.engine.torch import architecture, digests
from logprobe.engine.torch.batches import Budget
from logprobe.engine.torch.forward import device_and_dtype
from logprobe.engine.torch.head import LogitShift
from logprobe.engine.torch.kind import declared_kind, observe
from logprobe.engine.torch.lens import blocks_of, read_layers
from logprobe.engine.torch.machine import circumstances
from logprobe.engine.torch.probe import exact_shortcuts, for_window
from logprobe.engine.torch.products import use_onednn
from logprobe.engine.torch.readers import beside_reference, divergence, tempered
from logprobe.engine.torch.runner import logits_of, read_statistics, run_plan
from logprobe.engine.torch.shortcuts import Shortcuts, in_step

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class _State:
    """The model at one time."""

    sample: str  # these two take milliseconds, and show whether the weights must be read again
    writes: Hashable
    identity: Identity
    setup: Hashable  # what else could make a shortcut wrong: the device, the layers, and the hooks on them
    is_first: bool  # nothing has changed since it was loaded
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TorchBackend(Backend):
    module: nn.Module
    given_context: int | None = None
    is_as_stored: bool = False  # it came from a name or a folder, so what is learned of it is worth keeping on disk
    is_dequantised: bool = False  # its weights came from a GGUF file
    shortcuts: Shortcuts = field(default_factory=Shortcuts)
    shift: LogitShift | None = None  # is added to the logits
    _latest: list[_State] = field(default_factory=list)  # at most one, which copies of this back end share
    _fixed: _State | None = None  # the state for which it was tuned

    def run(self, plan: Plan, wanted: OutputRequest, report: ProgressCallback) -> ModelOutput:
        together = [self, *wanted.versus, *filter(None, [wanted.reference])]
        backends = [each for each in together if isinstance(each, TorchBackend)]
        if len(backends) < len(together):
            return read_logits(self, plan, wanted, report)
        if len(backends) > 1:
            alike = in_step([each.shortcuts for each in backends])
            backends = [replace(each, shortcuts=own) for each, own in zip(backends, alike, strict=True)]
            reader = divergence if wanted.versus else partial(beside_reference, wanted, self.shift)
            return run_plan(backends, plan, reader, whole_rows=4, report=report)
        if wanted.layers:
            return read_layers(self, plan, wanted, report)
        if wanted.temperatures is not None:
            return run_plan([self], plan, partial(tempered, wanted.temperatures), whole_rows=2, report=report)
        return read_statistics(self, plan, wanted, report=report)

    def logits(self, plan: Plan) -> Iterator[LogitRows]:
        return logits_of(self, plan)

    def n_layers(self) -> int:
        return len(self.cached_fact("blocks", blocks_of))

    def identity(self, afresh: bool = False) -> Identity:
        return self._state(afresh).identity

    @property
    def abilities(self) -> Abilities:
        return Abilities("states", self.shortcuts.packing_if_padded, Budget.for_device(self.device).tokens)

    @property
    def device(self) -> torch.device:
        return device_and_dtype(self.module)[0]

    @property
    def dtype(self) -> torch.dtype:
        return device_and_dtype(self.module)[1]

    def current(self) -> Self:
        context, source = architecture.stated_context(self.module, self.given_context)
        vocabulary = self.vocabulary.current()
        now = replace(self, vocabulary=vocabulary, context_length=context, context_source=source, _fixed=None)
        kind, n_logits = now.cached_fact("kind", _observed, on_disk=True)
        return replace(now, kind=kind, n_logits=n_logits, n_embeddings=architecture.n_embeddings(self.module))

    def optimized_for(self, window: int) -> Self:
        fixed = replace(self, _fixed=self._state())
        stored = fixed.cached_fact("shortcuts", lambda backend: asdict(exact_shortcuts(backend)), on_disk=True)
        shortcuts = replace(Shortcuts.from_json(stored), onednn=self.device.type == "cpu" and use_onednn(self.dtype))
        return replace(fixed, shortcuts=for_window(shortcuts, self.module, window))

    def cached_fact(self, name: str, find_out: Callable[["TorchBackend"], Fact], on_disk: bool = False) -> Fact:
        """A fact is found out once, and again whenever the model's owner has changed it.

        One that JSON can hold may be kept `on_disk`, for the next process that loads the same model.
        """
        state = self._state()
        if name in state.facts:
            return state.facts[name]
        make = digests.make_of(self.module) if on_disk and self.is_as_stored and state.is_first else None
        if make is None:
            state.facts[name] = find_out(self)
        else:
            model = [asdict(state.identity), make, str(self.dtype), self.context_length]
            state.facts[name] = remembered([name, *model, *circumstances(self.device)], partial(find_out, self))
        return state.facts[name]

    def settings(self) -> dict[str, Any]:
        versions = {library.__name__: str(library.__version__) for library in (torch, transformers, tokenizers)}
        engine = "transformers on dequantised GGUF, " * self.is_dequantised + self.shortcuts.describe()
        return {"engine": engine, "tf32": False, "versions": versions}

    def released_identity(self, format: Literal["settings", "corpus"]) -> Identity:
        if format == "settings":
            return Identity(self._state().sample, self.vocabulary.fingerprint)
        weights = digests.checksummed_weights(self.module)
        return Identity(weights, digests.serialised_tokenizer(self.vocabulary), self.identity().config)

    def _state(self, afresh: bool = False) -> _State:
        if self._fixed is not None and not afresh:
            return self._fixed
        sample = digests.sampled_weights(self.module)
        writes = digests.count_writes(self.module)
        last = next(iter(self._latest), None)
        if last is None or afresh or (last.sample, last.writes) != (sample, writes):
            weights = digests.weights_digest(self.module)
        else:
            weights = last.identity.weights
        identity = Identity(weights, self.vocabulary.digest, digests.config_of(self.module))
        state = _State(sample, writes, identity, _setup_of(self.module), is_first=last is None)
        if last is not None and (last.identity, last.setup) == (identity, state.setup):
            state = replace(state, facts=last.facts, is_first=last.is_first)
        self._latest[:] = [state]
        return state


def _observed(backend: TorchBackend) -> tuple[Kind, int]:
    module = backend.module
    declared = declared_kind(backend.name, getattr(module, "config", None), [type(module).__name__])
    return observe(backend.name, module, backend.vocabulary, declared, backend.context_length)


def _setup_of(module: nn.Module) -> Hashable:
    layers = []
    for layer in module.modules():
        patch = vars(layer).get("forward")
        is_dropping = patch is not None and layer.training  # a patch may call the layer itself, and not its twin
        layers.append((id(layer), id(patch), is_dropping, *layer._forward_hooks, *layer._forward_pre_hooks))
    attention = getattr(architecture.text_config(module), "_attn_implementation", None)
    return device_and_dtype(module), attention, tuple(layers)


def as_torch(backend: Backend, option: str) -> TorchBackend:
    """For what reaches into the module itself."""
    backend.require(option, "states")
    assert isinstance(backend, TorchBackend)
    return backend
