"""The loss on held-out text. The scoring engine computes it, with the windows that `score` uses by default."""

import math

import numpy as np

from logprobe.core.arrays import Bools, Ints, bounds_of, changes, owners, ranges
from logprobe.engine.plans import sampling
from logprobe.engine.plans.masks import plan_draws
from logprobe.engine.protocol import Backend, OutputRequest
from logprobe.lab.training.tokens import Tokens
from logprobe.results.settings import ScoringOptions
from logprobe.scoring.objectives import Causal, Masked, objective_for

_STRETCHES = 64  # of a sample


class Validation:
    def __init__(
        self, backend: Backend, tokens: Tokens, window: int, mask_probability: float | None, most: int
    ) -> None:
        ids, bounds, wanted, sequence = _sample(tokens, most, margin=window)
        objective = objective_for(backend, ScoringOptions(window=window))
        self._backend = objective.backend  # tuned once, though its weights will change
        if isinstance(objective, Masked):
            names = list(map(str, range(len(bounds) - 1)))  # they only seed each text's draws
            token, draw = sampling.draw_masks(names, bounds, wanted, mask_probability or 1, seed=0)
            affordable = draw < max(1, most // wanted.sum())
            self._plans = [plan_draws(ids, bounds, token[affordable], draw[affordable], objective.framing)]
        elif tokens.starts is None:
            assert isinstance(objective, Causal)
            self._plans = [objective.plan_ids(ids, bounds, wanted)]
        else:
            self._plans = []
            has_start = tokens.starts[sequence]
            for bos in np.unique(has_start[wanted]).tolist():  # a chat template may do without the start token
                objective = objective_for(backend, ScoringOptions(window=window, bos=bos))
                assert isinstance(objective, Causal)
                self._plans.append(objective.plan_ids(ids, bounds, wanted & (has_start == bos), own=wanted))

    def loss(self) -> float:
        """Return the loss in nats a token, under the weights as they are now."""
        logprobs = np.concatenate([self._backend.read(plan, OutputRequest())["logprob"] for plan in self._plans])
        if not np.isfinite(logprobs).all():
            return math.nan
        return -float(logprobs.mean(dtype=np.float64))

    def unigram_loss(self, counts: Ints) -> float:
        """Return the loss of knowing only how frequent each token was in training, with one added to each count."""
        targets = np.concatenate([plan.reads.target for plan in self._plans])
        probability = (counts[targets] + 1) / (counts + 1).sum()
        return -float(np.log(probability).mean())


def _sample(tokens: Tokens, most: int, margin: int) -> tuple[Ints, Ints, Bools, Ints]:
    """Choose all learned tokens, or `most` of them in even stretches with `margin` tokens of context on either side.

    Return the ids, the bounds of their sequences, which ids are scored, and the sequence that each came from.
    """
    total = tokens.n_learned
    if total <= most:
        bounds = np.array(tokens.bounds)
        wanted = tokens.is_learned(np.arange(len(tokens.ids)))
        return np.array(tokens.ids, np.int64), bounds, wanted, owners(np.diff(bounds))
    starts = np.arange(_STRETCHES) * total // _STRETCHES
    read = tokens.places_of(ranges(starts, np.full(_STRETCHES, most // _STRETCHES)))
    firsts, lengths = _runs(read)
    index = np.unique(ranges(read[firsts] - margin, lengths + 2 * margin).clip(0, len(tokens.ids) - 1))
    sequence = np.searchsorted(tokens.bounds, index, "right") - 1
    _, lengths = _runs(index, sequence)
    return np.array(tokens.ids[index], np.int64), bounds_of(lengths), np.isin(index, read), sequence


def _runs(places: Ints, *keys: Ints) -> tuple[Ints, Ints]:
    """Return where each run of neighbouring places with equal keys begins among them, and its length."""
    firsts = np.flatnonzero(changes(places - np.arange(len(places)), *keys))
    return firsts, np.diff(firsts, append=len(places))
