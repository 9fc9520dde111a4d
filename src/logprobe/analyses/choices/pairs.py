"""`logprobe.pairs`: does a model prefer the good sentence of each minimal pair?"""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from logprobe.analyses.choices.accuracy import TIE, accuracy_chart, by_group, on_copies, with_interval
from logprobe.core.arrays import numbered
from logprobe.core.errors import LogprobeError, check_unicode
from logprobe.core.options import one_of
from logprobe.core.statistics import wilson
from logprobe.core.wording import number
from logprobe.engine.loading import ModelLike, as_backend, as_backends
from logprobe.engine.protocol import Backend
from logprobe.inputs.arrangement import Texts, arrangement_of
from logprobe.inputs.cells import as_id_lists, is_ids
from logprobe.inputs.conversations import Conversation, as_context, is_conversation
from logprobe.inputs.documents import Documents, as_items, as_strings, has_messages, make_documents
from logprobe.io.table import renumber_rows
from logprobe.results.groups import group_keys
from logprobe.results.lines import input_lines, model_line
from logprobe.results.rows import attach_columns
from logprobe.results.scores import Scores, has_gaps, items_of
from logprobe.scoring.job import Measure, prepare, started_alike
from logprobe.scoring.measures.frequency import Frequency, Unigrams, pen_lp
from logprobe.scoring.objectives import can_end
from logprobe.scoring.options import Options

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CRITERIA = ("logprob", "slor", "norm_lp", "pen_lp")


@dataclass(frozen=True, eq=False, repr=False)
class Pairs:
    """What `logprobe.pairs` returns.

    Attributes:
        table: A row for each pair, with `logprob_good`, `logprob_bad`, `difference`, `correct` and `tie`.
            Another criterion adds its own two columns, and `difference` is theirs. With a reference those are
            `reward_good` and `reward_bad`, and the difference is also called `margin`.
        groups: A row for each group, with the figures of `summary`. One row if there are no groups.
        summary: `n_pairs`, `n_correct`, `n_ties`, `n_unscored`, `accuracy`, and its 95% interval `ci_low`, `ci_high`.
            With a reference, also the mean `margin`. The `n_copies` rows that repeat a pair count in none of them.
        settings: All that is needed to repeat the run.
    """

    table: pd.DataFrame
    groups: pd.DataFrame
    summary: dict[str, Any]
    settings: dict[str, Any]

    @property
    def accuracy(self) -> float:
        """The share of scored pairs whose good text is the likelier. A tie counts half."""
        return float(self.summary["accuracy"])

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each group's accuracy and interval, best first. `path` may end in png, svg or pdf."""
        return accuracy_chart(self.groups, self.summary, ("ci_low", "ci_high"), "All pairs", 0.5, path)

    def __repr__(self) -> str:
        lines = pair_lines(self.summary, self.settings)
        return "\n".join(["Pairs", *(f"  {label:<12}{value}" for label, value in lines)])


