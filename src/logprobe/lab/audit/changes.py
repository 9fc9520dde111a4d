"""The rows that an audit runs, and what it puts in the place of their values."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """Three versions of one batch, [row, position, …], which differ from one another everywhere."""

    original: Tensor
    opposite: Tensor  # as unlike as can be, so that a sign, a threshold or an argmax is sure to change
    random: Tensor  # for what the opposite would leave as it was, such as a square or an id's parity

    def changed(self, where: Tensor, *, opposite: bool) -> Tensor:
        where = where.to(self.original.device).reshape(*where.shape, *[1] * (self.original.ndim - 2))
        replacement = self.opposite if opposite else self.random
        return torch.where(where, replacement, self.original)

    def keeping(self, token: int) -> "Rows":
        """Changes that neither remove this id nor bring it in."""
        is_token = self.original == token
        opposite = torch.where(self.opposite == token, self.random, self.opposite)
        random = torch.where(self.random == token, self.opposite, self.random)
        opposite = torch.where(is_token | (opposite == token), self.original, opposite)
        random = torch.where(is_token | (random == token), self.original, random)
        return Rows(self.original, opposite, random)


def draw_rows(example: Tensor, n_rows: int, seed: int) -> Rows:
    """The example's first rows, and more like them if it has too few. Ids stay within the example's range."""
    generator = torch.Generator().manual_seed(seed)
    values = example.cpu().double()
    if one_hot := is_one_hot(example):
        values = values.argmax(-1).double()
        low = 0.0
        high = example.shape[-1] - 1.0
    else:
        low = values.min().item()
        high = values.max().item()
    cells = values.flatten(0, 1)
    shape = (n_rows, *values.shape[1:])
    rows = cells[_integers(0, len(cells) - 1, shape[:2], generator)]
    rows[: len(values)] = values[:n_rows]
    constant = bool((values == values.flatten()[0]).all())  # such as torch.zeros: only its shape and type say anything
    is_whole = not constant and (values == values.round()).all()
    if one_hot or is_whole or not example.is_floating_point():
        if low == high:
            low = min(low, 0)
            high = max(high, 1)
        if constant:
            rows = _integers(int(low), int(high), shape, generator).double()
        versions = _of_ids(rows.long(), int(low), int(high), generator)
    else:
        if constant:
            rows = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").double()
            low = -2.0
            high = 2.0
        versions = _of_floats(rows, low, high, generator)
    if one_hot:
        versions = [torch.nn.functional.one_hot(version, example.shape[-1]) for version in versions]
    return Rows(*(version.to(example.dtype).to(example.device) for version in versions))


def is_one_hot(values: Tensor) -> bool:
    """For [row, position, class]."""
    if values.ndim != 3 or values.shape[2] < 2:
        return False
    return bool(((values == 0) | (values == 1)).all() and (values.sum(-1) == 1).all())


def _integers(low: int, high: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(low, high + 1, shape, generator=generator, device="cpu")


def _of_ids(ids: Tensor, low: int, high: int, generator: torch.Generator) -> list[Tensor]:
    count = high - low + 1
    drawn = _integers(low, high, ids.shape, generator)
    neighbour = torch.where(drawn < high, drawn + 1, drawn - 1)
    opposite = low + (ids - low + count // 2) % count
    of_other_parity = torch.where((drawn - ids) % 2 == 0, neighbour, drawn)
    return [ids, opposite, of_other_parity]


def _of_floats(values: Tensor, low: float, high: float, generator: torch.Generator) -> list[Tensor]:
    drawn = low + (high - low) * torch.rand(values.shape, generator=generator, dtype=torch.float64, device="cpu")
    # Values of one sign keep their range: the model may take their logarithm.
    opposite = -1.5 * values if low < 0 < high else low + high - values
    return [values, torch.where(opposite == values, drawn, opposite), drawn]
