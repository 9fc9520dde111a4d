"""The result of `logprobe.compare`."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from logprobe.analyses.comparing import tables
from logprobe.analyses.comparing.alike import check_comparable, check_texts
from logprobe.analyses.comparing.difference import by_text, pooled_differences, shared_stretches
from logprobe.analyses.comparing.limits import Limits, breaches, check_fair
from logprobe.analyses.comparing.review import group_names, review_tables, verdict_lines
from logprobe.analyses.comparing.tables import Divergence
from logprobe.analyses.comparing.verdicts import advantages, judged, ranks, verdict
from logprobe.io.writing.atomic import write_text
from logprobe.results.base import AnyPath
from logprobe.results.display.drawing import save_figure
from logprobe.results.display.page import as_iframe
from logprobe.results.display.palette import Look
from logprobe.results.display.paths import file_names, short_names, with_short_files, without_paths
from logprobe.results.groups import label_columns, users_columns
from logprobe.results.listing import Differences
from logprobe.results.page import LaterModels, saved_page, with_short_names
from logprobe.results.runs import perplexity_name, run_names
from logprobe.results.scores import NOTEBOOK_TOKENS, Scores, tables_of
from logprobe.results.tables import split_end_markers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AROUND = 40  # characters shown before a word


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `logprobe.compare` returns. Every difference is a later model's figure minus the first one's.

    Attributes:
        models: A row for each model, in the order given. docs/comparing.md lists the columns.
        texts: A row for each later model and text.
        words: A row for each later model and word, and for each end marker that was scored.
        tokens: A row for each token of each later model that shares the first one's vocabulary.
        summary: A `sentence` that says what it shows, the `best` model, what was `resampled`, the `limits`, and their
            `breaches` in words.
        scores: Each model's own `Scores`.
        groups: A row for each later model and group. Without groups, all the texts are one.
    """

    models: pd.DataFrame
    texts: pd.DataFrame
    words: pd.DataFrame
    tokens: pd.DataFrame
    summary: dict[str, Any]
    scores: list[Scores]
    groups: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def passed(self) -> bool:
        """Whether every later model keeps within the limits, over all the texts and in each group."""
        return not self.summary["breaches"]

    def disagreements(self, n: int = 10) -> pd.DataFrame:
        """The n rows of `words` that differ most, with the text `before` each. None shares a token with another."""
        words = self.words[~self.words.straddles].dropna(subset="delta_bits")
        top = words.loc[words.delta_bits.abs().nlargest(n).index].reset_index(drop=True)
        texts = self.scores[0].texts.text
        before = [texts[i][max(0, at - _AROUND) : at] for i, at in zip(top.text_id, top.start, strict=True)]
        top = top.rename(columns={"before": "input_before"})
        top.insert(top.columns.get_loc("word"), "before", before)
        return top

    def plot(self, path: AnyPath | None = None) -> "Figure":
        """The differences with their intervals, and the spread of KL. `path` may end in png, svg or pdf."""
        from logprobe.analyses.comparing import plots

        shown = self._without_paths()
        kl = {str(name): own.kl.dropna().to_numpy() for name, own in shown.tokens.groupby("model")}
        return save_figure(plots.differences(shown.models, kl), path)

    def to_html(self, path: AnyPath) -> None:
        """Write the report, and the texts coloured by difference, as one file that works offline."""
        write_text(path, self._without_paths()._page())

    def _without_paths(self) -> "Comparison":
        """Return the comparison with short names for its models and files, to be passed on."""
        models = with_short_names(self.models)
        names = dict(zip(self.models.model, models.model, strict=True))
        texts, words, tokens, groups = (
            table.assign(model=table.model.map(names)) for table in (self.texts, self.words, self.tokens, self.groups)
        )
        short = file_names(groups) | short_names(names)
        summary = self.summary | {"breaches": [without_paths(each, short) for each in self.summary["breaches"]]}
        groups = with_short_files(groups)
        return replace(self, models=models, texts=texts, words=words, tokens=tokens, groups=groups, summary=summary)

    def _page(self, most_tokens: int | None = None) -> str:
        first = self.scores[0]
        name = self.models.model[0].removesuffix(f" ({first.settings['dtype']})")
        settings = first.settings | {"model": name}
        shown = review_tables(self.groups, self.texts)
        review = {
            "verdicts": verdict_lines(self.models, self.summary),
            "tables": [{"title": title} | table.astype(str).to_dict("split", index=False) for title, table in shown],
        }
        own, *others = (split_end_markers(tables_of(each), each.settings) for each in self.scores)
        rivals = LaterModels(self.models, [each["words"] for each in others], self._differences(), review)
        return saved_page(own, first.summary, settings, Look(), most_tokens, rivals)

    def _differences(self) -> Differences:
        first, *later = self.models.model
        changes = {}
        costs = {}
        for name in later:
            own = self.texts[self.texts.model == name].reset_index(drop=True)
            changes[f"change in bits per byte: {name}"] = own.delta_bits_per_byte
            costs[f"bits per byte: {first}"] = own.bits_per_byte_first
            costs[f"bits per byte: {name}"] = own.bits_per_byte
        for name, scores in zip(later, self.scores[1:], strict=True):
            costs[f"{perplexity_name(scores.settings)}: {name}"] = scores.texts.perplexity
        words = self.words[self.words.model == later[0]].reset_index(drop=True)
        return Differences(pd.DataFrame(changes | costs), words.delta_bits.mask(words.straddles), first)

    def _repr_html_(self) -> str:
        return as_iframe(self._without_paths()._page(NOTEBOOK_TOKENS))

    def __repr__(self) -> str:
        return f"Comparison({without_paths(self.summary['sentence'], short_names(self.models.model))})"


