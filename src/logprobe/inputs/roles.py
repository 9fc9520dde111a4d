"""What the columns of a user's table are for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from string import Formatter
from typing import Any

from logprobe.core.errors import LogprobeError


@dataclass(frozen=True)
class Roles:
    """What the table's columns are for, by their true names. Without a text column, the context is the text."""

    column: list[Any]
    context_column: list[Any]
    group: list[Any]
    order: Any  # None, a name, or a list of several
    position: list[Any]
    region_marker: str | None
    context_template: str | None = None
    ending: Any = None  # a column that is scored after each of the text columns, which are then its beginnings
    inferred: list[str] = field(default_factory=list)  # which of these fields the user has left to us
    as_typed: bool = False

    @property
    def orders(self) -> list[Any]:
        if isinstance(self.order, list):
            return self.order
        return [] if self.order is None else [self.order]

    @property
    def template_names(self) -> list[str]:
        return [] if self.context_template is None else ContextTemplate.parse(self.context_template).names

    @property
    def grouped(self) -> bool:
        return bool(self.group) or self.order is not None

    @property
    def has_pieces(self) -> bool:
        return bool(self.grouped or self.region_marker or len(self.context_column) > 1 or self.context_template)

    def check_whole(self, what: str) -> None:
        if self.grouped or self.position or self.region_marker:
            raise LogprobeError(f"{what} is scored whole. Leave out groups, positions and region markers.")

    def check_no_template(self, what: str) -> None:
        if self.context_template is not None:
            raise LogprobeError(f"{what} takes its context from a column. Use context_column, not context_template.")


@dataclass(frozen=True)
class ContextTemplate:
    """Only names are looked up: nothing in it is evaluated."""

    pieces: tuple[tuple[str, str | None], ...]  # some text, and the name that follows it

    @classmethod
    def parse(cls, typed: object) -> "ContextTemplate":
        how = "Write a column's name between braces, as in {question}, and a brace itself twice."
        if not isinstance(typed, str):
            raise LogprobeError(f"context_template must be a string, not {typed!r}. {how}")
        try:
            parsed = list(Formatter().parse(typed))
        except ValueError:
            raise LogprobeError(f"context_template has a brace without its partner. {how}") from None
        if any(name == "" or form or conversion for _, name, form, conversion in parsed):
            raise LogprobeError(f"context_template has braces around something that is no name. {how}")
        template = cls(tuple((text, name) for text, name, _, _ in parsed))
        if not template.names:
            raise LogprobeError(f"context_template names no column. {how}")
        return template

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.pieces if name is not None))

    def fill(self, columns: list[list[str]]) -> list[str]:
        """Return each row's context. `columns` has the cells for each of `names`, which are trimmed."""
        names = self.names
        return [self.filled(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]

    def filled(self, cells: Mapping[Any, str]) -> str:
        return "".join(text if name is None else text + cells[name].strip() for text, name in self.pieces)
