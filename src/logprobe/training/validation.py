"""The loss on held-out text. The scoring engine computes it, with the windows that `score` uses by default."""

import math

import numpy as np

from logprobe.backends.protocol import Backend, Wanted
from logprobe.plans import sampling
from logprobe.plans.masks import plan_draws
from logprobe.ragged import Bools, Ints, bounds_of, changes, ranges
from logprobe.scoring.objectives import Causal, Masked, objective_for
from logprobe.scoring.options import Options
from logprobe.training.tokens import Tokens

_STRETCHES = 64  # of a sample


class Validation:
    def __init__(
        self, backend: Backend, tokens: Tokens, window: int, mask_probability: float | None, most: int
    ) -> None:
        ids, bounds, wanted = _sample(tokens, most, margin=window)
        objective = objective_for(backend, Options(window=window))
        self._backend = objective.backend  # tuned once, though its weights will change
        if isinstance(objective, Causal):
            self._plan = objective.plan_ids(ids, bounds, wanted)
        else:
            assert isinstance(objective, Masked)
            names = list(map(str, range(len(bounds) - 1)))  # they only seed each text's draws
            token, draw = sampling.draws(names, bounds, wanted, mask_probability or 1, seed=0)
            affordable = draw < max(1, most // wanted.sum())
            self._plan = plan_draws(ids, bounds, token[affordable], draw[affordable], objective.framing)

    def loss(self) -> float:
        """Nats a token, under the weights as they are now."""
        logprobs = self._backend.read(self._plan, Wanted())["logprob"]
        if not np.isfinite(logprobs).all():
            return math.nan
        return -float(logprobs.mean(dtype=np.float64))

    def unigram_loss(self, counts: Ints) -> float:
        """The loss of knowing only how frequent each token was in training, with one added to each count."""
        probability = (counts[self._plan.reads.target] + 1) / (counts + 1).sum()
        return -float(np.log(probability).mean())


def _sample(tokens: Tokens, most: int, margin: int) -> tuple[Ints, Ints, Bools]:
    """(ids, bounds, wanted): all tokens, or `most` in evenly spaced stretches, each amid its context."""
    total = len(tokens.ids)
    if total <= most:
        return np.array(tokens.ids, np.int64), np.array(tokens.bounds), np.ones(total, bool)
    starts = np.arange(_STRETCHES) * total // _STRETCHES
    length = most // _STRETCHES
    read = ranges(starts, np.full(_STRETCHES, length))
    index = np.unique(ranges(starts - margin, np.full(_STRETCHES, length + 2 * margin)).clip(0, total - 1))
    opens = changes(np.searchsorted(tokens.bounds, index, "right"), index - np.arange(len(index)))
    lengths = np.diff(np.flatnonzero(opens), append=len(index))
    return np.array(tokens.ids[index], np.int64), bounds_of(lengths), np.isin(index, read)
