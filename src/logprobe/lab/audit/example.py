"""The example that an audit runs: the tensor to change, its axes, and the values that replace its own."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from logprobe.core.errors import LogprobeError
from logprobe.lab.audit.arguments import Arguments, as_tensor
from logprobe.nn.layers import check_axis


@dataclass(frozen=True)
class Axes:
    """The axes on which a tensor has its positions and rows. The audit itself works on [row, position, …]."""

    time: int
    batch: int | None

    def to_standard(self, tensor: Tensor) -> Tensor:
        if self.batch is None:
            return tensor.movedim(self.time, 0)[None]
        return tensor.movedim((self.batch, self.time), (0, 1))

    def from_standard(self, tensor: Tensor) -> Tensor:
        if self.batch is None:
            return tensor[0].movedim(0, self.time)
        return tensor.movedim((0, 1), (self.batch, self.time))

    def fits(self, tensor: Tensor, size: torch.Size) -> bool:
        """Say whether the tensor has these axes, with `size` rows and positions on them."""
        return tensor.ndim > max(self.time, self.batch or 0) and self.to_standard(tensor).shape[:2] == size

    def leading(self) -> "Axes":
        """Return the same order for a tensor that has no axis before these, such as labels or a mask."""
        if self.batch is None:
            return Axes(0, None)
        return Axes(0, 1) if self.time < self.batch else Axes(1, 0)


@dataclass(frozen=True)
class Example:
    """The arguments of a call, and which tensor among them is changed."""

    arguments: Arguments
    name: str  # of the tensor that is changed
    axes: Axes
    unpadded: Tensor | None = None  # [row, position], false at padding; None if nothing is padded
    documents: Tensor | None = None  # [row, position], numbered from 0 in each row; -1 for none
    separator: int | None = None  # the id that ends a document
    may_be_source: bool = False  # nothing shows that its positions are those of the output

    @property
    def tensor(self) -> Tensor:
        return self.arguments.tensors[self.name]

    @property
    def values(self) -> Tensor:
        """Return the tensor as [row, position, …]."""
        return self.axes.to_standard(self.tensor)

    @property
    def shape(self) -> list[int]:
        return list(self.tensor.shape)

    @property
    def length(self) -> int:
        return self.tensor.shape[self.axes.time]

    @property
    def n_rows(self) -> int:
        return len(self.values)

    @property
    def can_resize(self) -> bool:
        """Say whether the tensor stands alone. Others might have to match it, along axes that only the model knows."""
        return len(self.arguments.tensors) == 1 and self.documents is None

    def with_values(self, values: Tensor) -> "Example":
        return self.with_tensors({self.name: self.axes.from_standard(values)})

    def with_tensors(self, tensors: dict[str, Tensor]) -> "Example":
        return replace(self, arguments=self.arguments.with_tensors(tensors))

    def align(self, value: Any, option: str, advice: str) -> Tensor:
        """Return what the user gives for each position, such as labels, as [row, position, …] on the CPU."""
        tensor = as_tensor(value, option).cpu()
        candidates = [self.axes] if tensor.ndim == self.tensor.ndim else []
        for axes in [*candidates, self.axes.leading()]:
            if axes.fits(tensor, self.values.shape[:2]):
                return axes.to_standard(tensor)
        wording = f"The {option} have shape {list(tensor.shape)} and the input {self.shape}. {advice}"
        raise LogprobeError(wording, kind="wrong shape", option=option)

    def axes_of(self, tensor: Tensor) -> Axes | None:
        """Return the axes of another input, judged by their sizes. One that all rows share has no batch axis."""
        times = axes_of_size(tensor.shape, self.length, self.axes.time, self.axes.leading().time)
        for time in times if self.axes.batch is not None else []:
            if batches := self.batch_axes(tensor.shape[: max(time, 2)], time):
                return Axes(time, batches[0])
        return Axes(times[0], None) if times else None

    def batch_axes(self, shape: torch.Size, time: int) -> list[int]:
        """Return the axes other than `time` that could hold the example's rows, with the likeliest first."""
        return [dim for dim in axes_of_size(shape, self.n_rows, self.axes.batch) if dim != time]

    def is_usual_time_axis(self, dim: int, tensor: Tensor) -> bool:
        """Say whether the example has time there too, or it is the only axis after the rows that could be time."""
        if dim in (self.axes.time, self.axes.leading().time):
            return tensor.ndim < 4 or tensor.shape[-2:] != (self.length, self.length)
        return tensor.shape.count(self.length) == 1 and tensor.shape[0] == self.n_rows != tensor.shape[1]

    def is_square_mask(self, tensor: Tensor) -> bool:
        """Say whether a tensor sets positions against positions, with two values at most."""
        is_square = tensor.shape[-2:] == (self.length, self.length)
        return is_square and not tensor.is_complex() and len(tensor.cpu().unique()) <= 2


