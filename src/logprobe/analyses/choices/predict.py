"""`logprobe.predict`: what comes next, or what fills a blank."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from logprobe.analyses.choices.words import likeliest_words, whole_word_logprobs
from logprobe.core.arrays import Floats, changes
from logprobe.core.errors import LogprobeError, check_unicode, warn
from logprobe.core.options import one_of, whole_number
from logprobe.core.wording import plural
from logprobe.engine.loading import ModelLike, as_backend
from logprobe.engine.protocol import OutputRequest, ProgressCallback
from logprobe.inputs.arrangement import Arrangement
from logprobe.inputs.cells import NotText, text_of
from logprobe.inputs.characters import Characters
from logprobe.inputs.checks import check_candidates
from logprobe.inputs.documents import Documents, as_strings, make_documents
from logprobe.inputs.joining import BLANK, before_blank, separator
from logprobe.inputs.tokens.encoding import Encoded, count_unknown, encode, encode_gaps, strip_special_tokens
from logprobe.inputs.tokens.tokenizing import (
    check_markers,
    choose_start_ids,
    render_prompts,
    strip_last_space,
    typed_marker_notes,
)
from logprobe.inputs.words import UNSPACED
from logprobe.io.columns import Names, as_names, find_column, fold_name
from logprobe.results.display.terminal import progress_bar
from logprobe.results.numbers import numbers_of
from logprobe.results.rows import beside_rows
from logprobe.scoring.objectives import Objective, for_length, objective_for, sees_ahead
from logprobe.scoring.options import Options
from logprobe.scoring.steps import check_ids, score_tokens

_LONGEST_CANDIDATE = 1024  # tokens, for which the back end makes room
_BLANK = re.compile("_{3,}")
_MOST_WORDS = 1000

Prompt = tuple[str, str | None]  # what is before the blank, and what is after it, or None if there is no blank


def predict(
    model: ModelLike,
    text: str | Iterable[str | None],
    *,
    k: int = 10,
    unit: str = "token",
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
    """The likeliest next tokens or words after each text or, for a masked model, the likeliest fillers of its "___".

    Args:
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
    options = Options.among(locals())
    passages = make_documents(text, context, joiner, as_typed, "prompts")
    is_whole = one_of("unit", unit, ("token", "word")) == "word"
    if is_whole and word_boundary:
        warn("unit=word counts the chance that a word ends already, so word_boundary changes nothing. Leave it out.")
        options = replace(options, word_boundary=False)
    weighed, replaced = candidates_of(passages, candidates, candidate_column, norms)
    backend = as_backend(model)
    if passages.ids is not None:
        raise LogprobeError("predict takes strings or conversations. Decode the ids, and give markers=True.")
    if passages.conversations is None:
        backend = backend.starting_with(choose_start_ids(backend.vocabulary, passages, markers))
        objective = objective_for(backend, options, has_context=True)
        if objective.takes_source:
            raise LogprobeError(
                f"predict needs a causal or masked model, and {backend.name} is an encoder-decoder. "
                "Weigh its answers with logprobe choose, or score one with top_k."
            )
        check_markers(backend.vocabulary, passages, backend.name, markers)
        prompts = _prompts(objective, passages)
    else:
        if sees_ahead(backend) or backend.encoder is not None:
            raise LogprobeError(
                f"A conversation needs a causal chat model, and {backend.name} is {backend.kind}. Use one."
            )
        objective = objective_for(backend, replace(options, bos=False, markers=True), has_context=True)  # as rendered
        prompts = _chat_prompts(objective, passages, markers)
    lengths = backend.vocabulary.tokenize([before + (after or "") for before, after in prompts.values()]).counts
    objective = for_length(objective, int(lengths.max(initial=0)) + _LONGEST_CANDIDATE)
    with progress_bar("Predicting", progress) as report:
        if weighed is not None:
            found = _weigh(objective, prompts, weighed, is_whole, report)
        elif is_whole:
            found = _likeliest_words(objective, prompts, k, report)
        elif word_boundary:
            raise LogprobeError("word_boundary corrects the probability of whole words. Give candidates, or unit=word.")
        else:
            found = _likeliest(objective, list(prompts.values()), k, report)
            found["text_id"] = np.array(list(prompts), np.int64)[found.text_id]
    found["probability"] = np.exp(found.logprob)
    found = _for_every_text(found.rename(columns={"token": unit}), passages.n_texts)
    if (source := passages.source) is None or not source.has_own_rows:
        return found
    table = replace(source.table, frame=source.table.frame.drop(columns=replaced))
    return beside_rows(replace(source, table=table), found)


