"""Find the cause of a gap between a sampler's scores and a model's, by applying each cause and seeing what is left."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from logprobe.analyses.answers.rollouts import Rollout
from logprobe.analyses.answers.sampler import Predictions, Sampler, condense, fit_samplers
from logprobe.core.arrays import Floats, Ints, bounds_of, owners, ranges
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import OutputRequest, ProgressCallback, ignore_progress
from logprobe.engine.reduce import log_softmax
from logprobe.scoring.objectives import Causal

EXACT = 1e-3  # nats a token, which float32 alone may leave
_ROUNDING, _MOST_ROUNDING = 0.05, 0.2  # nats a token, which half precision may leave
_NATS_A_PROBABILITY = 5  # so that the first of those is verl's limit of 0.01 on the gap in probability
_TRIED_TOKENS, _TRIED_LENGTH, _FITTED_TOKENS = 1024, 128, 256
_AT_ONCE = 16_384  # tokens whose predictions are held
_WORTH_A_CAUSE = 1.25  # how many times smaller a cause must make the gap, given many tokens


@dataclass(frozen=True)
class Explanation:
    """What the sampler may have done otherwise than we do."""

    start: tuple[int, ...] = ()  # tokens that it put before each prompt
    n_dropped: int = 0  # start tokens of each prompt that it didn't see
    shift: int = 0  # the value for token i comes from the prediction of token i + shift
    keeps_token: bool = False  # and is token i's in that prediction, where otherwise it is that other token's
    sampler: Sampler = field(default_factory=Sampler)

    @property
    def causes(self) -> list[str]:
        applies = {
            "temperature": self.sampler.temperature != 1,
            "truncation": self.sampler.cuts,
            "start token": self.start or self.n_dropped,
            "shift": self.shift,
        }
        return [name for name, value in applies.items() if value]


@dataclass(frozen=True)
class Diagnosis:
    explanation: Explanation
    residual: Floats  # what is left of each token's gap, once the explanation is applied
    tolerance: float  # the mean of that which rounding may cause
    is_closed: bool


def plan_rollouts(objective: Causal, rollouts: list[Rollout]) -> tuple[Plan, Ints]:
    """Return the plan that reads the completions, and each read's place among all their tokens."""
    ids = np.concatenate([part for each in rollouts for part in (each.prompt, each.completion)])
    lengths = np.array([(len(each.prompt), len(each.completion)) for each in rollouts])
    own = owners(lengths.ravel()) % 2 == 1
    plan = objective.plan_ids(ids, bounds_of(lengths.sum(1)), own, own)
    return plan, (np.cumsum(own) - 1)[plan.reads.token]


def score_rollouts(objective: Causal, rollouts: list[Rollout], report: ProgressCallback = ignore_progress) -> Floats:
    """Return the log-probability of each token of the completions."""
    plan, places = plan_rollouts(objective, rollouts)
    logprob = np.full(sum(len(each.completion) for each in rollouts), np.nan)
    logprob[places] = objective.backend.read(plan, OutputRequest(), report)["logprob"]
    return logprob


def shows_logits(objective: Causal) -> bool:
    return objective.backend.runs_in_step_with(objective.backend)


