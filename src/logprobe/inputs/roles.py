"""What the columns of a user's table are for."""

from dataclasses import dataclass, field
from typing import Any

from logprobe.core.errors import LogprobeError
from logprobe.inputs.templates import Template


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
        return [] if self.context_template is None else Template.parse(self.context_template).names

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