def _for_every_text(found: pd.DataFrame, n_texts: int) -> pd.DataFrame:
    if not len(missing := np.setdiff1d(np.arange(n_texts), found.text_id)):
        return found
    found = found.astype({name: "Int64" for name in ("rank", "token_id", "n_tokens") if name in found})
    found = pd.concat([found, pd.DataFrame({"text_id": missing})]).sort_values("text_id", kind="stable")
    return found.reset_index(drop=True)


def _prompts(objective: Objective, passages: Documents) -> dict[int, Prompt]:
    leads = passages.leads or [""] * len(passages.texts)
    prompts = {
        i: _prompt(objective, i, lead, each)
        for i, (lead, each) in enumerate(zip(leads, passages.texts, strict=True))
        if each.strip() or len(leads) == 1 or (lead and not objective.sees_ahead)
    }
    if not passages.as_typed:
        vocabulary = objective.backend.vocabulary
        prompts |= {
            i: (strip_last_space(vocabulary, text), None) for i, (text, after) in prompts.items() if after is None
        }
    if not objective.options.markers:
        for note in typed_marker_notes(objective.backend.vocabulary, passages):
            warn(note)
        if any(after is None and before.endswith("\n") for before, after in prompts.values()):
            warn("A text ends with a line break, so this is what follows one. To continue the line, remove it.")
    return prompts


def _chat_prompts(objective: Objective, passages: Documents, markers: bool | None) -> dict[int, Prompt]:
    """A new turn begins as a blank is filled, with no space put before it."""
    rendered, notes = render_prompts(objective.backend.vocabulary, passages, objective.backend.name, markers)
    for note in notes:
        warn(note)
    return {
        i: (text, None if each.messages[-1]["role"] == "assistant" else "")
        for i, (text, each) in enumerate(zip(rendered.texts, passages.conversations or [], strict=True))
        if text
    }


def _prompt(objective: Objective, number: int, lead: str, text: str) -> Prompt:
    """A causal model sees nothing after its blank."""
    before, *after = _BLANK.split(text)
    if not after and (start := before_blank(text)) is not None:  # one that is shorter
        before, after = start, [BLANK.sub("", text[len(start) :], count=1)]
    name = objective.backend.name
    if objective.sees_ahead:
        if len(after) != 1:
            raise LogprobeError(f"{name} fills one blank, and text {number} has {len(after)}. Mark one with ___.")
        return lead + before, after[0]
    if len(after) > 1 or any(map(str.isalnum, "".join(after))):
        raise LogprobeError(
            f"{name} is causal, and can't see what follows the blank in text {number}. "
            "End the text at the blank, or use a masked model such as google-bert/bert-base-cased."
        )
    return lead + before, "" if after else None


def _lead_to(word: str, before: str, after: str | None) -> str:
    """What precedes a candidate. One that brings its own space, or takes none, replaces the space before the gap."""
    if not separator("a", word, None):
        return before.rstrip(" ")
    if after is None:
        return before + separator(before, word, None)
    return before


def _unframed(objective: Objective, encoded: Encoded) -> Encoded:
    return strip_special_tokens(encoded, *objective.added) if objective.options.markers else encoded


def _likeliest(objective: Objective, prompts: list[Prompt], k: int, report: ProgressCallback) -> pd.DataFrame:
    backend = objective.backend
    backend.require("k", "top")
    k = whole_number("k", k, 1, backend.abilities.max_top_k or backend.n_logits)
    befores = [before if after is None else strip_last_space(backend.vocabulary, before) for before, after in prompts]
    afters = [after or "" for _, after in prompts]
    encoded = encode_gaps(backend.vocabulary, befores, afters, bool(objective.options.markers))
    encoded = _unframed(objective, encoded)
    check_ids(backend, encoded)
    plan = objective.plan(encoded, befores, encoded.own)
    if len(plan.reads.token) < len(prompts):
        raise LogprobeError("Without a start token there is nothing to predict from. Give a text.")
    readings = backend.read(plan, OutputRequest(objective.options.temperature, top_k=k), report)
    ids = readings["top_ids"].ravel()
    return pd.DataFrame(
        {
            "text_id": np.repeat(np.arange(len(prompts)), k),
            "rank": np.tile(np.arange(1, k + 1), len(prompts)),
            "token": backend.vocabulary.labels(ids),
            "token_id": ids,
            "logprob": readings["top_logprobs"].ravel(),
        }
    )


