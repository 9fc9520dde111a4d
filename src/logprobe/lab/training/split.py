"""Which of the input is trained on, and which is held out. That depends on the content, and copies fall on one side."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from logprobe.core.arrays import Bools, Ints
from logprobe.core.errors import LogprobeError, warn
from logprobe.lab.training.copies import Hashes, Shingles, key_of
from logprobe.lab.training.examples import Example, has_something_to_learn, length_of
from logprobe.lab.training.older_splits import from_everywhere, from_the_end
from logprobe.lab.training.spool import Spool

Part = Callable[[], Iterator[Example]]  # which reads its examples anew at each call

_LONG = 10  # times the mean length
_SHORTEST_COPY, _SURE_COPY = 32, 256  # characters. A template may fill the first, but hardly the second
_LONGEST_ROW = 1000  # characters: a longer text loses its copied passages, and a shorter one stays or goes whole
_NEAR_COPY = 0.9  # of a row's characters
_LEAST_LEFT, _PLENTY = 0.25, 100_000  # the share of the held-out text that must be no copy, or its characters
_FEW_HASHES, _MOST_HASHES = 1 << 18, 1 << 22  # above the first a sample is faster, and above the second it saves memory


@dataclass(frozen=True)
class Split:
    texts: Spool
    validation: Spool | None
    training: Part
    held_out: Part
    note: str | None = None  # on the copies that were found

    @property
    def kinds(self) -> frozenset[type]:
        return self.texts.kinds | (self.validation or self.texts).kinds

    @property
    def with_answers(self) -> list[str]:
        """The parts of which only the answers count."""
        spools = {"training": self.texts, "held_out": self.validation or self.texts}
        return [part for part, examples in spools.items() if examples.has_answers]


def split_of(texts: Spool, validation: Spool | None, share: float, version: int) -> Split:
    """`share` is held out of the texts, unless there is validation text. `version` is that of the run's format."""
    if validation is not None:
        if texts.has_answers and validation.kinds == {str}:
            warn(
                "The training input has answers, but the validation texts have no prompts, so all of each counts. "
                "Read them as you read the training input, with the same column and context_column."
            )
        split = Split(texts, validation, texts.__iter__, validation.__iter__)
        return split if version < 3 else _with_validation(split, share)
    if version < 3:
        return _split(texts, partial(from_the_end if version == 1 else from_everywhere, texts, share))
    return _by_content(texts, share)


def _split(texts: Spool, parts: Callable[[], Iterator[tuple[bool, Example]]]) -> Split:
    """`parts` yields each example after whether it is held out."""

    def side(wanted: bool) -> Iterator[Example]:
        return (example for is_held_out, example in parts() if is_held_out == wanted)

    return Split(texts, None, partial(side, False), partial(side, True))


def _longest_row(texts: Spool, share: float) -> float:
    """A text that would be half of all that is held out is long too. So each of a few files is trained on."""
    return texts.n_characters * min(share / 2, _LONG / max(texts.n_examples, 1))


def _by_content(texts: Spool, share: float) -> Split:
    """Rows are held out whole, by their hashes, and a long text gives its end."""
    keys = _keys(texts)
    longest = _longest_row(texts, share) if len(np.unique(keys)) > 1 else 0
    is_long = np.fromiter((isinstance(example, str) and len(example) > longest for example in texts), bool)
    near, exact = _Copies.for_size(texts.n_characters * share, texts, longest)

    def holding_out(part: float) -> Split:
        is_chosen = np.isin(keys, _chosen(keys[~is_long], part, needs_one=part < share or not is_long.any()))

        def parts() -> Iterator[tuple[bool, Example]]:
            for example, is_cut, is_held_out in zip(texts, is_long.tolist(), is_chosen.tolist(), strict=True):
                if is_cut and isinstance(example, str):
                    size = len(example)
                    border = max(int((1 - share) * size), min(int((1 - part) * size), size - near.shingles.length))
                    yield False, example[:border]
                    yield True, example[border:]
                else:
                    yield is_held_out, example

        return _split(texts, parts)

    # Of an input that repeats itself, a tenth has copies everywhere. Less is then chosen, and its copies join it.
    most_lost = max(0.25, 2 * share)
    part = share
    while True:
        is_least = part * texts.n_characters <= near.shingles.length if is_long.any() else part * len(keys) < 2
        split = near.apart(holding_out(part), max(most_lost, 0.6) if is_least and is_long.any() else most_lost)
        if split and (part == share or _size(split.held_out()) >= _LEAST_LEFT * share * texts.n_characters):
            return split
        if split or is_least:
            break
        part /= 3
    if split := exact.apart(holding_out(share), most_lost):
        return split
    raise LogprobeError(
        "The text repeats itself throughout, so whatever is held out would be trained on too. "
        "Give more varied text, or other text to validate on with validation=."
    )