class _Run:
    """One pass of the model over some rollouts, from which any shift and any sampler can be tried."""

    def __init__(self, objective: Causal, rollouts: list[Rollout], explanation: Explanation) -> None:
        rollouts = [replace(each, prompt=_prompt(each.prompt, explanation)) for each in rollouts]
        self.observed = np.concatenate([each.logprobs for each in rollouts])
        lengths = np.array([len(each.completion) for each in rollouts])
        self.position = ranges(0, lengths)
        self.length = np.repeat(lengths, lengths)
        self.size = objective.backend.n_logits
        self.rounding = 0.0  # the mean error of a log-probability, if just the logits are rounded to bfloat16
        self.targets = np.full((len(self.observed), 3), np.nan)  # of the token before, the token, and the one after
        self.levels: Any = None
        if shows_logits(objective):
            self._read_logits(objective, rollouts)
        else:
            self.targets[:, 1] = score_rollouts(objective, rollouts)

    def _read_logits(self, objective: Causal, rollouts: list[Rollout]) -> None:
        plan, places = plan_rollouts(objective, rollouts)
        ids = np.concatenate([each.completion for each in rollouts])
        neighbours = np.column_stack([np.roll(ids, 1), ids, np.roll(ids, -1)])
        for reads, logits in objective.backend.logits(plan):
            at = places[reads]
            levels = condense(logits)
            if self.levels is None:
                self.levels = np.zeros((len(ids), levels.shape[1]))
                self.rounding = _rounding_error(logits[:64], ids[at[:64]])
            self.levels[at] = levels
            self.targets[at] = np.take_along_axis(logits, neighbours[at], 1) - logits.max(1, keepdims=True)

    def aligned(self, explanation: Explanation) -> tuple[Predictions, Ints]:
        """Return the predictions that the explanation pairs with the sampler's values, and the places of those."""
        shift = explanation.shift
        inside = (self.position + shift >= 0) & (self.position + shift < self.length)
        places = np.flatnonzero(inside & ~np.isnan(self.observed))
        target = self.targets[places + shift, 1 - shift * explanation.keeps_token]
        places, target = places[~np.isnan(target)], target[~np.isnan(target)]
        levels = np.empty((len(places), 0)) if self.levels is None else self.levels[places + shift]
        return Predictions(levels, target, self.size), places

    def residual(self, explanation: Explanation) -> Floats:
        predictions, places = self.aligned(explanation)
        expected = predictions.target
        if self.levels is not None and len(places):
            expected = predictions.logprobs(explanation.sampler)[:, 0]
        residual = np.full(len(self.observed), np.nan)
        residual[places] = self.observed[places] - expected
        return residual

    def cost(self, explanation: Explanation) -> float:
        """Return the mean gap that is left, times a price for each cause. Few tokens raise the price."""
        left = np.abs(self.residual(explanation))
        if not (n := np.count_nonzero(~np.isnan(left))):
            return np.inf
        return float((np.nanmean(left) + EXACT) * (_WORTH_A_CAUSE + 10 / n) ** len(explanation.causes))

    def explanations(self, start: Explanation) -> Iterator[Explanation]:
        """Yield the best explanations that have this start: without a shift, and with one if it is far better."""
        shifts = [replace(start, shift=by, keeps_token=keeps) for keeps in (False, True) for by in (1, -1)]
        if self.levels is None:
            yield from (start, *shifts[:2])
            return
        for aligned in dict.fromkeys([start, max([start, *shifts], key=self._correlation)]):
            yield aligned
            predictions, places = self.aligned(aligned)
            few = np.random.default_rng(0).permutation(len(places))[:_FITTED_TOKENS]
            if len(few) and not np.nanmean(np.abs(self.residual(aligned))) <= EXACT:
                some = Predictions(predictions.levels[few], predictions.target[few], self.size)
                yield from (replace(aligned, sampler=each) for each in fit_samplers(some, self.observed[places[few]]))

    def _correlation(self, explanation: Explanation) -> float:
        """Return how well the values line up under a shift, which no temperature or cut changes much."""
        theirs = self.observed
        ours = theirs - self.residual(explanation)
        both = np.isfinite(ours)
        if both.sum() < 3 or not (ours[both].std() and theirs[both].std()):
            return -1.0
        return float(np.corrcoef(ours[both], theirs[both])[0, 1])


