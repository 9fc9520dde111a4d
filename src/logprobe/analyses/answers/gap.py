"""The result of `logprobe.replay`, with its verdict and its plot."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from logprobe.core.wording import number, plural
from logprobe.results.base import Lines, Result, Verbatim
from logprobe.results.display.drawing import COLOURS, MARKERS, finish_figure, new_figure, style_axes
from logprobe.results.lines import model_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OF_VERL = ("k3_kl", "ppl_ratio", "probs_diff_mean", "probs_diff_max", "probs_pearson")
_TIMES = ("not at all", "once", "twice", "three times")
_MOST_POINTS, _MOST_BINS = 5000, 40


class Replay(Result):
    """The result of `logprobe.replay`. Its plot has the two scores of each token, and the gap by position.

    Attributes:
        tokens: Each token's `sampler_logprob`, our `logprob`, and the `gap` of the first over the second, in nats.
            `residual` is what is left of the gap once the causes are applied.
        texts: A row for each rollout, with its own short fields, its gaps, and whether it `stands_out` from the rest.
        positions: The gaps at each position of the completions.
        summary: `causes`, the `temperature`, `top_k`, `top_p`, `min_p`, `start_token` and `shift` that were found,
            `mean_gap`, and the other figures that docs/replay.md lists.
    """

    tokens: pd.DataFrame
    texts: pd.DataFrame
    positions: pd.DataFrame
    main_table = "texts"

    @property
    def breaches(self) -> list[str]:
        """A sentence for each limit that is not kept. A limit on `mean_gap` holds on both sides of 0."""
        figures = self.summary
        past = {name: limit for name, limit in figures["limits"].items() if not abs(figures[name]) <= limit}
        return [f"{name} is {figures[name]:.3g}, past the limit of {limit:g}." for name, limit in past.items()]

    @property
    def passed(self) -> bool:
        """Whether every limit is kept."""
        return not self.breaches

    def lines(self) -> Lines:
        summary = self.summary
        largest = self.tokens.loc[self.tokens.gap.abs().idxmax()]
        where = f"{largest.token!r} at position {largest.position} of rollout {largest.text_id}"
        lines = [
            model_line(self.settings),
            ("input", f"{plural(summary['n_rollouts'], 'rollout')}, {plural(summary['n_tokens'], 'token')} compared"),
            ("gap", f"{number(summary['mean_abs_gap'])} nats a token; with its sign, {number(summary['mean_gap'])}"),
            ("largest", Verbatim(f"{number(largest.gap)} nats, for {where}")),
            ("as verl logs", ", ".join(f"{name} {number(summary[name])}" for name in _OF_VERL)),
            *_cause_lines(summary),
            ("verdict", _verdict(summary)),
        ]
        if summary["limits"]:
            lines += [("failed", each) for each in self.breaches] or [("passed", "Every limit is kept.")]
        return lines

    def _figure(self) -> "Figure":
        tokens = self.tokens.dropna(subset="gap")
        causes = self.summary["causes"]
        series = {"As scored": "gap"}
        if set(causes) - {"unexplained"}:
            series["With the causes applied"] = "residual"
        figure = new_figure(9.5, 4.1)
        left, right = figure.subplots(1, 2)
        points = tokens.sample(min(len(tokens), _MOST_POINTS), random_state=0)
        width = tokens.position.max() // _MOST_BINS + 1
        middle = tokens.position // width * width + (width - 1) / 2
        for i, (label, column) in enumerate(series.items()):
            style: dict[str, Any] = {"color": COLOURS[i], "marker": MARKERS[i]}
            left.scatter(points.sampler_logprob - points[column], points.sampler_logprob, 8, alpha=0.5, **style)
            right.plot(tokens[column].abs().groupby(middle).mean(), markersize=3, label=label, **style)
        left.axline((0, 0), slope=1, color="gray", linestyle=":", linewidth=1)
        left.set(xlabel="The model's log-probability", ylabel="The sampler's log-probability")
        right.axhspan(0, self.summary["tolerance"], color="gray", alpha=0.15, linewidth=0, label="Rounding")
        right.set(xlabel="Position in the completion", ylabel="Mean size of the gap (nats)", ylim=(0, None))
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle(f"Cause: {', '.join(causes) or 'rounding'}")
        for axes in (left, right):
            style_axes(axes, "both")
        return finish_figure(figure)


def _cause_lines(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    causes = summary["causes"]
    if "temperature" in causes:
        yield "temperature", f"The sampler's scores are those after a temperature of {summary['temperature']:g}."
    if "truncation" in causes:
        cuts = [f"{name.replace('_', '-')} {summary[name]:g}" for name in ("top_k", "top_p", "min_p") if summary[name]]
        yield "truncation", f"The sampler's scores are renormalised over what is left by {' and '.join(cuts)}."
    if start := summary["start_token"]:
        counts = f"{_TIMES[start['sampled']]}, and the saved prompts have it {_TIMES[start['saved']]}"
        yield "start token", Verbatim(f"The sampler saw the start token {start['token']} {counts}.")
    if summary["shift"]:
        other = "next" if summary["shift"] > 0 else "previous"
        source = f"that of the {other} token"
        if summary["shifted"] == "logits":
            source = f"read from the logits that predict the {other} token"
        yield "shift", f"Each of the sampler's scores is {source}."


def _verdict(summary: dict[str, Any]) -> str:
    causes = summary["causes"]
    left = f"{number(summary['residual'])} nats a token"
    if not causes:
        return (
            f"The two agree: the gap is within the {np.round(summary['tolerance'], 2):g} nats that rounding may cause."
        )
    if "unexplained" not in causes:
        return f"That explains the gap: applying it leaves {left}."
    if n := summary["n_standing_out"]:
        most = "That explains most of the gap" if len(causes) > 1 else "Most rollouts agree"
        return f"{most}, but not {plural(n, 'rollout')}, which the column stands_out marks. Look at what they share."
    if not summary["tried_sampling"]:
        return (
            "No start token or shift explains the gap. This model doesn't show its logits, so a temperature and "
            "truncation were not tried: replay on a local copy of it."
        )
    return (
        "The gap is too large for rounding, and no temperature, truncation, start token or shift closes it. That "
        "points to other weights (stale, quantised, or without an adapter), another template, or a penalty."
    )
