"""`logprobe.head_bias`: how far the biases of a model's head encode word frequency (Kobayashi et al. 2023)."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import linregress, spearmanr
from torch import Tensor

from logprobe.api import as_model
from logprobe.backends.model import Model
from logprobe.backends.torch.forward import evaluating
from logprobe.backends.torch.head import output_layer
from logprobe.backends.torch.readers import mean_state, predictions
from logprobe.backends.torch.runner import execute
from logprobe.bias.biases import Bias, find_biases, frequency_bias, state_bias, with_scaled
from logprobe.bias.result import HeadBias
from logprobe.display.progress import progress_bar
from logprobe.errors import LogprobeError
from logprobe.plans import sampling
from logprobe.plans.masks import plan_draws
from logprobe.plans.plan import Plan
from logprobe.ragged import Floats, Ints
from logprobe.scores.summary import exp
from logprobe.scoring.job import Job, prepare
from logprobe.scoring.measures.unigrams import counted
from logprobe.scoring.options import framing_of, resolve
from logprobe.text.passages import passages_of

_DRAWS = 7  # a masked model sees each token hidden once, with a seventh of its text: BERT's own 15%
_FEWEST_TYPES = 20
_ROWS_AT_ONCE = 8192


def head_bias(
    model: Model | str | os.PathLike[str],
    texts: str | Iterable[Any],
    *,
    window: int | None = None,
    stride: int | None = None,
    progress: bool | None = None,
) -> HeadBias:
    """Find the biases of the model's head, and measure each against the token frequencies of your corpus.

    Args:
        texts: A corpus of at least 200 tokens, and better 20,000 or more.

    The other options are those of `logprobe.score`.
    """
    passages, model = passages_of(texts, None, None), as_model(model)
    job = prepare(model, passages, resolve(model, window=window, stride=stride))
    plan = _plan(job)
    unigrams = counted(model, plan.reads.target)
    if (n_types := np.count_nonzero(unigrams.counts)) < _FEWEST_TYPES:
        raise LogprobeError(
            f"The corpus has {n_types} different tokens, which is too few to correlate. Give a larger one."
        )
    biases = list(find_biases(model).values()) or [_mean_hidden(job, plan, unigrams._source, progress)]

    # A bias that adds the same to every prediction is taken off the logits. Any other needs a pass without it.
    rerun, shifted = ([bias for bias in biases if (bias.effect is None) == wanted] for wanted in (True, False))
    without = [replace(model, module=with_scaled(model.module, str(bias.parameter), 0)) for bias in rerun]
    reader = partial(predictions, [bias.shift(0) for bias in shifted])
    with progress_bar("Measuring", progress) as report:
        found = execute([(each, job.paths) for each in (model, *without)], plan, reader, whole_rows=4, progress=report)

    n, seen = len(plan.reads.target), np.flatnonzero(unigrams.counts)
    frequency, predicted = unigrams.counts[seen] / n, found["total_prediction"][:, seen] / n
    kl, perplexity = np.log(frequency / predicted) @ frequency, exp(-found["logprob"].mean(0))
    tokens = {"token": model._vocabulary.labels(seen), "token_id": seen, "count": unigrams.counts[seen]}
    tokens |= {"frequency": frequency, "predicted": predicted[0]}
    rows = []
    for bias in biases:
        i = 1 + [*rerun, *shifted].index(bias)
        effect = -found["total_change"][i] / n if bias.effect is None else bias.effect.double().cpu().numpy()
        tokens |= {
            f"predicted_without_{bias.name}": predicted[i],
            f"effect_{bias.name}": effect[seen] - effect[seen].mean(),
        }
        isotropy = _isotropy(model, bias, effect)
        rows.append(
            {"bias": bias.name, **_against_frequency(effect[seen], unigrams.counts[seen])}
            | {
                "kl_with": kl[0],
                "kl_without": kl[i],
                "perplexity_with": perplexity[0],
                "perplexity_without": perplexity[i],
            }
            | {"isotropy_with": isotropy[0], "isotropy_without": isotropy[1]}
            | {"parameter": bias.parameter, "extension": bias.parameter is None}
        )
    usable = {bias.name: bias for bias in [*biases, frequency_bias(model, unigrams)]}
    settings = job.settings() | ({"method": "random", "mask_probability": 1 / _DRAWS} if model.kind == "masked" else {})
    return HeadBias(pd.DataFrame(rows), pd.DataFrame(tokens), settings, usable)


def mean_hidden(model: Model, texts: Iterable[Any]) -> Bias:
    """That bias alone, even for a head that has others."""
    job = prepare(model, passages_of(texts, None, None), resolve(model))
    return _mean_hidden(job, plan := _plan(job), counted(model, plan.reads.target)._source, None)


def _plan(job: Job) -> Plan:
    if job.model.kind == "causal":
        return job.plan()
    encoded, token = job.encoded, np.flatnonzero(job.encoded.own)
    order = sampling.order(job.passages.texts, encoded.bounds, encoded.own, seed=0)
    return plan_draws(encoded.ids, encoded.bounds, token, order[token] % _DRAWS, framing_of(job.model, job.options))


def _mean_hidden(job: Job, plan: Plan, source: str, progress: bool | None) -> Bias:
    if job.paths.head == "full":
        raise LogprobeError(
            f"No bias and no output layer was found in {job.model.name}. Give it a get_output_embeddings method."
        )
    with progress_bar("Averaging hidden states", progress) as report:
        total = execute([(job.model, job.paths)], plan, mean_state, whole_rows=0, progress=report)["total_state"]
    return state_bias(job.model, torch.from_numpy(total / len(plan.reads.target)).float(), source)


def _against_frequency(effect: Floats, counts: Ints) -> dict[str, float]:
    """Spearman's ρ with Fisher's 95% interval, and the fit of α · log frequency, which is plain logit adjustment."""
    if not np.ptp(effect) or not np.ptp(counts):
        return dict.fromkeys(("spearman", "spearman_low", "spearman_high", "alpha", "r_squared"), math.nan)
    rho, line = float(spearmanr(effect, counts)[0]), linregress(np.log(counts), effect)
    z, margin = math.atanh(np.clip(rho, -1 + 1e-12, 1 - 1e-12)), 1.96 * math.sqrt((1 + rho**2 / 2) / (len(counts) - 3))
    interval = {"spearman_low": math.tanh(z - margin), "spearman_high": math.tanh(z + margin)}
    return {"spearman": rho} | interval | {"alpha": float(line.slope), "r_squared": float(line.rvalue) ** 2}


def _isotropy(model: Model, bias: Bias, effect: Floats) -> tuple[float, float]:
    """1 − the mean cosine between output embeddings, as they are and with the bias's direction projected out."""
    weight = getattr(output_layer(model.module), "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2 or len(weight) != len(effect):
        return math.nan, math.nan
    with evaluating(weight.device):
        blocks, direction = weight[: model._vocabulary.size].split(_ROWS_AT_ONCE), bias.direction
        if direction is None or direction.shape != weight.shape[1:]:  # then the one that comes closest to its effect
            wanted = torch.from_numpy(effect[: model._vocabulary.size]).float().to(weight.device).split(_ROWS_AT_ONCE)
            gram = torch.stack([(block.float().T @ block.float()).cpu().double() for block in blocks]).sum(0)
            moments = [(own @ block.float()).cpu().double() for own, block in zip(wanted, blocks, strict=True)]
            direction = torch.linalg.pinv(gram, hermitian=True) @ torch.stack(moments).sum(0)
        unit = torch.nn.functional.normalize(direction.float(), dim=0).to(weight.device)

        def spread(removed: Tensor) -> float:
            rows = (block.float() - (block.float() @ removed)[:, None] * removed for block in blocks)
            total = torch.stack([torch.nn.functional.normalize(own).sum(0) for own in rows]).sum(0)
            return 1 - float(total.norm() / sum(map(len, blocks))) ** 2

        return spread(0 * unit), spread(unit)
