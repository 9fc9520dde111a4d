"""Each token is predicted from those before it."""

from dataclasses import replace
from typing import Any

from logprobe.core.arrays import Bools, Ints
from logprobe.core.errors import LogprobeError
from logprobe.engine.plans.causal import plan_causal
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import Backend
from logprobe.inputs.tokens.encoding import Encoded
from logprobe.scoring.objectives.objective import Objective, checked_frame, refuse_options
from logprobe.scoring.options import Options


class Causal(Objective):
    sees_ahead = False

    @classmethod
    def completed(cls, backend: Backend, options: Options) -> tuple[Options, int]:
        has_method = options.method not in (None, "causal")
        refuse_options(backend, "masked", method=has_method, mask_probability=options.mask_probability is not None)
        start = backend.vocabulary.start_ids
        if options.bos and not start:
            raise LogprobeError(f"The tokenizer of {backend.name} has no token to start a text with. Leave bos unset.")
        if options.eos and backend.vocabulary.eos_id is None:
            raise LogprobeError(f"The tokenizer of {backend.name} has no end token to score. Leave eos off.")
        bos = bool(start) if options.bos is None else bool(options.bos)
        n_added = len(checked_frame(backend, start)) if bos else 1  # else a window's first token is not scored
        return replace(options, method="causal", bos=bos), n_added

    @property
    def start(self) -> tuple[int, ...]:
        return self.backend.vocabulary.start_ids if self.options.bos else ()

    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        return self.plan_ids(encoded.ids, encoded.sequences, chosen, encoded.own)

    def plan_ids(self, ids: Ints, bounds: Ints, chosen: Bools, own: Bools | None = None) -> Plan:
        """The tokens that are not `own` are context."""
        windows: dict[str, Any] = {"window": self.window, "stride": self.stride, "start": self.start, "own": own}
        return plan_causal(ids, bounds, chosen, self.packing, **windows, from_end=self.options.align == "end")

    @property
    def added(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.start, ()

    @property
    def frame(self) -> tuple[Any, ...]:
        return self.start

    def settings(self) -> dict[str, Any]:
        vocabulary = self.backend.vocabulary
        if self.start == vocabulary.bos_else_eos:
            return self._start(self.start, "eos" if vocabulary.bos_id is None else "bos")
        return self._start(self.start, "tokenizer" if self.start == vocabulary.prefix else "vocabulary")
