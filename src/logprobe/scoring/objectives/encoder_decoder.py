"""The context is read by an encoder, and the text by a causal decoder."""

from dataclasses import replace
from typing import Any

import numpy as np

from logprobe.core.arrays import Bools
from logprobe.core.errors import LogprobeError
from logprobe.engine.plans.plan import Plan, Sources
from logprobe.engine.protocol import Backend
from logprobe.inputs.documents import Documents
from logprobe.inputs.tokens.encoding import Encoded, strip_special_tokens
from logprobe.inputs.tokens.sources import encode_sources, fit_sources
from logprobe.inputs.tokens.tokenizing import Tokenized
from logprobe.scoring.objectives.causal import Causal
from logprobe.scoring.objectives.objective import refuse_options
from logprobe.scoring.options import Options


class EncoderDecoder(Causal):
    takes_source = True

    @classmethod
    def completed(cls, backend: Backend, options: Options) -> tuple[Options, int]:
        assert backend.encoder is not None
        has_method = options.method not in (None, "causal")
        refuse_options(backend, "masked", method=has_method, mask_probability=options.mask_probability is not None)
        refuse_options(backend, "causal", bos=options.bos is False)
        return replace(options, method="causal", bos=True), len(backend.encoder.start)

    @property
    def start(self) -> tuple[int, ...]:
        assert self.backend.encoder is not None
        return self.backend.encoder.start

    def tokenized(self, passages: Documents) -> Tokenized:
        backend = self.backend
        assert backend.encoder is not None
        if passages.conversations is not None:
            raise LogprobeError(f"{backend.name} takes no conversation. Give the prompt as the context of its answer.")
        targets = super().tokenized(replace(passages, leads=None, context_ids=None))
        encoded = targets.encoded
        if self.options.markers or passages.ids is not None:
            encoded = strip_special_tokens(encoded, backend.vocabulary.prefix, ())
        vocabulary = backend.encoder.vocabulary
        sources, notes = encode_sources(
            vocabulary, passages, backend.name, bool(self.options.markers), backend.n_embeddings
        )
        n_cut = int((np.diff(sources.bounds)[sources.of_text] > self.window).sum())
        sources, on_cuts = fit_sources(
            sources, vocabulary, self.window, self.was_window_given, self.options.align == "end"
        )
        encoded = replace(encoded, sources=sources)
        return replace(targets, encoded=encoded, notes=targets.notes + notes + on_cuts, n_cut=n_cut)

    def plan(self, encoded: Encoded, texts: list[str], chosen: Bools) -> Plan:
        assert encoded.sources is not None
        plan = super().plan(encoded, texts, chosen)
        of_row = np.zeros(len(plan.starts), np.int64)
        of_row[plan.reads.row] = encoded.sources.of_text[encoded.text[plan.reads.token]]
        return replace(plan, sources=Sources(encoded.sources.ids, encoded.sources.bounds, of_row))

    def settings(self) -> dict[str, Any]:
        return self._start(self.start, "decoder")
