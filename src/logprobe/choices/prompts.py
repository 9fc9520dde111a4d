"""What the model reads for a choice, laid out as lm-evaluation-harness lays it out."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.backends.protocol import Backend
from logprobe.checks import whole_number
from logprobe.choices.questions import Questions, joined
from logprobe.display.figures import plural
from logprobe.errors import LogprobeError, warn
from logprobe.ragged import Bools, changes
from logprobe.scores.scores import has_gaps
from logprobe.scoring.job import prepare
from logprobe.scoring.objectives.kinds import sees_ahead
from logprobe.scoring.options import Options
from logprobe.text.passages import after_leads

_BETWEEN_EXAMPLES = "\n\n"


def worked_examples(
    examples: Questions, right: Bools, shots: int | None, joiner: str | None, questions: Questions
) -> list[str]:
    """The first examples, each with its right choice."""
    answered = np.flatnonzero(right)
    answered = answered[changes(examples.question[answered])]
    if shots is not None:
        answered = answered[: whole_number("shots", shots, 0, len(answered), " (the examples that have an answer)")]
    asked = set(zip(questions.contexts, questions.texts, strict=True))
    if n_seen := sum((examples.contexts[i], examples.texts[i]) in asked for i in answered):
        warn(f"The model is shown the answer to {plural(n_seen, 'question')}. Take the examples from another file.")
    shown = ((examples.contexts[i], examples.texts[i]) for i in answered)
    return [context + after_joiner(context, text, joiner) if context else text for context, text in shown]


def contexts_of(questions: Questions, instruction: str, examples: list[str]) -> list[str]:
    if not examples:
        return [joined(instruction, context) for context in questions.contexts]
    if instruction and not instruction[-1].isspace():
        instruction += _BETWEEN_EXAMPLES
    opening = instruction + "".join(example + _BETWEEN_EXAMPLES for example in examples)
    return [opening + context for context in questions.contexts]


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
            passages = after_leads([texts[i] for i in numbers], [leads[i] for i in numbers])
            scores = prepare(backend, passages, own, quiet).score(progress=progress)
            totals = scores.texts.logprob.mask(has_gaps(scores.texts, scores.tokens))
            table = scores.texts[["n_tokens"]].assign(logprob=totals)
            if options.rank:
                table["is_likeliest"] = scores.tokens.groupby("text_id")["rank"].max() == 1
            parts.append(table.set_axis(numbers))
    if not parts:
        raise LogprobeError("There is no choice to score. Check that the columns of choices are filled.")
    return pd.concat(parts).sort_index(), scores.settings
