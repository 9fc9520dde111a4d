"""The prompt of each choice, laid out and scored as lm-evaluation-harness does it."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.choices.accuracy import TIE
from logprobe.analyses.choices.questions import Questions, join_contexts
from logprobe.analyses.options import ChoiceOptions
from logprobe.core.arrays import Ints
from logprobe.core.errors import LogprobeError
from logprobe.core.options import whole_number
from logprobe.engine.protocol import Backend
from logprobe.inputs.documents import documents_after
from logprobe.results.scores import has_gaps
from logprobe.results.settings import ScoringOptions
from logprobe.scoring.driver import score_documents
from logprobe.scoring.objectives import sees_ahead, usual_window

_BETWEEN_EXAMPLES = "\n\n"


def build_contexts(
    questions: Questions, examples: Questions | None, options: ChoiceOptions, backend: Backend, window: int | None
) -> tuple[list[str], list[int]]:
    """Return each choice's whole context, and how many examples each question has.

    `examples` have only their right choices. A question gets the first `shots` of them that are not itself, as far as
    they fit the window whole.
    """
    instruction = questions.instruction
    if examples is None or not examples.texts or options.shots == 0:
        return [join_contexts(instruction, context) for context in questions.contexts], [0]
    if instruction and not instruction[-1].isspace():
        instruction += _BETWEEN_EXAMPLES

    def count_tokens(strings: list[str]) -> Ints:
        return backend.vocabulary.tokenize(strings).counts + 1  # a join may take a token more than its parts

    choices = list(zip(questions.contexts, questions.texts, strict=True))
    needed = count_tokens([f"{instruction}{context} {text}" for context, text in choices])
    shown = [
        (context + prepend_joiner(context, text, options.joiner) if context else text) + _BETWEEN_EXAMPLES
        for context, text in zip(examples.contexts, examples.texts, strict=True)
    ]
    keys = map(_normalize, examples.contexts), map(_normalize, examples.texts)
    worked = list(zip(shown, count_tokens(shown).tolist(), *keys, strict=True))
    room = usual_window(backend, has_context=True) if window is None else whole_number("window", window, 1)
    room -= len(backend.vocabulary.prefix + backend.vocabulary.suffix)
    contexts, n_shown = [], []
    for first, stop in pairwise(questions.bounds):
        own = [(_normalize(context), _normalize(text)) for context, text in choices[first:stop]]
        left = room - needed[first:stop].max(initial=0)
        opening: list[str] = []
        for example, cost, asked, answer in worked:
            if any(text == answer and context.endswith(asked) for context, text in own):
                continue
            left -= cost
            if left < 0 or len(opening) == options.shots:
                break
            opening.append(example)
        contexts += [instruction + "".join(opening) + context for context in questions.contexts[first:stop]]
        n_shown.append(len(opening))
    return contexts, n_shown


def _normalize(string: str) -> str:
    return " ".join(string.casefold().split())


def prepend_joiner(context: str, text: str, joiner: str | None) -> str:
    """Return a choice as it follows its context. By default a space comes first, unless one is typed there."""
    if joiner is None:
        joiner = "" if context.endswith(" ") or text.startswith(" ") else " "
    return joiner + text


def score_choices(
    backend: Backend,
    contexts: list[str],
    texts: list[str],
    options: ScoringOptions,
    progress: bool | None,
    quiet: bool = False,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return a row of totals for each text, and the settings.

    Whitespace at the end of a context is scored with the text. A start token that the tokenizer doesn't add is given
    only to texts without a context, so there may be two runs.
    """
    leads = [context.rstrip() for context in contexts]
    texts = [context[len(lead) :] + text for context, lead, text in zip(contexts, leads, texts, strict=True)]
    needs_start = np.zeros(len(leads), bool)
    if not sees_ahead(backend):
        options = options.replace(align="end")
        if options.bos is None and backend.encoder is None and not backend.vocabulary.prefix:
            needs_start = np.array([not lead for lead in leads], bool) & bool(backend.vocabulary.start_ids)
            options = options.replace(bos=False)
    tables = []
    for is_in_run, own in [(needs_start, options.replace(bos=True)), (~needs_start, options)]:
        if len(numbers := np.flatnonzero(is_in_run)):
            documents = documents_after([texts[i] for i in numbers], [leads[i] for i in numbers])
            scores = score_documents(backend, documents, own, progress=progress, quiet=quiet)
            table = scores.texts[["n_tokens", "n_unknown"]]
            table["logprob"] = scores.texts.logprob.mask(has_gaps(scores.texts, scores.tokens))
            if options.rank:
                table["credit"] = _greedy_chances(scores.tokens).groupby(scores.tokens.text_id).prod()
            tables.append(table.set_axis(numbers))
    if not tables:
        wording = "There is no choice to score. Check that the columns of choices are filled."
        raise LogprobeError(wording, kind="no choices")
    return pd.concat(tables).sort_index(), scores.settings


def _greedy_chances(tokens: pd.DataFrame) -> pd.Series:
    """Return for each token the chance that greedy decoding picks it, if a tie is drawn by lot."""
    chances = pd.Series(0.0, tokens.index)
    for i in np.flatnonzero((tokens["rank"] == 1).fillna(False)):
        top = np.asarray(tokens.top_logprobs.iloc[i])
        n_tied = (top >= top[0] - TIE).sum()
        chances.iloc[i] = 1 / n_tied if n_tied < len(top) else np.exp(top[0])  # then the rest are taken to tie too
    return chances