def _rounding_error(logits: Any, targets: Ints) -> float:
    """Return the mean error that bfloat16 leaves in the targets' log-probabilities. It grows with the logits' size."""
    rounded = ((np.ascontiguousarray(logits).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    errors = (log_softmax(rounded) - log_softmax(logits))[np.arange(len(targets)), targets]
    return float(np.abs(np.nan_to_num(errors)).mean())


def _prompt(prompt: Ints, explanation: Explanation) -> Ints:
    return np.array([*explanation.start, *prompt[explanation.n_dropped :]], np.int64)


def _starts(objective: Causal, rollouts: list[Rollout]) -> Iterator[Explanation]:
    """Yield the prompts as they are, then with a start token more, and with one less if they all have it."""
    yield Explanation()
    vocabulary = objective.backend.vocabulary
    for start in dict.fromkeys([vocabulary.start_ids, vocabulary.bos_else_eos]):
        if start and max(start) < objective.backend.n_logits:
            yield Explanation(start=start)
            if all(tuple(each.prompt[:-1][: len(start)]) == start for each in rollouts):
                yield Explanation(n_dropped=len(start))


def _sample(rollouts: list[Rollout]) -> list[Rollout]:
    """Return the rollouts on which causes are tried: all if they are few, or else the beginnings of some."""
    if sum(len(each.completion) for each in rollouts) <= _TRIED_TOKENS:
        return rollouts
    sample = []
    n_tokens = 0
    for i in np.random.default_rng(0).permutation(len(rollouts)):
        own = rollouts[i]
        stop = np.isnan(own.logprobs).cumprod().sum() + max(_TRIED_LENGTH, _TRIED_TOKENS // len(rollouts))
        sample.append(replace(own, completion=own.completion[:stop], logprobs=own.logprobs[:stop]))
        if (n_tokens := n_tokens + np.isfinite(sample[-1].logprobs).sum()) >= _TRIED_TOKENS:
            break
    return sample


def diagnose(objective: Causal, rollouts: list[Rollout], gap: Floats, report: ProgressCallback) -> Diagnosis:
    """Find the best explanation on a sample. Keep it only if it closes the `gap` on all tokens."""
    observed = np.concatenate([each.logprobs for each in rollouts])
    if np.nanmean(np.abs(gap)) <= EXACT:
        return Diagnosis(Explanation(), gap, _ROUNDING, True)
    sample = _sample(rollouts)
    tried: list[tuple[float, Explanation, _Run]] = []
    for start in _starts(objective, sample):
        run = _Run(objective, sample, start)
        tried += [(run.cost(each), each, run) for each in run.explanations(start)]
        _, best, best_run = min(tried, key=lambda each: each[0])
        if np.nanmean(np.abs(best_run.residual(best))) <= EXACT:
            break

    tolerance = float(np.clip(3 * best_run.rounding, _ROUNDING, _MOST_ROUNDING))
    magnified = tolerance / float(np.clip(best.sampler.temperature, 0.3, 1))  # as errors in the logits are
    if best.causes and _is_rounding(best_run.observed, best_run.residual(best), magnified):
        residual = best_run.residual(best) if sample is rollouts else _apply(objective, rollouts, best, report)
        if _is_rounding(observed, residual, magnified):
            return Diagnosis(best, residual, magnified, True)
    return Diagnosis(Explanation(), gap, tolerance, _is_rounding(observed, gap, tolerance))


def _is_rounding(observed: Floats, residual: Floats, tolerance: float) -> bool:
    in_probability = np.abs(np.exp(observed) - np.exp((observed - residual).clip(max=0)))
    return bool(np.nanmean(np.abs(residual)) <= tolerance >= _NATS_A_PROBABILITY * np.nanmean(in_probability))


def _apply(objective: Causal, rollouts: list[Rollout], explanation: Explanation, report: ProgressCallback) -> Floats:
    """Return what the explanation leaves of every token's gap, from one more pass over all the rollouts."""
    part = bounds_of([len(each.completion) for each in rollouts])[:-1] // _AT_ONCE
    residuals = []
    for members in np.split(np.arange(len(rollouts)), np.flatnonzero(np.diff(part)) + 1):
        residuals.append(_Run(objective, [rollouts[i] for i in members], explanation).residual(explanation))
        report(int(members[-1]) + 1, len(rollouts))
    return np.concatenate(residuals)
