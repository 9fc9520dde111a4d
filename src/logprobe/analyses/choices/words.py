"""Whole words after a prompt. A word's probability is that of its tokens, times that of a token that ends it."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pandas as pd
import regex

from logprobe.core.arrays import Floats, Ints, bounds_of
from logprobe.core.errors import LogprobeError, Place, warn
from logprobe.core.options import whole_number
from logprobe.engine.plans.plan import Plan
from logprobe.engine.protocol import OutputRequest, ProgressCallback
from logprobe.inputs.tokens.encoding import Encoded, encode, strip_special_tokens
from logprobe.inputs.words import UNSPACED
from logprobe.scoring.job import add_end_tokens, check_ids
from logprobe.scoring.objectives import Objective

_GOES_ON, _ENDS = range(2)
_LETTER = r"[\p{L}\p{M}\p{N}\u200c\u200d]"
_WORD = regex.compile(rf"{_LETTER}+(?:['’-]{_LETTER}+)*")
_UNFINISHED = regex.compile(rf"(?:{_LETTER}+['’-]?)*+\ufffd{{0,3}}")  # which may stop inside a character
_CONTINUES = regex.compile(rf"{_LETTER}|\ufffd|['’-](?:{_LETTER}|$)|$")

_MOST_WORDS = 1000
_MOST_TOKENS = 24  # in a word
_MOST_READS = 1000  # for a prompt, and 50 more for each word that is asked for
_PROMPTS_AT_ONCE = 32

NO_START = "Without a start token there is nothing to predict from. Give a text."

Tokens = tuple[int, ...]


def encode_after(objective: Objective, leads: list[str], texts: list[str]) -> Encoded:
    """Tokenize each text after its lead, without any typed start and end tokens that the objective adds itself."""
    encoded = encode(objective.backend.vocabulary, texts, leads, bool(objective.options.markers))
    return strip_special_tokens(encoded, *objective.added) if objective.options.markers else encoded


def _word_classes(objective: Objective) -> Ints:
    """Tell for each token whether a word is over when that token comes. `'t` and a hyphen continue one."""
    vocabulary = objective.backend.vocabulary
    objective.backend.require("unit=word", "distribution")
    strings = vocabulary.decode(list(np.arange(vocabulary.size)[:, None]))
    classes = np.array([_GOES_ON if _CONTINUES.match(string) else _ENDS for string in strings])
    classes[[number for number in vocabulary.special_ids if number < vocabulary.size]] = _ENDS
    return classes[: objective.backend.n_logits]


def whole_word_logprobs(objective: Objective, encoded: Encoded, words: list[str], report: ProgressCallback) -> Floats:
    """Return for each word the log-probability of its tokens, and of the word ending after them."""
    _check_spaced(words)
    request = OutputRequest(objective.options.temperature, classes=_word_classes(objective))
    encoded, is_end = add_end_tokens(objective.backend, encoded, words)
    check_ids(objective.backend, encoded)
    plan = objective.plan(encoded, words, encoded.own)
    output = objective.backend.read(plan, request, report)
    token = plan.reads.token
    logprob = np.where(encoded.own, np.nan, 0)
    logprob[token] = np.where(is_end[token], output["class_logprobs"][:, _ENDS], output["logprob"])
    return np.bincount(encoded.text, logprob, len(words)).astype(float)


def search_words(objective: Objective, leads: dict[int, str], k: int, report: ProgressCallback) -> pd.DataFrame:
    """Return a table of the k likeliest words after each lead.

    `leads` are keyed by their texts' numbers, and end with any space that is due.
    """
    k = whole_number("k", k, 1, _MOST_WORDS)
    if objective.sees_ahead:
        wording = "unit=word needs a causal model, and {model} is masked. Use one, or give candidates."
        raise LogprobeError(wording, kind="wrong kind of model", option="unit", model=objective.backend.name)
    _check_spaced(list(leads.values()))
    for text in (text for text, lead in leads.items() if lead[-1:].isalnum()):
        wording = "The blank of {place} touches a word. Put a space before it, or give candidates."
        raise LogprobeError(wording, kind="blank in a word", place=Place("text", text))
    classes = _word_classes(objective)
    waiting = iter(leads.values())
    searches: list[_Search] = []
    while batch := [_Search.after(objective, lead, k) for lead in islice(waiting, _PROMPTS_AT_ONCE)]:
        while _advance(objective, classes, batch):
            pass
        searches += batch
        report(len(searches), len(leads))
    if n_stopped := sum(search.was_stopped for search in searches):
        wording = (
            "The search was cut short for {count:text}, where the model expects no word in particular. "
            "A likelier word than those listed may be missing. Give a longer text, or candidates."
        )
        warn(wording, kind="search cut short", count=n_stopped)
    rows = [
        (text, rank, word, n_tokens, logprob)
        for text, search in zip(leads, searches, strict=True)
        for rank, (logprob, word, n_tokens) in enumerate(sorted(search.best, reverse=True), 1)
    ]
    types = {"text_id": "int64", "rank": "int64", "token": "str", "n_tokens": "int64", "logprob": "float64"}
    return pd.DataFrame(rows, columns=list(types)).astype(types)


def _check_spaced(strings: list[str]) -> None:
    if any(UNSPACED.match(string.rstrip()[-1:]) for string in strings):
        wording = (
            "In a script without spaces no token shows where a word ends, so unit=word can't apply. "
            "Leave it out, and give the words as candidates."
        )
        raise LogprobeError(wording, kind="script without spaces", option="unit")


@dataclass
class _Search:
    """A best-first search over paths of tokens, for the k likeliest words after one lead.

    A word is never likelier than its first tokens, so the search ends when no path beats the k-th word.
    """

    objective: Objective
    lead: str
    prompt: Tokens
    space: str  # what a word's first token begins with
    k: int
    # (−bound, tokens, their logprob, how many of the next tokens have been seen). The bound holds for all the unseen.
    frontier: list[tuple[float, Tokens, float, int]] = field(default_factory=lambda: [(0.0, (), 0.0, 0)])
    best: list[tuple[float, str, int]] = field(default_factory=list)
    n_reads: int = 0
    was_stopped: bool = False

    @classmethod
    def after(cls, objective: Objective, lead: str, k: int) -> "_Search":
        """Start a search. A trial word shows how the tokenizer joins the lead to what follows."""
        vocabulary = objective.backend.vocabulary
        trial = encode_after(objective, [lead], ["a"])
        prompt = trial.ids[~trial.own]
        is_spaced = vocabulary.decode([trial.ids[trial.own]])[0].startswith(" ")
        if trial.shared[trial.own].any():  # the trial word merged with the lead, so the lead is cut by itself
            prompt = encode_after(objective, [""], [lead]).ids
            is_spaced = False
        check_ids(objective.backend, trial)
        if not len(prompt) and not objective.added[0]:
            raise LogprobeError(NO_START, kind="no start token")
        return cls(objective, lead, tuple(prompt.tolist()), " " * is_spaced, k)

    @property
    def floor(self) -> float:
        """The log-probability that a word must beat."""
        return self.best[0][0] if len(self.best) == self.k else -np.inf

    def next_paths(self) -> list[tuple[Tokens, float, int]]:
        """Take the paths to run next from the frontier: more of them, the longer the search has gone on."""
        paths: list[tuple[Tokens, float, int]] = []
        while self.frontier and -self.frontier[0][0] > self.floor and len(paths) < self.k + 4 + self.n_reads // 4:
            if self.n_reads >= _MOST_READS + 50 * self.k:
                self.was_stopped = True
                break
            paths.append(heapq.heappop(self.frontier)[1:])
            self.n_reads += 1
        return paths

    def extend(self, path: Tokens, logprob: float, n_seen: int, ending: float, ids: Ints, logprobs: Floats) -> None:
        """Record what the model predicts after a path: that the word ends, and the likeliest next tokens."""
        backend = self.objective.backend
        if path and not n_seen:
            self._offer(path, logprob + ending)
        if len(path) == _MOST_TOKENS:
            return
        if len(ids) < backend.n_logits:
            heapq.heappush(self.frontier, (-logprob - logprobs[-1], path, logprob, len(ids)))
        is_open = (logprob + logprobs > self.floor) & (np.arange(len(ids)) >= n_seen)
        is_open &= (ids < backend.vocabulary.size) & ~np.isin(ids, list(backend.vocabulary.special_ids))
        longer = [(*path, token) for token in ids[is_open].tolist()]
        strings = backend.vocabulary.decode(list(map(np.array, longer)))
        for tokens, string, total in zip(longer, strings, (logprob + logprobs[is_open]).tolist(), strict=True):
            if string.startswith(self.space) and _UNFINISHED.fullmatch(string.removeprefix(self.space)):
                heapq.heappush(self.frontier, (-total, tokens, total, 0))

    def _offer(self, path: Tokens, logprob: float) -> None:
        """Keep a word if it is among the best, and the tokenizer would cut it so, as for every other score."""
        word = self.objective.backend.vocabulary.decode([np.array(path)])[0].removeprefix(self.space)
        if logprob <= self.floor or not _WORD.fullmatch(word):
            return
        if tuple(encode_after(self.objective, [self.lead], [word]).ids.tolist()) == self.prompt + path:
            heapq.heappush(self.best, (logprob, word, len(path)))
            if len(self.best) > self.k:
                heapq.heappop(self.best)


def _advance(objective: Objective, classes: Ints, searches: list[_Search]) -> bool:
    """Run the most promising paths of every search, and tell whether there were any."""
    by_width = defaultdict(list)
    for search in searches:
        for path, logprob, n_seen in search.next_paths():
            width = min(max(8 * n_seen, 4 * search.k, 32), objective.backend.n_logits)
            by_width[width].append((search, path, logprob, n_seen))
    for width, steps in by_width.items():
        request = OutputRequest(objective.options.temperature, top_k=width, classes=classes)
        plan = _plan_next_tokens(objective, [search.prompt + path for search, path, _, _ in steps])
        output = objective.backend.read(plan, request)
        for i, (search, path, logprob, n_seen) in zip(np.argsort(plan.reads.token), steps, strict=True):
            ending = float(output["class_logprobs"][i, _ENDS])
            search.extend(path, logprob, n_seen, ending, output["top_ids"][i], output["top_logprobs"][i])
    return bool(by_width)


def _plan_next_tokens(objective: Objective, rows: list[Tokens]) -> Plan:
    """Return the plan that reads what the model predicts after each row of tokens."""
    ids = np.array([token for row in rows for token in (*row, objective.backend.vocabulary.anchor_id)])
    bounds = bounds_of([len(row) + 1 for row in rows])
    own = np.isin(np.arange(len(ids)), bounds[1:] - 1)
    zeros = np.zeros(len(ids), np.int64)
    encoded = Encoded(bounds, ids, own, start=zeros, end=zeros, shared=np.zeros_like(own), word=np.arange(len(ids)))
    return objective.plan(encoded, [""] * len(rows), own)