def read_example(arguments: Arguments, name: str, time_dim: int, batch_dim: int | None) -> Example:
    tensor = arguments.tensors[name]
    shape = list(tensor.shape)
    time = check_axis("time_dim", time_dim, tensor)
    batch = None if batch_dim is None else check_axis("batch_dim", batch_dim, tensor)
    if time == batch:
        raise LogprobeError(
            f"time_dim and batch_dim are both axis {time} of the input, whose shape is {shape}. For [time, batch, …] "
            "use time_dim=0, batch_dim=1; for an input without a batch, batch_dim=None.",
            kind="same axis",
            option="batch_dim",
        )
    if shape[time] < 2 or not tensor.numel():
        raise LogprobeError(
            f"The input has shape {shape}, so with time_dim={time_dim} there is no future to change. "
            "Check time_dim, and give at least two positions.",
            kind="too few positions",
            option="time_dim",
        )
    if not can_change(tensor):
        raise LogprobeError("The example holds NaN, infinite or complex values. Give ids or finite floats.")
    return Example(arguments, name, Axes(time, batch))


def can_change(tensor: Tensor) -> bool:
    return not tensor.is_complex() and bool(tensor.isfinite().all())


def axes_of_size(shape: torch.Size, size: int, *preferred: int | None) -> list[int]:
    """Return the axes that have this size, with the preferred ones first."""
    found = [dim for dim, own in enumerate(shape) if own == size]
    return sorted(found, key=lambda dim: [dim != other for other in preferred])


@dataclass(frozen=True)
class Batch:
    """Three versions of one batch, [row, position, …], which differ from one another everywhere."""

    original: Tensor
    opposite: Tensor  # as unlike as can be, so that a sign, a threshold or an argmax is sure to change
    random: Tensor  # for what the opposite would leave as it was, such as a square or an id's parity

    def change(self, where: Tensor, *, opposite: bool) -> Tensor:
        """Return the original with other values where the mask [row, position] is set."""
        where = where.to(self.original.device).reshape(*where.shape, *[1] * (self.original.ndim - 2))
        return torch.where(where, self.opposite if opposite else self.random, self.original)

    def protect(self, token: int) -> "Batch":
        """Return a batch whose changes neither remove this id nor bring it in."""
        is_token = self.original == token
        opposite = torch.where(self.opposite == token, self.random, self.opposite)
        random = torch.where(self.random == token, self.opposite, self.random)
        opposite = torch.where(is_token | (opposite == token), self.original, opposite)
        random = torch.where(is_token | (random == token), self.original, random)
        return Batch(self.original, opposite, random)


def draw_batch(example: Example, seed: int, n_rows: int | None = None) -> Batch:
    """Take the example's first rows, and draw more like them if it has too few. Ids stay within its range."""
    given = example.values
    generator = torch.Generator().manual_seed(seed)
    values = given.cpu().double()
    if one_hot := is_one_hot(given):
        values = values.argmax(-1).double()
    low, high = (0.0, given.shape[-1] - 1.0) if one_hot else (values.min().item(), values.max().item())
    cells = values.flatten(0, 1)
    shape = (n_rows or len(values), *values.shape[1:])
    rows = cells[random_integers(0, len(cells) - 1, shape[:2], generator)]
    rows[: len(values)] = values[:n_rows]
    is_constant = bool((values == values.flatten()[0]).all())  # as torch.zeros is: only its shape and type say anything
    is_whole = not is_constant and (values == values.round()).all()
    if one_hot or is_whole or not given.is_floating_point():
        if low == high:
            low, high = min(low, 0), max(high, 1)
        if is_constant:
            rows = random_integers(int(low), int(high), shape, generator)
        versions = _vary_ids(rows.long(), int(low), int(high), generator)
    else:
        if is_constant:
            rows = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").double()
            low, high = -2.0, 2.0
        versions = _vary_floats(rows, low, high, generator)
    if one_hot:
        versions = [torch.nn.functional.one_hot(version, given.shape[-1]) for version in versions]
    return Batch(*(version.to(given.dtype).to(given.device) for version in versions))


def is_one_hot(values: Tensor) -> bool:
    """Say whether the values are [row, position, class], with one class at each position."""
    if values.ndim != 3 or values.shape[2] < 2:
        return False
    return bool(((values == 0) | (values == 1)).all() and (values.sum(-1) == 1).all())


def random_integers(low: int, high: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw from `low` to `high`, both included, on the CPU whatever torch's default device is."""
    return torch.randint(low, high + 1, shape, generator=generator, device="cpu")


def _vary_ids(ids: Tensor, low: int, high: int, generator: torch.Generator) -> list[Tensor]:
    count = high - low + 1
    drawn = random_integers(low, high, ids.shape, generator)
    neighbour = torch.where(drawn < high, drawn + 1, drawn - 1)
    opposite = low + (ids - low + count // 2) % count
    of_other_parity = torch.where((drawn - ids) % 2 == 0, neighbour, drawn)
    return [ids, opposite, of_other_parity]


def _vary_floats(values: Tensor, low: float, high: float, generator: torch.Generator) -> list[Tensor]:
    drawn = low + (high - low) * torch.rand(values.shape, generator=generator, dtype=torch.float64, device="cpu")
    # Values of one sign keep their range: the model may take their logarithm.
    opposite = -1.5 * values if low < 0 < high else low + high - values
    return [values, torch.where(opposite == values, drawn, opposite), drawn]
