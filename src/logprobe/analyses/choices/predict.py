"""`logprobe.predict`: what comes next, or what fills a blank."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from logprobe.analyses.choices.words import NO_START, encode_after, search_words, whole_word_logprobs
from logprobe.analyses.options import PredictionOptions, conflict
from logprobe.analyses.several import for_several_models
from logprobe.core.arrays import changes
from logprobe.core.errors import LogprobeError, Place, check_unicode, warn
from logprobe.core.options import whole_number
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.engine.protocol import Backend, OutputRequest, ProgressCallback
from logprobe.inputs.arrangement import Arrangement
from logprobe.inputs.cells import NotText, text_of
from logprobe.inputs.characters import Characters
from logprobe.inputs.checks import check_candidates
from logprobe.inputs.documents import Documents, as_strings, make_documents
from logprobe.inputs.joining import BLANK, before_blank, separator
from logprobe.inputs.tokens.encoding import count_unknown, encode_gaps, strip_special_tokens
from logprobe.inputs.tokens.tokenizing import (
    check_markers,
    choose_start_ids,
    render_prompts,
    strip_last_space,
    typed_marker_notes,
)
from logprobe.io.columns import Names, as_names, find_column, fold_name
from logprobe.io.numbers import parse_numbers
from logprobe.results.display.terminal import progress_bar
from logprobe.results.rows import beside_rows
from logprobe.results.settings import ScoringOptions
from logprobe.scoring.driver import score_tokens
from logprobe.scoring.job import check_ids
from logprobe.scoring.objectives import Objective, objective_for, optimize_for_length

_LONGEST_CANDIDATE = 1024  # tokens, for which the back end makes room
_LONG_BLANK = re.compile("_{3,}")
# Cloze norms have numbered columns of people's completions, and of their shares.
_COMPLETION = re.compile(r"(?:answer|response|completion) ?(\d+)")
_SHARE = re.compile(r"(?:percent|proportion|share|cloze|prob)\D*(\d+)")
_NO_WORD = r"(?i)no response|.*\*\*.*"  # the second is a word that the norms' authors have starred out


class Prompt(NamedTuple):
    """The text on both sides of a blank. Without a blank, `after` is None."""

    before: str
    after: str | None

    def lead(self, word: str) -> str:
        """Return what precedes a word here. One that brings its own space, or takes none, replaces the prompt's."""
        if not separator("a", word, None):
            return self.before.rstrip(" ")
        return self.before + separator(self.before, word, None) if self.after is None else self.before