def compared(
    scores: list[Scores],
    divergences: dict[int, Divergence],
    keys: pd.DataFrame | None = None,
    limits: Limits | None = None,
) -> Comparison:
    """`keys` has each text's group."""
    check_comparable([each.settings for each in scores])
    check_texts(scores)
    names = run_names([each.settings for each in scores])
    first = scores[0]
    later = range(1, len(scores))
    stretches = shared_stretches(scores)
    tokens = {i: tables.token_rows(first.tokens, scores[i].tokens, each) for i, each in divergences.items()}
    no_tokens = tables.token_rows(first.tokens[:0], first.tokens[:0], Divergence(np.empty(0), np.empty(0)))

    figures, resampled = pooled_differences(stretches)
    unfair = advantages(scores)
    check_fair(limits or {}, names, unfair)
    models = pd.DataFrame({"model": names, "rank": ranks(figures.bits_per_byte, unfair)}).join(figures)
    models = models.join(pd.DataFrame([tables.divergence_figures(tokens.get(i, no_tokens)) for i in (0, *later)]))
    if tokens:
        models.loc[0, ["kl", "top1_agreement"]] = 0.0, 1.0
    for name in ("perplexity", "n_tokens", "n_unknown"):
        models[name] = [each.summary[name] for each in scores]
    decisive = judged(stretches, figures)
    verdicts = [verdict(models, i, decisive.iloc[i], unfair[i]) for i in (0, *later)]
    models["verdict"], models["sentence"] = zip(*verdicts, strict=True)

    def stacked(each: dict[int, pd.DataFrame]) -> pd.DataFrame:
        by_name = {names[i]: table for i, table in each.items()}
        return pd.concat(by_name, names=["model"]).reset_index(0).reset_index(drop=True)

    if keys is None:
        keys = pd.DataFrame(index=first.texts.index)
    groups, judged_groups = map(stacked, tables.group_rows(keys, stretches, tokens, no_tokens, unfair))
    summary = {
        "best": names[int(models["rank"].idxmin())],
        "resampled": resampled,
        "sentence": " ".join(models.sentence[1:]),
        "limits": limits or {},
        "breaches": breaches(limits or {}, models.assign(**dict(decisive.items())), judged_groups, group_names(groups)),
    }
    per_text = by_text(stretches, len(first.texts))
    texts = stacked({i: tables.text_rows(first.texts, per_text[:, 0], per_text[:, i]) for i in later})
    own_words = [split_end_markers(tables_of(each), each.settings)["words"] for each in scores]
    words = stacked({i: tables.word_rows(own_words[0], own_words[i]) for i in later})
    users, short = _users_columns(scores, keys)
    return Comparison(
        models,
        tables.with_users_columns(texts, users),
        tables.with_users_columns(words, short),
        tables.with_users_columns(stacked(tokens or {0: no_tokens}), short),
        summary,
        scores,
        groups,
    )


def _users_columns(scores: list[Scores], keys: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Those for the table of texts, and those for words and tokens, which don't repeat the texts."""
    read = next((each for each in scores if "input" in each.settings), scores[0])
    roles = read.settings.get("input", {"column": [], "context_column": []})
    users = users_columns(read).drop(columns=["text"] if "text" in roles["column"] else [], errors="ignore")
    users = users.join(keys[[name for name in keys if name not in users]])
    scored = [*roles["column"], *roles["context_column"]]
    return users, label_columns(users.drop(columns=scored, errors="ignore"))
