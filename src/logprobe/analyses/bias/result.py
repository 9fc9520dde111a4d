"""The result of `logprobe.head_bias`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from logprobe.core.errors import LogprobeError
from logprobe.core.wording import number
from logprobe.io.writing.atomic import write_text
from logprobe.results.conditions import is_pseudo
from logprobe.results.display import report
from logprobe.results.display.charts import saved_figure
from logprobe.results.display.paths import short_name
from logprobe.results.scores import AnyPath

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
        return saved_figure(self._figure(list(self.table.bias)), path)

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
