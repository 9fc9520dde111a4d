"""Turn a verb's groups of options into flags, and gather what was typed into the groups again."""

import functools
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from logprobe.cli.options import option
from logprobe.scoring.options import Options


class Takes:
    """Marks an argument that is a dict of these options of scoring, or by default of all."""

    def __init__(self, *names: str) -> None:
        self.flags = [_flag(field) for field in fields(Options) if field.name in names or not names]


def with_groups(verb: Callable[..., None]) -> Callable[..., None]:
    flags: list[Parameter] = []
    groups: dict[str, tuple[Any, list[Parameter]]] = {}  # what makes each, and from which flags
    for name, argument in signature(verb).parameters.items():
        mark = next(iter(getattr(argument.annotation, "__metadata__", ())), None)
        if isinstance(mark, Takes):
            groups[name] = (dict, mark.flags)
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
