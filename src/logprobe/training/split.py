"""Which of the input is trained on, and which is held out. That depends on the input alone, and not on the seed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from logprobe.errors import warn
from logprobe.training.batches import chance
from logprobe.training.examples import Example
from logprobe.training.spool import Spool, spool

_LONG = 10  # times the mean length


@dataclass(frozen=True)
class Split:
    texts: Spool
    validation: Spool | None
    share: float  # that is held out of `texts`, unless there is validation text
    version: int  # of the run's format

    @property
    def validation_digest(self) -> str | None:
        return None if self.validation is None else self.validation.digest

    @property
    def kinds(self) -> frozenset[type]:
        return self.texts.kinds | (self.validation or self.texts).kinds

    @property
    def with_answers(self) -> list[str]:
        """The parts of which only the answers count."""
        spools = {"training": self.texts, "held_out": self.validation or self.texts}
        return [part for part, examples in spools.items() if examples.has_answers]

    def training(self) -> Iterator[Example]:
        if self.validation is not None:
            return iter(self.texts)
        return (example for is_held_out, example in self._parts() if not is_held_out)

    def held_out(self) -> Iterator[Example]:
        if self.validation is not None:
            return iter(self.validation)
        return (example for is_held_out, example in self._parts() if is_held_out)

    def _parts(self) -> Iterator[tuple[bool, Example]]:
        if self.version == 1:
            return _from_the_end(self.texts, self.share)
        return _from_everywhere(self.texts, self.share)


def split_of(
    texts: Iterable[Example], validation: Iterable[Example] | None, share: float, version: int, place: Path
) -> Split:
    """Read both streams, into files in `place`."""
    if validation is None:
        return Split(spool(texts, place / "texts"), None, share, version)
    held_out = spool(validation, place / "validation")  # first, so that a wrong path is told before a long read
    training = spool(texts, place / "texts")
    _note_doubts(training, held_out)
    return Split(training, held_out, share, version)


def _from_everywhere(texts: Spool, share: float) -> Iterator[tuple[bool, Example]]:
    """Each example, after whether it is held out. A long text gives its last `share`, and the others go whole."""
    # One that would be half of all that is held out is long too. So each of a few files is trained on.
    longest = texts.n_characters * min(share / 2, _LONG / max(texts.n_examples, 1))

    def is_long(example: Example) -> bool:
        return isinstance(example, str) and len(example) > longest

    n_whole = texts.n_examples - sum(map(is_long, texts))
    n_chosen = int(share * n_whole + 1e-9)
    if 1 < n_whole == texts.n_examples:
        n_chosen = max(n_chosen, 1)
    choices = _one_in_each_stretch(n_whole, n_chosen)
    for example in texts:
        if isinstance(example, str) and is_long(example):
            border = int((1 - share) * len(example))
            yield False, example[:border]
            yield True, example[border:]
        else:
            yield next(choices), example


def _one_in_each_stretch(n: int, n_stretches: int) -> Iterator[bool]:
    """For each of `n` places, whether it is chosen. Every tenth row would be of one kind where the kinds take turns."""
    if not n_stretches:
        yield from (False for _ in range(n))
    for stretch in range(n_stretches):
        size = (stretch + 1) * n // n_stretches - stretch * n // n_stretches
        chosen = chance("held out", stretch) % size
        yield from (place == chosen for place in range(size))


def _from_the_end(texts: Spool, share: float) -> Iterator[tuple[bool, Example]]:
    """The last `share` of the characters. A text that straddles the border is cut there, unless it is short."""
    border = int((1 - share) * texts.n_characters)
    at = 0
    for text in texts:
        assert isinstance(text, str)
        if at + len(text) <= border:
            yield False, text
        elif at >= border or len(text) <= (texts.n_characters - border) / 4:
            yield True, text
        else:
            yield False, text[: border - at]
            yield True, text[border - at :]
        at += len(text)


def _note_doubts(training: Spool, validation: Spool) -> None:
    """Either would make the validation loss mean something else than its reader thinks."""
    unseen = {hash(repr(example)) for example in validation}
    n_distinct = len(unseen)
    unseen.difference_update(hash(repr(example)) for example in training)
    if len(unseen) < n_distinct / 2:
        warn(
            "Most of the validation texts are also trained on, so their loss will be too good. "
            "Keep the validation file out of the folders and globs of the training input."
        )
    if training.has_answers and validation.kinds == {str}:
        warn(
            "The training input has answers, but the validation texts have no prompts, so all of each counts. "
            "Read them as you read the training input, with the same column and context_column."
        )
