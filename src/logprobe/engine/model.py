"""What `logprobe.load` returns: the public face of a back end."""

from typing import Any

from logprobe.engine.protocol import Backend, Kind


class Model:
    """A language model that is ready to score. Make one with `logprobe.load`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def module(self) -> Any:
        return self._backend.module

    @property
    def tokenizer(self) -> Any:
        return (self._backend.encoder or self._backend).vocabulary.tokenizer

    @property
    def name(self) -> str:
        return self._backend.name

    @property
    def revision(self) -> str | None:
        """The hub's commit, where the model came from the hub."""
        return self._backend.revision

    @property
    def kind(self) -> Kind:
        return self._backend.kind

    @property
    def context_length(self) -> int | None:
        """None for an architecture without a limit."""
        return self._backend.context_length

    @property
    def device(self) -> Any:
        return self._backend.device

    @property
    def dtype(self) -> Any:
        return self._backend.dtype

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.kind}, context {self.context_length}, {self.dtype}, {self.device})"


def backend_of(model: Model) -> Backend:
    """For the model as it is now."""
    model._backend = model._backend.current()
    return model._backend