def pairs(
    model: ModelLike,
    good: str | Iterable[Any],
    bad: str | Iterable[Any] | None = None,
    *,
    reference: ModelLike | None = None,
    group: str | Iterable[Any] | None = None,
    criterion: str = "logprob",
    unigrams: Unigrams | None = None,
    context: str | Iterable[str | None] | None = None,
    joiner: str | None = None,
    window: int | None = None,
    stride: int | None = None,
    align: str = "start",
    markers: bool | None = None,
    bos: bool | None = None,
    eos: bool | None = None,
    temperature: float = 1.0,
    method: str | None = None,
    as_typed: bool = False,
    progress: bool | None = None,
) -> Pairs:
    """Compare the total log-probability of each good text with that of its bad twin.

    Args:
        good: The good texts; or, without `bad`, what `logprobe.read` returns for two columns, the good one first.
        bad: As many bad texts. Both sides may be conversations, or answers to a context of messages.
        reference: A second model. Texts are then compared by DPO's implicit reward over β: their log-probability
            less the reference's.
        group: A label for each pair, or the names of columns of the table that was read.
        criterion: What is compared: "logprob"; "pen_lp", which allows for length; or "slor" or "norm_lp", which allow
            for word frequency too, and need `unigrams`.
        context: What comes before both texts of a pair: one, or one for each pair. A table's prompt or question is
            there by default, and "" leaves it out.
        eos: Also score the end of each text. By default for preferences: conversations, columns such as `chosen`,
            pairs with a reference, and pairs of which one text is the other cut short.

    The other options are those of `logprobe.score`.
    """
    options = Options.among(locals())
    passages, frame = paired(good, bad, context, joiner, as_typed)
    keys = group_keys(
        renumber_rows(frame), group, from_table=isinstance(good, Texts), unit="pair", as_typed=passages.as_typed
    )
    one_of("criterion", criterion, CRITERIA)
    if criterion in ("slor", "norm_lp") and unigrams is None:
        raise LogprobeError(f"{criterion} needs word frequencies. Give unigrams from a corpus.")
    if method == "random":
        raise LogprobeError("Random masking scores a sample of tokens, so totals can't be compared. Use word-l2r.")
    if reference is not None and criterion != "logprob":
        raise LogprobeError(f"With a reference the criterion is the reward. Leave out criterion={criterion}.")
    measures = [] if unigrams is None else [Frequency(unigrams)]
    backends = [as_backend(model)] if reference is None else as_backends([model, reference])
    has_ends = eos is None and (reference is not None or are_preferences(passages))
    scores, *others = _scored(backends, passages, options, has_ends, measures, progress)
    scored = scores.texts.assign(pen_lp=pen_lp)
    settings = scores.settings
    for other in others:
        _check_reference(scores, other)
        criterion = "reward"
        scored["reward"] = scored.logprob - other.texts.logprob
        settings = settings | {"reference": other.settings["model"], "reference_identity": other.settings["identity"]}
    settings = settings | {"criterion": criterion}
    sides = {
        f"{name}_{side}": scored[name].to_numpy()[i::2]
        for name in ("logprob", criterion)
        for i, side in enumerate(("good", "bad"))
    }
    difference = pd.Series(sides[f"{criterion}_good"]) - sides[f"{criterion}_bad"]
    for run in (scores, *others):  # the side with more unknown tokens would be judged as an easier text
        difference = difference.mask(np.subtract(*run.texts.n_unknown.to_numpy().reshape(-1, 2).T) != 0)
    correct = (difference > TIE).astype("boolean").mask(difference.isna())
    tie = (difference.abs() <= TIE).astype("boolean").mask(difference.isna())
    outcome = pd.DataFrame({"difference": difference, "correct": correct, "tie": tie})
    if others:
        outcome["margin"] = difference
    table = attach_columns(frame, sides | dict(outcome.items()))

    items = items_of(scores)
    outcome["item"] = numbered(zip(items[::2], items[1::2], strict=True))
    summary, groups = by_group(outcome, keys, _figures)
    return Pairs(table, groups, summary, settings)


def _scored(
    backends: Iterable[Backend],
    passages: Documents,
    options: Options,
    has_ends: bool,
    measures: Sequence[Measure],
    progress: bool | None,
) -> list[Scores]:
    """Return the scores of the model, and of any reference under the model's start and end tokens."""
    runs: list[Scores] = []
    for backend in started_alike(backends):
        if has_ends and not runs:
            options = replace(options, eos=can_end(backend))
        scores = prepare(backend, passages, options).score(measures, progress)
        scores.texts.loc[has_gaps(scores.texts, scores.tokens), "logprob":] = np.nan
        runs.append(scores)
        del backend  # the next may need its memory
    return runs


def _check_reference(scores: Scores, reference: Scores) -> None:
    name = reference.settings["model"]
    if scores.settings["kind"] != reference.settings["kind"]:
        raise LogprobeError(f"The reference {name} is {reference.settings['kind']}, unlike the model. Use its base.")
    if not scores.texts.text.equals(reference.texts.text):
        raise LogprobeError(f"The chat template of {name} writes the answers in other words. Give both one tokenizer.")


def _figures(outcome: pd.DataFrame) -> dict[str, Any]:
    n = int(outcome.correct.count())
    n_correct = int(outcome.correct.sum())
    n_ties = int(outcome.tie.sum())
    low, high = wilson(n_correct + n_ties / 2, n)
    figures = {
        "n_pairs": n,
        "n_correct": n_correct,
        "n_ties": n_ties,
        "n_unscored": len(outcome) - n,
        "accuracy": (n_correct + n_ties / 2) / n if n else math.nan,
        "ci_low": low,
        "ci_high": high,
    }
    if "margin" in outcome:
        figures["margin"] = float(outcome.margin.mean())
    return figures


def pair_lines(summary: dict[str, Any], settings: dict[str, Any]) -> list[tuple[str, str]]:
    correct = summary["n_correct"]
    ties = summary["n_ties"]
    wrong = summary["n_pairs"] - correct - ties
    unscored = f", {summary['n_unscored']:,} left out for a text without a true score" if summary["n_unscored"] else ""
    by = "" if settings["criterion"] == "logprob" else f", by {settings['criterion']}"
    by += ", with the end of each text" if settings["eos"] else ""
    accuracy = number(None)
    if summary["n_pairs"]:
        accuracy = with_interval(summary["accuracy"], summary["ci_low"], summary["ci_high"])
    lines = [
        model_line(settings),
        ("pairs", f"{correct:,} right, {wrong:,} wrong, {ties:,} tied{unscored}{on_copies(summary)}"),
        ("accuracy", accuracy + by),
    ]
    if "margin" in summary:
        lines.append(("margin", f"{number(summary['margin'])} nats a pair, against {settings['reference']}"))
    return lines + input_lines(settings)


