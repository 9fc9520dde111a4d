"""The flags of a study: its design, and the paragraph on its methods."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from logprobe.cli.options import option

if TYPE_CHECKING:
    from collections.abc import Callable

    from logprobe import Model, Texts


@dataclass(frozen=True)
class DesignFlags:
    condition: Annotated[
        list[str] | None, option("Design", "A column of conditions, for the plot and effects. May be repeated.")
    ] = None
    item: Annotated[list[str] | None, option("Design", "A column that names the items. May be repeated.")] = None
    reference_level: Annotated[
        list[str] | None, option("Design", "The level that the others are compared with. By default the first.")
    ] = None
    levels: Annotated[str | None, option("Design", "Only these levels, in this order, with commas between them.")] = (
        None
    )
    label: Annotated[str | None, option("Design", "A column that names the regions.")] = None

    @property
    def columns(self) -> list[str]:
        return [*(self.condition or []), *(self.item or []), *filter(None, [self.label])]

    @property
    def options(self) -> dict[str, Any]:
        """What to pass to `effects`."""
        levels = self.levels.split(",") if self.levels else None
        named = {"condition": self.condition, "item": self.item or None, "label": self.label}
        return named | {"reference": self.reference_level, "levels": levels}


@dataclass(frozen=True)
class MethodsFlag:
    methods_file: Annotated[
        Path | None, option("Output", "Write a paper's methods paragraph to this file.", "--methods")
    ] = None

    def check(self) -> None:
        from logprobe.cli.output import claim_output

        if self.methods_file is not None:
            claim_output(self.methods_file, "--methods")

    def write(self, methods: "Callable[[], str]") -> None:
        from logprobe.io.writing.atomic import write_text

        if self.methods_file is not None:
            write_text(self.methods_file, methods() + "\n")


def corrected(scoring: dict[str, Any], model: "Model", texts: "Texts") -> dict[str, Any]:
    """Return the options for scores that effects or a regression will rest on, whatever the table looks like."""
    from logprobe.engine.protocol import backend_of
    from logprobe.inputs.arrangement import allows_word_boundary, arrangement_of
    from logprobe.scoring.boundary import can_correct

    if scoring["word_boundary"] is not None or not allows_word_boundary(arrangement_of(texts)):
        return scoring
    return scoring | {"word_boundary": can_correct(backend_of(model))}


def has_regions(texts: "Texts") -> bool:
    from logprobe.inputs.arrangement import arrangement_of

    read = arrangement_of(texts)
    return read.parts is not None or read.positions is not None
