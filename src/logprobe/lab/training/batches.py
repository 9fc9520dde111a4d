"""The batch of each step, which follows from the seed and the step's number alone.

A row is a window of one text, framed as scoring frames it. So a run's random state and its place in the data are
those two numbers, however many processes share the work.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
import torch
from torch import Tensor

from logprobe.core.arrays import Bools, Ints, bounds_of
from logprobe.engine.protocol import Backend
from logprobe.lab.training.tokens import Tokens
from logprobe.lab.training.windows import answer_windows
from logprobe.nn.masking import IGNORED, mask_tokens
from logprobe.scoring.objectives import checked_frame

# Shares of the corpus that no simple fraction is near. Passes take them in turn: with one alone, a pass could begin by
# replaying the end of the last.
_LEAPS = ((math.sqrt(5) - 1) / 2, math.sqrt(2) - 1, math.sqrt(3) - 1)


@dataclass(frozen=True)
class Batch:
    """Tensors of shape [rows, time], padded on the right."""

    ids: Tensor
    present: Tensor  # 0 on padding
    labels: Tensor  # what each position should predict, or IGNORED


def chance(*key: object) -> int:
    """63 random bits that depend on the key alone, and on no library's version."""
    return int.from_bytes(hashlib.blake2b(":".join(map(str, key)).encode(), digest_size=8).digest()) >> 1


class Batches:
    def __init__(
        self, backend: Backend, tokens: Tokens, window: int, mask_probability: float | None, seed: int
    ) -> None:
        vocabulary = backend.vocabulary
        self._tokenizer = vocabulary.tokenizer
        self._tokens = tokens
        self._mask_probability = mask_probability
        self._seed = seed
        self._filler = vocabulary.anchor_id if vocabulary.mask_id is None else vocabulary.mask_id  # is never chosen
        if backend.kind == "masked":
            self._prefix = list(checked_frame(backend, vocabulary.prefix))
            self._suffix = list(vocabulary.suffix)
            self._end = []
            self._room = window - len(self._prefix) - len(self._suffix)
            shortest = 1
        else:
            self._prefix = list(checked_frame(backend, vocabulary.start_ids))
            self._suffix = []
            self._end = [] if vocabulary.eos_id is None else [vocabulary.eos_id]
            self._room = window - len(self._prefix) + 1  # the last token is only predicted
            shortest = 1 if self._prefix or self._end else 2
        self._answers = None
        if tokens.starts is not None:
            self._has_prefix = tokens.starts | (backend.kind == "masked")
            rooms = np.where(self._has_prefix, self._room, self._room + len(self._prefix))
            self._answers = answer_windows(tokens, rooms)
            return
        lengths = np.diff(tokens.bounds)
        n_windows = -(-(lengths + len(self._end)) // self._room)
        n_windows[lengths < shortest] = 0
        self._first_window = bounds_of(n_windows)

    @property
    def n_windows(self) -> int:
        """The rows in one pass over the texts."""
        if self._answers is not None:
            return len(self._answers.start)
        return int(self._first_window[-1])

    @property
    def n_cut_prompts(self) -> int:
        return 0 if self._answers is None else self._answers.n_cut

    def at(self, step: int, size: int) -> Batch:
        rows, taught = zip(*map(self._row, range(step * size, (step + 1) * size)), strict=True)
        lengths = torch.tensor([len(row) for row in rows])
        present = torch.arange(int(lengths.max())) < lengths[:, None]
        ids = torch.full(present.shape, self._filler)
        ids = ids.masked_scatter(present, torch.from_numpy(np.concatenate(rows)))
        learned = present.masked_scatter(present, torch.from_numpy(np.concatenate(taught)))
        if self._mask_probability is None:
            return Batch(ids[:, :-1], present[:, :-1].long(), ids.masked_fill(~learned, IGNORED)[:, 1:])
        generator = torch.Generator().manual_seed(chance(self._seed, "mask", step))
        open_to_masks = ids.masked_fill(~learned, self._filler)
        probability = self._mask_probability
        masked, labels = mask_tokens(open_to_masks, self._tokenizer, probability=probability, generator=generator)
        return Batch(masked.where(learned, ids), present.long(), labels)

    @cached_property
    def _leaps(self) -> list[int]:
        """Leaps of such a size visit every window once, and keep far apart. A shuffled list would take memory."""
        n = self.n_windows
        return [next(leap for leap in count(round(share * n)) if math.gcd(leap, n) == 1) for share in _LEAPS]

    def _row(self, number: int) -> tuple[Ints, Bools]:
        """Its ids, and which of them are learned."""
        epoch, place = divmod(number, self.n_windows)
        leap = self._leaps[epoch % len(_LEAPS)]
        window = (chance(self._seed, "order", epoch) + place * leap) % self.n_windows
        if self._answers is not None:
            return self._row_of_answers(window)
        ids = self._row_of_text(window, epoch)
        return ids, np.ones(len(ids), bool)

    def _row_of_answers(self, window: int) -> tuple[Ints, Bools]:
        windows = self._answers
        assert windows is not None
        places = np.arange(windows.start[window], windows.stop[window])
        prefix = self._prefix if self._has_prefix[windows.sequence[window]] else []
        ids = np.concatenate([prefix, self._tokens.ids[places], self._suffix]).astype(np.int64)
        learned = self._tokens.is_learned(places) & (places >= windows.taught[window])
        return ids, np.pad(learned, (len(prefix), len(self._suffix)))

    def _row_of_text(self, window: int, epoch: int) -> Ints:
        text = int(np.searchsorted(self._first_window, window, "right")) - 1
        first, stop = self._tokens.bounds[text : text + 2].tolist()
        low, high = self._first_window[text : text + 2].tolist()
        # A text's windows are spread evenly from its start to its end. The inner ones shift in each pass.
        slack = max(0, stop - first + len(self._end) - self._room)
        start = slack * (window - low) // max(1, high - low - 1)
        if low < window < high - 1:
            start += chance(self._seed, "shift", epoch) % self._room - self._room // 2
        start = first + min(max(start, 0), slack)
        content = self._tokens.ids[start : min(start + self._room, stop)]
        end = self._end if len(content) < self._room else []
        return np.concatenate([self._prefix, content, end, self._suffix]).astype(np.int64)
