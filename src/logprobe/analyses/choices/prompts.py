"""What the model reads for a choice, laid out as lm-evaluation-harness lays it out."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.choices.accuracy import TIE
from logprobe.analyses.choices.questions import Questions, joined
from logprobe.core.arrays import Bools, Ints, changes
from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number
from logprobe.engine.protocol import Backend
from logprobe.inputs.documents import documents_after
from logprobe.results.scores import has_gaps
from logprobe.scoring.job import prepare
from logprobe.scoring.objectives import sees_ahead, usual_window
from logprobe.scoring.options import Options

_BETWEEN_EXAMPLES = "\n\n"


@dataclass(frozen=True)
class Examples:
    """Questions with their right choices, of which each question is shown the first `shots` that are not itself."""

    answered: list[tuple[str, str]]  # a context, and the text after it
    worked: list[str]
    shots: int


def worked_examples(examples: Questions, right: Bools, shots: int | None, joiner: str | None) -> Examples:
    chosen = np.flatnonzero(right)
    answered = [(examples.contexts[i], examples.texts[i]) for i in chosen[changes(examples.question[chosen])]]
    if shots is not None:
        shots = whole_number("shots", shots, 0, len(answered), " (the examples that have an answer)")
    worked = [context + after_joiner(context, text, joiner) if context else text for context, text in answered]
    return Examples(answered, worked, len(answered) if shots is None else shots)


def contexts_of(
    questions: Questions, examples: Examples | None, backend: Backend, window: int | None
) -> tuple[list[str], list[int]]:
    """Return each choice's context, and how many examples each question has. Only whole examples are shown."""
    instruction = questions.instruction
    if examples is None or not examples.shots:
        return [joined(instruction, context) for context in questions.contexts], [0]
    if instruction and not instruction[-1].isspace():
        instruction += _BETWEEN_EXAMPLES

    def lengths(strings: list[str]) -> Ints:
        return backend.vocabulary.tokenize(strings).counts + 1  # a join may take a token more than its parts

    shown = [example + _BETWEEN_EXAMPLES for example in examples.worked]
    costs = lengths(shown).tolist()
    choices = list(zip(map(_bare, questions.contexts), map(_bare, questions.texts), strict=True))
    keys = [(_bare(context), _bare(text)) for context, text in examples.answered]
    needed = lengths(
        [f"{instruction}{context} {text}" for context, text in zip(questions.contexts, questions.texts, strict=True)]
    )
    room = usual_window(backend, has_context=True) if window is None else whole_number("window", window, 1)
    contexts = []
    n_shown = []
    for first, stop in pairwise(questions.bounds):
        left = room - len(backend.vocabulary.prefix + backend.vocabulary.suffix) - needed[first:stop].max(initial=0)
        opening: list[str] = []
        for example, cost, (asked, answer) in zip(shown, costs, keys, strict=True):
            if any(text == answer and context.endswith(asked) for context, text in choices[first:stop]):
                continue
            left -= cost
            if left < 0 or len(opening) == examples.shots:
                break
            opening.append(example)
        contexts += [instruction + "".join(opening) + context for context in questions.contexts[first:stop]]
        n_shown.append(len(opening))
    return contexts, n_shown


def _bare(string: str) -> str:
    return " ".join(string.casefold().split())


def after_joiner(context: str, text: str, joiner: str | None) -> str:
    """Return a choice as it follows its context. By default a space comes first, unless one is typed there."""
    if joiner is None:
        joiner = "" if context.endswith(" ") or text.startswith(" ") else " "
    return joiner + text


def scored_after(
    backend: Backend,
    contexts: list[str],
    texts: list[str],
    options: Options,
    progress: bool | None,
    quiet: bool = False,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A row for each text, and the settings. Whitespace at a context's end is scored with the text."""
    leads = [context.rstrip() for context in contexts]
    texts = [context[len(lead) :] + text for context, lead, text in zip(contexts, leads, texts, strict=True)]
    needs_start = np.zeros(len(leads), bool)
    if not sees_ahead(backend):
        options = replace(options, align="end")
        if options.bos is None and backend.encoder is None and not backend.vocabulary.prefix:
            needs_start = np.array([not lead for lead in leads], bool) & bool(backend.vocabulary.start_ids)
            options = replace(options, bos=False)
    parts = []
    for chosen, own in [(needs_start, replace(options, bos=True)), (~needs_start, options)]:
        if len(numbers := np.flatnonzero(chosen)):
            passages = documents_after([texts[i] for i in numbers], [leads[i] for i in numbers])
            scores = prepare(backend, passages, own, quiet).score(progress=progress)
            totals = scores.texts.logprob.mask(has_gaps(scores.texts, scores.tokens))
            table = scores.texts[["n_tokens", "n_unknown"]].assign(logprob=totals)
            if options.rank:
                table["credit"] = _credits(scores.tokens).groupby(scores.tokens.text_id).prod()
            parts.append(table.set_axis(numbers))
    if not parts:
        raise LogprobeError("There is no choice to score. Check that the columns of choices are filled.")
    return pd.concat(parts).sort_index(), scores.settings


def _credits(tokens: pd.DataFrame) -> pd.Series:
    """Return for each token the chance that it is picked as the likeliest, if a tie is drawn by lot."""
    credits = pd.Series(0.0, tokens.index)
    for i in np.flatnonzero((tokens["rank"] == 1).fillna(False)):
        top = np.asarray(tokens.top_logprobs.iloc[i])
        n_tied = (top >= top[0] - TIE).sum()
        credits.iloc[i] = 1 / n_tied if n_tied < len(top) else np.exp(top[0])  # then the rest are taken to tie too
    return credits
