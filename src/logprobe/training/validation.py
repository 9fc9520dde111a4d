"""The loss on held-out text. The scoring engine computes it, with the windows that `score` uses by default."""

import math

import numpy as np

from logprobe.backends.model import Model
from logprobe.backends.torch.causal import plan_causal
from logprobe.backends.torch.probe import exact_paths
from logprobe.backends.torch.reduce import Statistics
from logprobe.backends.torch.runner import run
from logprobe.plans import sampling
from logprobe.plans.masks import plan_draws
from logprobe.ragged import Bools, Ints, bounds_of, changes, ranges
from logprobe.scoring.options import framing_of, resolve, start_token
from logprobe.training.tokens import Tokens

_STRETCHES = 64  # of a sample


class Validation:
    def __init__(self, model: Model, tokens: Tokens, window: int, mask_probability: float | None, most: int) -> None:
        ids, bounds, wanted = _sample(tokens, most, margin=window)
        options = resolve(model, window=window)
        self._model, self._paths = model, exact_paths(model, window)
        if mask_probability is None:
            self._plan = plan_causal(
                ids, bounds, wanted, self._paths, window=window, stride=options.stride, start_id=start_token(model)
            )
        else:
            names = list(map(str, range(len(bounds) - 1)))  # they only seed each text's draws
            token, draw = sampling.draws(names, bounds, wanted, mask_probability, seed=0)
            affordable = draw < max(1, most // wanted.sum())
            self._plan = plan_draws(ids, bounds, token[affordable], draw[affordable], framing_of(model, options))

    def loss(self) -> float:
        """Nats a token, under the weights as they are now."""
        logprobs = run(self._model, self._paths, self._plan, Statistics())["logprob"]
        return -float(logprobs.mean(dtype=np.float64)) if np.isfinite(logprobs).all() else math.nan

    def unigram_loss(self, counts: Ints) -> float:
        """The loss of knowing only how frequent each token was in training, with one added to each count."""
        return -float(np.log((counts[self._plan.reads.target] + 1) / (counts + 1).sum()).mean())


def _sample(tokens: Tokens, most: int, margin: int) -> tuple[Ints, Ints, Bools]:
    """(ids, bounds, wanted): all tokens, or `most` in evenly spaced stretches, each amid its context."""
    total = len(tokens.ids)
    if total <= most:
        return np.array(tokens.ids, np.int64), np.array(tokens.bounds), np.ones(total, bool)
    starts, length = np.arange(_STRETCHES) * total // _STRETCHES, most // _STRETCHES
    read = ranges(starts, np.full(_STRETCHES, length))
    index = np.unique(ranges(starts - margin, np.full(_STRETCHES, length + 2 * margin)).clip(0, total - 1))
    opens = changes(np.searchsorted(tokens.bounds, index, "right"), index - np.arange(len(index)))
    lengths = np.diff(np.flatnonzero(opens), append=len(index))
    return np.array(tokens.ids[index], np.int64), bounds_of(lengths), np.isin(index, read)