def _chosen(keys: Ints, share: float, needs_one: bool) -> Ints:
    """Return the lowest keys, whose rows make up the share. One with more copies than that is passed over."""
    distinct, counts = np.unique(keys, return_counts=True)
    room = share * len(keys) + 1e-9
    fits = counts <= room
    chosen = distinct[fits & (np.cumsum(counts * fits) <= room)]
    return distinct[[counts.argmin()]] if needs_one and not len(chosen) and len(distinct) > 1 else chosen


def _with_validation(split: Split, share: float) -> Split:
    assert split.validation is not None
    longest = max(_longest_row(split.texts, share), _SURE_COPY)
    for copies in _Copies.for_size(split.validation.n_characters, split.texts, longest):
        if found := copies.apart(split, most_lost=0.5):
            return found
    raise LogprobeError(
        "The validation texts and the training input are mostly the same text, so the validation loss would measure "
        "memory. Give other text with validation=, or leave that out to have a part of the input held out."
    )


@dataclass(frozen=True)
class _Copies:
    """What counts as a copy: a whole example, a passage of a long text, and perhaps a row that is nearly all one."""

    shingles: Shingles
    longest_row: float
    with_near_copies: bool

    @classmethod
    def for_size(cls, n_held_out: float, texts: Spool, longest: float) -> tuple["_Copies", "_Copies"]:
        """Return the usual rule, and a narrower one for texts that all fill in one template."""
        one_in = 1 + max(min(int(n_held_out) // _FEW_HASHES, 5), int(n_held_out) // _MOST_HASHES)
        # The larger the input, the longer the passages that recur by chance.
        length = max(_SHORTEST_COPY, 2 * texts.n_characters.bit_length(), 4 * one_in)
        usual = cls(Shingles(length, one_in), min(longest, _LONGEST_ROW), True)
        return usual, cls(Shingles(max(length, _SURE_COPY), one_in), longest, False)

    def apart(self, split: Split, most_lost: float) -> Split | None:
        """Take what both parts hold out of the held-out one, or else out of training. None if neither can spare it."""
        passages = self.shingles.shared(split.held_out(), split.training())
        keys = np.zeros(0, np.int64)  # rows that are held out by their keys have no copies in training
        if split.validation is not None:
            keys = np.intersect1d(_keys(split.validation), _keys(split.texts))
        if not len(passages) and not len(keys):
            return split

        def side(part: Part, wanted: bool) -> Iterator[Example]:
            return (each for is_copy, each in self._sorted(part(), passages, set(keys.tolist())) if is_copy == wanted)

        n_held_out = _size(split.held_out())
        n_left = _size(side(split.held_out, False))
        if n_left == n_held_out:
            return split
        if n_left >= min(_LEAST_LEFT * n_held_out, _PLENTY):
            note = f"Left out of validation: {n_held_out - n_left:,} characters that copy the training text."
            return replace(split, held_out=partial(side, split.held_out, False), note=note)
        n_lost = _size(side(split.training, True))
        if not 0 < n_lost <= most_lost * split.texts.n_characters:
            return None

        def held_out() -> Iterator[Example]:
            return chain(split.held_out(), side(split.training, True) if split.validation is None else [])

        note = f"Left out of training: {n_lost:,} characters that copy the text to validate on."
        return replace(split, training=partial(side, split.training, False), held_out=held_out, note=note)

    def _sorted(self, examples: Iterable[Example], passages: Hashes, keys: set[int]) -> Iterator[tuple[bool, Example]]:
        """Yield each example after whether it is a copy. Of a long text, yield each copied passage, and the rest."""
        for example, is_copied in self.shingles.marked(examples, passages):
            if keys and key_of(example) in keys:
                yield True, example
            elif not (isinstance(example, str) and is_copied.any()):
                yield False, example
            elif len(example) <= self.longest_row:
                yield self.with_near_copies and bool(is_copied.mean() >= _NEAR_COPY), example
            else:
                yield from ((True, passage) for passage in _runs(example, is_copied))
                if has_something_to_learn(rest := "".join(filter(has_something_to_learn, _runs(example, ~is_copied)))):
                    yield False, rest


def _runs(text: str, is_wanted: Bools) -> Iterator[str]:
    edges = np.flatnonzero(np.diff(is_wanted, prepend=False, append=False))
    return (text[start:stop] for start, stop in edges.reshape(-1, 2).tolist())


def _keys(examples: Iterable[Example]) -> Ints:
    return np.fromiter(map(key_of, examples), np.int64)


def _size(examples: Iterable[Example]) -> int:
    return sum(map(length_of, examples))
