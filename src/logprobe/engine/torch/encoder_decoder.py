"""T5, BART and their kin behind the seam. A source is encoded once for all its targets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from logprobe.core.arrays import Ints, bounds_of, owners, ranges
from logprobe.core.errors import LogprobeError, first_line
from logprobe.engine.logits import read_logits
from logprobe.engine.plans.plan import Plan, Reads, Sources
from logprobe.engine.protocol import Abilities, Encoder, LogitRows, ModelOutput, OutputRequest, ProgressCallback
from logprobe.engine.torch import architecture
from logprobe.engine.torch.backend import TorchBackend
from logprobe.engine.torch.batches import Budget
from logprobe.engine.torch.forward import exact_inference, rounding_noise
from logprobe.engine.torch.head import GivenLogits
from logprobe.engine.torch.kind import USE_ANOTHER
from logprobe.engine.torch.reduce import reduce
from logprobe.engine.torch.runner import is_out_of_memory
from logprobe.engine.torch.targets import decoder_start, target_vocabulary
from logprobe.engine.torch.twin import shared_copy


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EncoderDecoderBackend(TorchBackend):
    batches: bool = False  # else each row runs alone, through the model's own forward pass

    def run(self, plan: Plan, wanted: OutputRequest, report: ProgressCallback) -> ModelOutput:
        if wanted.versus or wanted.reference is not None or wanted.temperatures is not None:
            return read_logits(self, plan, wanted, report)
        readings = wanted.blank(len(plan.reads.token))
        done = 0
        for reads, logits in self._passes(plan):
            with exact_inference(self.device):
                given = GivenLogits(logits, wanted.temperature)
                found = reduce(given, np.arange(len(reads)), plan.reads.target[reads], wanted)
            for name in readings:
                readings[name][reads] = found[name].cpu().numpy()
            done += len(reads)
            report(done, len(plan.reads.token))
        return readings

    def logits(self, plan: Plan) -> Iterator[LogitRows]:
        return ((reads, logits.float().cpu().numpy()) for reads, logits in self._passes(plan))

    @property
    def abilities(self) -> Abilities:
        return Abilities("distribution", None, Budget.for_device(self.device).tokens)

    def current(self) -> Self:
        source = (self.encoder or self).vocabulary.current()
        target = target_vocabulary(source)
        context, stated_by = architecture.stated_context(self.module, self.given_context)
        now = replace(
            self,
            kind="encoder-decoder",
            vocabulary=target,
            encoder=Encoder(source, decoder_start(self.name, self.module, target)),
            context_length=context,
            context_source=stated_by,
            n_embeddings=architecture.n_embeddings(self.module),
        )
        n_logits, batches = now.cached_fact("trial", lambda _: now._tried(), on_disk=True)
        return replace(now, n_logits=n_logits, batches=batches)

    def optimized_for(self, window: int) -> Self:
        return self

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"engine": "sources encoded once" if self.batches else "one row at a time"}

    def _tried(self) -> tuple[int, bool]:
        """The number of logits, and whether batches give what rows give alone. The rows differ in their last token."""
        ids = self.vocabulary.arbitrary_ids(4, 8)
        pool = np.concatenate([ids[0], ids[0, :-1], ids[1, :1], ids[1, :4], ids[0, :6]])
        lengths = np.array([8, 8, 4, 6])
        row = owners(lengths)
        reads = Reads(row, ranges(0, lengths), pool, np.arange(len(pool)), row)
        sources = Sources(ids[2:].ravel(), np.array([0, 11, 16]), np.array([0, 0, 1, 0]))
        plan = Plan(pool, bounds_of(lengths)[:-1], lengths, reads, sources=sources)
        try:
            alone = replace(self, batches=False)._all_logits(plan)
        except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise LogprobeError(
                f"{self.name} failed on a trial input ({first_line(error)}). Check that it has a language-model head: "
                "load an encoder-decoder with AutoModelForSeq2SeqLM."
            ) from error
        if alone.isnan().any():
            raise LogprobeError(f"{self.name} returns NaN. Use float32, and if that doesn't help, check its weights.")
        noise = rounding_noise(alone, self.dtype)
        if (alone[:7] - alone[8:15]).abs().mean(1).max() > noise:
            raise LogprobeError(
                f"The decoder of {self.name} sees later tokens, so its scores would be too good. {USE_ANOTHER}"
            )
        if hasattr(self.module.config, "expert_capacity"):  # then a full batch may crowd a token out
            return alone.shape[1], False
        try:
            together = replace(self, batches=True, n_logits=alone.shape[1])._all_logits(plan)
        except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return alone.shape[1], False
        return alone.shape[1], bool((together - alone).abs().mean(1).max() <= noise)

    def _all_logits(self, plan: Plan) -> Tensor:
        reads, logits = zip(*self._passes(plan), strict=True)
        return torch.cat(logits)[np.argsort(np.concatenate(reads))].float().clamp(-1e4, 1e4)

    def _passes(self, plan: Plan) -> Iterator[tuple[Ints, Tensor]]:
        """Some reads, and their logits."""
        assert plan.sources is not None
        module = shared_copy(self.module)
        reads_of = plan.reads_by_row()
        rows = np.array(list(reads_of))
        try:
            for batch, given in (self._in_batches if self.batches else self._each_alone)(module, plan, rows):
                own = [reads_of[row] for row in batch.tolist()]
                reads = np.concatenate(own)
                with exact_inference(self.device):
                    targets = torch.from_numpy(plan.ids(batch)).to(self.device)
                    logits = module(decoder_input_ids=targets, use_cache=False, **given).logits
                    logits = logits[owners(np.array(list(map(len, own)))), plan.reads.column[reads]]
                yield reads, logits
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise LogprobeError("Out of memory. Use a smaller window, dtype bfloat16, or a larger device.") from error

    def _each_alone(self, module: nn.Module, plan: Plan, rows: Ints) -> Iterator[tuple[Ints, dict[str, Any]]]:
        assert plan.sources is not None
        for row in rows[:, None]:
            yield row, self._padded(plan.sources, plan.sources.of_row[row])

    def _in_batches(self, module: Any, plan: Plan, rows: Ints) -> Iterator[tuple[Ints, dict[str, Any]]]:
        """Rows, with the encoder's states for each."""
        sources = plan.sources
        assert sources is not None
        budget = Budget.for_device(self.device)
        lengths = np.diff(sources.bounds)
        rows = rows[np.lexsort((sources.of_row[rows], -lengths[sources.of_row[rows]]))]
        distinct, first = np.unique(sources.of_row[rows], return_index=True)
        distinct = distinct[np.argsort(first)]
        n_rows = np.bincount(sources.of_row[rows])
        for together in _cut(distinct, lengths, budget.tokens):
            given = self._padded(sources, together)
            with exact_inference(self.device):
                states = module.get_encoder()(**given)[0]
            own, rows = np.split(rows, [n_rows[together].sum()])
            place = {source: i for i, source in enumerate(together.tolist())}
            own = own[np.argsort(-plan.lengths[own], kind="stable")]
            widths = np.maximum(plan.lengths, states.shape[1] // 8)  # each row gets a copy of its source's states
            for batch in _cut(own, widths, min(budget.tokens, budget.logits // self.n_logits)):
                index = [place[source] for source in sources.of_row[batch].tolist()]
                encoded = BaseModelOutput(last_hidden_state=states[index])
                yield batch, {"encoder_outputs": encoded, "attention_mask": given["attention_mask"][index]}

    def _padded(self, sources: Sources, numbers: Ints) -> dict[str, Tensor]:
        lengths = np.diff(sources.bounds)[numbers]
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, getattr(self.module.config, "pad_token_id", None) or 0)
        ids[mask] = sources.ids[ranges(sources.bounds[numbers], lengths)]
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        return {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}


def _cut(items: Ints, lengths: Ints, slots: int) -> Iterator[Ints]:
    """The longest come first. A batch ends at its slots, or where it would be a quarter padding."""
    while len(items):
        batch = items[: max(1, slots // lengths[items[0]])]
        batch = batch[4 * (lengths[batch] + 4) >= 3 * lengths[items[0]]]
        yield batch
        items = items[len(batch) :]