@for_several_models
def predict(
    model: ModelLike,
    text: str | Iterable[str | None],
    *,
    k: int = 10,
    unit: Literal["token", "word"] = "token",
    candidates: str | Iterable[str] | Iterable[Sequence[str]] | None = None,
    candidate_column: Names = None,
    norms: bool = False,
    context: str | Iterable[str | None] | None = None,
    joiner: str | None = None,
    window: int | None = None,
    markers: bool | None = None,
    bos: bool | None = None,
    temperature: float = 1.0,
    word_boundary: bool = False,
    as_typed: bool = False,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Return the likeliest tokens or words after each text or, for a masked model, the fillers of its "___".

    Args:
        model: One, or a list, for which the table gains a first column `model`.
        text: A string, strings, or what `logprobe.read` returns, whose columns then follow along. A
            conversation goes on in its last message if that is the assistant's, and else in a new turn. A space at the
            end belongs to what follows. A table's prompt or filled template is continued, and never its answer.
        k: How many tokens or words to list.
        unit: "word", for a causal model, gives whole words: the probability of a word's tokens and of a space,
            punctuation or the end coming next. Candidates are then weighed so too.
        candidates: Your own words or phrases to weigh instead, of any number of tokens: one list for all texts, or a
            list for each. They keep their order.
        candidate_column: Columns of the table that was read, which hold each row's own candidates.
        norms: The table is of cloze norms, with columns such as Answer_1 and Percent_1 for each completion. Weigh
            those, and give people's `share` of each.
        word_boundary: Causal models: count the chance that the word ends there too (Pimentel & Meister 2024).

    Returns:
        Rows of `text_id`, `rank`, `token` (or `word`), `logprob` and `probability`, with `token_id` for the model's
        own tokens, or else `n_tokens`. A text that is empty or has no candidates gets a row of nulls. The other
        options are those of `logprobe.score`.
    """
    options = PredictionOptions(k=k, unit=unit, candidates=candidates, candidate_column=candidate_column, norms=norms)
    scoring = ScoringOptions(
        window=window, markers=markers, bos=bos, temperature=temperature, word_boundary=word_boundary
    )
    documents = make_documents(text, context, joiner, as_typed, "prompts")
    return predict_documents(model, documents, options, scoring, progress)


def predict_documents(
    model: ModelLike, documents: Documents, options: PredictionOptions, scoring: ScoringOptions, progress: bool | None
) -> pd.DataFrame:
    """Return the table of `predict`."""
    whole_words = options.unit == "word"
    candidates, candidate_columns = _read_candidates(documents, options)
    if scoring.word_boundary and whole_words:
        wording = (
            "unit=word counts the chance that a word ends already, so word_boundary changes nothing. Leave it out."
        )
        warn(wording, kind="needless option", option="word_boundary")
        scoring = scoring.replace(word_boundary=False)
    if scoring.word_boundary and candidates is None:
        wording = "word_boundary corrects the probability of whole words. Give candidates, or unit=word."
        raise conflict(wording, "word_boundary")
    if documents.ids is not None:
        wording = "predict takes strings or conversations. Decode the ids, and give markers=True."
        raise LogprobeError(wording, kind="not strings")

    backend = as_backend(model)
    make_prompts = _text_prompts if documents.conversations is None else _chat_prompts
    objective, prompts = make_prompts(backend, documents, scoring)
    lengths = backend.vocabulary.tokenize([before + (after or "") for before, after in prompts.values()]).counts
    objective = optimize_for_length(objective, int(lengths.max(initial=0)) + _LONGEST_CANDIDATE)
    with progress_bar("Predicting", progress) as report:
        if candidates is not None:
            found = _weigh_candidates(objective, prompts, candidates, whole_words, report)
        elif whole_words:
            found = search_words(objective, {i: prompt.lead("a") for i, prompt in prompts.items()}, options.k, report)
        else:
            found = _likeliest_tokens(objective, prompts, options.k, report)

    found = found.assign(probability=np.exp(found.logprob)).rename(columns={"token": options.unit})
    if len(missing := np.setdiff1d(np.arange(documents.n_texts), found.text_id)):
        found = found.astype({name: "Int64" for name in ("rank", "token_id", "n_tokens") if name in found})
        found = pd.concat([found, pd.DataFrame({"text_id": missing})])
        found = found.sort_values("text_id", kind="stable", ignore_index=True)
    if (source := documents.source) is None or not source.has_own_rows:
        return found
    table = replace(source.table, frame=source.table.frame.drop(columns=candidate_columns))
    return beside_rows(replace(source, table=table), found)


def _text_prompts(
    backend: Backend, documents: Documents, scoring: ScoringOptions
) -> tuple[Objective, dict[int, Prompt]]:
    """Return the objective, and by its number the prompt of each text that is not empty."""
    vocabulary = backend.vocabulary
    backend = backend.starting_with(choose_start_ids(vocabulary, documents, scoring.markers))
    objective = objective_for(backend, scoring, has_context=True)
    if objective.takes_source:
        wording = (
            "predict needs a causal or masked model, and {model} is an encoder-decoder. "
            "Weigh its answers with logprobe choose, or score one with top_k."
        )
        raise LogprobeError(wording, kind="wrong kind of model", model=backend.name)
    check_markers(vocabulary, documents, backend.name, scoring.markers)
    prompts = {}
    for i, (lead, text) in enumerate(zip(documents.leads or [""] * documents.n_texts, documents.texts, strict=True)):
        if text.strip() or documents.n_texts == 1 or (lead and not objective.sees_ahead):
            before, after = _split_at_blank(objective, text, documents.place(i))
            keeps_space = documents.as_typed or after is not None
            prompts[i] = Prompt(lead + before if keeps_space else strip_last_space(vocabulary, lead + before), after)
    if not scoring.markers:
        for note in typed_marker_notes(vocabulary, documents):
            warn(note)
        if any(after is None and before.endswith("\n") for before, after in prompts.values()):
            wording = "A text ends with a line break, so this is what follows one. To continue the line, remove it."
            warn(wording, kind="line break at the end")
    return objective, prompts


def _chat_prompts(
    backend: Backend, documents: Documents, scoring: ScoringOptions
) -> tuple[Objective, dict[int, Prompt]]:
    """Return the same for conversations. A new turn begins as a blank is filled, with no space put before it."""
    if backend.kind != "causal":
        wording = "A conversation needs a causal chat model, and {model} is {objective}. Use one."
        raise LogprobeError(wording, kind="wrong kind of model", model=backend.name, objective=backend.kind)
    objective = objective_for(backend, scoring.replace(bos=False, markers=True), has_context=True)  # as rendered
    rendered, notes = render_prompts(backend.vocabulary, documents, backend.name, scoring.markers)
    for note in notes:
        warn(note)
    return objective, {
        i: Prompt(text, None if conversation.messages[-1]["role"] == "assistant" else "")
        for i, (text, conversation) in enumerate(zip(rendered.texts, documents.conversations or [], strict=True))
        if text
    }


def _split_at_blank(objective: Objective, text: str, place: Place) -> Prompt:
    """Split a text at its blank. A masked model needs one, and a causal model sees nothing after it."""
    before, *after = _LONG_BLANK.split(text)
    if not after and (start := before_blank(text)) is not None:  # a shorter blank counts at the end
        before, after = start, [BLANK.sub("", text[len(start) :], count=1)]
    model = objective.backend.name
    if objective.sees_ahead:
        if len(after) != 1:
            wording = "{model} fills one blank, and {place} has {count}. Mark one with ___."
            raise LogprobeError(wording, kind="no blank", place=place, count=len(after), model=model)
        return Prompt(before, after[0])
    if len(after) > 1 or any(map(str.isalnum, "".join(after))):
        wording = (
            "{model} is causal, and can't see what follows the blank in {place}. "
            "End the text at the blank, or use a masked model such as google-bert/bert-base-cased."
        )
        raise LogprobeError(wording, kind="text after the blank", place=place, model=model)
    return Prompt(before, "" if after else None)


def _likeliest_tokens(
    objective: Objective, prompts: dict[int, Prompt], k: int, report: ProgressCallback
) -> pd.DataFrame:
    backend = objective.backend
    vocabulary = backend.vocabulary
    backend.require("k", "top")
    k = whole_number("k", k, 1, backend.abilities.max_top_k or backend.n_logits)
    befores = [before if after is None else strip_last_space(vocabulary, before) for before, after in prompts.values()]
    afters = [after or "" for _, after in prompts.values()]
    encoded = encode_gaps(vocabulary, befores, afters, bool(objective.options.markers))
    if objective.options.markers:
        encoded = strip_special_tokens(encoded, *objective.added)
    check_ids(backend, encoded)
    plan = objective.plan(encoded, befores, encoded.own)
    if len(plan.reads.token) < len(prompts):
        raise LogprobeError(NO_START, kind="no start token")
    output = backend.read(plan, OutputRequest(objective.options.temperature, top_k=k), report)
    ids = output["top_ids"].ravel()
    columns = {
        "text_id": np.repeat(np.array(list(prompts), np.int64), k),
        "rank": np.tile(np.arange(1, k + 1), len(prompts)),
        "token": vocabulary.labels(ids),
        "token_id": ids,
        "logprob": output["top_logprobs"].ravel(),
    }
    return pd.DataFrame(columns)


def _weigh_candidates(
    objective: Objective,
    prompts: dict[int, Prompt],
    candidates: pd.DataFrame,
    whole_words: bool,
    report: ProgressCallback,
) -> pd.DataFrame:
    """Score each candidate's tokens from left to right. A masked model sees all but the candidate's later tokens."""
    backend = objective.backend
    found = candidates[candidates.text_id.isin(prompts)].reset_index(drop=True)
    words = found.token.tolist()
    placed = [(prompts[text], word) for text, word in zip(found.text_id, words, strict=True)]
    texts = [word + (prompt.after or "") for prompt, word in placed]
    encoded = encode_after(objective, [prompt.lead(word) for prompt, word in placed], texts)
    lengths = np.fromiter(map(len, words), np.int64, len(words))[encoded.text]
    own = encoded.own & (encoded.start < lengths)
    as_one_word = np.cumsum(changes(encoded.text, own.astype(np.int64)), dtype=np.int64)
    encoded = replace(encoded, own=own, end=np.minimum(encoded.end, lengths), word=as_one_word)
    if whole_words and not objective.sees_ahead:  # a masked model sees where the word ends
        logprob = whole_word_logprobs(objective, encoded, words, report)
    else:
        tokens = score_tokens(objective, encoded, words, report)
        logprob = np.bincount(tokens.text, tokens.logprob, len(words)).astype(float)
        if tokens.boundary is not None:
            denominator, numerator = tokens.boundary
            first = changes(tokens.text)
            logprob[tokens.text[first]] += numerator[np.roll(first, -1)] - denominator[first]
    unknown = count_unknown(encoded, backend.vocabulary, Characters(words)) > 0
    if unknown.any():
        wording = "The tokenizer of {model} can't spell {word!r}, so it gets no probability."
        warn(wording, kind="unknown tokens", count=int(unknown.sum()), model=backend.name, word=words[unknown.argmax()])
    found["n_tokens"] = np.bincount(encoded.text[own], minlength=len(words))
    found["logprob"] = np.where(unknown, np.nan, logprob)
    found.insert(1, "rank", found.groupby("text_id").logprob.rank(method="min", ascending=False).astype("Int64"))
    return found


def _read_candidates(documents: Documents, options: PredictionOptions) -> tuple[pd.DataFrame | None, list[Any]]:
    """Return rows of `text_id` and `token`, perhaps with `column` or `share`, and the user's columns that held them."""
    source = documents.source
    columns: list[Any] = []
    if options.candidates is not None:
        found = _listed_candidates(documents, options.candidates)
    elif not options.candidate_column and not options.norms:
        return None, columns
    elif source is None or not source.has_own_rows:
        raise conflict("To take candidates from columns, read a table with a text in each row.", "candidate_column")
    elif options.norms:
        found, columns = _read_norms(source)
    else:
        table = source.table
        columns = [find_column(table.frame.columns, name, table.name) for name in as_names(options.candidate_column)]
        found = pd.concat([_column_candidates(source, name).assign(column=str(name)) for name in columns])
    if found.empty:
        raise LogprobeError("There is no candidate. Give words or phrases.", kind="no candidates")
    return found.sort_values("text_id", kind="stable", ignore_index=True), columns


def _listed_candidates(documents: Documents, given: Any) -> pd.DataFrame:
    """Return the candidates of one list for all texts, or of a list for each."""
    entries = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict | set) else given
    if isinstance(entries, list) and any(isinstance(each, list | tuple | np.ndarray) for each in entries):
        if len(entries) != documents.n_texts:
            wording = (
                "There are {n_texts:text} but {count:list} of candidates. "
                "Give one list for each text, or one list of words for all."
            )
            raise LogprobeError(wording, kind="unequal lengths", count=len(entries), n_texts=documents.n_texts)
        lists = [as_strings(own, f"candidates[{i}]") for i, own in enumerate(entries)]
    else:
        for_all = as_strings(entries, "candidates")
        if documents.source is not None and not documents.as_typed:
            check_candidates(*documents.source.given, for_all)
        lists = [for_all] * documents.n_texts
    words = [word for own in lists for word in own]
    if not words or not all(map(str.strip, words)):
        raise LogprobeError("A candidate is empty. Give words or phrases.", kind="no candidates", option="candidates")
    check_unicode(words, "candidate")
    return pd.DataFrame({"text_id": np.repeat(np.arange(len(lists)), list(map(len, lists))), "token": words})


