"""A model of llama.cpp behind the seam."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from logprobe.engine.gguf.context import BATCH, Cache, Context
from logprobe.engine.gguf.library import LlamaModel
from logprobe.engine.identity import Identity
from logprobe.engine.logits import read_logits
from logprobe.engine.plans.plan import Plan
from logprobe.engine.plans.trees import Packing
from logprobe.engine.protocol import Abilities, Backend, LogitRows, ModelOutput, OutputRequest, ProgressCallback


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GgufBackend(Backend):
    module: LlamaModel
    weights: str  # the file's digest
    quantisation: str
    is_exact: bool
    window: int = BATCH
    _idle: list[Context] = field(default_factory=list)  # a cache is slow to make, and serves one run at a time

    def run(self, plan: Plan, wanted: OutputRequest, report: ProgressCallback) -> ModelOutput:
        return read_logits(self, plan, wanted, report)

    def logits(self, plan: Plan) -> Iterator[LogitRows]:
        # The cache's size follows the window and not the texts, because Phi-3's positions are scaled by it.
        cache = Cache(max(self.window, 2 * BATCH), self.is_exact)
        try:
            context = self._idle.pop()
        except IndexError:
            context = Context(self.module, cache)
        if context.cache != cache:
            context = Context(self.module, cache)
        try:
            yield from context.logits(plan)
        finally:
            self._idle[:] = [context]

    def identity(self, afresh: bool = False) -> Identity:
        return Identity(self.weights, self.vocabulary.digest, {"engine": self._engine})

    @property
    def abilities(self) -> Abilities:
        packing = Packing() if self.module.has_state else Packing(sys.maxsize, sys.maxsize)
        return Abilities("distribution", packing, BATCH)

    @property
    def device(self) -> str:
        return "gpu" if self.module.on_gpu else "cpu"

    @property
    def dtype(self) -> str:
        return self.quantisation

    def optimized_for(self, window: int) -> Self:
        return replace(self, window=window)

    def settings(self) -> dict[str, Any]:
        build = self.module.llama.llama_print_system_info().decode().strip()
        return {"engine": self._engine, "build": build, "versions": {"llama-cpp-python": self.module.llama.__version__}}

    @property
    def _engine(self) -> str:
        return "llama.cpp, float32 attention" if self.is_exact else "llama.cpp"
