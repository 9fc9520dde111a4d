"""Turn a verb's groups of options into flags, and gather what was typed into the groups again."""

import functools
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from logprobe.cli.options import option
from logprobe.core.options import Options as Declared
from logprobe.scoring.options import Options


class Takes:
    """Marks an argument that is a dict of these options of scoring, or by default of all."""

    def __init__(self, *names: str) -> None:
        self.flags = [_flag(field) for field in fields(Options) if field.name in names or not names]


class Only(frozenset[str]):
    """Marks an argument of a verb that takes just these of its options, as in `Annotated[Options, Only({"bos"})]`."""

    def __or__(self, more: Any) -> "Only":
        return Only({*self, *more})


def flags_of(model: type[Declared], only: Only | None = None) -> list[Parameter]:
    """Return typer's parameters for the options of a model."""
    fields = {name: field for name, field in model.model_fields.items() if only is None or name in only}
    return [_flag_of(name, field) for name, field in fields.items() if field.json_schema_extra]


def _flag_of(name: str, field: FieldInfo) -> Parameter:
    declared: Any = field.json_schema_extra
    kind = declared["flag_type"] or field.annotation
    flag = "--" + name.replace("_", "-")
    switches: dict[Any, list[str]] = {bool: [flag], bool | None: [f"{flag}/--no-{flag[2:]}"]}
    default = Parameter.empty if field.is_required() else None if isinstance(field.default, tuple) else field.default
    has_value = kind not in switches and default not in (None, Parameter.empty)
    names = declared["flags"] or switches.get(kind, [])
    if names and not names[0].startswith("-"):
        shown = typer.Argument(metavar=names[0], help=field.description, show_default=False)
    else:
        shown = option(declared["panel"], field.description or "", *names, show_default=has_value)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, shown])


def with_groups(verb: Callable[..., None]) -> Callable[..., None]:
    flags: list[Parameter] = []
    groups: dict[str, tuple[Any, list[Parameter]]] = {}  # what makes each, and from which flags
    for name, argument in signature(verb).parameters.items():
        mark = next(iter(getattr(argument.annotation, "__metadata__", ())), None)
        if isinstance(mark, Takes):
            groups[name] = (dict, mark.flags)
        elif isinstance(model := getattr(argument.annotation, "__origin__", argument.annotation), type) and issubclass(
            model, Declared
        ):
            groups[name] = (model, flags_of(model, mark))
        elif is_dataclass(argument.annotation):
            group: Any = argument.annotation
            groups[name] = (group, list(signature(group).parameters.values()))
        flags += groups[name][1] if name in groups else [argument]

    @functools.wraps(verb)
    def flat(**given: Any) -> None:
        made = {name: make(**{flag.name: given.pop(flag.name) for flag in own}) for name, (make, own) in groups.items()}
        verb(**made, **given)

    flat.__dict__["__signature__"] = Signature([flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags])
    flat.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return flat


def _flag(field: Field[Any]) -> Parameter:
    word = field.name.replace("_", "-")
    kind: Any = (
        bool | None if field.type == bool | str | None else field.type
    )  # its other values have flags of their own
    names = {bool: [f"--{word}"], bool | None: [f"--{word}/--no-{word}"]}.get(kind, [])
    has_value = not names and field.default is not None
    shown = option(field.metadata["group"], field.metadata["help"], *names, show_default=has_value)
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=Annotated[kind, shown])