def _likeliest_words(
    objective: Objective, prompts: dict[int, Prompt], k: int, report: ProgressCallback
) -> pd.DataFrame:
    k = whole_number("k", k, 1, _MOST_WORDS)
    if objective.sees_ahead:
        raise LogprobeError(
            f"unit=word needs a causal model, and {objective.backend.name} is masked. Use one, or give candidates."
        )
    leads = [_lead_to("a", *prompt) for prompt in prompts.values()]
    _check_spaced([lead.rstrip()[-1:] for lead in leads])
    for text in (text for text, lead in zip(prompts, leads, strict=True) if lead[-1:].isalnum()):
        raise LogprobeError(f"The blank of text {text} touches a word. Put a space before it, or give candidates.")
    rows = [
        (text, rank, word, n_tokens, logprob)
        for text, words in zip(prompts, likeliest_words(objective, leads, k, report), strict=True)
        for rank, (logprob, word, n_tokens) in enumerate(words, 1)
    ]
    types = {"text_id": "int64", "rank": "int64", "token": "str", "n_tokens": "int64", "logprob": "float64"}
    return pd.DataFrame(rows, columns=list(types)).astype(types)


def _check_spaced(characters: list[str]) -> None:
    if any(map(UNSPACED.match, characters)):
        raise LogprobeError(
            "In a script without spaces no token shows where a word ends, so unit=word can't apply. "
            "Leave it out, and give the words as candidates."
        )


def _weigh(
    objective: Objective, prompts: dict[int, Prompt], candidates: pd.DataFrame, is_whole: bool, report: ProgressCallback
) -> pd.DataFrame:
    """A candidate's tokens are scored left to right. A masked model sees all but its later tokens."""
    backend = objective.backend
    found = candidates[candidates.text_id.isin(prompts)].reset_index(drop=True)
    words = found.token.tolist()
    each = [prompts[text] for text in found.text_id]
    leads = [_lead_to(word, *prompt) for prompt, word in zip(each, words, strict=True)]
    texts = [word + (after or "") for (_, after), word in zip(each, words, strict=True)]
    encoded = _unframed(objective, encode(backend.vocabulary, texts, leads, bool(objective.options.markers)))
    lengths = np.fromiter(map(len, words), np.int64, len(words))[encoded.text]
    own = encoded.own & (encoded.start < lengths)
    as_one_word = np.cumsum(changes(encoded.text, own.astype(np.int64)), dtype=np.int64)
    encoded = replace(encoded, own=own, end=np.minimum(encoded.end, lengths), word=as_one_word)
    if is_whole and not objective.sees_ahead:  # a masked model sees where the word ends
        _check_spaced([word[-1] for word in words])
        logprob = whole_word_logprobs(objective, encoded, words, report)
    else:
        logprob = _summed(objective, encoded, words, report)
    unknown = count_unknown(encoded, backend.vocabulary, Characters(words)) > 0
    if unknown.any():
        warn(f"The tokenizer of {backend.name} can't spell {words[unknown.argmax()]!r}, so it gets no probability.")
    found["n_tokens"] = np.bincount(encoded.text[own], minlength=len(words))
    found["logprob"] = np.where(unknown, np.nan, logprob)
    rank = found.groupby("text_id").logprob.rank(method="min", ascending=False)
    found.insert(1, "rank", rank.astype("Int64"))
    return found


def _summed(objective: Objective, encoded: Encoded, words: list[str], report: ProgressCallback) -> Floats:
    tokens = score_tokens(objective, encoded, words, report)
    logprob = np.bincount(tokens.text, tokens.logprob, len(words)).astype(float)
    if tokens.boundary is not None:
        denominator, numerator = tokens.boundary
        first = changes(tokens.text)
        logprob[tokens.text[first]] += numerator[np.roll(first, -1)] - denominator[first]
    return logprob


_ANSWER = re.compile(r"(?:answer|response|completion) ?(\d+)")
_SHARE = re.compile(r"(?:percent|proportion|share|cloze|prob)\D*(\d+)")
_NO_WORD = r"(?i)no response|.*\*\*.*"  # the second is a word that the norms' authors have starred out


