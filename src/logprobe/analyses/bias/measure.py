"""`logprobe.head_bias`: how far the biases of a model's head encode word frequency (Kobayashi et al. 2023)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import linregress, spearmanr
from torch import Tensor

from logprobe.analyses.bias.biases import Bias, find_biases, frequency_bias, state_bias, with_scaled
from logprobe.core.arrays import Floats, Ints
from logprobe.core.errors import LogprobeError
from logprobe.core.statistics import exp
from logprobe.core.wording import number
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import refuse_nan
from logprobe.engine.torch.backend import TorchBackend, as_torch
from logprobe.engine.torch.head import output_layer
from logprobe.engine.torch.numerics import exact_inference
from logprobe.engine.torch.runner import predictions, run_plan, sum_states
from logprobe.inputs.documents import make_documents
from logprobe.io.writing.atomic import write_text
from logprobe.results.base import AnyPath
from logprobe.results.display import report
from logprobe.results.display.drawing import save_figure
from logprobe.results.display.paths import short_name
from logprobe.results.display.terminal import progress_bar
from logprobe.results.runs import is_pseudo
from logprobe.scoring.job import Job, prepare
from logprobe.scoring.measures.frequency import count_unigrams, describe_corpus
from logprobe.scoring.options import Options

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = {
    "norm": "The last LayerNorm's bias",
    "dense": "The dense layer's bias",
    "output": "The output layer's bias",
    "mean_hidden": "The mean final hidden state (logprobe's extension, for a head without a bias)",
}
_METHOD = (
    "A bias's effect is what it adds to a token's logit, less the mean over tokens seen. KL is that of the corpus's "
    "unigram distribution from the model's mean prediction, in nats: the lower, the better the model matches the "
    "frequencies. Isotropy is 1 minus the mean cosine between output embeddings. The method follows Kobayashi, "
    "Kuribayashi, Yokoi & Inui (2023)."
)


@dataclass(frozen=True, eq=False, repr=False)
class HeadBias:
    """What `logprobe.head_bias` returns. Pass it as `bias=`, or pick one: `result["output"]`, `result["frequency"]`.

    Attributes:
        table: A row for each bias. docs/head-bias.md lists the columns.
        tokens: A row for each token seen: its `count`, `frequency` and mean `predicted` probability, and for each bias
            `effect_NAME` and `predicted_without_NAME`.
        settings: All that is needed to repeat the run.
    """

    table: pd.DataFrame
    tokens: pd.DataFrame
    settings: dict[str, Any]
    _biases: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        if name not in self._biases:
            raise LogprobeError(f"There is no bias {name!r} here. Use {', '.join(self._biases)}.")
        return self._biases[name]

    @property
    def summary(self) -> dict[str, Any]:
        """`n_tokens`, `n_types`, and a `sentence` that says what the table shows."""
        sentence = " ".join(bias_sentence(row, self.settings) for row in self.table.itertuples())
        return {"n_tokens": int(self.tokens["count"].sum()), "n_types": len(self.tokens), "sentence": sentence}

    def extremes(self, n: int = 10) -> pd.DataFrame:
        """For each `bias`, the n tokens seen that it `lifts` most and the n that it `lowers` most."""
        tables = {}
        for name in self.table.bias:
            tokens = self.tokens[["token", "count"]].assign(effect=self.tokens[f"effect_{name}"])
            tables[name, "lifts"] = tokens.loc[tokens.effect.nlargest(n).index]
            tables[name, "lowers"] = tokens.loc[tokens.effect.nsmallest(n).index]
        return pd.concat(tables, names=["bias", "direction"]).reset_index([0, 1]).reset_index(drop=True)

    def plot(self, path: AnyPath | None = None) -> "Figure":
        """For each bias: effect against frequency, and predicted against true frequency. png, svg or pdf."""
        return save_figure(self._figure(list(self.table.bias)), path)

    def to_html(self, path: AnyPath) -> None:
        """Write the table, the plots and the extreme tokens as one report that works offline."""
        summary = self.summary
        extremes = self.extremes(15)
        figures = self.table.drop(columns=["parameter", "extension"]).set_index("bias").T
        findings = [f"{_TITLES[row.bias]} {_finding(row)}." for row in self.table.itertuples()]
        parts = [
            *map(report.verdict, findings),
            report.paragraph(
                f"Measured on {summary['n_tokens']:,} tokens, {summary['n_types']:,} of them different. {_METHOD}"
            ),
            report.table(figures.rename_axis(index="figure", columns=None).reset_index()),
        ]
        for row in self.table.itertuples():
            parts += [
                report.heading(f"{row.bias}: {row.parameter or 'no weight'}"),
                report.paragraph(bias_sentence(row, self.settings)),
                report.picture(self._figure([row.bias]), f"The {row.bias} bias against token frequency"),
            ]
            for way, own in extremes[extremes.bias == row.bias].groupby("direction"):
                parts.append(report.tokens(f"It {way} most:", own.token))
        write_text(path, report.report(f"Word frequency in the head of {short_name(self.settings['model'])}", parts))

    def _figure(self, names: list[str]) -> "Figure":
        from logprobe.analyses.bias import plots

        return plots.against_frequency(self.tokens, self.table.set_index("bias").loc[names])

    def __repr__(self) -> str:
        return f"HeadBias({self.summary['sentence']})"


def _finding(row: Any) -> str:
    if row.spearman_low > 0:
        return "favours frequent tokens"
    if row.spearman_high < 0:
        return "favours rare tokens"
    return "has no clear link with frequency"


def bias_sentence(row: Any, settings: dict[str, Any]) -> str:
    if np.isnan(row.spearman):
        return f"{_TITLES[row.bias]} can't be correlated: it, or the frequency, is the same for every token."
    verdict = _finding(row)
    measure = "random-masking perplexity" if is_pseudo(settings) else "perplexity"
    return (
        f"{_TITLES[row.bias]} {verdict}: Spearman {row.spearman:.2f} (95% interval {row.spearman_low:.2f} to "
        f"{row.spearman_high:.2f}). Without it, KL from the frequencies goes from {number(row.kl_with)} to "
        f"{number(row.kl_without)}, and {measure} from {number(row.perplexity_with)} to "
        f"{number(row.perplexity_without)}. Log frequency × {row.alpha:.2f} explains {row.r_squared:.0%} of it."
    )


_DRAWS = 7  # a masked model sees each token hidden once, with a seventh of its text: BERT's own 15%
_FEWEST_TYPES = 20
_ROWS_AT_ONCE = 8192


def head_bias(
    model: ModelLike,
    texts: str | Iterable[Any],
    *,
    window: int | None = None,
    stride: int | None = None,
    as_typed: bool = False,
    progress: bool | None = None,
) -> HeadBias:
    """Find the biases of the model's head, and measure each against the token frequencies of your corpus.

    Args:
        texts: A corpus of at least 200 tokens, and better 20,000 or more.

    The other options are those of `logprobe.score`.
    """
    options = Options.among(locals())
    job, backend, plan = _planned(model, texts, options, as_typed)
    unigrams = count_unigrams(backend, plan.reads.target)
    if (n_types := np.count_nonzero(unigrams.counts)) < _FEWEST_TYPES:
        raise LogprobeError(
            f"The corpus has {n_types} different tokens, which is too few to correlate. Give a larger one."
        )
    biases = list(find_biases(backend).values()) or [_mean_hidden(backend, plan, progress)]

    # A bias that adds the same to every prediction is taken off the logits. Any other needs a pass without it.
    rerun = [bias for bias in biases if bias.effect is None]
    shifted = [bias for bias in biases if bias.effect is not None]
    without = [replace(backend, module=with_scaled(backend.module, str(bias.parameter), 0)) for bias in rerun]
    reader = partial(predictions, [bias.shift(0) for bias in shifted])
    with progress_bar("Measuring", progress) as report:
        found = run_plan([backend, *without], plan, reader, whole_rows=4, report=report)
    refuse_nan(found, [backend])

    n = len(plan.reads.target)
    seen = np.flatnonzero(unigrams.counts)
    frequency = unigrams.counts[seen] / n
    predicted = found["total_prediction"][:, seen] / n
    kl = np.log(frequency / predicted) @ frequency
    perplexity = exp(-found["logprob"].mean(0))
    tokens = {"token": backend.vocabulary.labels(seen), "token_id": seen, "count": unigrams.counts[seen]}
    tokens |= {"frequency": frequency, "predicted": predicted[0]}
    rows = []
    for bias in biases:
        i = 1 + [*rerun, *shifted].index(bias)
        effect = -found["total_change"][i] / n  # measured, for a bias whose effect depends on the text
        if bias.effect is not None:
            effect = bias.effect.cpu().double().numpy()
        tokens[f"predicted_without_{bias.name}"] = predicted[i]
        tokens[f"effect_{bias.name}"] = effect[seen] - effect[seen].mean()
        row = {"bias": bias.name, **_against_frequency(effect[seen], unigrams.counts[seen])}
        figures = {"kl": kl[[0, i]], "perplexity": perplexity[[0, i]], "isotropy": _isotropy(backend, bias, effect)}
        for name, (with_bias, without_bias) in figures.items():
            row |= {f"{name}_with": with_bias, f"{name}_without": without_bias}
        rows.append(row | {"parameter": bias.parameter, "extension": bias.parameter is None})
    usable = {bias.name: bias for bias in [*biases, frequency_bias(backend, unigrams)]}
    settings = dict(job.settings)
    if job.objective.sees_ahead:
        settings |= {"method": "random", "mask_probability": 1 / _DRAWS}
    return HeadBias(pd.DataFrame(rows), pd.DataFrame(tokens), settings, usable)


def mean_hidden(model: ModelLike, texts: Iterable[Any]) -> Bias:
    """That bias alone, even for a head that has others."""
    _, backend, plan = _planned(model, texts, Options())
    return _mean_hidden(backend, plan, None)


def _planned(
    model: ModelLike, texts: Iterable[Any], options: Options, as_typed: bool = False
) -> tuple[Job, TorchBackend, Plan]:
    passages = make_documents(texts, None, None, as_typed)
    job = prepare(as_torch(as_backend(model), "head_bias"), passages, options)
    plan = job.objective.rough_plan(job.encoded, job.passages.texts, _DRAWS, seed=0)
    return job, as_torch(job.backend, "head_bias"), plan


def _mean_hidden(backend: TorchBackend, plan: Plan, progress: bool | None) -> Bias:
    source = describe_corpus(count_unigrams(backend, plan.reads.target))
    if backend.shortcuts.head == "full":
        raise LogprobeError(
            f"No bias and no output layer was found in {backend.name}. Give it a get_output_embeddings method."
        )
    with progress_bar("Averaging hidden states", progress) as report:
        total = run_plan([backend], plan, sum_states, whole_rows=0, report=report)["total_state"]
    return state_bias(backend, torch.from_numpy(total / len(plan.reads.target)).float(), source)


def _against_frequency(effect: Floats, counts: Ints) -> dict[str, float]:
    """Spearman's ρ with Fisher's 95% interval, and the fit of α · log frequency, which is plain logit adjustment."""
    if not np.ptp(effect) or not np.ptp(counts):
        return dict.fromkeys(("spearman", "spearman_low", "spearman_high", "alpha", "r_squared"), math.nan)
    rho = float(spearmanr(effect, counts)[0])
    line = linregress(np.log(counts), effect)
    z = math.atanh(np.clip(rho, -1 + 1e-12, 1 - 1e-12))
    margin = 1.96 * math.sqrt((1 + rho**2 / 2) / (len(counts) - 3))
    interval = {"spearman_low": math.tanh(z - margin), "spearman_high": math.tanh(z + margin)}
    return {"spearman": rho} | interval | {"alpha": float(line.slope), "r_squared": float(line.rvalue) ** 2}


def _isotropy(backend: TorchBackend, bias: Bias, effect: Floats) -> tuple[float, float]:
    """1 − the mean cosine between output embeddings, as they are and with the bias's direction projected out."""
    weight = getattr(output_layer(backend.module), "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2 or len(weight) != len(effect):
        return math.nan, math.nan
    with exact_inference(weight.device):
        blocks = weight[: backend.vocabulary.size].split(_ROWS_AT_ONCE)
        direction = bias.direction
        if direction is None or direction.shape != weight.shape[1:]:  # then the one that comes closest to its effect
            wanted = torch.from_numpy(effect[: backend.vocabulary.size]).float().to(weight.device).split(_ROWS_AT_ONCE)
            gram = torch.stack([(block.float().T @ block.float()).cpu().double() for block in blocks]).sum(0)
            moments = [(own @ block.float()).cpu().double() for own, block in zip(wanted, blocks, strict=True)]
            direction = torch.linalg.pinv(gram, hermitian=True) @ torch.stack(moments).sum(0)
        unit = torch.nn.functional.normalize(direction.float(), dim=0).to(weight.device)

        def spread(removed: Tensor) -> float:
            rows = (block.float() - (block.float() @ removed)[:, None] * removed for block in blocks)
            total = torch.stack([torch.nn.functional.normalize(own).sum(0) for own in rows]).sum(0)
            return 1 - float(total.norm() / sum(map(len, blocks))) ** 2

        return spread(0 * unit), spread(unit)