_PREFERENCE = re.compile(
    "chosen|rejected|prefer|winner|loser|accepted|declined|response|reply", re.IGNORECASE
)  # in a column's name


def paired(good: Any, bad: Any, context: Any, joiner: str | None, as_typed: bool) -> tuple[Documents, pd.DataFrame]:
    """Also the table that the results are attached to."""
    texts, frame = _from_table(good) if bad is None else _from_lists(good, bad)
    are_typed = any(arrangement_of(side).roles.as_typed for side in (good, bad) if isinstance(side, Texts))
    is_one = context is None or isinstance(context, str) or is_conversation(context) or is_ids(context)
    if not is_one:
        contexts = _side(context, "context")
        if len(contexts) != len(frame):
            raise LogprobeError(
                f"There are {len(frame):,} pairs but {len(contexts):,} contexts. Give one for each pair."
            )
        context = [before for before in contexts for _ in range(2)]
    passages = make_documents(texts, context, joiner, as_typed or are_typed, "pairs")
    if (conversations := passages.conversations) is not None:
        both = map(_from_where_they_part, conversations[::2], conversations[1::2])
        passages = replace(passages, conversations=list(chain.from_iterable(both)))
    return passages, frame


def are_preferences(passages: Documents) -> bool:
    """Whether the sides are whole answers, so that where one stops is part of what is judged.

    Without its end token, a text that is cut short would be likelier than the whole under every model.
    """
    columns = [] if passages.source is None else passages.source.roles.column
    if any(_PREFERENCE.search(str(name)) for name in columns):
        return True
    if passages.ids is not None:
        rows = (sorted(pair, key=len) for pair in zip(passages.ids[::2], passages.ids[1::2], strict=True))
        return any(0 < len(short) < len(long) and (long[: len(short)] == short).all() for short, long in rows)
    texts = [text.rstrip() for text in passages.texts]
    return any(_is_cut(*sorted(pair, key=len)) for pair in zip(texts[::2], texts[1::2], strict=True))


def _is_cut(short: str, long: str) -> bool:
    """Whether one text is the other cut short. "The cat" and "The cats" are a minimal pair."""
    if not short or short == long or not long.startswith(short):
        return False
    return not long[len(short) :].isalnum()


def _from_table(texts: Any) -> tuple[Texts, pd.DataFrame]:
    if not isinstance(texts, Texts) or len(arrangement_of(texts).roles.column) != 2:
        raise LogprobeError("Give the bad texts too, or read two columns: logprobe.read(…, column=[good, bad]).")
    source = arrangement_of(texts)
    frame = source.table.frame.iloc[source.row[::2]]
    if source.roles.grouped:
        frame = frame[source.roles.group].reset_index(drop=True)
    return texts, frame


def _from_lists(good: Any, bad: Any) -> tuple[list[Any], pd.DataFrame]:
    tables = [arrangement_of(side) for side in (good, bad) if isinstance(side, Texts)]
    if any(table.roles.context_column or len(table.roles.column) > 1 or table.conversations for table in tables):
        raise LogprobeError("Read both columns at once, and pass that alone: logprobe.read(…, column=[good, bad]).")
    goods = _side(good, "good")
    bads = _side(bad, "bad")
    if len(goods) != len(bads):
        raise LogprobeError(
            f"There are {len(goods):,} good texts but {len(bads):,} bad ones. Give one of each for a pair."
        )
    if isinstance(good, Texts):
        source = arrangement_of(good)
        frame = source.table.frame.iloc[source.row]
    else:
        frame = pd.DataFrame({"good": goods, "bad": bads})
    return [text for pair in zip(goods, bads, strict=True) for text in pair], frame


def _side(given: Any, name: str) -> list[Any]:
    if isinstance(given, Iterator | Texts):
        given = list(given)
    if has_messages(cells := as_items(given)):
        return list(cells or [])
    if (rows := as_id_lists(given, name)) is not None:
        return [row.tolist() for row in rows]
    strings = as_strings(given, name)
    check_unicode(strings, what=name + "[{place.number}]")
    return strings


def _from_where_they_part(good: Conversation, bad: Conversation) -> list[Conversation]:
    """The turns that both have are their prompt. The last is an answer, even if it is the same."""
    n_shared = 0
    for own, other in zip(good.messages[:-1], bad.messages[:-1], strict=False):
        if own != other:
            break
        n_shared += 1
    prompt = list(map(as_context, good.messages[:n_shared]))
    return [replace(side, messages=prompt + side.messages[n_shared:]) for side in (good, bad)]
