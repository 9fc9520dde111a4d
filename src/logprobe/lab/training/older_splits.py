"""What runs of formats 1 and 2 hold out. They chose by place, and go on doing so."""

from collections.abc import Iterator

from logprobe.lab.training.batches import chance
from logprobe.lab.training.examples import Example
from logprobe.lab.training.spool import Spool


def from_everywhere(texts: Spool, share: float) -> Iterator[tuple[bool, Example]]:
    """Each example, after whether it is held out. A long text gives its last `share`, and the others go whole."""
    longest = texts.n_characters * min(share / 2, 10 / max(texts.n_examples, 1))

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


def from_the_end(texts: Spool, share: float) -> Iterator[tuple[bool, Example]]:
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