def candidates_of(passages: Documents, given: Any, column: Names, norms: bool) -> tuple[pd.DataFrame | None, list[Any]]:
    """Rows of `text_id` and `token`, perhaps with `column` or `share`; and the user's columns that they replace."""
    if (given is not None) + bool(column) + norms > 1:
        raise LogprobeError(
            "Give the words to weigh in one way: as candidates, by candidate_column, or with norms=True."
        )
    source = passages.source
    used: list[Any] = []
    if given is not None:
        found = _given(passages, given)
    elif not column and not norms:
        return None, used
    elif source is None or not source.has_own_rows:
        raise LogprobeError("To take candidates from columns, read a table with a text in each row.")
    elif norms:
        found, used = _from_norms(source)
    else:
        used = [find_column(source.table.frame.columns, name, source.table.name) for name in as_names(column)]
        found = pd.concat([_in_column(source, name).assign(column=str(name)) for name in used])
    if found.empty:
        raise LogprobeError("There is no candidate. Give words or phrases.")
    check_unicode(found.token, "candidate")
    return found.sort_values("text_id", kind="stable").reset_index(drop=True), used


def _given(passages: Documents, given: Any) -> pd.DataFrame:
    entries = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict | set) else given
    if isinstance(entries, list) and any(isinstance(each, list | tuple | np.ndarray) for each in entries):
        if len(entries) != passages.n_texts:
            raise LogprobeError(
                f"There are {plural(passages.n_texts, 'text')} but {plural(len(entries), 'list')} of candidates. "
                "Give one list for each text, or one list of words for all."
            )
        lists = [as_strings(own, f"candidates[{i}]") for i, own in enumerate(entries)]
    else:
        lists = [as_strings(entries, "candidates")] * passages.n_texts
        if passages.source is not None and not passages.as_typed:
            check_candidates(*passages.source.given, as_strings(entries, "candidates"))
    words = [word for own in lists for word in own]
    if not words or not all(map(str.strip, words)):
        raise LogprobeError("A candidate is empty. Give words or phrases.")
    check_unicode(words, "candidate")
    return pd.DataFrame({"text_id": np.repeat(np.arange(len(lists)), list(map(len, lists))), "token": words})


def _in_column(source: Arrangement, name: Any) -> pd.DataFrame:
    """A cell holds a candidate, a list of them, or nothing."""
    cells = source.table.frame[name].iloc[source.row].reset_index(drop=True).explode().dropna()
    words = []
    for text, cell in cells.items():
        try:
            words.append(text_of(cell).strip())
        except NotText as error:
            raise LogprobeError(f"{source.table.place(source.row[text])}: {name!r} {error}. Correct it.") from None
    found = pd.DataFrame({"text_id": cells.index.to_numpy(np.int64), "token": pd.array(words, "str")})
    return found[found.token != ""]


def _from_norms(source: Arrangement) -> tuple[pd.DataFrame, list[Any]]:
    frame = source.table.frame
    answers = _numbered(frame.columns, _ANSWER)
    shares = _numbered(frame.columns, _SHARE)
    if not answers or answers.keys() != shares.keys():
        raise LogprobeError(
            f"{source.table.name} has no pairs of columns such as Answer_1 and Percent_1 for each completion. If "
            "each completion has its own row, name its column with candidate_column, and the shares follow along."
        )
    parts = []
    for number, name in answers.items():
        own = _in_column(source, name)
        cells = frame[shares[number]].astype("str").str.removesuffix("%")
        parts.append(own.assign(share=numbers_of(cells, source.table.place)[source.row[own.text_id]]))
    found = pd.concat(parts)
    if found.share.max() > 1:  # true percentages
        found["share"] /= 100
    if (is_no_word := found.token.str.fullmatch(_NO_WORD)).any():
        warn(
            f"Entries such as {found.token[is_no_word].iloc[0]!r} are no words, so {is_no_word.sum():,} are left out. "
            "The other shares stay as published."
        )
    merged = found[~is_no_word].groupby(["text_id", "token"], sort=False).share.sum(min_count=1)
    return merged.reset_index(), [*answers.values(), *shares.values()]


def _numbered(columns: Iterable[Any], pattern: re.Pattern[str]) -> dict[int, Any]:
    return {int(found[1]): name for name in columns if (found := pattern.fullmatch(fold_name(name)))}
