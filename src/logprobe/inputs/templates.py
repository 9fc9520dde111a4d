"""A context that is made of a row's cells, such as "Question: {query}\\nAnswer:"."""

from collections.abc import Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any

from logprobe.core.errors import LogprobeError


@dataclass(frozen=True)
class Template:
    """Only names are looked up: nothing in it is evaluated."""

    pieces: tuple[tuple[str, str | None], ...]  # some text, and the name that follows it

    @classmethod
    def parse(cls, typed: object) -> "Template":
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

    def filled(self, cells: Mapping[Any, str]) -> str:
        return "".join(text if name is None else text + cells[name].strip() for text, name in self.pieces)