def _column_candidates(source: Arrangement, name: Any) -> pd.DataFrame:
    """Return the candidates of a column whose cells hold one, a list of them, or nothing."""
    cells = source.table.frame[name].iloc[source.row].reset_index(drop=True).explode().dropna()
    words = []
    for text, cell in cells.items():
        try:
            words.append(text_of(cell).strip())
        except NotText as error:
            wording, place = "{place}: {column!r} {why}. Correct it.", source.table.place(source.row[text])
            raise LogprobeError(wording, kind="not text", place=place, column=name, why=error) from None
    check_unicode(words, "candidate")
    found = pd.DataFrame({"text_id": cells.index.to_numpy(np.int64), "token": pd.array(words, "str")})
    return found[found.token != ""]


def _read_norms(source: Arrangement) -> tuple[pd.DataFrame, list[Any]]:
    """Return people's completions with their shares, and the columns that held them."""
    table = source.table
    completions, shares = (
        {int(found[1]): name for name in table.frame if (found := pattern.fullmatch(fold_name(name)))}
        for pattern in (_COMPLETION, _SHARE)
    )
    if not completions or completions.keys() != shares.keys():
        wording = (
            "{table} has no pairs of columns such as Answer_1 and Percent_1 for each completion. If "
            "each completion has its own row, name its column with candidate_column, and the shares follow along."
        )
        raise LogprobeError(wording, kind="no norms", option="norms", table=table.name)
    parts = []
    for i, name in completions.items():
        own = _column_candidates(source, name)
        numbers = parse_numbers(table.frame[shares[i]].astype("str").str.removesuffix("%"), table.place)
        parts.append(own.assign(share=numbers[source.row[own.text_id]]))
    found = pd.concat(parts)
    if found.share.max() > 1:  # true percentages
        found["share"] /= 100
    is_no_word = found.token.str.fullmatch(_NO_WORD)
    if len(left_out := found.token[is_no_word]):
        wording = (
            "Entries such as {entry!r} are no words, so {count:,} are left out. The other shares stay as published."
        )
        warn(wording, kind="no words", count=len(left_out), entry=left_out.iloc[0])
    merged = found[~is_no_word].groupby(["text_id", "token"], sort=False).share.sum(min_count=1)
    return merged.reset_index(), [*completions.values(), *shares.values()]
